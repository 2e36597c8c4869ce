//! `fusestep bench`.

mod copy;
pub mod overheads;
mod timing;
mod workload;

use anyhow::{Result, ensure};
use fusestep::{Dtype, Gpu, Launch, StateFormat};
use itertools::iproduct;
use serde::Serialize;

pub use self::workload::{Figures, Workload};
use self::workload::{Layout, Model};
use crate::output::{self, cell};
use crate::{adapters, values};

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Device {
    Gpu,
    Cpu,
}

/// Flags that take a list take it with commas; every combination is run.
#[derive(clap::Args)]
pub struct Args {
    /// Where to run [default: gpu,cpu]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    device: Vec<Device>,

    /// The methods, by torch.optim's names, or `all`
    #[arg(long, value_delimiter = ',', default_value = "adamw")]
    method: Vec<String>,

    /// The parameters in all, such as 4096, 1e6 or 1G
    #[arg(long, value_delimiter = ',', default_value = "64M", value_parser = values::count)]
    size: Vec<u64>,

    /// Split the parameters into this many tensors
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = values::count)]
    tensors: Vec<u64>,

    /// Take the tensors' sizes from a real model
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, conflicts_with_all = ["size", "tensors"])]
    model: Vec<Model>,

    /// Whether a GPU's tensors share buffers or have their own
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, default_value = "packed")]
    layout: Vec<Layout>,

    /// The type of weights and gradients: f32, bf16 or f16
    #[arg(long, value_delimiter = ',', default_value = "f32", value_parser = values::dtype)]
    weights: Vec<Dtype>,

    /// The format of the state: full, compact or minimal
    #[arg(long, value_delimiter = ',', default_value = "full", value_parser = values::state)]
    state: Vec<StateFormat>,

    /// Clip by global norm
    #[arg(long)]
    clip: bool,

    /// Bind the GPU's tensors anew at every step, and time that too
    #[arg(long)]
    rebind: bool,

    /// The GPU's workgroup sizes to sweep [default: the library's; 256 with --units]
    #[arg(long, value_delimiter = ',', value_name = "SIZE")]
    workgroup: Vec<u32>,

    /// The units, of 4 or 8 elements, for each invocation [default: the library's; 1 with --workgroup]
    #[arg(long, value_delimiter = ',', value_name = "COUNT")]
    units: Vec<u32>,

    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    device: Device,
    adapter: String,
    software: bool,
    #[serde(flatten)]
    workload: &'a Workload,
    #[serde(flatten)]
    figures: Figures,
    copy_gb_per_s: f64,
}

impl Args {
    fn workloads(&self) -> Result<Vec<Workload>> {
        let mut methods = Vec::new();
        for name in &self.method {
            methods.extend(if name.eq_ignore_ascii_case("all") {
                values::Method::all()
            } else {
                vec![values::method(name)?]
            });
        }
        let mut shapes: Vec<_> = self.model.iter().map(|&model| (Some(model), model.sizes())).collect();
        for (&size, &tensors) in iproduct!(&self.size, &self.tensors).filter(|_| self.model.is_empty()) {
            ensure!(
                tensors <= size.min(500_000),
                "`--tensors` must be at most the size, {size}, and at most 500,000"
            );
            shapes.push((None, (0..tensors).map(|index| (size + index) / tensors).collect()));
        }
        let or = |given: &Vec<u32>, default| if given.is_empty() { vec![default] } else { given.clone() };
        let swept = !(self.workgroup.is_empty() && self.units.is_empty());
        let launches = iproduct!(or(&self.workgroup, 256), or(&self.units, 1))
            .map(|(workgroup_size, units)| swept.then_some(Launch { workgroup_size, units }));
        let workload =
            |((model, sizes), method, &weights, &state, &layout, launch): (&(_, Vec<u64>), _, _, _, _, _)| {
                Workload {
                    model: *model,
                    weights,
                    state,
                    layout,
                    clip: self.clip,
                    rebind: self.rebind,
                    launch,
                    ..Workload::new(method, sizes.clone())
                }
            };
        Ok(iproduct!(&shapes, methods, &self.weights, &self.state, &self.layout, launches)
            .map(workload)
            .collect())
    }
}

pub async fn run(args: &Args, adapter: Option<&str>) -> Result<()> {
    let workloads = args.workloads()?;
    let gpu = match &args.device[..] {
        [] => adapters::open_if_any(adapter)?,
        devices => devices.contains(&Device::Gpu).then(|| adapters::open(adapter)).transpose()?,
    };
    let on_cpu = args.device.is_empty() || args.device.contains(&Device::Cpu);
    // `None` stands for the CPU.
    let places: Vec<Option<&Gpu>> = gpu.iter().map(Some).chain(on_cpu.then_some(None)).collect();
    let name = |place: Option<&Gpu>| {
        place.map_or(format!("CPU, {} threads", rayon::current_num_threads()), |gpu| {
            adapters::describe(&gpu.device().adapter_info())
        })
    };

    let (bar, mut rows, mut copies) =
        (output::progress(workloads.len() * places.len()), Vec::new(), copy::Copies::default());
    for workload in &workloads {
        bar.set_message(workload.label());
        let mut measured = [None, None];
        for &place in &places {
            let figures = workload.measure(place).await?;
            let copy_gb_per_s = copies.bandwidth(place, figures.resident_bytes).await?;
            measured[usize::from(place.is_none())] = Some((figures, copy_gb_per_s));
            if args.json {
                let device = if place.is_some() { Device::Gpu } else { Device::Cpu };
                let line = Line {
                    device,
                    adapter: name(place),
                    software: place.is_some_and(Gpu::is_software),
                    workload,
                    figures,
                    copy_gb_per_s,
                };
                let json = serde_json::to_string(&line)?;
                bar.suspend(|| output::line(json))?;
            }
            bar.inc(1);
        }
        rows.push(row(workload, measured));
    }
    drop(bar);
    if args.json {
        return Ok(());
    }
    output::line(places.iter().map(|place| name(*place)).collect::<Vec<_>>().join(" beside "))?;
    if gpu.as_ref().is_some_and(Gpu::is_software) {
        output::line(adapters::SOFTWARE_NOTE)?;
    }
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
    Ok(output::table(&header, 1, rows)?)
}

/// `measured` is the figures and the copy bandwidth, on the GPU and on the CPU.
fn row(workload: &Workload, measured: [Option<(Figures, f64)>; 2]) -> Vec<String> {
    let [gpu, cpu] = measured.map(|measured| measured.map(|(figures, _)| figures));
    let bandwidth = |measured: Option<(Figures, f64)>| {
        [
            measured.map(|(figures, _)| figures.gb_per_s),
            measured.map(|(figures, copy)| 100.0 * figures.gb_per_s / copy),
        ]
    };
    let ([gpu_rate, gpu_share], [cpu_rate, cpu_share]) = (bandwidth(measured[0]), bandwidth(measured[1]));
    vec![
        workload.label(),
        workload.size.to_string(),
        cell(gpu.or(cpu).map(|figures| figures.bytes_per_param), 0),
        cell(gpu.map(|figures| figures.dispatches as f64), 0),
        cell(gpu.map(|figures| figures.ms), 3),
        cell(gpu.and_then(|figures| figures.kernel_ms), 3),
        cell(gpu_rate, 1),
        cell(gpu_share, 0),
        cell(cpu.map(|figures| figures.ms), 3),
        cell(cpu_rate, 1),
        cell(cpu_share, 0),
        cell(gpu.zip(cpu).map(|(gpu, cpu)| cpu.ms / gpu.ms), 2),
    ]
}
