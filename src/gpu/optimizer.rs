use wgpu::{BufferSlice, BufferUsages, CommandEncoder, ComputePass};

use super::device::Resources;
use super::dispatch::{Cached, begin_pass};
use super::engine::Engine;
use super::loss::check_alive;
use super::place::GpuPlace;
use super::segments::Segments;
use super::{Binding, Part, Readback, Tensor, layouts};
use crate::plan::Plan;
use crate::{Config, Error, ParamId, Params, Report, Result, Rule, State};

/// An optimizer on the caller's device, over the caller's buffers.
///
/// It needs no features and no more than `Limits::default()`. The [crate's guide](crate) has an
/// example.
pub struct Optimizer<R> {
    config: Config<R>,
    engine: Engine,
    /// By class.
    numbers: Vec<Cached>,
}

impl<R: Rule> Optimizer<R> {
    /// Allocates the state for `params` and checks the rule's WGSL.
    pub async fn new_async(
        device: &wgpu::Device,
        config: impl Into<Config<R>>,
        params: &Params,
    ) -> Result<Self> {
        let config = config.into();
        let engine = Engine::new(Resources::new(device)?, Plan::new(&config, params)?, &config).await?;
        Ok(Self { config, numbers: engine.classes.iter().map(|_| Cached::default()).collect(), engine })
    }

    blocking! {
        fn new = new_async(device: &wgpu::Device, config: impl Into<Config<R>>, params: &Params) -> Self;
    }

    /// The settings.
    pub fn config(&self) -> &Config<R> {
        &self.config
    }

    /// The settings, whose numbers may change between steps. Each recorded step keeps the numbers
    /// that it was recorded with.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        &mut self.config
    }

    /// Checks the tensors of a step, each an id, its weights and its gradient, and plans their
    /// dispatches. A tensor that is left out keeps its state and step count.
    ///
    /// The buffers need `BufferUsages::STORAGE`. Weights and gradients may share buffers, and
    /// gradients may share bytes.
    pub fn bind<'a>(
        &self,
        tensors: impl IntoIterator<Item = (ParamId, impl Into<Tensor<'a>>, impl Into<Tensor<'a>>)>,
    ) -> Result<Binding> {
        let tensors =
            tensors.into_iter().map(|(id, weights, gradient)| (id, (weights.into(), gradient.into())));
        Binding::new(&self.engine, Segments::new(&self.engine, &self.engine.plan.params.resolve(tensors)?)?)
    }

    /// Records one step. It never submits, polls or blocks; an encoder that is dropped changes
    /// nothing. Gradients are not written, and neither is any byte outside the weights. A kernel is
    /// compiled by the first step that needs it.
    pub fn step(&mut self, encoder: &mut CommandEncoder, tensors: &Binding) -> Result<()> {
        self.step_in_pass(&mut begin_pass(encoder), tensors)
    }

    /// Like [`step`](Self::step), but into a pass of yours, whose pipeline and bind groups 0 to 2 it
    /// replaces. A pass holds any number of steps, where Metal allows only some 2,000 passes.
    pub fn step_in_pass(&mut self, pass: &mut ComputePass<'_>, tensors: &Binding) -> Result<()> {
        let part = self.on(tensors)?;
        part.record(pass, &part.engine.unguarded, tensors.steps(part.engine, false)?);
        Ok(())
    }

    /// Checks the settings of a step that a [`Guard`](crate::Guard) is to record.
    pub fn on<'a>(&'a mut self, tensors: &'a Binding) -> Result<Part<'a>> {
        if tensors.owner != self.engine.serial {
            return Err(Error::Setting(
                "this binding was made by another optimizer; call `bind` on this one".into(),
            ));
        }
        check_alive(&self.engine.resources.device)?;
        let numbers = self.engine.plan.numbers(&self.config)?;
        let bind = |(class, _): &(usize, _)| {
            self.engine.bind_numbers(*class, &numbers, self.config.seed, &mut self.numbers[*class])
        };
        let numbers = tensors.prepares.iter().map(bind).collect::<Result<_>>()?;
        Ok(Part { engine: &self.engine, binding: tensors, numbers })
    }

    /// Records a copy of the report as it stands at this point of `encoder`.
    pub fn report(&self, encoder: &mut CommandEncoder) -> Result<Readback<Report>> {
        let header = self.engine.ledger.slice(..Engine::counters_offset(0));
        Readback::record(&self.engine.resources, encoder, header, |bytes| {
            bytemuck::pod_read_unaligned::<layouts::Ledger>(bytes).into()
        })
    }

    /// A tensor's moving average, in f32, to bind or copy. It is 0 until the tensor's first step.
    ///
    /// There is one slice unless the tensor's state is too large for one binding. Each starts on
    /// 256 bytes.
    pub fn average(&self, id: ParamId) -> Result<Vec<BufferSlice<'_>>> {
        self.engine.plan.require_average()?;
        let index = self.engine.plan.params.index(id)?;
        let (arena, placement) = self.engine.arena(index);
        Ok(arena.averages(placement, 0..self.engine.plan.params.list[index].len))
    }

    /// Access to the state, to read, write or put in a [`Checkpoint`](crate::Checkpoint). It
    /// submits to `queue`, and so sees only the steps that were submitted before.
    pub fn state<'a>(&'a mut self, queue: &'a wgpu::Queue) -> State<'a> {
        State::new(&mut self.config, &self.engine.plan, GpuPlace::new(&self.engine, queue, Vec::new()))
    }

    /// Access to the state together with these tensors' weights, whose buffers need `COPY_SRC`
    /// and `COPY_DST`.
    pub fn state_with_weights<'a, 'w: 'a>(
        &'a mut self,
        queue: &'a wgpu::Queue,
        weights: impl IntoIterator<Item = (ParamId, impl Into<Tensor<'w>>)>,
    ) -> Result<State<'a>> {
        let plan = &self.engine.plan;
        let weights = plan.params.resolve(weights.into_iter().map(|(id, weights)| (id, weights.into())))?;
        for (index, tensor) in &weights {
            let param = &plan.params.list[*index];
            tensor.check(param, "weights", param.weights, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        }
        Ok(State::new(&mut self.config, plan, GpuPlace::new(&self.engine, queue, weights)))
    }
}
