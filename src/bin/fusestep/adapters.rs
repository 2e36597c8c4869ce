//! Listing and choosing adapters.

use anyhow::{Context, Result};
use fusestep::{Error, Gpu, wgpu};

use crate::output;

pub const SOFTWARE_NOTE: &str =
    "This adapter is software: it runs on the CPU, and its times say little about a GPU's.";

pub fn describe(info: &wgpu::AdapterInfo) -> String {
    format!("{} ({:?})", info.name, info.backend)
}

fn all() -> fusestep::Result<Vec<wgpu::Adapter>> {
    Some(Gpu::adapters()?)
        .filter(|adapters| !adapters.is_empty())
        .ok_or_else(|| Error::NoAdapter("was found".into()))
}

pub fn list() -> Result<()> {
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
