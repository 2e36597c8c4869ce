//! What every place derives from a configuration: fixed classes of tensors, and each step's numbers.

use std::collections::btree_map::{BTreeMap, Entry};
use std::iter::zip;
use std::sync::Arc;

use crate::error::{in_range, is_decay};
use crate::formats::{Layout, moments};
use crate::rules::{Declaration, LARGEST_NUMBER, Structure};
use crate::{Config, Error, Footprint, Params, Result, Rule, StateFormat};

/// The part of an optimizer that is fixed at construction.
pub(crate) struct Plan {
    pub params: Params,
    /// By tensor.
    pub group_of: Vec<usize>,
    pub class_of: Vec<usize>,
    pub classes: Vec<Class>,
    /// By group.
    structures: Vec<Arc<Structure>>,
    /// Of the groups beside the default one.
    member_keys: Vec<u64>,
    /// Whether the betas at construction let a compact format pack the moments.
    packs: Vec<bool>,
    pub format: StateFormat,
    pub averaged: bool,
}

/// Tensors that one kernel serves: the same rule, options and formats.
#[derive(Clone, PartialEq)]
pub(crate) struct Class {
    pub structure: Arc<Structure>,
    pub layout: Layout,
}

/// One group's numbers for one step.
pub(crate) struct Numbers {
    pub lr: f64,
    /// −1 to maximize.
    pub sign: f64,
    /// λ where decay joins the gradient, and αλ where it is decoupled.
    pub weight_decay: f64,
    /// The share of the new weights in their moving average.
    pub average_rate: f64,
    /// The fields of the WGSL struct `Hyper`, and the padding that ends it.
    pub hyper: Vec<f32>,
}

impl Plan {
    pub fn new<R: Rule>(config: &Config<R>, params: &Params) -> Result<Self> {
        params.validate()?;
        let mut group_of = vec![0; params.list.len()];
        for (number, group) in config.groups.iter().enumerate() {
            for &id in &group.members {
                let index = params.index(id)?;
                if std::mem::replace(&mut group_of[index], number + 1) != 0 {
                    return Err(Error::tensor(
                        &params.list[index].name,
                        "it is in two groups; keep it in one",
                    ));
                }
            }
        }
        let declared: Vec<_> = config.rules().map(Rule::declare).collect();
        let packs: Vec<_> =
            declared.iter().map(|rule| rule.moment_decays.is_some_and(moments::fit)).collect();
        let structures: Vec<_> = declared.into_iter().map(|rule| Arc::new(rule.structure)).collect();
        let mut classes: Vec<Class> = Vec::new();
        let mut class_of = Vec::with_capacity(group_of.len());
        for (param, &group) in params.list.iter().zip(&group_of) {
            let structure = structures[group].clone();
            let layout = Layout::new(&structure, param.weights, param.gradient, config.state, packs[group]);
            let class = Class { structure, layout };
            class_of.push(classes.iter().position(|known| *known == class).unwrap_or_else(|| {
                classes.push(class);
                classes.len() - 1
            }));
        }
        let member_keys = config.groups.iter().map(|group| group.key).collect();
        let (format, averaged) = (config.state, config.average_decay.is_some());
        let plan = Self {
            params: params.clone(),
            group_of,
            class_of,
            classes,
            structures,
            member_keys,
            packs,
            format,
            averaged,
        };
        plan.numbers(config)?;
        Ok(plan)
    }

    pub fn class(&self, tensor: usize) -> &Class {
        &self.classes[self.class_of[tensor]]
    }

    /// The slot of a tensor's state value called `name`.
    pub fn slot(&self, tensor: usize, name: &str) -> Result<usize> {
        let structure = &self.class(tensor).structure;
        structure.stored().find(|(_, stored)| *stored == name).map(|(slot, _)| slot).ok_or_else(|| {
            let names: Vec<_> = structure.stored().map(|(_, name)| name).collect();
            Error::tensor(
                &self.params.list[tensor].name,
                format!("{} keeps no `{name}` for it, only {names:?}", structure.name),
            )
        })
    }

    pub fn require_average(&self) -> Result<()> {
        let missing = || {
            Error::Setting(
                "this optimizer keeps no moving average; ask for one with `Config::average`".into(),
            )
        };
        self.averaged.then_some(()).ok_or_else(missing)
    }

    /// Refuses to hand out the moving average of a tensor that has none yet, or has it swapped in.
    pub fn check_average(&self, tensor: usize, started: bool, swapped: bool) -> Result<()> {
        self.require_average()?;
        self.check_not_swapped(tensor, swapped)?;
        let problem =
            "its moving average has not started; step it, or bind it with no gradient if it is frozen";
        started.then_some(()).ok_or_else(|| Error::tensor(&self.params.list[tensor].name, problem))
    }

