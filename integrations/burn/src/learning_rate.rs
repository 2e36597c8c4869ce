//! Puts Burn's learning rates into rules. `Rule` has no accessor for one, so this goes by serde.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use fusestep::{Config, Rule};
use serde_json::Value;

use crate::parameters::Update;
use crate::{Error, Result, tensor_error};

const KEY: &str = "lr";

pub(crate) fn get<R: Rule>(rule: &R) -> Result<f64> {
    let missing = || Error::Setting(format!("{rule:?} has no number `{KEY}` to take Burn's learning rate"));
    to_json(rule)?[KEY].as_f64().ok_or_else(missing)
}

/// `config` with the rate of each group that takes part in `updates`.
pub(crate) fn apply<R: Rule>(
    config: &Config<R>,
    rates: &ModuleLearningRate,
    updates: &[Update<'_>],
) -> Result<Config<R>> {
    let mut config = config.clone();
    let mut first_of_group = vec![None; config.groups.len() + 1];
    for Update { parameter, id, .. } in updates {
        let (path, rate) = (&parameter.path, rates.lr_from_param(*id, Some(&parameter.path)));
        match first_of_group[parameter.group] {
            None => {
                first_of_group[parameter.group] = Some((path, rate));
                match parameter.group.checked_sub(1) {
                    None => set(&mut config.rule, rate)?,
                    Some(index) => set(&mut config.groups[index].rule, rate)?,
                }
            }
            Some((other, other_rate)) if other_rate != rate => {
                return Err(tensor_error(
                    path,
                    format!(
                        "its learning rate is {rate}, but that of `{other}` in the same group is \
                         {other_rate}; give `OptimizerConfig::group` the scheduler's groups too"
                    ),
                ));
            }
            Some(_) => {}
        }
    }
    Ok(config)
}

fn set<R: Rule>(rule: &mut R, rate: f64) -> Result<()> {
    if !(rate.is_finite() && rate >= 0.0) {
        return Err(Error::Setting(format!(
            "the learning rate must be finite and at least 0, but is {rate}"
        )));
    }
    let mut options = to_json(rule)?;
    options[KEY] = rate.into();
    *rule = serde_json::from_value(options).map_err(not_serializable)?;
    Ok(())
}

fn to_json<R: Rule>(rule: &R) -> Result<Value> {
    serde_json::to_value(rule).map_err(not_serializable)
}

fn not_serializable(cause: serde_json::Error) -> Error {
    Error::Setting(format!("the rule does not pass through JSON: {cause}"))
}
