//! The results of `fusestep bench`, as JSON and as a table.

use serde::Serialize;

use super::copy::Yardstick;
use super::{Device, Figures, Workload};
use crate::adapters::Adapter;
use crate::output::{self, cell};

#[derive(Clone, Copy, Serialize)]
pub struct Measured {
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub yardstick: Yardstick,
}

#[derive(Serialize)]
pub struct Failure {
    pub failure: String,
    out_of_memory: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let out_of_memory = matches!(error.downcast_ref(), Some(fusestep::Error::OutOfMemory { .. }));
        Self { failure: format!("{error:#}"), out_of_memory }
    }
}

/// One workload in one place. Until it has run, it has neither figures nor a failure.
#[derive(Serialize)]
pub struct Row<'a> {
    pub row: usize,
    pub device: Device,
    #[serde(flatten)]
    pub adapter: &'a Adapter,
    #[serde(flatten)]
    pub workload: &'a Workload,
    #[serde(flatten)]
    pub measured: Option<Measured>,
    #[serde(flatten)]
    pub failure: Option<Failure>,
}

impl Row<'_> {
    pub fn describe(&self) -> String {
        format!("{}, {} parameters, on {}", self.workload.label(), self.workload.size, self.adapter.adapter)
    }
}

/// Prints a line for each workload, with its places side by side.
pub fn table(rows: &[Row<'_>]) -> std::io::Result<()> {
    let header = [
        "step",
        "parameters",
        "bytes",
        "dispatches",
        "GPU ms",
        "kernel ms",
        "GB/s",
        "% of copy",
        "CPU ms",
        "GB/s",
        "% of copy",
        "speed-up",
    ];
    output::table(&header, 1, rows.chunk_by(|a, b| std::ptr::eq(a.workload, b.workload)).map(line).collect())
}

fn line(rows: &[Row<'_>]) -> Vec<String> {
    let places = [Device::Gpu, Device::Cpu].map(|device| rows.iter().find(|row| row.device == device));
    let [gpu, cpu] = places.map(|row| Some(row?.measured?.figures));
    let [on_gpu, on_cpu] = places.map(|row| {
        let (measured, failed) =
            (row.and_then(|row| row.measured), row.is_some_and(|row| row.failure.is_some()));
        let share = |Measured { figures, yardstick }| 100.0 * figures.gb_per_s / yardstick.copy_gb_per_s;
        [
            if failed { "failed".to_owned() } else { cell(measured.map(|measured| measured.figures.ms), 3) },
            cell(measured.map(|measured| measured.figures.gb_per_s), 1),
            cell(measured.map(share), 0),
        ]
    });
    let ([gpu_ms, gpu_rate, gpu_share], [cpu_ms, cpu_rate, cpu_share]) = (on_gpu, on_cpu);
    vec![
        rows[0].workload.label(),
        rows[0].workload.size.to_string(),
        cell(gpu.or(cpu).map(|figures| figures.bytes_per_param), 0),
        cell(gpu.map(|figures| figures.dispatches as f64), 0),
        gpu_ms,
        cell(gpu.and_then(|figures| figures.kernel_ms), 3),
        gpu_rate,
        gpu_share,
        cpu_ms,
        cpu_rate,
        cpu_share,
        cell(gpu.zip(cpu).map(|(gpu, cpu)| cpu.ms / gpu.ms), 2),
    ]
}
