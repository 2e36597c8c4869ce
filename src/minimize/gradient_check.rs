use std::iter::zip;

use wgpu::CommandEncoder;

use super::objective::Workspace;
use super::{Buffers, Objective};
use crate::{Dtype, Error, Gpu, Result, Vector};

/// The elements checked: the first, the last, and the rest drawn between them.
const SAMPLES: usize = 16;

/// The nudges tried, as shares of an element's size or of 1, whichever is larger.
const NUDGES: [f32; 6] = [0.25, 0.05, 0.01, 2e-3, 4e-4, 8e-5];

/// The relative error that is let pass, besides the finite difference's own.
const TOLERANCE: f64 = 0.01;

/// Checks the gradient of `objective` at the f32 vector `x` against central differences of its
/// loss, for 16 elements and the mini-batch of step 0. `x` is left as it was.
///
/// An [`Error::Mismatch`] names an element whose gradient is off by more than 1% and by more than
/// the difference's own error. Choose an `x` where the loss is smooth and the gradient is not 0.
pub async fn check_gradient_async(gpu: &Gpu, x: &Vector, objective: &impl Objective) -> Result<()> {
    if x.dtype() != Dtype::F32 || objective.loss_terms(x.len()) == 0 {
        return Err(Error::Setting(
            "a gradient check needs an f32 vector and an objective with loss terms".into(),
        ));
    }
    let workspace = Workspace::new(gpu, x, objective).await?;
    let buffers = workspace.buffers(x);
    let mut probe = Probe { gpu, buffers, pass: gpu.resources.caught(|| objective.bind(buffers))? };
    let mut random = fastrand::Rng::with_seed(0);
    let mut elements: Vec<_> = [0, x.len() - 1]
        .into_iter()
        .chain(std::iter::repeat_with(|| random.u64(..x.len())))
        .take(SAMPLES)
        .collect();
    elements.sort_unstable();
    elements.dedup();

    let mut conclusive = false;
    for element in elements {
        let (mut value, mut claimed) = ([0.0f32], [0.0f32]);
        x.download_async(element, &mut value).await?;
        probe.terms().await?;
        buffers.gradient.download_async(element, &mut claimed).await?;
        let estimate = probe.derivative(element, value[0]).await;
        x.upload_async(element, &value).await?;

        let ((slope, uncertainty), claimed) = (estimate?, f64::from(claimed[0]));
        let allowed = TOLERANCE * slope.abs() + 3.0 * uncertainty;
        if !(..=allowed).contains(&(claimed - slope).abs()) {
            return Err(Error::Mismatch(format!(
                "the gradient of element {element} is {claimed:e}, but the loss changes by {slope:e} ± {uncertainty:.1e}"
            )));
        }
        conclusive |= allowed < 0.5 * slope.abs();
    }
    let inconclusive = || {
        Error::Setting("the loss changes too little at this vector to check the gradient; try another".into())
    };
    conclusive.then_some(()).ok_or_else(inconclusive)
}

/// Blocking form of [`check_gradient_async`].
#[cfg(not(target_family = "wasm"))]
pub fn check_gradient(gpu: &Gpu, x: &Vector, objective: &impl Objective) -> Result<()> {
    pollster::block_on(check_gradient_async(gpu, x, objective))
}

struct Probe<'a, F> {
    gpu: &'a Gpu,
    buffers: Buffers<'a>,
    pass: F,
}

impl<F: FnMut(&mut CommandEncoder)> Probe<'_, F> {
    async fn terms(&mut self) -> Result<Vec<f32>> {
        let terms = self.gpu.submit(|encoder| {
            (self.pass)(encoder);
            self.gpu.read_back(encoder, self.buffers.loss_terms.slice(..))
        })?;
        Ok(Dtype::F32.decode(&terms.wait_async().await?))
    }

    async fn terms_at(&mut self, element: u64, value: f32) -> Result<Vec<f32>> {
        self.buffers.x.upload_async(element, &[value]).await?;
        self.terms().await
    }

    /// The best estimate of the loss's slope, and its uncertainty. Differences are taken term by
    /// term, so the terms that an element does not touch add no rounding.
    async fn derivative(&mut self, element: u64, value: f32) -> Result<(f64, f64)> {
        let (mut best, mut coarser) = ((f64::NAN, f64::INFINITY), None);
        for nudge in NUDGES.map(|nudge| nudge * value.abs().max(1.0)) {
            let (high, low) = (value + nudge, value - nudge);
            let (above, below) = (self.terms_at(element, high).await?, self.terms_at(element, low).await?);
            let touched =
                || zip(&above, &below).filter(|(a, b)| a != b).map(|(a, b)| (f64::from(*a), f64::from(*b)));
            let width = f64::from(high) - f64::from(low);
            let slope = touched().map(|(a, b)| a - b).sum::<f64>() / width;
            // Where no term changes, the change may be below the rounding of any of them.
            let largest = above.iter().fold(0.0f32, |largest, term| largest.max(term.abs()));
            let size = touched().map(|(a, _)| a * a).reduce(|a, b| a + b).map_or(largest.into(), f64::sqrt);
            let uncertainty = coarser.map_or(f64::INFINITY, |coarser: f64| (slope - coarser).abs())
                + size * f64::from(f32::EPSILON) / width;
            if uncertainty < best.1 {
                best = (slope, uncertainty);
            }
            coarser = Some(slope);
        }
        Ok(best)
    }
}