    pub fn check_not_swapped(&self, tensor: usize, swapped: bool) -> Result<()> {
        let problem = "its weights hold the moving average; call `swap_out_average` first";
        (!swapped).then_some(()).ok_or_else(|| Error::tensor(&self.params.list[tensor].name, problem))
    }

    /// Validates all of `config` as it stands now, and returns each group's numbers.
    pub fn numbers<R: Rule>(&self, config: &Config<R>) -> Result<Vec<Numbers>> {
        self.check(config)?;
        (0..self.structures.len()).map(|group| self.group_numbers(config, group)).collect()
    }

    /// The numbers of `groups`, which may repeat, for a `config` that has been [checked](Self::check).
    pub fn step_numbers<R: Rule>(
        &self,
        config: &Config<R>,
        groups: impl Iterator<Item = usize>,
    ) -> Result<BTreeMap<usize, Numbers>> {
        let mut numbers = BTreeMap::new();
        for group in groups {
            if let Entry::Vacant(entry) = numbers.entry(group) {
                entry.insert(self.group_numbers(config, group)?);
            }
        }
        Ok(numbers)
    }

    /// Validates all of `config` but its rules.
    pub fn check<R: Rule>(&self, config: &Config<R>) -> Result<()> {
        if config.groups.len() != self.member_keys.len() {
            return Err(fixed("the list of groups"));
        }
        if let Some(group) = zip(&config.groups, &self.member_keys).position(|(group, key)| group.key != *key)
        {
            return Err(fixed(&format!("the list of tensors in `groups[{group}]`")));
        }
        if config.average_decay.is_some() != self.averaged {
            return Err(fixed("whether there is a moving average"));
        }
        if config.state != self.format {
            return Err(fixed("the state format"));
        }
        in_range("lr_factor", config.lr_factor, 0.0..=LARGEST_NUMBER)?;
        is_decay("average_decay", config.average_decay.unwrap_or(0.0))
    }

    pub fn group_numbers<R: Rule>(&self, config: &Config<R>, group: usize) -> Result<Numbers> {
        let Declaration { structure, lr, weight_decay, maximize, moment_decays, mut hyper, error } =
            config.rule_of(group).declare();
        hyper.push(0.0);
        let in_rule = |error: Error| Error::Setting(format!("{}: {error}", structure.name));
        if let Some(error) = error {
            return Err(in_rule(error));
        }
        if let Some(difference) = self.structures[group].difference(&structure) {
            return Err(fixed(&difference));
        }
        let lr = lr * config.lr_factor;
        in_range("lr × lr_factor", lr, 0.0..=LARGEST_NUMBER).map_err(in_rule)?;
        if let Some(decays) = moment_decays.filter(|_| self.format != StateFormat::Full) {
            moments::check(decays, self.packs[group]).map_err(in_rule)?;
        }
        Ok(Numbers {
            lr,
            sign: if maximize { -1.0 } else { 1.0 },
            weight_decay: if structure.decoupled { lr * weight_decay } else { weight_decay },
            average_rate: 1.0 - config.average_decay.unwrap_or(0.0),
            hyper,
        })
    }

    pub fn footprint(&self) -> Footprint {
        let mut total = Footprint::default();
        for (index, param) in self.params.list.iter().enumerate() {
            let state = self.class(index).layout.bytes() + if self.averaged { 4 } else { 0 };
            let [state, weights, gradient] =
                [state, param.weights.size(), param.gradient.size()].map(|size| size as u64 * param.len);
            total.state += state;
            total.tensors += weights + gradient;
            total.gradients += gradient;
            total.moved += 2 * (state + weights) + gradient;
        }
        total
    }
}

fn fixed(what: &str) -> Error {
    Error::Setting(format!("{what} is fixed at construction; make a new optimizer to change it"))
}

/// An optimizer's settings. Checking them takes time for each group, so a step does that only after
/// they may have changed.
pub(crate) struct Checked<R> {
    config: Config<R>,
    edited: bool,
}

impl<R: Rule> Checked<R> {
    /// `config` has made a plan.
    pub fn new(config: Config<R>) -> Self {
        Self { config, edited: false }
    }

    pub fn edit(&mut self) -> &mut Config<R> {
        self.edited = true;
        &mut self.config
    }

    pub fn check(&mut self, plan: &Plan) -> Result<&Config<R>> {
        if self.edited {
            plan.check(&self.config)?;
            self.edited = false;
        }
        Ok(&self.config)
    }
}

impl<R> std::ops::Deref for Checked<R> {
    type Target = Config<R>;

    fn deref(&self) -> &Config<R> {
        &self.config
    }
}
