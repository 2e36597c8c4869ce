//! The same rules in f64, one element at a time: the standard that the other places are held to.
//!
//! It keeps f64 state whatever formats the configuration names. It refuses the gradients and
//! results that f32 would, so that its [`Report`] agrees too.

use std::iter::zip;

use crate::cpu::{Guarded, Part};
use crate::guard::Verdict;
use crate::plan::{Numbers, Plan};
use crate::rules::MAX_STATE;
use crate::step::{Counters, Step};
use crate::{Config, Error, Measurement, ParamId, Params, Report, Result, Rule, StateFormat};

/// An optimizer over `f64` slices.
///
/// ```
/// use fusestep::{Adam, Params, reference};
///
/// let params = Params::vector(1);
/// let mut adam = reference::Optimizer::new(Adam { lr: 0.1, ..Default::default() }, &params)?;
/// let mut x = [1.0];
/// adam.step_vector(&mut x, &[1.0])?;
/// assert!((x[0] - 0.9).abs() < 1e-8);
/// # Ok::<(), fusestep::Error>(())
/// ```
pub struct Optimizer<R> {
    config: Config<R>,
    plan: Plan,
    tensors: Vec<Tensor>,
    report: Report,
}

struct Tensor {
    counters: Counters,
    state: Vec<[f64; MAX_STATE]>,
    average: Vec<f64>,
}

type Slices<'a> = (&'a mut [f64], &'a [f64]);

impl<R: Rule> Optimizer<R> {
    /// Makes an optimizer for `params`.
    pub fn new(config: impl Into<Config<R>>, params: &Params) -> Result<Self> {
        let config = config.into().state(StateFormat::Full);
        let plan = Plan::new(&config, params)?;
        let total: u64 = params.list.iter().map(|param| param.len).sum();
        let needed = total * if plan.averaged { 40 } else { 32 };
        let tensor = |len: u64| {
            let len = usize::try_from(len).ok()?;
            let average = bytemuck::try_zeroed_vec(if plan.averaged { len } else { 0 }).ok()?;
            Some(Tensor {
                counters: Counters::default(),
                state: bytemuck::try_zeroed_vec(len).ok()?,
                average,
            })
        };
        let tensors = params.list.iter().map(|param| tensor(param.len)).collect::<Option<_>>();
        let tensors = tensors
            .ok_or_else(|| Error::OutOfMemory { needed, advice: "`cpu::Optimizer` needs less".into() })?;
        Ok(Self { config, plan, tensors, report: Report::default() })
    }

    /// The settings, whose numbers may change between steps.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        &mut self.config
    }

    /// Steps the tensors given: each an id, its weights and its gradient.
    pub fn step<'w, 'g>(
        &mut self,
        tensors: impl IntoIterator<Item = (ParamId, &'w mut [f64], &'g [f64])>,
    ) -> Result<()> {
        self.on(tensors)?.step_unguarded();
        Ok(())
    }

    /// Steps an optimizer that has one tensor.
    pub fn step_vector(&mut self, weights: &mut [f64], gradient: &[f64]) -> Result<()> {
        self.step([(self.plan.params.only()?, weights, gradient)])
    }

    /// Checks the tensors of a step that a [`cpu::Guard`](crate::cpu::Guard) is to take.
    pub fn on<'a, 'w: 'a, 'g: 'a>(
        &'a mut self,
        tensors: impl IntoIterator<Item = (ParamId, &'w mut [f64], &'g [f64])>,
    ) -> Result<Part<'a>> {
        let numbers = self.plan.numbers(&self.config)?;
        let given = self
            .plan
            .params
            .resolve(tensors.into_iter().map(|(id, weights, gradient)| (id, (weights, gradient))))?;
        for (index, (weights, gradient)) in &given {
            self.plan.params.list[*index].check_lengths(weights.len() as u64, gradient.len() as u64)?;
        }
        Ok(Part::new(Pending { optimizer: self, numbers, given }))
    }

    /// A tensor's values of the state called `name`.
    pub fn state(&self, id: ParamId, name: &str) -> Result<Vec<f64>> {
        let index = self.plan.params.index(id)?;
        let slot = self.plan.slot(index, name)?;
        Ok(self.tensors[index].state.iter().map(|state| state[slot]).collect())
    }

    /// A tensor's moving average, once its first step has started it.
    pub fn average(&self, id: ParamId) -> Result<&[f64]> {
        let index = self.plan.params.index(id)?;
        self.plan.check_average(index, self.tensors[index].counters.started, false)?;
        Ok(&self.tensors[index].average)
    }

    /// What the optimizer has done so far.
    pub fn report(&self) -> Report {
        self.report
    }
}

struct Pending<'a, R> {
    optimizer: &'a mut Optimizer<R>,
    numbers: Vec<Numbers>,
    given: Vec<(usize, Slices<'a>)>,
}

impl<R: Rule> Guarded for Pending<'_, R> {
    fn measure(&self) -> Measurement {
        let gradients = self.given.iter().flat_map(|(_, (_, gradient))| gradient.iter());
        gradients
            .map(|g| Measurement { sum_of_squares: g * g, non_finite: (!(*g as f32).is_finite()).into() })
            .sum()
    }

    fn step(&mut self, verdict: &Verdict) {
        let Optimizer { config, plan, tensors, report } = &mut *self.optimizer;
        if self.given.is_empty() || !verdict.tally(report, plan.params.leads()) {
            return;
        }
        for (index, (weights, gradient)) in &mut self.given {
            let (group, tensor) = (plan.group_of[*index], &mut tensors[*index]);
            let rule = config.rule_of(group);
            let step =
                Step::prepare(rule, plan.class(*index), &self.numbers[group], verdict, &mut tensor.counters);
            for ((x, &g), state) in zip(zip(weights.iter_mut(), *gradient), &mut tensor.state) {
                let mut updated = *state;
                let stepped = step.element(rule, *x, g, &mut updated);
                if step.accepts([*x, stepped], g, &updated) {
                    *x = stepped;
                    *state = std::array::from_fn(|slot| if step.stored[slot] { updated[slot] } else { 0.0 });
                } else {
                    report.non_finite += 1;
                }
            }
            for (average, &x) in zip(&mut tensor.average, weights.iter()) {
                *average = step.follow(*average, x);
            }
        }
    }
}
