use burn::module::{Module, ParamGroup};
use fusestep::{Config, GuardConfig, Rule, StateFormat};

use crate::parameters::Parameters;
use crate::stepper::RuleStepper;
use crate::{Error, Gpu, Optimizer, Result, learning_rate};

/// The settings of an [`Optimizer`].
///
/// As in Burn, the learning rate is an argument of each step. It replaces every rule's `lr`.
#[derive(Clone, Debug)]
#[must_use]
pub struct OptimizerConfig<R> {
    config: Config<R>,
    groups: Vec<(ParamGroup, R)>,
    guard: Option<GuardConfig>,
}

impl<R: Rule> OptimizerConfig<R> {
    /// `rule` for every parameter, with full state and no clipping.
    pub fn new(rule: R) -> Self {
        Self { config: Config::new(rule), groups: Vec::new(), guard: None }
    }

    /// Gives `members` a rule of their own. Of the groups that match a parameter, the last wins.
    pub fn group(mut self, members: ParamGroup, rule: R) -> Self {
        self.groups.push((members, rule));
        self
    }

    /// Clips by the L2 norm of all gradients together, and skips a step where one is not finite.
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.guard.get_or_insert_default().max_norm = Some(max_norm);
        self
    }

    /// Clamps each gradient to ±`max_value`, after any clipping by norm.
    pub fn clip_value(mut self, max_value: f64) -> Self {
        self.guard.get_or_insert_default().max_value = Some(max_value);
        self
    }

    /// Chooses how state is stored.
    pub fn state(self, format: StateFormat) -> Self {
        Self { config: self.config.state(format), ..self }
    }

    /// Seeds the noise of stochastic rounding.
    pub fn seed(self, seed: u64) -> Self {
        Self { config: self.config.seed(seed), ..self }
    }

    /// Allocates state for the parameters of `model` that are not frozen.
    pub fn init<M: Module>(&self, gpu: &Gpu, model: &M) -> Result<Optimizer> {
        let matchers: Vec<_> = self.groups.iter().map(|(members, _)| members).collect();
        let parameters = Parameters::of(model, gpu.device(), &matchers)?;
        let default_rate = learning_rate::get(&self.config.rule)?;
        let mut config = self.config.clone();
        for (group, (members, rule)) in (1..).zip(&self.groups) {
            let ids = parameters.in_group(group);
            if ids.is_empty() {
                return Err(Error::Setting(format!(
                    "group {group} has no trainable parameter of its own; check its paths: {members:?}"
                )));
            }
            if learning_rate::get(rule)? != default_rate {
                return Err(Error::Setting(format!(
                    "group {group} has its own `lr`, which each step's learning rate would replace; \
                     set it with `ModuleLrScheduler::with_group` instead"
                )));
            }
            config = config.group(rule.clone(), ids);
        }
        let stepper = RuleStepper::new(gpu.setup(), config, parameters.params(), self.guard)?;
        Ok(Optimizer::new(parameters, stepper))
    }
}
