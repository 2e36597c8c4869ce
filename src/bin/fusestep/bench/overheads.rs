//! `fusestep overheads`: what is not a step, each beside the plainest way to do the same.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use fusestep::conformance::{Packing, Place, Rig};
use fusestep::minimize::{Buffers, Objective};
use fusestep::wgpu::{self, BufferUsages, MapMode};
use fusestep::{AdamW, Dtype, Gpu, Minimize, Optimizer, Params, Vector};
use serde::Serialize;

use super::timing::wall_ms;
use crate::output::{self, cell};
use crate::{adapters, values};

#[derive(clap::Args)]
pub struct Args {
    /// The f32 parameters to transfer and checkpoint, up to 64M
    #[arg(long, default_value = "20000003", value_parser = values::count)]
    size: u64,

    /// Where to write the temporary checkpoint
    #[arg(long, default_value = ".")]
    folder: PathBuf,

    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line {
    what: String,
    ms: f64,
    plain_ms: Option<f64>,
}

fn line(what: impl Into<String>, ms: f64, plain_ms: impl Into<Option<f64>>) -> Line {
    Line { what: what.into(), ms, plain_ms: plain_ms.into() }
}

pub async fn run(args: &Args, adapter: Option<&str>) -> Result<()> {
    let gpu = adapters::open(adapter)?;
    ensure!(
        args.size <= 64 << 20,
        "`--size` must be at most 64M, since a plain copy needs one buffer for it all"
    );
    let bar = output::progress(6);
    let mut lines = vec![first_step(&gpu)?];
    let mut add = |more: [Line; 2]| {
        lines.extend(more);
        bar.inc(1);
    };
    add(binding(&gpu)?);
    add(transfers(&gpu, args.size)?);
    add(checkpoints("GPU", Place::Gpu(&gpu), args).await?);
    add(checkpoints("CPU", Place::Cpu, args).await?);
    add([minimize(&gpu, 10_007, 1000)?, minimize(&gpu, args.size / 16, 100)?]);
    drop(bar);

    if args.json {
        return lines.iter().try_for_each(|line| Ok(output::json(line)?));
    }
    output::line(adapters::describe(&gpu.device().adapter_info()))?;
    if gpu.is_software() {
        output::line(adapters::SOFTWARE_NOTE)?;
    }
    let row = |Line { what, ms, plain_ms }| {
        vec![what, cell(Some(ms), 2), cell(plain_ms, 2), cell(plain_ms.map(|plain| 100.0 * plain / ms), 0)]
    };
    Ok(output::table(
        &["what", "ms", "plain ms", "% of plain speed"],
        1,
        lines.into_iter().map(row).collect(),
    )?)
}

/// Once only, since a second time would find the driver's caches warm.
fn first_step(gpu: &Gpu) -> Result<Line> {
    let (x, g) = (gpu.zeros(1_000_003, Dtype::F32)?, gpu.zeros(1_000_003, Dtype::F32)?);
    let started = Instant::now();
    gpu.optimizer(AdamW::default(), &x, &g)?.step()?;
    gpu.wait()?;
    Ok(line("Create an optimizer and take its first step", started.elapsed().as_secs_f64() * 1e3, None))
}

fn binding(gpu: &Gpu) -> Result<[Line; 2]> {
    const BYTES: u64 = 4 * 4096;
    let buffer = |size| {
        gpu.device().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage: BufferUsages::STORAGE,
            mapped_at_creation: false,
        })
    };
    let mut params = Params::new();
    let ids: Vec<_> = (0..1000).map(|index| params.add(index.to_string(), BYTES / 4, Dtype::F32)).collect();
    let adam = Optimizer::new(gpu.device(), AdamW::default(), &params)?;
    let pools = [(); 2].map(|()| buffer(1000 * BYTES));
    let own: Vec<_> = ids.iter().map(|_| [(); 2].map(|()| buffer(BYTES))).collect();
    let packed = (0..)
        .map(|index| pools.each_ref().map(|pool| pool.slice(index * BYTES..(index + 1) * BYTES)))
        .take(1000)
        .collect();
    let separate = own.iter().map(|pair| pair.each_ref().map(|buffer| buffer.slice(..))).collect();
    let time = |slices: Vec<[wgpu::BufferSlice<'_>; 2]>| {
        wall_ms(|| {
            adam.bind(ids.iter().zip(&slices).map(|(&id, &[weights, gradient])| (id, weights, gradient)))?;
            // An empty submit lets wgpu free the binding's tables.
            Ok(gpu.submit(|_| Ok(()))?)
        })
    };
    Ok([
        line("Bind 1,000 tensors, packed", time(packed)?, None),
        line("Bind 1,000 tensors, separate", time(separate)?, None),
    ])
}

