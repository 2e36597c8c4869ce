//! Trains a digit classifier in a program that owns its device, buffers and gradient kernels.
//! Nothing is read back inside the loop.
//!
//! ```sh
//! cargo run --release --example embed
//! cargo run --release --example embed -- --checkpoint digits.safetensors --stop-after 200
//! cargo run --release --example embed -- --checkpoint digits.safetensors
//! ```

#[path = "common/digits.rs"]
mod digits;

use std::path::PathBuf;

use clap::Parser;
use digits::{CLASSES, PIXELS, Row, neuron};
use fusestep::wgpu::util::DeviceExt;
use fusestep::wgpu::{self, BufferUsages};
use fusestep::{AdamW, Checkpoint, Config, Dtype, Guard, GuardConfig, Optimizer, Params, schedule};

const HIDDEN: usize = 32;
const BATCH: usize = 64;
const STEPS: u64 = 600;

/// In the order of `embed.wgsl`.
const TENSORS: [(&str, usize); 4] =
    [("w1", HIDDEN * PIXELS), ("b1", HIDDEN), ("w2", CLASSES * HIDDEN), ("b2", CLASSES)];
const PARAMETERS: usize = (PIXELS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES;

#[derive(Parser)]
struct Args {
    /// Resume from this file if it exists, and save to it at the end
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Stop once this many of the 600 steps are done
    #[arg(long, default_value_t = STEPS)]
    stop_after: u64,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let (train, held_out) = digits::load();
    let model = Model::new(&device, &train);

    // Each tensor is a range of the model's two buffers.
    let (mut params, mut tensors, mut start) = (Params::new(), Vec::new(), 0);
    for (name, len) in TENSORS {
        let bytes = start..start + 4 * len as u64;
        start = bytes.end;
        tensors.push((
            params.add(name, len as u64, Dtype::F32),
            model.weights.slice(bytes.clone()),
            model.gradients.slice(bytes),
        ));
    }
    let ids: Vec<_> = params.ids().collect();
    let weights = || tensors.iter().map(|&(id, weights, _)| (id, weights));

    // The biases do not decay.
    let rule = AdamW { lr: 0.02, weight_decay: 0.05, ..Default::default() };
    let config = Config::new(rule).group(AdamW { weight_decay: 0.0, ..rule }, [ids[1], ids[3]]);
    let mut adam = Optimizer::new(&device, config, &params)?;
    let mut guard = Guard::new(&device, GuardConfig::clip_norm(1.0))?;
    let binding = adam.bind(tensors.iter().copied())?;

    if let Some(path) = args.checkpoint.as_ref().filter(|path| path.exists()) {
        Checkpoint::new(adam.state_with_weights(&queue, weights())?).guard(guard.state(&queue)).load(path)?;
    }
    let first = adam.state(&queue).next_step()?;
    if first > 0 {
        println!("Resumed at step {first}.");
    }

    for step in first..args.stop_after.min(STEPS) {
        let mut random = fastrand::Rng::with_seed(step);
        queue.write_buffer(
            &model.batch,
            0,
            bytemuck::bytes_of(&[(); BATCH].map(|()| random.u32(..train.len() as u32))),
        );
        let mut encoder = device.create_command_encoder(&Default::default());
        model.record_gradients(&mut encoder);
        adam.config_mut().lr_factor =
            schedule::warm_up(step, 50, |step| schedule::cosine(step, STEPS - 50, 0.0));
        guard.step(&mut encoder, [adam.on(&binding)?])?;
        queue.submit([encoder.finish()]);
    }

    let mut encoder = device.create_command_encoder(&Default::default());
    let report = adam.report(&mut encoder)?;
    queue.submit([encoder.finish()]);
    let report = report.wait()?;
    println!(
        "{} steps taken; the last gradient's norm was {:.3}.",
        report.steps_taken,
        report.gradient_norm.unwrap_or(0.0)
    );

    let mut state = adam.state_with_weights(&queue, weights())?;
    let trained = ids.iter().map(|&id| state.weights(id, ..)).collect::<fusestep::Result<Vec<_>>>()?;
    println!("Held-out accuracy {:.1}%", digits::accuracy(&held_out, |row| scores(&trained, row)));
    if let Some(path) = &args.checkpoint {
        Checkpoint::new(state).guard(guard.state(&queue)).save(path)?;
    }
    Ok(())
}

fn scores(tensors: &[Vec<f32>], row: &Row) -> [f32; CLASSES] {
    let hidden: [f32; HIDDEN] =
        std::array::from_fn(|h| neuron(&tensors[0][h * PIXELS..], &row[..PIXELS], tensors[1][h]).max(0.0));
    std::array::from_fn(|c| neuron(&tensors[2][c * HIDDEN..], &hidden, tensors[3][c]))
}

/// The host's side: plain wgpu, with no fusestep in it.
struct Model {
    weights: wgpu::Buffer,
    gradients: wgpu::Buffer,
    batch: wgpu::Buffer,
    /// Each with its number of workgroups.
    passes: [(wgpu::ComputePipeline, wgpu::BindGroup, u32); 2],
}

impl Model {
    fn new(device: &wgpu::Device, rows: &[Row]) -> Self {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = |values: &[f32]| {
            device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                label: None,
                contents: bytemuck::cast_slice(values),
                usage,
            })
        };
        let mut random = fastrand::Rng::with_seed(0);
        let buffers = [
            buffer(rows.as_flattened()),
            buffer(&[0.0; BATCH]),
            buffer(&[(); PARAMETERS].map(|()| (random.f32() - 0.5) * 0.3)),
            buffer(&[0.0; BATCH * (1 + 2 * HIDDEN + CLASSES)]),
            buffer(&[0.0; PARAMETERS]),
        ];
        let module = device.create_shader_module(wgpu::include_wgsl!("embed.wgsl"));
        let pass = |entry_point, bindings: &[u32], workgroups| {
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: Some(entry_point),
                compilation_options: Default::default(),
                cache: None,
            });
            let entries: Vec<_> = bindings
                .iter()
                .map(|&binding| wgpu::BindGroupEntry {
                    binding,
                    resource: buffers[binding as usize].as_entire_binding(),
                })
                .collect();
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &entries,
            });
            (pipeline, group, workgroups)
        };
        let passes =
            [pass("propagate", &[0, 1, 2, 3], 1), pass("gather", &[0, 3, 4], PARAMETERS.div_ceil(64) as u32)];
        let [_, batch, weights, _, gradients] = buffers;
        Self { weights, gradients, batch, passes }
    }

    fn record_gradients(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (pipeline, group, workgroups) in &self.passes {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(*workgroups, 1, 1);
        }
    }
}
