//! Finds, for each tensor and group of a run, what a file has for it.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek};

use super::container::Reader;
use super::manifest::{Manifest, Role, SavedOptimizer, SavedTensor, stray};
use super::{Item, Matching};
use crate::state::{SavedGroup, TakenSettings};
use crate::{Error, Result, State};

/// All that a file has under one tensor's name.
pub(super) struct Entry<'a> {
    pub name: &'a str,
    /// `None` for the weights of a tensor that no optimizer had, such as a frozen one.
    pub stepped: Option<(&'a SavedOptimizer, &'a SavedTensor)>,
    pub len: u64,
    pub roles: Vec<Role<'a>>,
}

impl<'a> Entry<'a> {
    pub fn group(&self) -> Option<&'a SavedGroup> {
        self.stepped.and_then(|(optimizer, tensor)| optimizer.settings.groups.get(tensor.group))
    }
}

/// The file's tensors, in the order of their names.
fn entries<'a>(manifest: &'a Manifest, file: &'a Reader<impl Read + Seek>) -> Result<Vec<Entry<'a>>> {
    let mut entries = BTreeMap::new();
    for optimizer in &manifest.optimizers {
        for (name, tensor) in &optimizer.tensors {
            let entry =
                Entry { name, stepped: Some((optimizer, tensor)), len: tensor.len, roles: Vec::new() };
            if entry.group().is_none() || entries.insert(name.as_str(), entry).is_some() {
                return Err(Error::Checkpoint(format!("it has `{name}` twice, or in a group that it lacks")));
            }
        }
    }
    for array in file.names() {
        let (role, name) = Role::parse(array)?;
        let entry = entries.entry(name).or_insert_with(|| Entry {
            name,
            stepped: None,
            len: file.array(array).map_or(0, |(_, len)| len),
            roles: Vec::new(),
        });
        if entry.stepped.is_none() && role != Role::Weights {
            return Err(stray(array));
        }
        entry.roles.push(role);
    }
    Ok(entries.into_values().collect())
}

/// For each optimizer, each tensor's entry. The entries that no tensor takes go into `left_over`.
pub(super) fn pair_tensors<'a>(
    optimizers: &[State<'_>],
    manifest: &'a Manifest,
    file: &'a Reader<impl Read + Seek>,
    matching: &Matching<'_>,
    left_over: &mut Vec<Item>,
) -> Result<Vec<Vec<Option<Entry<'a>>>>> {
    let (mut ours, mut paired) = (HashMap::new(), Vec::<Vec<Option<Entry<'a>>>>::new());
    for (optimizer, state) in optimizers.iter().enumerate() {
        let params = state.plan.params.list.iter().enumerate();
        ours.extend(params.map(|(tensor, param)| (param.name.as_str(), (optimizer, tensor, param))));
        paired.push(state.plan.params.list.iter().map(|_| None).collect());
    }
    for entry in entries(manifest, file)? {
        let (name, own) =
            (entry.name, matching.name_here(entry.name).and_then(|name| ours.get(name.as_str())));
        let Some(&(optimizer, tensor, param)) = own.filter(|(.., param)| param.whole_len == entry.len) else {
            left_over
                .push(if entry.stepped.is_some() { Item::Tensor } else { Item::Weights }(name.to_owned()));
            continue;
        };
        if let Some(other) = paired[optimizer][tensor].replace(entry) {
            return Err(Error::Checkpoint(format!(
                "its `{}` and `{name}` would both be `{}`; rename one of them to `None`",
                other.name, param.name
            )));
        }
    }
    Ok(paired)
}

/// For each of an optimizer's groups, the options that all of its tensors were saved with, if they fit.
/// A group none of whose tensors were saved keeps its own, and so does each that goes into `missing`.
pub(super) fn pair_groups<'a>(
    (optimizer, state): (usize, &State<'_>),
    entries: &[Option<Entry<'a>>],
    missing: &mut Vec<Item>,
) -> Vec<Option<SavedGroup>> {
    let mut found = vec![Vec::new(); state.settings.groups()];
    for (entry, &group) in entries.iter().zip(&state.plan.group_of) {
        if let Some((found, saved)) = found.get_mut(group).zip(entry.as_ref().and_then(Entry::group)) {
            found.push(saved);
        }
    }
    let agreed = |(group, found): (usize, Vec<&'a SavedGroup>)| {
        let first = *found.first()?;
        let fits = found.iter().all(|saved| *saved == first) && state.settings.misfit(group, first).is_none();
        missing.extend((!fits).then_some(Item::Settings { optimizer, group }));
        fits.then(|| first.clone())
    };
    found.into_iter().enumerate().map(agreed).collect()
}

/// `groups`, and those of `saved`'s own settings that the optimizer has a use for.
pub(super) fn taken_settings(
    state: &State<'_>,
    saved: &SavedOptimizer,
    groups: Vec<Option<SavedGroup>>,
) -> TakenSettings {
    let average_decay = saved.settings.average_decay.filter(|_| state.plan.averaged);
    TakenSettings { groups, lr_factor: saved.settings.lr_factor, average_decay, seed: saved.settings.seed }
}
