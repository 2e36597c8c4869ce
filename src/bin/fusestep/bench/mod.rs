//! `fusestep bench`.

mod copy;
pub mod overheads;
mod report;
mod timing;
mod workload;

use anyhow::{Result, ensure};
use fusestep::{Dtype, Gpu, Launch, StateFormat};
use itertools::{Itertools, iproduct};
use serde::Serialize;

use self::report::{Failure, Measured, Row};
pub use self::workload::{Figures, Workload};
use self::workload::{Layout, Model};
use crate::adapters::{self, Adapter};
use crate::{output, values};

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Device {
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

    /// Print one JSON object a line, each as its row finishes
    #[arg(long)]
    json: bool,

    /// Print the rows with their numbers, and run none
    #[arg(long)]
    list: bool,

    /// Run only the rows with these numbers
    #[arg(long, value_delimiter = ',', value_name = "NUMBER")]
    rows: Vec<usize>,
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
    let mut gpu = match &args.device[..] {
        [] => adapters::open_if_any(adapter)?,
        devices => devices.contains(&Device::Gpu).then(|| adapters::open(adapter)).transpose()?,
    };
    let on_cpu = args.device.is_empty() || args.device.contains(&Device::Cpu);
    let places: Vec<_> = (gpu.iter().map(|gpu| (Device::Gpu, Adapter::new(&gpu.device().adapter_info()))))
        .chain(on_cpu.then(|| (Device::Cpu, Adapter::cpu())))
        .collect();
    let mut rows: Vec<_> = iproduct!(&workloads, &places)
        .enumerate()
        .map(|(row, (workload, (device, adapter)))| Row {
            row,
            device: *device,
            adapter,
            workload,
            measured: None,
            failure: None,
        })
        .collect();
    let count = rows.len();
    ensure!(args.rows.iter().all(|row| *row < count), "`--rows` must be below {count}; `--list` shows them");
    rows.retain(|row| args.rows.is_empty() || args.rows.contains(&row.row));
    if args.list {
        let plain = |row: &Row<'_>| output::line(format_args!("{}: {}", row.row, row.describe()));
        return Ok(rows.iter().try_for_each(|row| if args.json { output::json(row) } else { plain(row) })?);
    }

    let (bar, mut copies) = (output::progress(rows.len()), copy::Copies::default());
    for row in &mut rows {
        bar.set_message(row.workload.label());
        match measure(row.workload, gpu.as_mut().filter(|_| row.device == Device::Gpu), &mut copies).await {
            Ok(measured) => row.measured = Some(measured),
            Err(error) => {
                bar.suspend(|| eprintln!("FAILED: {}: {error:#}", row.describe()));
                row.failure = Some(Failure::from(error));
            }
        }
        if args.json {
            bar.suspend(|| output::json(row))?;
        }
        bar.inc(1);
    }
    drop(bar);
    if !args.json {
        output::line(places.iter().map(|(_, place)| &place.adapter).join(" beside "))?;
        if gpu.as_ref().is_some_and(Gpu::is_software) {
            output::line(adapters::SOFTWARE_NOTE)?;
        }
        report::table(&rows)?;
    }
    let failed = rows.iter().filter(|row| row.failure.is_some()).count();
    ensure!(failed == 0, "{failed} of {} rows failed", rows.len());
    Ok(())
}

/// Times a step on `gpu`, or else on the CPU, and then a copy in the memory that it has given back.
async fn measure(
    workload: &Workload,
    mut gpu: Option<&mut Gpu>,
    copies: &mut copy::Copies,
) -> Result<Measured> {
    gpu.as_deref_mut().map(adapters::recover).transpose()?;
    let figures = workload.measure(gpu.as_deref()).await?;
    Ok(Measured { figures, yardstick: copies.measure(gpu.as_deref(), figures.resident_bytes)? })
}
