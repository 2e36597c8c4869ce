use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::iter::zip;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::average::{Follow, Stashes};
use super::guard::{Guarded, Part};
use super::kernel::Kernel;
use super::memory::Memory;
use super::place::CpuPlace;
use super::task::Task;
use super::tensors::{Gradient, Weights};
use super::{norm, threads};
use crate::formats::noise::Noise;
use crate::guard::Verdict;
use crate::plan::{Checked, Numbers, Plan};
use crate::step::{Counters, Step};
use crate::{Config, Element, Error, Measurement, ParamId, Params, Report, Result, Rule, State};

/// The elements that a thread takes at a time, in a small step and in a large one.
const SHORT_TASK: usize = 16 * 1024;
const LONG_TASK: usize = 256 * 1024;

/// An optimizer over slices in host memory. The [module](super) has an example.
pub struct Optimizer<R> {
    config: Checked<R>,
    plan: Plan,
    memory: Memory,
    stashes: Stashes,
    /// The tensors of the last step with their gradients' norms, if a guard measured those.
    norms: Option<Vec<(usize, f64)>>,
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
        Ok(Self { config: Checked::new(config), plan, memory, stashes: Stashes::default(), norms: None })
    }

    /// The settings.
    pub fn config(&self) -> &Config<R> {
        &self.config
    }

    /// The settings, whose numbers may change between steps.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        self.config.edit()
    }

    /// Steps the tensors given: each an id, its weights and its gradient. A tensor that is left
    /// out keeps its state and step count; so does one with [`Gradient::NONE`], whose average follows.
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
        let given = self
            .plan
            .params
            .resolve(tensors.into_iter().map(|(id, weights, gradient)| (id, (weights, gradient))))?;
        for (index, (weights, gradient)) in &given {
            let param = &self.plan.params.list[*index];
            param.check_dtype("weights", param.weights, weights.dtype)?;
            param.check_len("weights", weights.len())?;
            if gradient.present {
                param.check_dtype("gradients", param.gradient, gradient.dtype)?;
                param.check_len("gradients", gradient.len())?;
            }
            self.plan.check_not_swapped(*index, self.memory.counters[*index].swapped)?;
        }
        let numbers = self.plan.step_numbers(
            self.config.check(&self.plan)?,
            given.iter().map(|(index, _)| self.plan.group_of[*index]),
        )?;
        Ok(Part::new(Pending { optimizer: self, numbers, given, measured: OnceCell::new() }))
    }

    /// What the optimizer has done so far.
    pub fn report(&self) -> Report {
        self.memory.report
    }

    /// The L2 norm of each tensor's gradient in the last step, unscaled and before clipping, in the
    /// order of [`Params::ids`]. It is `None` for a tensor that had no gradient, and infinite for one
    /// whose gradient was not finite. A guard must have measured that step.
    pub fn gradient_norms(&self) -> Result<Vec<Option<f64>>> {
        let mut norms = vec![None; self.plan.params.list.len()];
        for &(tensor, norm) in self.norms.as_ref().ok_or_else(crate::guard::unmeasured)? {
            norms[tensor] = Some(norm);
        }
        Ok(norms)
    }

    /// A tensor's moving average, once a step has started it.
    pub fn average(&self, id: ParamId) -> Result<&[f32]> {
        let tensor = self.plan.params.index(id)?;
        let Counters { started, swapped, .. } = self.memory.counters[tensor];
        self.plan.check_average(tensor, started, swapped)?;
        Ok(self.memory.average(tensor))
    }

    /// Puts the moving average in the place of these weights, to evaluate or export it. A tensor whose
    /// average has not started keeps its weights. The others cannot step or be saved until
    /// [`swap_out_average`](Self::swap_out_average); 16-bit weights are copied aside meanwhile.
    pub fn swap_in_average<'w>(
        &mut self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
    ) -> Result<()> {
        self.swap(weights, true)
    }

    /// Undoes [`swap_in_average`](Self::swap_in_average), to the bit.
    pub fn swap_out_average<'w>(
        &mut self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
    ) -> Result<()> {
        self.swap(weights, false)
    }

    fn swap<'w>(
        &mut self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
        into: bool,
    ) -> Result<()> {
        self.plan.require_average()?;
        let weights = self.checked(weights)?;
        self.stashes.swap(&self.plan, &mut self.memory, weights, into)
    }

    /// Access to the state, to read, write or put in a [`Checkpoint`](crate::Checkpoint).
    pub fn state(&mut self) -> State<'_> {
        State::new(
            self.config.edit(),
            &self.plan,
            CpuPlace { plan: &self.plan, memory: &mut self.memory, weights: Vec::new() },
        )
    }

    /// Access to the state together with these tensors' weights.
    pub fn state_with_weights<'a, 'w: 'a>(
        &'a mut self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
    ) -> Result<State<'a>> {
        let weights = self.checked(weights)?;
        Ok(State::new(
            self.config.edit(),
            &self.plan,
            CpuPlace { plan: &self.plan, memory: &mut self.memory, weights },
        ))
    }

    fn checked<'w>(
        &self,
        weights: impl IntoIterator<Item = (ParamId, Weights<'w>)>,
    ) -> Result<Vec<(usize, Weights<'w>)>> {
        let weights = self.plan.params.resolve(weights)?;
        for (index, given) in &weights {
            let param = &self.plan.params.list[*index];
            param.check_dtype("weights", param.weights, given.dtype)?;
            param.check_len("weights", given.len())?;
        }
        Ok(weights)
    }
}

