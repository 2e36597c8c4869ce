use wgpu::{
    BindGroup, BindGroupLayout, Buffer, BufferSlice, BufferUsages, CommandEncoder, ComputePass,
    ComputePipeline,
};

use super::binding::Norm;
use super::device::{Access, Resources};
use super::dispatch::{Cached, Dispatch, begin_pass};
use super::engine::Engine;
use super::source::{self, HARDWARE_NORM};
use super::transfer::Transfer;
use super::{Binding, Readback, layouts};
use crate::checkpoint::{GuardState, ScalerPlace};
use crate::guard::Scaler;
use crate::state::Task;
use crate::{Error, GuardConfig, Measurement, Result};

/// Clips, unscales and skips for any number of GPU optimizers, as one and with no read-back.
///
/// ```
/// # use fusestep::{Adam, Gpu, Guard, GuardConfig, Optimizer, Params, Sgd};
/// # let gpu = Gpu::new()?;
/// # let (device, queue, params) = (gpu.device(), gpu.queue(), Params::vector(1));
/// # let id = params.id("x").unwrap();
/// # let mut adam = Optimizer::new(device, Adam::default(), &params)?;
/// # let mut sgd = Optimizer::new(device, Sgd::default(), &params)?;
/// # let body = adam.bind([(id, &gpu.vector(&[0.0f32])?, &gpu.vector(&[3.0f32])?)])?;
/// # let head = sgd.bind([(id, &gpu.vector(&[0.0f32])?, &gpu.vector(&[4.0f32])?)])?;
/// # let mut encoder = device.create_command_encoder(&Default::default());
/// let mut guard = Guard::new(device, GuardConfig::clip_norm(1.0))?;
/// guard.step(&mut encoder, [adam.on(&body)?, sgd.on(&head)?])?;
///
/// let report = adam.report(&mut encoder)?;
/// queue.submit([encoder.finish()]);
/// assert!((report.wait()?.gradient_norm.unwrap() - 5.0).abs() < 1e-5);
/// # Ok::<(), fusestep::Error>(())
/// ```
pub struct Guard {
    config: GuardConfig,
    resources: Resources,
    buffer: Buffer,
    layout: BindGroupLayout,
    /// `buffer`, as the optimizers read it.
    verdict: BindGroup,
    gather: ComputePipeline,
    decide: ComputePipeline,
    settings: Cached,
}

/// An optimizer with the tensors of one step, from [`Optimizer::on`](crate::Optimizer::on).
#[must_use = "nothing is recorded until a guard takes it"]
pub struct Part<'a> {
    pub(super) engine: &'a Engine,
    pub(super) binding: &'a Binding,
    /// One for each of the binding's `prepares`.
    pub(super) numbers: Vec<BindGroup>,
}

impl Part<'_> {
    pub(super) fn record(&self, pass: &mut ComputePass<'_>, verdict: &BindGroup, steps: &[Dispatch]) {
        for ((_, prepare), numbers) in self.binding.prepares.iter().zip(&self.numbers) {
            pass.set_bind_group(1, numbers, &[]);
            pass.set_bind_group(2, verdict, &[]);
            prepare.record(pass);
        }
        steps.iter().for_each(|step| step.record(pass));
    }
}

impl Guard {
    /// Makes a guard for optimizers on `device`.
    pub fn new(device: &wgpu::Device, config: GuardConfig) -> Result<Self> {
        config.validate()?;
        let resources = Resources::new(device)?;
        resources.clone().caught(|| {
            let usage = BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            let buffer = resources.table(
                "fusestep guard",
                bytemuck::bytes_of(&layouts::Guard::from(Scaler::new(&config))),
                usage,
            )?;
            let layout = resources.layout([(0, Access::Write), (1, Access::Read)]);
            let single = resources.layout([(0, Access::Read)]);
            let module = resources.module(
                "fusestep guard",
                &source::guard(resources.workgroup_size(HARDWARE_NORM.workgroup_size)),
            );
            Ok(Self {
                config,
                verdict: resources.bind_group(&single, [(0, buffer.slice(..))]),
                gather: resources.pipeline(&module, "gather", &[&layout, &single]),
                decide: resources.pipeline(&module, "decide", &[&layout]),
                settings: Cached::default(),
                resources,
                buffer,
                layout,
            })
        })
    }

    /// The settings.
    pub fn config(&self) -> &GuardConfig {
        &self.config
    }

    /// The settings, which may change between steps.
    pub fn config_mut(&mut self) -> &mut GuardConfig {
        &mut self.config
    }

