use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::guard::{Guarded, Part};
use super::memory::Aligned;
use super::place::CpuPlace;
use super::task::Task;
use super::tensors::{Gradient, Weights};
use super::{norm, threads};
use crate::formats::Layout;
use crate::formats::noise::Noise;
use crate::guard::Verdict;
use crate::plan::{Numbers, Plan};
use crate::step::{Counters, Step};
use crate::{Config, Element, Error, Measurement, ParamId, Params, Report, Result, Rule, State};

/// The elements that a thread takes at a time, in a small step and in a large one.
const SHORT_TASK: usize = 16 * 1024;
const LONG_TASK: usize = 256 * 1024;

/// An optimizer over slices in host memory. The [module](super) has an example.
pub struct Optimizer<R> {
    config: Config<R>,
    plan: Plan,
    memory: Memory,
}

pub(super) struct Memory {
    pub tensors: Vec<Tensor>,
    pub report: Report,
}

pub(super) struct Tensor {
    pub counters: Counters,
    pub planes: Vec<Aligned>,
    pub average: Aligned,
}

impl<R: Rule> Optimizer<R> {
    /// Allocates the state for `params`.
    pub fn new(config: impl Into<Config<R>>, params: &Params) -> Result<Self> {
        let config = config.into();
        let plan = Plan::new(&config, params)?;
        let tensor = |(index, param): (usize, &crate::params::Param)| {
            let planes = plan
                .class(index)
                .layout
                .planes
                .iter()
                .map(|plane| Aligned::zeroed(param.len * plane.size() as u64));
            let average = Aligned::zeroed(if plan.averaged { param.len * 4 } else { 0 })?;
            Some(Tensor { counters: Counters::default(), planes: planes.collect::<Option<_>>()?, average })
        };
        let needed = plan.footprint().state;
        let tensors = crate::error::host_has_room(needed)
            .then(|| params.list.iter().enumerate().map(tensor).collect())
            .flatten();
        let tensors = tensors.ok_or_else(|| Error::OutOfMemory {
            needed,
            advice: config.memory_advice(params, crate::error::host_has_room),
        })?;
        Ok(Self { config, plan, memory: Memory { tensors, report: Report::default() } })
    }

    /// The settings.
    pub fn config(&self) -> &Config<R> {
        &self.config
    }

    /// The settings, whose numbers may change between steps.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        &mut self.config
    }

    /// Steps the tensors given: each an id, its weights and its gradient. A tensor that is left
    /// out keeps its state and step count.
    pub fn step<'w, 'g>(
        &mut self,
        tensors: impl IntoIterator<Item = (ParamId, Weights<'w>, Gradient<'g>)>,
    ) -> Result<()> {
        self.on(tensors)?.step_unguarded();
        Ok(())
    }

    /// Steps an optimizer that has one tensor, such as that of [`Params::vector`].
    pub fn step_vector(&mut self, weights: &mut [impl Element], gradient: &[impl Element]) -> Result<()> {
        self.step([(self.plan.params.only()?, weights.into(), gradient.into())])
    }

    /// Checks the tensors of a step that a [`Guard`](super::Guard) is to take.
    pub fn on<'a, 'w: 'a, 'g: 'a>(
        &'a mut self,
        tensors: impl IntoIterator<Item = (ParamId, Weights<'w>, Gradient<'g>)>,
    ) -> Result<Part<'a>> {
        let numbers = self.plan.numbers(&self.config)?;
        let given = self
            .plan
            .params
            .resolve(tensors.into_iter().map(|(id, weights, gradient)| (id, (weights, gradient))))?;
        for (index, (weights, gradient)) in &given {
            let param = &self.plan.params.list[*index];
            param.check_dtype("weights", param.weights, weights.dtype)?;
            param.check_dtype("gradients", param.gradient, gradient.dtype)?;
            param.check_lengths(weights.len(), gradient.len())?;
        }
        Ok(Part::new(Pending { optimizer: self, numbers, given }))
    }

    /// What the optimizer has done so far.
    pub fn report(&self) -> Report {
        self.memory.report
    }

    /// A tensor's moving average, which is 0 until its first step.
    pub fn average(&self, id: ParamId) -> Result<&[f32]> {
        self.plan.require_average()?;
        Ok(bytemuck::cast_slice(&self.memory.tensors[self.plan.params.index(id)?].average))
    }

    /// Access to the state, to read, write or put in a [`Checkpoint`](crate::Checkpoint).
    pub fn state(&mut self) -> State<'_> {
        State::new(
            &mut self.config,
            &self.plan,
            CpuPlace { plan: &self.plan, memory: &mut self.memory, weights: Vec::new() },
        )
    }

    /// Access to the state together with these tensors' weights.
    pub fn state_with_weights<'a, 'w: 'a>(
        &'a mut self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
    ) -> Result<State<'a>> {
        let weights = self.plan.params.resolve(weights)?;
        for (index, given) in &weights {
            let param = &self.plan.params.list[*index];
            param.check_dtype("weights", param.weights, given.dtype)?;
            param.check_len("weights", given.len())?;
        }
        Ok(State::new(
            &mut self.config,
            &self.plan,
            CpuPlace { plan: &self.plan, memory: &mut self.memory, weights },
        ))
    }
}

