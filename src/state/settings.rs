//! An optimizer's [`Config`] apart from its rule's type, as a checkpoint stores it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::plan::{Numbers, Plan};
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

pub(crate) trait Settings {
    fn numbers(&self, plan: &Plan) -> Result<Vec<Numbers>>;
    fn save(&self) -> Result<SavedSettings>;
    /// The numbers that `saved` would give, or why `plan` cannot take it.
    fn check(&self, saved: &SavedSettings, plan: &Plan) -> Result<Vec<Numbers>>;
    fn load(&mut self, saved: &SavedSettings) -> Result<()>;
}

impl<R: Rule> Settings for Config<R> {
    fn numbers(&self, plan: &Plan) -> Result<Vec<Numbers>> {
        plan.numbers(self)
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

    fn check(&self, saved: &SavedSettings, plan: &Plan) -> Result<Vec<Numbers>> {
        let mut trial = self.clone();
        trial.load(saved)?;
        plan.numbers(&trial)
            .map_err(|error| Error::Checkpoint(format!("this optimizer cannot take its settings: {error}")))
    }

    fn load(&mut self, saved: &SavedSettings) -> Result<()> {
        if saved.groups.len() != self.groups.len() + 1 {
            let (theirs, ours) = (saved.groups.len().saturating_sub(1), self.groups.len());
            return Err(Error::Checkpoint(format!(
                "it has {theirs} groups beside the default one, but this optimizer has {ours}"
            )));
        }
        for (rule, SavedGroup { optimizer, options }) in self.rules_mut().zip(&saved.groups) {
            let name = rule.declare().structure.name;
            if name != optimizer {
                return Err(Error::Checkpoint(format!(
                    "it was saved by {optimizer}, but this optimizer is {name}"
                )));
            }
            // A rule chosen at run time serializes with its name, and a rule's own type without.
            let mut options = options.clone();
            if let (Some(options), Some(name)) = (options.as_object_mut(), to_json(rule)?.get(NAME_KEY)) {
                options.insert(NAME_KEY.to_owned(), name.clone());
            }
            *rule = serde_path_to_error::deserialize(options)
                .map_err(|error| Error::Checkpoint(format!("the options of {name}: {error}")))?;
        }
        (self.lr_factor, self.average_decay, self.seed) = (saved.lr_factor, saved.average_decay, saved.seed);
        Ok(())
    }
}

fn to_json(rule: &impl Rule) -> Result<Value> {
    serde_json::to_value(rule)
        .map_err(|error| Error::Checkpoint(format!("the rule does not serialize: {error}")))
}