    /// One f32: what to multiply the loss by for the next step. Bind it as a uniform or as
    /// read-only storage, or copy it.
    pub fn loss_scale(&self) -> BufferSlice<'_> {
        self.buffer.slice(..4)
    }

    /// Records a step of all `parts`, which the GPU skips whole if it measures a non-finite
    /// gradient in any. Like [`Optimizer::step`](crate::Optimizer::step), it only records.
    /// Returns the number of dispatches.
    pub fn step<'a>(
        &mut self,
        encoder: &mut CommandEncoder,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<usize> {
        self.step_in_pass(&mut begin_pass(encoder), parts)
    }

    /// Like [`step`](Self::step), but into a pass of yours, as
    /// [`Optimizer::step_in_pass`](crate::Optimizer::step_in_pass) is.
    pub fn step_in_pass<'a>(
        &mut self,
        pass: &mut ComputePass<'_>,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<usize> {
        let parts = self.checked(parts)?;
        self.record_step(pass, if self.config.measures() { &parts } else { &[] }, None, &parts)
    }

    /// Records a step of shards of a model whose gradients, wherever they lie, measure `total`.
    pub fn step_measured<'a>(
        &mut self,
        encoder: &mut CommandEncoder,
        total: Measurement,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<usize> {
        total.validate()?;
        self.record_step(&mut begin_pass(encoder), &[], Some(total), &self.checked(parts)?)
    }

    /// Records a measurement of these parts' gradients, for [`step_measured`](Self::step_measured).
    pub fn measure<'a>(
        &mut self,
        encoder: &mut CommandEncoder,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<Readback<Measurement>> {
        let parts = self.checked(parts)?;
        let (norms, settings) = (norms(&parts)?, self.settings(None)?);
        self.record_norms(&mut begin_pass(encoder), &norms, &settings);
        let (start, size) =
            (std::mem::offset_of!(layouts::Guard, total) as u64, size_of::<layouts::Partial>() as u64);
        let parse = |bytes: &[u8]| bytemuck::pod_read_unaligned::<layouts::Partial>(bytes).into();
        let total = Readback::record(&self.resources, encoder, self.buffer.slice(start..start + size), parse);
        encoder.clear_buffer(&self.buffer, start, Some(size));
        total
    }

    /// The guard's part of a [`Checkpoint`](crate::Checkpoint).
    pub fn state<'a>(&'a mut self, queue: &'a wgpu::Queue) -> GuardState<'a> {
        GuardState::new(
            &mut self.config,
            GpuScaler { buffer: &self.buffer, transfer: Transfer::new(&self.resources, queue) },
        )
    }

    fn checked<'a>(&self, parts: impl IntoIterator<Item = Part<'a>>) -> Result<Vec<Part<'a>>> {
        let foreign = || {
            Error::Setting(
                "this guard is on another device than the optimizer; make it on the same one".into(),
            )
        };
        parts
            .into_iter()
            .map(|part| {
                if part.engine.resources.device == self.resources.device { Ok(part) } else { Err(foreign()) }
            })
            .collect()
    }

    fn settings(&mut self, given: Option<Measurement>) -> Result<BindGroup> {
        self.config.validate()?;
        let bind = |settings: &Buffer| {
            self.resources.bind_group(&self.layout, [(0, self.buffer.slice(..)), (1, settings.slice(..))])
        };
        self.settings.get(
            &self.resources,
            bytemuck::bytes_of(&layouts::Settings::new(&self.config, given)),
            bind,
        )
    }

    fn record_step(
        &mut self,
        pass: &mut ComputePass<'_>,
        measured: &[Part<'_>],
        given: Option<Measurement>,
        parts: &[Part<'_>],
    ) -> Result<usize> {
        let (norms, settings) = (norms(measured)?, self.settings(given)?);
        let steps =
            parts.iter().map(|part| part.binding.steps(part.engine, true)).collect::<Result<Vec<_>>>()?;
        let norm_dispatches = self.record_norms(pass, &norms, &settings);
        pass.set_pipeline(&self.decide);
        pass.set_bind_group(0, &settings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        parts.iter().zip(steps).for_each(|(part, steps)| part.record(pass, &self.verdict, steps));
        Ok(norm_dispatches + 1 + parts.iter().map(|part| part.binding.dispatches()).sum::<usize>())
    }

    fn record_norms(&self, pass: &mut ComputePass<'_>, norms: &[&Norm], settings: &BindGroup) -> usize {
        let mut count = 0;
        for Norm { dispatches, partials } in norms {
            let Some(partials) = partials else { continue };
            dispatches.iter().for_each(|dispatch| dispatch.record(pass));
            pass.set_pipeline(&self.gather);
            pass.set_bind_group(0, settings, &[]);
            pass.set_bind_group(1, partials, &[]);
            pass.dispatch_workgroups(1, 1, 1);
            count += dispatches.len() + 1;
        }
        count
    }
}

fn norms<'a>(parts: &[Part<'a>]) -> Result<Vec<&'a Norm>> {
    parts.iter().map(|part| part.binding.norm(part.engine)).collect()
}

struct GpuScaler<'a> {
    buffer: &'a Buffer,
    transfer: Transfer<'a>,
}

impl ScalerPlace for GpuScaler<'_> {
    fn read(&mut self) -> Task<'_, Scaler> {
        Box::pin(async {
            let mut guard = layouts::Guard::default();
            self.transfer.read([self.buffer.slice(..)], 0, bytemuck::bytes_of_mut(&mut guard)).await?;
            Ok(Scaler { loss_scale: guard.loss_scale, clean_steps: guard.clean_steps })
        })
    }

    fn write(&mut self, scaler: Scaler) -> Task<'_, ()> {
        Box::pin(async move {
            self.transfer
                .write([self.buffer.slice(..)], bytemuck::bytes_of(&layouts::Guard::from(scaler)))
                .await?;
            self.transfer.finish().await
        })
    }
}
