use std::sync::atomic::Ordering::Relaxed;

use wgpu::{BufferSlice, BufferUsages, CommandEncoder, ComputePass};

use super::device::Resources;
use super::dispatch::{Cached, begin_pass};
use super::engine::Engine;
use super::layouts::Action;
use super::loss::check_alive;
use super::place::GpuPlace;
use super::segments::Segments;
use super::{Binding, Part, Readback, Tensor, layouts};
use crate::plan::{Checked, Plan};
use crate::{Config, Error, ParamId, Params, Report, Result, Rule, State};

/// An optimizer on the caller's device, over the caller's buffers.
///
/// It needs no features and no more than `Limits::default()`. The [crate's guide](crate) has an
/// example.
pub struct Optimizer<R> {
    config: Checked<R>,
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
        Ok(Self {
            config: Checked::new(config),
            numbers: engine.classes.iter().map(|_| Cached::default()).collect(),
            engine,
        })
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
        self.config.edit()
    }

    /// Checks the tensors of a step, each an id, its weights and its gradient, and plans their
    /// dispatches. A tensor that is left out keeps its state and step count; so does one whose gradient
    /// is `None`, but its moving average follows its weights.
    ///
    /// The buffers need `BufferUsages::STORAGE`. Weights and gradients may share buffers, and
    /// gradients may share bytes.
    pub fn bind<'a>(
        &self,
        tensors: impl IntoIterator<Item = (ParamId, impl Into<Tensor<'a>>, impl Into<Tensor<'a>>)>,
    ) -> Result<Binding> {
        Binding::new(&self.engine, Segments::new(&self.engine, "weights", tensors)?)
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
        part.record_step(pass, &part.engine.unguarded, tensors.steps(part.engine, false)?, false);
        Ok(())
    }

    /// Checks the settings of a step that a [`Guard`](crate::Guard) is to record.
    pub fn on<'a>(&'a mut self, tensors: &'a Binding) -> Result<Part<'a>> {
        let part = self.part(tensors, Action::Step)?;
        let (plan, marks) = (&part.engine.plan, part.engine.marks.lock());
        for tensor in tensors.tensors().take_while(|_| plan.averaged) {
            plan.check_not_swapped(tensor, marks.get(tensor).swapped)?;
        }
        Ok(part)
    }

    fn part<'a>(&'a mut self, tensors: &'a Binding, action: Action) -> Result<Part<'a>> {
        self.check_own(tensors)?;
        let (engine, config) = (&self.engine, self.config.check(&self.engine.plan)?);
        let groups = tensors.prepares.iter().flat_map(|prepare| prepare.groups.iter().copied());
        let numbers = engine.plan.step_numbers(config, groups)?;
        let bound = tensors.prepares.iter().map(|prepare| {
            engine.bind_numbers(prepare, &numbers, config.seed, action, &mut self.numbers[prepare.class])
        });
        Ok(Part { engine, binding: tensors, numbers: bound.collect::<Result<_>>()? })
    }

    fn check_own(&self, tensors: &Binding) -> Result<()> {
        if tensors.owner != self.engine.serial {
            return Err(Error::Setting(
                "this binding was made by another optimizer; call `bind` on this one".into(),
            ));
        }
        check_alive(&self.engine.resources.device)
    }

    /// Records that the moving average takes the place of these tensors' weights, to evaluate or
    /// export it. A tensor whose average has not started keeps its weights. The others cannot step or
    /// be saved until [`swap_out_average`](Self::swap_out_average).
    ///
    /// The first swap allocates 2 bytes for each 16-bit weight of the optimizer, to keep it in.
    pub fn swap_in_average(&mut self, encoder: &mut CommandEncoder, tensors: &Binding) -> Result<()> {
        self.swap(encoder, tensors, Action::SwapIn)
    }

    /// Records that [`swap_in_average`](Self::swap_in_average) is undone, to the bit.
    pub fn swap_out_average(&mut self, encoder: &mut CommandEncoder, tensors: &Binding) -> Result<()> {
        self.swap(encoder, tensors, Action::SwapOut)
    }

    fn swap(&mut self, encoder: &mut CommandEncoder, tensors: &Binding, action: Action) -> Result<()> {
        self.engine.plan.require_average()?;
        let part = self.part(tensors, action)?;
        let swaps = tensors.swaps(part.engine)?;
        part.record(&mut begin_pass(encoder), action, &part.engine.unguarded, swaps);
        Ok(())
    }

    /// Records a copy of the L2 norm of each tensor's gradient in the last step, unscaled and before
    /// clipping, in the order of [`Params::ids`]. It is `None` for a tensor that had no gradient, and
    /// infinite for one whose gradient was not finite.
    ///
    /// A guard must have measured that step, of `tensors`. The gradients are not read again.
    pub fn gradient_norms(
        &self,
        encoder: &mut CommandEncoder,
        tensors: &Binding,
    ) -> Result<Readback<Vec<Option<f64>>>> {
        self.check_own(tensors)?;
        if self.engine.with_norms.load(Relaxed) != tensors.serial {
            return Err(crate::guard::unmeasured());
        }
        tensors.norm(&self.engine)?.by_tensor(&self.engine, encoder)
    }

    /// Records a copy of the report as it stands at this point of `encoder`.
    pub fn report(&self, encoder: &mut CommandEncoder) -> Result<Readback<Report>> {
        let header = self.engine.ledger.slice(..Engine::counters_offset(0));
        Readback::record(&self.engine.resources, encoder, header, |bytes| {
            bytemuck::pod_read_unaligned::<layouts::Ledger>(bytes).into()
        })
    }

    /// A tensor's moving average, in f32, to bind or copy, once a step of it has been recorded.
    ///
    /// There is one slice unless the tensor's state is too large for one binding. Each starts on
    /// 256 bytes.
    pub fn average(&self, id: ParamId) -> Result<Vec<BufferSlice<'_>>> {
        let index = self.engine.plan.params.index(id)?;
        let mark = self.engine.marks.lock().get(index);
        self.engine.plan.check_average(index, mark.started, mark.swapped)?;
        let (arena, placement) = self.engine.arena(index);
        Ok(arena.averages(placement, 0..self.engine.plan.params.list[index].len))
    }

    /// Access to the state, to read, write or put in a [`Checkpoint`](crate::Checkpoint). It
    /// submits to `queue`, and so sees only the steps that were submitted before.
    pub fn state<'a>(&'a mut self, queue: &'a wgpu::Queue) -> State<'a> {
        State::new(self.config.edit(), &self.engine.plan, GpuPlace::new(&self.engine, queue, Vec::new()))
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
        Ok(State::new(self.config.edit(), plan, GpuPlace::new(&self.engine, queue, weights)))
    }
}
