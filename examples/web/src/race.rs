//! Several methods going down one valley: one optimizer, with a tensor and a group for each.

use std::io::Cursor;
use std::iter::zip;

use fusestep::{AnyRule, Binding, Checkpoint, Config, Dtype, Gpu, Optimizer, ParamId, Params, Vector};
use wasm_bindgen::prelude::*;

use crate::Device;

/// The size of the shader's `Racer`, and of the position that starts it.
const RACER_BYTES: u64 = 16;
const POSITION_BYTES: u64 = 8;
const WORKGROUP_SIZE: u32 = 64;

#[wasm_bindgen]
pub struct Race {
    gpu: Gpu,
    optimizer: Optimizer<AnyRule>,
    ids: Vec<ParamId>,
    binding: Binding,
    racers: wgpu::Buffer,
    valley: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
}

fn only_buffer(vector: Vector) -> wgpu::Buffer {
    vector.pieces().next().expect("a race has a racer").buffer.clone()
}

/// The two numbers at the start of each racer's part of `buffer`.
fn pairs(buffer: &wgpu::Buffer) -> impl Iterator<Item = wgpu::BufferSlice<'_>> {
    (0..buffer.size()).step_by(RACER_BYTES as usize).map(|at| buffer.slice(at..at + POSITION_BYTES))
}

#[wasm_bindgen]
impl Race {
    /// Puts each of `methods` at (x, y).
    pub async fn start(device: &Device, methods: Vec<String>, x: f32, y: f32) -> Result<Race, JsError> {
        let (gpu, mut params) = (device.0.clone(), Params::new());
        let ids: Vec<_> = methods.iter().map(|name| params.add(name, 2, Dtype::F32)).collect();
        let rules = methods.iter().map(|name| name.parse()).collect::<Result<Vec<AnyRule>, _>>()?;
        let first = *rules.first().ok_or_else(|| JsError::new("a race needs a method"))?;
        let config =
            zip(rules, &ids).fold(Config::new(first), |config, (rule, &id)| config.group(rule, [id]));
        let optimizer = Optimizer::new_async(gpu.device(), config, &params).await?;

        let racers = gpu.vector_async(&[x, y, 0.0, 0.0].repeat(ids.len())).await?;
        let gradients = gpu.zeros_async(racers.len(), Dtype::F32).await?;
        let (racers, gradients) = (only_buffer(racers), only_buffer(gradients));
        let tensors = zip(&ids, zip(pairs(&racers), pairs(&gradients)));
        let binding = optimizer.bind(tensors.map(|(&id, (position, gradient))| (id, position, gradient)))?;

        let valley = gpu.device().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("valley"),
            layout: None,
            module: &gpu.device().create_shader_module(wgpu::include_wgsl!("../shaders/valley.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bind_group = gpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("valley"),
            layout: &valley.get_bind_group_layout(0),
            entries: &[(0, &racers), (1, &gradients)].map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            }),
        });
        Ok(Self { gpu, optimizer, ids, binding, racers, valley, bind_group })
    }

    /// Takes `steps` at these learning rates, one for each method. Returns every racer after
    /// every step, as x, y, loss and padding.
    pub async fn advance(&mut self, steps: u32, rates: Vec<f64>) -> Result<Vec<f32>, JsError> {
        for (group, rate) in zip(&mut self.optimizer.config_mut().groups, rates) {
            *group.rule.lr_mut() = rate;
        }
        let snapshots = self.gpu.clone().submit(|encoder| {
            // A checkpoint may have moved the racers since the last gradient.
            self.evaluate(encoder);
            let step = |_| {
                self.optimizer.step(encoder, &self.binding)?;
                self.evaluate(encoder);
                self.gpu.read_back(encoder, self.racers.slice(..))
            };
            (0..steps).map(step).collect::<Result<Vec<_>, _>>()
        })?;
        let mut trail = Vec::new();
        for snapshot in snapshots {
            trail.extend(snapshot.wait_async().await?.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
        Ok(trail)
    }

    /// The positions and every method's state, as a safetensors file.
    pub async fn save(&mut self) -> Result<Vec<u8>, JsError> {
        let mut bytes = Vec::new();
        self.checkpoint()?.write_async(Cursor::new(&mut bytes)).await?;
        Ok(bytes)
    }

    /// Goes back to what `save` gave, in any race of the same methods.
    pub async fn restore(&mut self, bytes: Vec<u8>) -> Result<(), JsError> {
        Ok(self.checkpoint()?.read_async(Cursor::new(bytes)).await?)
    }
}

impl Race {
    fn evaluate(&self, encoder: &mut wgpu::CommandEncoder) {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.valley);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups((self.ids.len() as u32).div_ceil(WORKGROUP_SIZE), 1, 1);
    }

    fn checkpoint(&mut self) -> fusestep::Result<Checkpoint<'_>> {
        let positions = zip(self.ids.iter().copied(), pairs(&self.racers));
        Ok(Checkpoint::new(self.optimizer.state_with_weights(self.gpu.queue(), positions)?))
    }
}
