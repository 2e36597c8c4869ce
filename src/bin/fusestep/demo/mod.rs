//! `fusestep` with no arguments: every method on one large, badly conditioned problem.

mod springs;
mod trial;

use anyhow::{Result, ensure};
use fusestep::{Dtype, Gpu, StateFormat, wgpu};

use self::springs::{PERIOD, Springs};
use self::trial::{STEPS, Trial};
use crate::adapters;
use crate::bench::Workload;
use crate::output::{self, cell};
use crate::values::Method;

/// Large enough to leave the device's caches, and small enough for all methods in under a minute.
fn size(gpu: Option<&Gpu>) -> u64 {
    let about = gpu.map_or(1 << 22, |gpu| {
        let wanted = match gpu.device().adapter_info().device_type {
            wgpu::DeviceType::DiscreteGpu => 1 << 24,
            wgpu::DeviceType::Cpu => 1 << 19,
            _ => 1 << 22,
        };
        (gpu.device().limits().max_storage_buffer_binding_size / 8).min(wanted)
    });
    // Whole periods, and whole words of bf16.
    about.next_multiple_of(2 * PERIOD as u64)
}

/// Each method in f32, and AdamW as bf16 compact too.
fn workloads(size: u64) -> Vec<Workload> {
    let mut workloads = Vec::new();
    for method in Method::all() {
        let full = || Workload::new(method, vec![size]);
        workloads.push(full());
        if method.name == "AdamW" {
            workloads.push(Workload { weights: Dtype::Bf16, state: StateFormat::Compact, ..full() });
        }
    }
    workloads
}

pub async fn run(adapter: Option<&str>) -> Result<()> {
    let gpu = adapters::open_if_any(adapter)?;
    let (gpu, springs) = (gpu.as_ref(), Springs::new());
    let (size, place) =
        (size(gpu), gpu.map_or("the CPU".to_owned(), |gpu| adapters::describe(&gpu.device().adapter_info())));
    output::line(format_args!(
        "Relaxing a ring of {size} beads on springs of very unequal stiffness, in {STEPS} steps, on {place}."
    ))?;
    if gpu.is_some_and(Gpu::is_software) {
        output::line(adapters::SOFTWARE_NOTE)?;
    }

    let workloads = workloads(size);
    let (bar, mut rows, mut failed) = (output::progress(workloads.len()), Vec::new(), Vec::new());
    for workload in workloads {
        bar.set_message(workload.label());
        let mut trial = Trial::tuned(&springs, workload.rule)?;
        let verdict = trial.run(gpu, size as usize, workload.state)?;
        failed.extend((!verdict.passed).then(|| workload.label()));
        let on_gpu = if gpu.is_some() { Some(workload.measure(gpu).await?) } else { None };
        let on_cpu = workload.measure(None).await?;
        rows.push(vec![
            workload.label(),
            format!("{:.3}", trial.rule.lr_mut()),
            format!("{:.2e}", verdict.loss / springs.mean_loss(&springs.start)),
            format!("{:.1e}", verdict.error),
            cell(Some(on_cpu.bytes_per_param), 0),
            cell(on_gpu.map(|figures| figures.ms), 3),
            cell(Some(on_cpu.ms), 3),
            cell(Some(on_gpu.unwrap_or(on_cpu).gb_per_s), 1),
            cell(on_gpu.map(|figures| on_cpu.ms / figures.ms), 2),
        ]);
        bar.inc(1);
    }
    drop(bar);
    let header = ["method", "lr", "loss left", "error", "bytes", "GPU ms", "CPU ms", "GB/s", "speed-up"];
    output::table(&header, 1, rows)?;
    output::line(
        "Nine weights in ten are within `error` of the f64 reference, over the mean distance travelled.",
    )?;
    output::line("Bytes are moved for each parameter, and times are for one step.")?;
    ensure!(failed.is_empty(), "these methods strayed from the reference: {}", failed.join(", "));
    Ok(())
}
