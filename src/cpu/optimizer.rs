use std::iter::zip;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::guard::{Guarded, Part};
use super::kernel::Kernel;
use super::memory::Memory;
use super::place::CpuPlace;
use super::task::Task;
use super::tensors::{Gradient, Weights};
use super::{norm, threads};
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

impl<R: Rule> Optimizer<R> {
    /// Allocates the state for `params`.
    pub fn new(config: impl Into<Config<R>>, params: &Params) -> Result<Self> {
        let config = config.into();
        let plan = Plan::new(&config, params)?;
        let needed = plan.footprint().state;
        let memory = crate::error::host_has_room(needed).then(|| Memory::new(&plan)).flatten();
        let memory = memory.ok_or_else(|| Error::OutOfMemory {
            needed,
            advice: config.memory_advice(params, crate::error::host_has_room),
        })?;
        Ok(Self { config, plan, memory })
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
        Ok(self.memory.average(self.plan.params.index(id)?))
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
        if self.given.is_empty()
            || !verdict.tally(&mut self.optimizer.memory.report, self.optimizer.plan.params.leads())
        {
            return;
        }
        let (steps, step_of) = self.prepare(verdict);
        let Optimizer { config, plan, memory } = &mut *self.optimizer;
        let elements = self.given.iter().map(|(_, (weights, _))| weights.len() as usize).sum();
        let task_len = if elements < 64 * LONG_TASK { SHORT_TASK } else { LONG_TASK };
        let tensors = memory.tensors(step_of.iter().map(|(tensor, _)| *tensor));
        let tasks = zip(zip(&mut self.given, &step_of), tensors).flat_map(|((given, (_, step)), tensor)| {
            let (index, (weights, gradient)) = given;
            let (param, kernel) =
                (&plan.params.list[*index], config.rule_of(plan.group_of[*index]) as &dyn Kernel);
            let mut whole = Task {
                layout: &plan.class(*index).layout,
                step: &steps[*step],
                noise: Noise::new(config.seed, param.key, tensor.counters.steps, param.offset),
                weights: weights.bytes,
                gradient: gradient.bytes,
                planes: tensor.planes,
                average: tensor.average,
            };
            std::iter::from_fn(move || Some((kernel, whole.split_off(task_len)?)))
        });
        let refused = AtomicU64::new(0);
        threads::for_each(tasks, elements, |(kernel, task)| {
            let count = task.in_whole_lanes(|task, len| kernel.run(task, len));
            if count != 0 {
                refused.fetch_add(count, Relaxed);
            }
        });
        memory.report.non_finite = memory.report.non_finite.wrapping_add(refused.into_inner());
    }
}

impl<R: Rule> Pending<'_, R> {
    /// Counts the step. Gives the distinct numbers, and each tensor with its place among them: like
    /// tensors that follow each other share theirs, which take logarithms to work out.
    fn prepare(&mut self, verdict: &Verdict) -> (Vec<Step>, Vec<(usize, usize)>) {
        let Optimizer { config, plan, memory } = &mut *self.optimizer;
        let (mut steps, mut last) = (Vec::new(), (None, Counters::default()));
        let place = |&(tensor, _): &(usize, _)| {
            let (group, counters) = (plan.group_of[tensor], &mut memory.counters[tensor]);
            let inputs = Some((group, plan.class_of[tensor], *counters));
            if last.0 != inputs {
                steps.push(Step::prepare(
                    config.rule_of(group),
                    plan.class(tensor),
                    &self.numbers[group],
                    verdict,
                    counters,
                ));
                last = (inputs, *counters);
            }
            *counters = last.1;
            (tensor, steps.len() - 1)
        };
        let places = self.given.iter().map(place).collect();
        (steps, places)
    }
}