struct Pending<'a, R> {
    optimizer: &'a mut Optimizer<R>,
    /// By group.
    numbers: BTreeMap<usize, Numbers>,
    /// Sorted by tensor.
    given: Vec<(usize, (Weights<'a>, Gradient<'a>))>,
    /// For each of `given`.
    measured: OnceCell<Vec<Measurement>>,
}

impl<R: Rule> Guarded for Pending<'_, R> {
    fn measure(&self) -> Measurement {
        let each = || norm::measure(self.given.iter().map(|(_, (_, gradient))| *gradient));
        self.measured.get_or_init(each).iter().copied().sum()
    }

    fn step(&mut self, verdict: &Verdict) {
        self.optimizer.norms = self.measured.get().map(|measured| {
            let present = zip(&self.given, measured).filter(|((_, (_, gradient)), _)| gradient.present);
            present.map(|((tensor, _), own)| (*tensor, own.norm(verdict.unscale))).collect()
        });
        if self.given.is_empty()
            || !verdict.tally(&mut self.optimizer.memory.report, self.optimizer.plan.params.leads())
        {
            return;
        }
        let (steps, step_of) = self.prepare(verdict);
        let Optimizer { config, plan, memory, .. } = &mut *self.optimizer;
        let elements = self.given.iter().map(|(_, (weights, _))| weights.len() as usize).sum();
        let task_len = if elements < 64 * LONG_TASK { SHORT_TASK } else { LONG_TASK };
        let tensors = memory.tensors(step_of.iter().map(|(tensor, _)| *tensor));
        let tasks = zip(zip(&mut self.given, &step_of), tensors).flat_map(|((given, (_, step)), tensor)| {
            let (index, (weights, gradient)) = given;
            let (param, kernel) = (
                &plan.params.list[*index],
                if gradient.present { config.rule_of(plan.group_of[*index]) as &dyn Kernel } else { &Follow },
            );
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
        let Optimizer { config, plan, memory, .. } = &mut *self.optimizer;
        let (mut steps, mut last) = (Vec::new(), (None, Counters::default()));
        let place = |&(tensor, (_, gradient)): &(usize, (_, Gradient<'_>))| {
            let (group, counters) = (plan.group_of[tensor], &mut memory.counters[tensor]);
            let before = *counters;
            let inputs = Some((group, plan.class_of[tensor], before));
            if last.0 != inputs {
                steps.push(Step::prepare(
                    config.rule_of(group),
                    plan.class(tensor),
                    &self.numbers[&group],
                    verdict,
                    counters,
                ));
                last = (inputs, *counters);
            }
            *counters = if gradient.present {
                last.1
            } else {
                Counters { started: plan.averaged || before.started, ..before }
            };
            (tensor, steps.len() - 1)
        };
        let places = self.given.iter().map(place).collect();
        (steps, places)
    }
}
