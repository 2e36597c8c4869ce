//! The bandwidth of a plain copy: the ceiling for a step, which moves each byte once.

use std::collections::HashMap;

use anyhow::Result;
use fusestep::{Dtype, Gpu, wgpu};
use rayon::prelude::*;

use super::timing;

/// Beyond this, a copy is far out of any cache and gets no faster.
const MAX_BYTES: u64 = 2 << 30;

/// Measurements so far, by whether they are the GPU's and by the bytes copied.
#[derive(Default)]
pub struct Copies(HashMap<(bool, u64), f64>);

impl Copies {
    /// GB/s, read plus written, over about as much memory as `resident` bytes, so that caches
    /// help the copy as they help the step.
    pub async fn bandwidth(&mut self, gpu: Option<&Gpu>, resident: u64) -> Result<f64> {
        let key = (gpu.is_some(), (1 << resident.max(32).ilog2() >> 1).min(MAX_BYTES));
        if let Some(known) = self.0.get(&key) {
            return Ok(*known);
        }
        let mut random = fastrand::Rng::with_seed(0);
        let noise: Vec<f32> =
            std::iter::repeat_with(|| random.f32()).take((key.1 as usize / 4).min(1 << 20)).collect();
        let bandwidth = match gpu {
            Some(gpu) => on_gpu(gpu, key.1, &noise).await?,
            None => on_cpu(key.1, &noise)?,
        };
        self.0.insert(key, bandwidth);
        Ok(bandwidth)
    }
}

fn on_cpu(bytes: u64, noise: &[f32]) -> Result<f64> {
    let source = noise.repeat(bytes as usize / 4 / noise.len());
    let mut target = source.clone();
    let share = source.len().div_ceil(rayon::current_num_threads()).max(1 << 17);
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
async fn on_gpu(gpu: &Gpu, bytes: u64, noise: &[f32]) -> Result<f64> {
    let (device, len) = (gpu.device(), bytes / 4);
    let (source, target) = (gpu.zeros_async(len, Dtype::F32).await?, gpu.zeros_async(len, Dtype::F32).await?);
    for start in (0..len).step_by(noise.len()) {
        source.upload_async(start, noise).await?;
    }
    let pairs: Vec<_> =
        source.pieces().zip(target.pieces()).map(|(source, target)| (source.buffer, target.buffer)).collect();
    let by_driver = timing::on_gpu(gpu, |encoder| {
        pairs.iter().for_each(|(source, target)| encoder.copy_buffer_to_buffer(source, 0, target, 0, None));
        Ok(())
    })?;

    let module = device.create_shader_module(wgpu::include_wgsl!("../../../../shaders/copy.wgsl"));
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let bind = |&(source, target): &(&wgpu::Buffer, &wgpu::Buffer)| {
        let entries = [(0, source), (1, target)]
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() });
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        (group, source.size().div_ceil(16 * 256) as u32)
    };
    let groups: Vec<_> = pairs.iter().map(bind).collect();
    let by_kernel = timing::on_gpu(gpu, |encoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        for (group, workgroups) in &groups {
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups((*workgroups).min(1 << 15), workgroups.div_ceil(1 << 15), 1);
        }
        Ok(())
    })?;
    Ok(by_driver.gb_per_s(2.0 * bytes as f64).max(by_kernel.gb_per_s(2.0 * bytes as f64)))
}
