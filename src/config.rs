use crate::plan::Plan;
use crate::{ParamId, Params, Result, Rule, StateFormat};

/// Everything that an optimizer is made from, besides its tensors.
///
/// A bare rule converts into a `Config`, so constructors take either. Numbers may change between
/// steps through the optimizer's `config_mut`; what decides allocation may not.
///
/// ```
/// # use fusestep::{AdamW, Config, Dtype, Params, StateFormat};
/// # let mut params = Params::new();
/// # let bias = params.add("bias", 10, Dtype::F32);
/// let config = Config::new(AdamW::default())
///     .group(AdamW { weight_decay: 0.0, ..Default::default() }, [bias])
///     .state(StateFormat::Compact)
///     .average(0.999);
/// ```
#[derive(Clone, Debug)]
pub struct Config<R> {
    /// The rule of every tensor that is in no group.
    pub rule: R,
    /// The groups, in the order added.
    pub groups: Vec<Group<R>>,
    /// Multiplies every learning rate: the place for a [`schedule`](crate::schedule). Starts at 1.
    pub lr_factor: f64,
    /// The decay of the weights' moving average. Whether there is one is fixed at construction.
    pub average_decay: Option<f64>,
    /// Seeds the noise of stochastic rounding.
    pub seed: u64,
    pub(crate) state: StateFormat,
    pub(crate) launch: Option<Launch>,
}

/// Tensors with hyperparameters of their own.
#[derive(Clone, Debug)]
pub struct Group<R> {
    /// The rule of these tensors.
    pub rule: R,
    pub(crate) members: Vec<ParamId>,
    /// Stands for `members`, so that a step can see a change without reading them all.
    pub(crate) key: u64,
}

/// How a GPU kernel is launched. It changes speed, not the update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Invocations in a workgroup: a power of two within the device's limit.
    pub workgroup_size: u32,
    /// Units that each invocation updates, from 1 to 256. A unit is 4 elements, or 8 where
    /// weights or gradients are 16-bit.
    pub units: u32,
}

/// The bytes that a configuration needs, from [`Config::footprint`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// What the optimizer allocates: state, the weights' extra bits and the moving average.
    /// A GPU adds padding: up to 2 MiB, or 255 elements a tensor.
    pub state: u64,
    /// The weights and gradients, which the caller holds.
    pub tensors: u64,
    /// The gradients alone, which a guard's norm reads once more.
    pub gradients: u64,
    /// Read plus written by one unguarded step of every tensor.
    pub moved: u64,
}

impl<R: Rule> Config<R> {
    /// `rule` for every tensor, with full state and no moving average.
    pub fn new(rule: R) -> Self {
        Self {
            rule,
            groups: Vec::new(),
            lr_factor: 1.0,
            average_decay: None,
            seed: 0,
            state: StateFormat::Full,
            launch: None,
        }
    }

    /// Gives `members` a rule of their own.
    #[must_use]
    pub fn group(mut self, rule: R, members: impl IntoIterator<Item = ParamId>) -> Self {
        let members: Vec<_> = members.into_iter().collect();
        self.groups.push(Group { rule, key: ParamId::key(&members), members });
        self
    }

    /// Chooses how state is stored.
    #[must_use]
    pub fn state(mut self, format: StateFormat) -> Self {
        self.state = format;
        self
    }

    /// Keeps an f32 moving average of the weights: a = `decay`·a + (1 − `decay`)·x after each step.
    /// A tensor's first step sets its average to its new weights. Bind a frozen tensor with no
    /// gradient, and its average follows too.
    #[must_use]
    pub fn average(mut self, decay: f64) -> Self {
        self.average_decay = Some(decay);
        self
    }

    /// Seeds the noise of stochastic rounding.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Overrides the launch shape that a GPU optimizer picks for its device.
    #[must_use]
    pub fn launch(mut self, launch: Launch) -> Self {
        self.launch = Some(launch);
        self
    }

    /// The bytes that this configuration needs for `params`. Nothing is allocated.
    pub fn footprint(&self, params: &Params) -> Result<Footprint> {
        Ok(Plan::new(self, params)?.footprint())
    }

    /// The default rule, then each group's: the order in which groups are numbered.
    pub(crate) fn rules(&self) -> impl Iterator<Item = &R> {
        std::iter::once(&self.rule).chain(self.groups.iter().map(|group| &group.rule))
    }

    pub(crate) fn rule_of(&self, group: usize) -> &R {
        group.checked_sub(1).map_or(&self.rule, |index| &self.groups[index].rule)
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut R> {
        std::iter::once(&mut self.rule).chain(self.groups.iter_mut().map(|group| &mut group.rule))
    }

    /// Says which state formats need less than this one, and which of them fit.
    pub(crate) fn memory_advice(&self, params: &Params, fits: impl Fn(u64) -> bool) -> String {
        let bytes = |format| self.clone().state(format).footprint(params).map(|footprint| footprint.state);
        let mut least = bytes(self.state).unwrap_or(0);
        let mut advice = Vec::new();
        for format in [StateFormat::Compact, StateFormat::Minimal] {
            if let Ok(smaller) = bytes(format)
                && smaller < least
            {
                least = smaller;
                let fits = if fits(smaller) { ", which fits" } else { "" };
                advice.push(format!("`StateFormat::{format:?}` needs {smaller}{fits}"));
            }
        }
        advice.push("fewer parameters, or a rule with less state, need less".to_owned());
        advice.join("; ")
    }
}

impl<R: Rule> From<R> for Config<R> {
    fn from(rule: R) -> Self {
        Self::new(rule)
    }
}
