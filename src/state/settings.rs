//! An optimizer's [`Config`] apart from its rule's type, as a checkpoint stores it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::plan::Plan;
use crate::rules::NAME_KEY;
use crate::{Config, Error, Result, Rule};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedSettings {
    pub groups: Vec<SavedGroup>,
    pub lr_factor: f64,
    pub average_decay: Option<f64>,
    pub seed: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedGroup {
    pub optimizer: String,
    pub options: Value,
}

/// What a load takes of saved settings. Whatever is `None` stays as it is.
pub(crate) struct TakenSettings {
    /// By the optimizer's own groups.
    pub groups: Vec<Option<SavedGroup>>,
    pub lr_factor: f64,
    pub average_decay: Option<f64>,
    pub seed: u64,
}

pub(crate) trait Settings {
    /// The number of groups, with the default one.
    fn groups(&self) -> usize;
    fn validate(&self, plan: &Plan) -> Result<()>;
    fn save(&self) -> Result<SavedSettings>;
    /// Why `group` cannot take `saved`, if that is of another rule or needs other kernels or state.
    fn misfit(&self, group: usize, saved: &SavedGroup) -> Option<String>;
    /// Validates the settings as they would stand after [`load`](Self::load).
    fn check(&self, taken: &TakenSettings, plan: &Plan) -> Result<()>;
    fn load(&mut self, taken: &TakenSettings) -> Result<()>;
}

impl<R: Rule> Settings for Config<R> {
    fn groups(&self) -> usize {
        self.groups.len() + 1
    }

    fn validate(&self, plan: &Plan) -> Result<()> {
        plan.numbers(self).map(drop)
    }

    fn save(&self) -> Result<SavedSettings> {
        let group = |rule: &R| {
            let mut options = to_json(rule)?;
            options.as_object_mut().map(|options| options.remove(NAME_KEY));
            Ok(SavedGroup { optimizer: rule.declare().structure.name.to_owned(), options })
        };
        let groups = self.rules().map(group).collect::<Result<_>>()?;
        Ok(SavedSettings {
            groups,
            lr_factor: self.lr_factor,
            average_decay: self.average_decay,
            seed: self.seed,
        })
    }

    fn misfit(&self, group: usize, saved: &SavedGroup) -> Option<String> {
        let ours = self.rule_of(group);
        match parse(ours, saved) {
            Ok(theirs) => (ours.declare().structure.difference(&theirs.declare().structure))
                .map(|difference| format!("it differs in {difference}")),
            Err(problem) => Some(problem),
        }
    }

    fn check(&self, taken: &TakenSettings, plan: &Plan) -> Result<()> {
        let mut trial = self.clone();
        trial.load(taken)?;
        trial.validate(plan)
    }

    fn load(&mut self, taken: &TakenSettings) -> Result<()> {
        for (rule, saved) in self.rules_mut().zip(&taken.groups) {
            if let Some(saved) = saved {
                *rule = parse(rule, saved).map_err(Error::Checkpoint)?;
            }
        }
        (self.lr_factor, self.seed) = (taken.lr_factor, taken.seed);
        self.average_decay = taken.average_decay.or(self.average_decay);
        Ok(())
    }
}

/// The rule of the same name as `ours` that has the saved options.
fn parse<R: Rule>(ours: &R, SavedGroup { optimizer, options }: &SavedGroup) -> Result<R, String> {
    let name = ours.declare().structure.name;
    if name != optimizer {
        return Err(format!("it was saved by {optimizer}, but is {name} here"));
    }
    // A rule chosen at run time serializes with its name, and a rule's own type without.
    let (mut options, own) = (options.clone(), to_json(ours).map_err(|error| error.to_string())?);
    if let (Some(options), Some(name)) = (options.as_object_mut(), own.get(NAME_KEY)) {
        options.insert(NAME_KEY.to_owned(), name.clone());
    }
    serde_path_to_error::deserialize(options).map_err(|error| format!("the options of {name}: {error}"))
}

fn to_json(rule: &impl Rule) -> Result<Value> {
    serde_json::to_value(rule)
        .map_err(|error| Error::Checkpoint(format!("the rule does not serialize: {error}")))
}
