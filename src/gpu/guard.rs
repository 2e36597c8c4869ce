use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferSlice, CommandEncoder, ComputePass, ComputePipeline};

use super::device::{Access, Resources};
use super::dispatch::begin_pass;
use super::norm::Norm;
use super::part::{self, Part};
use super::scale::Scale;
use super::source::{self, HARDWARE_NORM};
use super::{Readback, layouts};
use crate::checkpoint::GuardState;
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
    resources: Resources,
    scale: Scale,
    layout: BindGroupLayout,
    gather: ComputePipeline,
    decide: ComputePipeline,
    /// The serials of the last bindings that were found not to overlap.
    apart: Vec<u64>,
}

impl Guard {
    /// Makes a guard for optimizers on `device`.
    pub fn new(device: &wgpu::Device, config: GuardConfig) -> Result<Self> {
        let resources = Resources::new(device)?;
        let scale = Scale::new(&resources, config)?;
        resources.clone().caught(|| {
            let layout = resources.layout([(0, Access::Write), (1, Access::Read)]);
            let single = resources.layout([(0, Access::Read)]);
            let module = resources.module(
                "fusestep guard",
                &source::guard(resources.workgroup_size(HARDWARE_NORM.workgroup_size)),
            );
            Ok(Self {
                gather: resources.pipeline(&module, "gather", &[&layout, &single]),
                decide: resources.pipeline(&module, "decide", &[&layout]),
                apart: Vec::new(),
                resources,
                scale,
                layout,
            })
        })
    }

    /// The settings.
    pub fn config(&self) -> &GuardConfig {
        self.scale.config()
    }

    /// The settings, which may change between steps.
    pub fn config_mut(&mut self) -> &mut GuardConfig {
        self.scale.config_mut()
    }

    /// One f32: what to multiply the loss by for the next step. Bind it as a uniform or as
    /// read-only storage, or copy it.
    ///
    /// A change of [`GuardConfig::loss_scale`] moves it to another buffer, so ask and bind again then.
    /// Until you do, a step is refused, since your loss may have had the old scale.
    pub fn loss_scale(&self) -> BufferSlice<'_> {
        self.scale.show(&self.resources)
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
        self.record_step(pass, if self.config().measures() { &parts } else { &[] }, None, &parts)
    }

    /// Records a step of shards of a model whose gradients, wherever they lie, measure `total`.
    pub fn step_measured<'a>(
        &mut self,
        encoder: &mut CommandEncoder,
        total: Measurement,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<usize> {
        total.validate()?;
        let parts = self.checked(parts)?;
        self.record_step(&mut begin_pass(encoder), &[], Some(total), &parts)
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
        parts.iter().for_each(Part::note_measured);
        let buffer = &self.scale.current().buffer;
        let (start, size) =
            (std::mem::offset_of!(layouts::Guard, total) as u64, size_of::<layouts::Partial>() as u64);
        let parse = |bytes: &[u8]| bytemuck::pod_read_unaligned::<layouts::Partial>(bytes).into();
        let total = Readback::record(&self.resources, encoder, buffer.slice(start..start + size), parse);
        encoder.clear_buffer(buffer, start, Some(size));
        total
    }

    /// The guard's part of a [`Checkpoint`](crate::Checkpoint).
    pub fn state<'a>(&'a mut self, queue: &'a wgpu::Queue) -> GuardState<'a> {
        self.scale.state(&self.resources, queue)
    }

    fn checked<'a>(&mut self, parts: impl IntoIterator<Item = Part<'a>>) -> Result<Vec<Part<'a>>> {
        let parts: Vec<_> = parts.into_iter().collect();
        if parts.iter().any(|part| part.engine.resources.device != self.resources.device) {
            return Err(Error::Setting(
                "this guard is on another device than the optimizer; make it on the same one".into(),
            ));
        }
        let serials = || parts.iter().map(|part| part.binding.serial);
        if parts.len() > 1 && !serials().eq(self.apart.iter().copied()) {
            part::check_apart(&parts)?;
            self.apart = serials().collect();
        }
        Ok(parts)
    }

    fn settings(&mut self, given: Option<Measurement>) -> Result<BindGroup> {
        self.scale.settle(&self.resources)?;
        let numbers = layouts::Settings::new(self.config(), given);
        let current = self.scale.current_mut();
        current.settings.get(&self.resources, bytemuck::bytes_of(&numbers), |settings: &Buffer| {
            self.resources.bind_group(&self.layout, [(0, current.buffer.slice(..)), (1, settings.slice(..))])
        })
    }

    fn record_step(
        &mut self,
        pass: &mut ComputePass<'_>,
        measured: &[Part<'_>],
        given: Option<Measurement>,
        parts: &[Part<'_>],
    ) -> Result<usize> {
        let (norms, settings, clamps) =
            (norms(measured)?, self.settings(given)?, self.config().max_value.is_some());
        let steps =
            parts.iter().map(|part| part.binding.steps(part.engine, clamps)).collect::<Result<Vec<_>>>()?;
        let norm_dispatches = self.record_norms(pass, &norms, &settings);
        measured.iter().for_each(Part::note_measured);
        pass.set_pipeline(&self.decide);
        pass.set_bind_group(0, &settings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        let (verdict, has_norm) = (&self.scale.current().verdict, given.is_some() || !measured.is_empty());
        parts.iter().zip(steps).for_each(|(part, steps)| part.record_step(pass, verdict, steps, has_norm));
        Ok(norm_dispatches + 1 + parts.iter().map(|part| part.binding.dispatches()).sum::<usize>())
    }

    fn record_norms(&self, pass: &mut ComputePass<'_>, norms: &[&Norm], settings: &BindGroup) -> usize {
        let mut count = 0;
        for Norm { dispatches, partials, .. } in norms.iter().filter(|norm| !norm.dispatches.is_empty()) {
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
