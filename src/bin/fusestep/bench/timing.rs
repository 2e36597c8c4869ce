//! Median times of warmed-up work.

use std::time::{Duration, Instant};

use anyhow::Result;
use fusestep::{Gpu, wgpu};

/// Samples are taken until both of these are reached, after a fifth as long of warming up.
const TIME: Duration = Duration::from_millis(200);
const SAMPLES: usize = 7;

pub struct Times {
    pub ms: f64,
    pub kernel_ms: Option<f64>,
}

impl Times {
    pub fn gb_per_s(&self, bytes: f64) -> f64 {
        bytes / 1e6 / self.kernel_ms.unwrap_or(self.ms)
    }
}

fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut run = |time, count| -> Result<Vec<f64>> {
        let (started, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < count || started.elapsed() < time {
            samples.push(sample()?);
        }
        Ok(samples)
    };
    run(TIME / 5, 1)?;
    let mut samples = run(TIME, SAMPLES)?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

pub fn wall_ms(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    median(|| {
        let started = Instant::now();
        work()?;
        Ok(started.elapsed().as_secs_f64() * 1e3)
    })
}

pub fn on_cpu(mut work: impl FnMut() -> fusestep::Result<()>) -> Result<Times> {
    Ok(Times { ms: wall_ms(|| Ok(work()?))?, kernel_ms: None })
}

/// Begins the passes that are timed. Each must dispatch: Metal stamps no empty pass.
#[derive(Clone, Copy)]
pub struct Stopwatch<'a>(Option<&'a wgpu::QuerySet>);

/// Which ends of the timed work lie in a pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Holds {
    Start,
    End,
    Both,
}

impl Stopwatch<'_> {
    pub fn pass(self, encoder: &mut wgpu::CommandEncoder, holds: Holds) -> wgpu::ComputePass<'_> {
        let timestamp_writes = self.0.map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: (holds != Holds::End).then_some(0),
            end_of_pass_write_index: (holds != Holds::Start).then_some(1),
        });
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes })
    }
}

/// Wall time and kernel time come from separate runs, so that the queries slow neither.
pub fn on_gpu(
    gpu: &Gpu,
    mut record: impl FnMut(&mut wgpu::CommandEncoder, Stopwatch<'_>) -> fusestep::Result<()>,
) -> Result<Times> {
    let device = gpu.device();
    let ms = wall_ms(|| {
        gpu.submit(|encoder| record(encoder, Stopwatch(None)))?;
        Ok(gpu.wait()?)
    })?;
    if !device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        return Ok(Times { ms, kernel_ms: None });
    }

    let query_set = device.create_query_set(&wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Timestamp,
        count: 2,
    });
    let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
    let resolved = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 16,
        usage,
        mapped_at_creation: false,
    });
    let kernel_ms = median(|| {
        let ticks = gpu.submit(|encoder| {
            record(encoder, Stopwatch(Some(&query_set)))?;
            encoder.resolve_query_set(&query_set, 0..2, &resolved, 0);
            gpu.read_back(encoder, resolved.slice(..))
        })?;
        let [start, end]: [u64; 2] = bytemuck::pod_read_unaligned(&ticks.wait()?);
        Ok(end.saturating_sub(start) as f64 * f64::from(gpu.queue().get_timestamp_period()) / 1e6)
    })?;
    // Some drivers leave their timestamps at 0.
    Ok(Times { ms, kernel_ms: (kernel_ms > 0.0).then_some(kernel_ms) })
}