/// The plain way maps one staging buffer of the whole size, made beforehand.
fn transfers(gpu: &Gpu, len: u64) -> Result<[Line; 2]> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut values: Vec<f32> = (0..len).map(|_| random.f32()).collect();
    let vector = gpu.vector(&values)?;
    let buffer = |usage| {
        gpu.device().create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * len,
            usage,
            mapped_at_creation: false,
        })
    };
    let usages = [
        BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        BufferUsages::MAP_READ | BufferUsages::COPY_DST,
    ];
    // Within a submit, a refusal of so much mappable memory is an error and not a panic.
    let [resident, writer, reader] = gpu.submit(|_| Ok(usages.map(buffer)))?;
    let copy = |from: &wgpu::Buffer, to: &wgpu::Buffer| {
        gpu.submit(|encoder| {
            encoder.copy_buffer_to_buffer(from, 0, to, 0, None);
            Ok(())
        })
    };

    let upload = wall_ms(|| Ok(vector.upload(0, &values)?))?;
    let plain_upload = wall_ms(|| {
        writer.map_async(MapMode::Write, .., drop);
        gpu.wait()?;
        writer.get_mapped_range_mut(..)?.copy_from_slice(bytemuck::cast_slice(&values));
        writer.unmap();
        copy(&writer, &resident)?;
        Ok(gpu.wait()?)
    })?;
    let download = wall_ms(|| Ok(vector.download(0, &mut values)?))?;
    let plain_download = wall_ms(|| {
        copy(&resident, &reader)?;
        reader.map_async(MapMode::Read, .., drop);
        gpu.wait()?;
        bytemuck::cast_slice_mut(&mut values).copy_from_slice(&reader.get_mapped_range(..)?);
        reader.unmap();
        Ok(())
    })?;
    let megabytes = 4 * len / 1_000_000;
    Ok([
        line(format!("Upload {megabytes} MB"), upload, plain_upload),
        line(format!("Download {megabytes} MB"), download, plain_download),
    ])
}

/// The plain way writes and syncs, or reads, as many bytes of host memory.
async fn checkpoints(name: &str, place: Place<'_>, args: &Args) -> Result<[Line; 2]> {
    let params = Params::vector(args.size);
    let mut rig = Rig::new(place, AdamW::default().into(), &params, None, Packing::Separate).await?;
    for id in params.ids() {
        rig.set_gradient(id, &[0.1, -0.7, 0.3]).await?;
    }
    rig.step()?;
    let folder = tempfile::tempdir_in(&args.folder)?;
    let path = folder.path().join("checkpoint");
    let save = wall_ms(|| Ok(rig.checkpoint()?.save(&path)?))?;
    let load = wall_ms(|| Ok(rig.checkpoint()?.load(&path)?))?;
    let mut bytes = std::fs::read(&path)?;
    let plain_save = wall_ms(|| {
        let mut file = File::create(&path)?;
        file.write_all(&bytes)?;
        Ok(file.sync_all()?)
    })?;
    let plain_load = wall_ms(|| Ok(File::open(&path)?.read_exact(&mut bytes)?))?;
    let megabytes = bytes.len() / 1_000_000;
    Ok([
        line(format!("Save {megabytes} MB from the {name}"), save, plain_save),
        line(format!("Load {megabytes} MB to the {name}"), load, plain_load),
    ])
}

/// Σ x²/2, whose gradient is a copy of x: the cheapest objective, so the loop's own cost shows most.
struct Bowl;

fn copy_vector(encoder: &mut wgpu::CommandEncoder, from: &Vector, to: &Vector) {
    from.pieces()
        .zip(to.pieces())
        .for_each(|(from, to)| encoder.copy_buffer_to_buffer(from.buffer, 0, to.buffer, 0, None));
}

impl Objective for Bowl {
    fn loss_terms(&self, _: u64) -> u32 {
        0
    }

    fn bind(&self, buffers: Buffers<'_>) -> fusestep::Result<impl FnMut(&mut wgpu::CommandEncoder)> {
        Ok(move |encoder: &mut wgpu::CommandEncoder| copy_vector(encoder, buffers.x, buffers.gradient))
    }
}

/// Both sides are timed from their first step to their last, so neither includes compiling.
fn minimize(gpu: &Gpu, len: u64, steps: u64) -> Result<Line> {
    let (x, gradient) = (gpu.zeros(len.max(1), Dtype::F32)?, gpu.zeros(len.max(1), Dtype::F32)?);
    x.fill(1.0)?;
    let (mut started, mut times) = (Instant::now(), Vec::new());
    let run = Minimize::new(AdamW::default()).steps(6 * steps).callback(|progress| {
        if progress.steps % steps == 0 {
            times.push(std::mem::replace(&mut started, Instant::now()).elapsed().as_secs_f64() * 1e3);
        }
        std::ops::ControlFlow::Continue(())
    });
    ensure!(run.run(gpu, &x, &Bowl)?.progress.steps == 6 * steps, "the run stopped early");
    times.drain(..2);
    times.sort_by(f64::total_cmp);

    let mut params = Params::new();
    let id = params.add("x", x.len(), Dtype::F32);
    let mut adam = Optimizer::new(gpu.device(), AdamW::default(), &params)?;
    let binding = adam.bind([(id, &x, &gradient)])?;
    let bare = wall_ms(|| {
        for _ in 0..steps / 10 {
            gpu.submit(|encoder| {
                (0..10).try_for_each(|_| {
                    copy_vector(encoder, &x, &gradient);
                    adam.step(encoder, &binding)
                })
            })?;
        }
        Ok(gpu.wait()?)
    })?;
    Ok(line(format!("Minimize {} parameters for {steps} steps", x.len()), times[times.len() / 2], bare))
}
