//! Listing and choosing adapters.

use anyhow::{Context, Result};
use fusestep::{Error, Gpu, wgpu};
use serde::Serialize;

use crate::output;

pub const SOFTWARE_NOTE: &str =
    "This adapter is software: it runs on the CPU, and its times say little about a GPU's.";

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line, in the order of the adapters' numbers
    #[arg(long)]
    json: bool,
}

/// Where work runs, as JSON names it.
#[derive(Serialize)]
pub struct Adapter {
    pub adapter: String,
    backend: Option<&'static str>,
    software: bool,
    /// Whether it has memory of its own.
    discrete: bool,
}

impl Adapter {
    pub fn new(info: &wgpu::AdapterInfo) -> Self {
        Self {
            adapter: describe(info),
            backend: Some(info.backend.to_str()),
            software: info.device_type == wgpu::DeviceType::Cpu,
            discrete: info.device_type == wgpu::DeviceType::DiscreteGpu,
        }
    }

    pub fn cpu() -> Self {
        let adapter = format!("CPU, {} threads", rayon::current_num_threads());
        Self { adapter, backend: None, software: false, discrete: false }
    }
}

pub fn describe(info: &wgpu::AdapterInfo) -> String {
    format!("{} ({:?})", info.name, info.backend)
}

fn all() -> fusestep::Result<Vec<wgpu::Adapter>> {
    Some(Gpu::adapters()?)
        .filter(|adapters| !adapters.is_empty())
        .ok_or_else(|| Error::NoAdapter("was found".into()))
}

pub fn list(args: &Args) -> Result<()> {
    if args.json {
        return Ok(all()?.iter().try_for_each(|adapter| output::json(&Adapter::new(&adapter.get_info())))?);
    }
    let row = |(number, adapter): (usize, &wgpu::Adapter)| {
        let info = adapter.get_info();
        let kind = if info.device_type == wgpu::DeviceType::Cpu {
            "software".to_owned()
        } else {
            format!("{:?}", info.device_type)
        };
        let (driver, binding) = (
            format!("{} {}", info.driver, info.driver_info),
            adapter.limits().max_storage_buffer_binding_size >> 20,
        );
        vec![
            number.to_string(),
            info.name,
            format!("{:?}", info.backend),
            kind,
            driver.trim().to_owned(),
            binding.to_string(),
        ]
    };
    Ok(output::table(
        &["number", "name", "back end", "kind", "driver", "binding MiB"],
        5,
        all()?.iter().enumerate().map(row).collect(),
    )?)
}

/// Opens the adapter that `choice` names, or else the fastest.
pub fn open(choice: Option<&str>) -> Result<Gpu> {
    let Some(choice) = choice.map(str::trim) else { return Ok(Gpu::new()?) };
    let adapters = all()?;
    let by_number = choice.parse().ok().and_then(|number: usize| adapters.get(number));
    let by_name = || {
        adapters
            .iter()
            .find(|adapter| describe(&adapter.get_info()).to_lowercase().contains(&choice.to_lowercase()))
    };
    // Longer numbers are model names, such as 4090.
    let adapter =
        by_number.or_else(|| by_name().filter(|_| choice.len() > 2 || choice.parse::<usize>().is_err()));
    let adapter =
        adapter.with_context(|| format!("no adapter matches `{choice}`; `fusestep adapters` lists them"))?;
    Ok(Gpu::open(adapter, adapter.limits())?)
}

/// Opens another device on `gpu`'s adapter, with `limits`.
pub fn reopen(gpu: &Gpu, limits: wgpu::Limits) -> Result<Gpu> {
    let info = gpu.device().adapter_info();
    let adapter = all()?.into_iter().find(|adapter| adapter.get_info() == info);
    Ok(Gpu::open(&adapter.with_context(|| format!("{} has gone", describe(&info)))?, limits)?)
}

/// Replaces a device that is lost, so that one failure does not take the rest with it.
pub fn recover(gpu: &mut Gpu) -> Result<()> {
    if gpu.wait().is_err() {
        *gpu = reopen(gpu, gpu.device().limits())?;
    }
    Ok(())
}

/// Like [`open`], but on a machine with no adapter it says so and carries on.
pub fn open_if_any(choice: Option<&str>) -> Result<Option<Gpu>> {
    match open(choice) {
        Err(error) if choice.is_none() && matches!(error.downcast_ref(), Some(Error::NoAdapter(_))) => {
            eprintln!("Running on the CPU alone: {error}.");
            Ok(None)
        }
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lost_device_is_replaced() {
        let mut gpu = super::open(None).unwrap();
        gpu.device().destroy();
        super::recover(&mut gpu).unwrap();
        assert_eq!(gpu.vector(&[1.0f32]).unwrap().to_vec::<f32>().unwrap(), [1.0]);
    }
}