struct Pending<'a, R> {
    optimizer: &'a mut Optimizer<R>,
    numbers: Vec<Numbers>,
    /// Sorted by tensor.
    given: Vec<(usize, (Weights<'a>, Gradient<'a>))>,
}

impl<R: Rule> Guarded for Pending<'_, R> {
    fn measure(&self) -> Measurement {
        norm::measure(self.given.iter().map(|(_, (_, gradient))| *gradient))
    }

    fn step(&mut self, verdict: &Verdict) {
        let Optimizer { config, plan, memory: Memory { tensors, report } } = &mut *self.optimizer;
        if self.given.is_empty() || !verdict.tally(report, plan.params.leads()) {
            return;
        }
        let elements = self.given.iter().map(|(_, (weights, _))| weights.len() as usize).sum();
        let task_len = if elements < 64 * LONG_TASK { SHORT_TASK } else { LONG_TASK };
        let (config, plan, numbers) = (&*config, &*plan, &self.numbers);
        let mut tensors = tensors.iter_mut().enumerate();
        let whole_tasks = self.given.iter_mut().filter_map(|(index, (weights, gradient))| {
            let (_, tensor) = tensors.find(|(other, _)| other == index)?;
            let (param, class, group) =
                (&plan.params.list[*index], plan.class(*index), plan.group_of[*index]);
            let rule = config.rule_of(group);
            let step = Step::prepare(rule, class, &numbers[group], verdict, &mut tensor.counters);
            let mut stored = tensor.planes.iter_mut();
            Some(Task {
                kernel: rule,
                layout: &class.layout,
                step,
                noise: Noise::new(config.seed, param.key, tensor.counters.steps, param.offset),
                weights: weights.bytes,
                gradient: gradient.bytes,
                planes: [(); Layout::MAX_PLANES].map(|()| stored.next().map_or(&mut [][..], |plane| plane)),
                average: bytemuck::try_cast_slice_mut(&mut tensor.average).unwrap_or_default(),
            })
        });
        let tasks = whole_tasks.flat_map(|mut whole| std::iter::from_fn(move || whole.split_off(task_len)));
        let (refused, clamped) = (AtomicU64::new(0), AtomicU64::new(0));
        threads::for_each(tasks, elements, |task| {
            let counts = task.run();
            if counts != (0, 0) {
                refused.fetch_add(counts.0, Relaxed);
                clamped.fetch_add(counts.1, Relaxed);
            }
        });
        report.non_finite = report.non_finite.wrapping_add(refused.into_inner());
        report.clamped = report.clamped.wrapping_add(clamped.into_inner());
    }
}
