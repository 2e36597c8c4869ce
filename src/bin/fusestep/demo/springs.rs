//! The demo's problem: a ring of beads, each tied to the next by a spring and weakly to its rest.
//!
//! With d = x − rest, the loss is Σ kᵢ(dᵢ − dᵢ₊₁)²/2 + a·dᵢ²/2.

use std::iter::zip;

use fusestep::minimize::{Buffers, Objective};
use fusestep::{Dtype, Gpu, Vector, wgpu};

use crate::compute::Kernel;

/// Beads repeat after so many, so a ring of one period moves as each part of a long ring does.
pub const PERIOD: usize = 509;

/// The stiffness k falls from 1 to this over a period.
const SOFTEST: f32 = 1e-3;

/// The loss's least curvature, a. Its greatest is near 4.
const ANCHOR: f32 = 4e-4;

pub struct Springs {
    /// Each one's stiffness and rest.
    beads: Vec<[f32; 2]>,
    pub start: Vec<f32>,
}

impl Springs {
    pub fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let mut draw = || random.f32() * 2.0 - 1.0;
        let beads =
            (0..PERIOD).map(|index| [SOFTEST.powf(index as f32 / (PERIOD - 1) as f32), draw()]).collect();
        Self { beads, start: std::iter::repeat_with(draw).take(PERIOD).collect() }
    }

    /// Gives the loss at `x`, which is whole periods, and calls `gradient` for each bead in turn.
    pub fn evaluate<T: Copy + Into<f64>>(&self, x: &[T], mut gradient: impl FnMut(usize, f64)) -> f64 {
        let beads =
            |(&x, &[stiffness, rest]): (&T, &[f32; 2])| (f64::from(stiffness), x.into() - f64::from(rest));
        let mut ring = zip(x.iter().chain(&x[..1]), self.beads.iter().cycle()).map(beads);
        let (last, first) = (beads((&x[x.len() - 1], &self.beads[PERIOD - 1])), ring.next().expect("a bead"));
        let (mut behind, (mut stiffness, mut own), mut loss) = (last.0 * (first.1 - last.1), first, 0.0);
        for (index, next) in ring.enumerate() {
            let (ahead, anchor) = (stiffness * (own - next.1), f64::from(ANCHOR) * own);
            gradient(index, behind + ahead + anchor);
            loss += 0.5 * (ahead * (own - next.1) + anchor * own);
            (behind, (stiffness, own)) = (-ahead, next);
        }
        loss
    }

    /// The loss for each bead, which rings of any length share.
    pub fn mean_loss<T: Copy + Into<f64>>(&self, x: &[T]) -> f64 {
        self.evaluate(x, |_, _| ()) / x.len() as f64
    }

    pub fn on_gpu(&self, gpu: &Gpu, dtype: Dtype) -> fusestep::Result<GpuSprings> {
        let constants = format!("const BF16 = {};\nconst ANCHOR = {ANCHOR:?};", dtype == Dtype::Bf16);
        let wgsl = format!("{constants}\n{}", include_str!("../../../../shaders/demo.wgsl"));
        Ok(GpuSprings {
            kernel: Kernel::new(gpu.device(), &wgsl),
            beads: gpu.vector(self.beads.as_flattened())?,
        })
    }
}

pub struct GpuSprings {
    kernel: Kernel,
    beads: Vector,
}

impl Objective for GpuSprings {
    /// The host works the loss out itself, in f64.
    fn loss_terms(&self, _: u64) -> u32 {
        0
    }

    fn bind(&self, buffers: Buffers<'_>) -> fusestep::Result<impl FnMut(&mut wgpu::CommandEncoder)> {
        let bound =
            [buffers.x.slice()?, buffers.gradient.slice()?, self.beads.slice()?].map(|slice| slice.buffer());
        let (group, words) = (self.kernel.bind(&bound), bound[0].size() / 4);
        Ok(move |encoder: &mut wgpu::CommandEncoder| {
            self.kernel.dispatch(&mut encoder.begin_compute_pass(&Default::default()), &group, words);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gradient_is_the_slope_of_the_loss_and_depends_on_both_neighbours() {
        let springs = Springs::new();
        let at = |bead: usize, shift: f64| {
            let (mut x, mut gradient): (Vec<f64>, _) =
                (springs.start.iter().map(|&x| x.into()).collect(), vec![]);
            x[bead] += shift;
            (springs.evaluate(&x, |_, g| gradient.push(g)), gradient)
        };
        for bead in [0, 100, PERIOD - 1] {
            let ((above, pushed), (below, _), (_, gradient)) = (at(bead, 0.5), at(bead, -0.5), at(bead, 0.0));
            assert!((above - below - gradient[bead]).abs() < 1e-12);
            assert_eq!(zip(pushed, gradient).filter(|(a, b)| a != b).count(), 3);
        }
    }
}
