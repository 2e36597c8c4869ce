//! What a plain load asks beyond a matching one: that the file is of this very run.

use std::collections::BTreeSet;
use std::iter::zip;

use super::manifest::{Manifest, SavedOptimizer};
use super::{Item, Unmatched};
use crate::{Error, Result, State};

fn differs(problem: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("{problem}. To take what matches, use `load_matching` or `read_matching`"))
}

pub(super) fn require_none(unmatched: &Unmatched) -> Result<()> {
    if *unmatched == Unmatched::default() {
        return Ok(());
    }
    Err(differs(format_args!("it differs from this run; {unmatched}")))
}

pub(super) fn require_same_optimizers(optimizers: &[State<'_>], manifest: &Manifest) -> Result<()> {
    let (theirs, ours) = (manifest.optimizers.len(), optimizers.len());
    if theirs != ours {
        return Err(differs(format_args!("it holds {theirs} optimizers, but {ours} were given")));
    }
    zip(optimizers, &manifest.optimizers).try_for_each(|(state, saved)| {
        require_same_tensors(state, saved)?;
        require_same_groups(state, saved)
    })
}

fn require_same_tensors(state: &State<'_>, saved: &SavedOptimizer) -> Result<()> {
    let (mut left_over, mut missing): (BTreeSet<_>, _) = (saved.tensors.keys().collect(), Vec::new());
    for (param, &group) in zip(&state.plan.params.list, &state.plan.group_of) {
        let name = &param.name;
        let Some(tensor) = saved.tensors.get(name) else {
            missing.push(Item::Tensor(name.clone()));
            continue;
        };
        left_over.remove(name);
        if (tensor.len, tensor.dtype) != (param.whole_len, param.weights) {
            return Err(differs(format_args!(
                "tensor `{name}` has {} {} elements in the file, but {} {} here",
                tensor.len, tensor.dtype, param.whole_len, param.weights
            )));
        }
        if tensor.group != group {
            return Err(differs(format_args!(
                "tensor `{name}` is in group {} in the file, but in group {group} here",
                tensor.group
            )));
        }
    }
    require_none(&Unmatched {
        missing,
        left_over: left_over.into_iter().cloned().map(Item::Tensor).collect(),
    })
}

fn require_same_groups(state: &State<'_>, saved: &SavedOptimizer) -> Result<()> {
    let (theirs, ours) = (saved.settings.groups.len(), state.settings.groups());
    if theirs != ours {
        let (theirs, ours) = (theirs.saturating_sub(1), ours - 1);
        return Err(differs(format_args!(
            "it has {theirs} groups beside the default one, but this optimizer has {ours}"
        )));
    }
    saved.settings.groups.iter().enumerate().try_for_each(|(group, saved)| {
        state
            .settings
            .misfit(group, saved)
            .map_or(Ok(()), |problem| Err(differs(format_args!("group {group}: {problem}"))))
    })
}
