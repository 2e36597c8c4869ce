//! The bandwidth of a plain copy: the ceiling for a step, which moves each byte once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use fusestep::{Dtype, Gpu};
use rayon::prelude::*;
use serde::Serialize;

use super::timing::{self, Holds};
use crate::compute::Kernel;

/// The bytes that an invocation of the copying kernel moves.
const UNIT: u64 = 16;

#[derive(Clone, Copy, Serialize)]
pub struct Yardstick {
    /// Source and target together.
    pub copy_bytes: u64,
    /// Read plus written.
    pub copy_gb_per_s: f64,
}

/// Measurements so far, by whether they are the GPU's and by the bytes copied.
#[derive(Default)]
pub struct Copies(HashMap<(bool, u64), f64>);

impl Copies {
    /// Copies over at least `resident` bytes of memory, so that caches help no more than in the step.
    pub fn measure(&mut self, gpu: Option<&Gpu>, resident: u64) -> Result<Yardstick> {
        let bytes = resident.div_ceil(2).next_multiple_of(UNIT);
        let bandwidth = match self.0.entry((gpu.is_some(), bytes)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let mut random = fastrand::Rng::with_seed(0);
                let noise: Vec<f32> = std::iter::repeat_with(|| random.f32()).take(4099).collect();
                *new.insert(gpu.map_or_else(|| on_cpu(bytes, &noise), |gpu| on_gpu(gpu, bytes, &noise))?)
            }
        };
        Ok(Yardstick { copy_bytes: 2 * bytes, copy_gb_per_s: bandwidth })
    }
}

fn on_cpu(bytes: u64, noise: &[f32]) -> Result<f64> {
    let len = bytes as usize / 4;
    let mut source = noise.repeat(len.div_ceil(noise.len()));
    source.truncate(len);
    let mut target = source.clone();
    let share = len.div_ceil(rayon::current_num_threads()).max(1 << 17);
    let times = timing::on_cpu(|| {
        target
            .par_chunks_mut(share)
            .zip(source.par_chunks(share))
            .for_each(|(target, source)| target.copy_from_slice(source));
        std::hint::black_box(&mut target);
        Ok(())
    })?;
    Ok(times.gb_per_s(2.0 * bytes as f64))
}

/// The faster of the driver's copy and a copying kernel.
fn on_gpu(gpu: &Gpu, bytes: u64, noise: &[f32]) -> Result<f64> {
    let (source, target) = (gpu.zeros(bytes / 4, Dtype::F32)?, gpu.zeros(bytes / 4, Dtype::F32)?);
    source.fill_with(noise)?;
    let kernel = Kernel::new(gpu.device(), include_str!("../../../../shaders/copy.wgsl"));
    let pairs: Vec<_> =
        source.pieces().zip(target.pieces()).map(|(source, target)| [source.buffer, target.buffer]).collect();
    let groups: Vec<_> = pairs.iter().map(|pair| kernel.bind(pair)).collect();

    let by_driver = timing::on_gpu(gpu, |encoder, stopwatch| {
        // Only passes have timestamps. These write what the copies write, and so keep their order.
        kernel.dispatch(&mut stopwatch.pass(encoder, Holds::Start), &groups[0], 1);
        pairs.iter().for_each(|[source, target]| encoder.copy_buffer_to_buffer(source, 0, target, 0, None));
        kernel.dispatch(&mut stopwatch.pass(encoder, Holds::End), &groups[groups.len() - 1], 1);
        Ok(())
    })?;
    let by_kernel = timing::on_gpu(gpu, |encoder, stopwatch| {
        let mut pass = stopwatch.pass(encoder, Holds::Both);
        for (group, [source, _]) in groups.iter().zip(&pairs) {
            kernel.dispatch(&mut pass, group, source.size() / UNIT);
        }
        Ok(())
    })?;
    Ok(by_driver.gb_per_s(2.0 * bytes as f64).max(by_kernel.gb_per_s(2.0 * bytes as f64)))
}
