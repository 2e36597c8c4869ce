//! Loading is in two passes: the first checks everything and changes nothing.

use std::collections::HashSet;
use std::io::{Read, Seek};

use super::file::Container;
use super::manifest::{SavedOptimizer, SavedTensor, arrays};
use super::save::fields;
use super::{Checkpoint, version1};
use crate::error::in_range;
use crate::formats::{Decoded, Layout};
use crate::state::{Field, chunks};
use crate::step::Counters;
use crate::{Error, Result, State};

/// How one tensor is to be loaded.
struct Source {
    layout: Layout,
    /// Where this optimizer's first element is in the file's arrays.
    start: u64,
    /// For the compact moments of version 1.
    ratio_scale: Option<f32>,
    counters: Counters,
}

pub(super) async fn read(checkpoint: &mut Checkpoint<'_>, source: impl Read + Seek) -> Result<()> {
    let (mut file, manifest) = Container::open(source)?;
    let (theirs, ours) = (manifest.optimizers.len(), checkpoint.optimizers.len());
    if theirs != ours {
        return Err(Error::Checkpoint(format!("it holds {theirs} optimizers, but {ours} were given")));
    }
    let checks = checkpoint
        .optimizers
        .iter()
        .zip(&manifest.optimizers)
        .map(|(state, saved)| check(state, manifest.version, saved, &file));
    let sources = checks.collect::<Result<Vec<_>>>()?;
    let guard = match (&mut checkpoint.guard, &manifest.guard) {
        (Some(_), None) => return Err(Error::Checkpoint("it holds no guard; load it without one".into())),
        (Some(guard), Some(saved)) => {
            let valid = saved
                .config
                .validate()
                .and_then(|()| in_range("loss_scale", saved.scaler.loss_scale.into(), crate::guard::SCALES));
            valid.map_err(|error| Error::Checkpoint(format!("its guard: {error}")))?;
            Some((guard, saved))
        }
        (None, _) => None,
    };

    for ((state, saved), sources) in checkpoint.optimizers.iter_mut().zip(&manifest.optimizers).zip(sources) {
        for (tensor, source) in sources.iter().enumerate() {
            load_tensor(state, tensor, source, &mut file).await?;
        }
        state.place.write_counters(0, sources.iter().map(|source| source.counters).collect()).await?;
        let mut report = saved.report;
        if !state.plan.params.leads() && saved.tensors.values().all(|tensor| tensor.shard.is_none()) {
            report.non_finite = 0;
        }
        state.place.write_report(report).await?;
        state.settings.load(&saved.settings)?;
    }
    if let Some((guard, saved)) = guard {
        guard.place.write(saved.scaler).await?;
        *guard.config = saved.config;
    }
    Ok(())
}

fn check<F: Read + Seek>(
    state: &State<'_>,
    version: u64,
    saved: &SavedOptimizer,
    file: &Container<F>,
) -> Result<Vec<Source>> {
    let params = &state.plan.params.list;
    let ours: HashSet<_> = params.iter().map(|param| &param.name).collect();
    let missing: Vec<_> =
        params.iter().map(|param| &param.name).filter(|name| !saved.tensors.contains_key(*name)).collect();
    let extra: Vec<_> = saved.tensors.keys().filter(|name| !ours.contains(name)).collect();
    if !missing.is_empty() || !extra.is_empty() {
        return Err(Error::Checkpoint(format!(
            "its tensors differ. Only in this optimizer: {}. Only in the file: {}",
            some_of(&missing),
            some_of(&extra)
        )));
    }
    state.settings.check(&saved.settings, state.plan)?;
    let source = |(tensor, param): (usize, &crate::params::Param)| {
        let (class, entry) = (state.plan.class(tensor), &saved.tensors[&param.name]);
        let packs = file.metadata.info(&format!("moments/{}", param.name)).is_some();
        let layout = Layout::new(&class.structure, param.weights, param.gradient, saved.format, packs);
        let source = check_tensor(state, tensor, entry, layout, version)
            .map_err(|problem| Error::Checkpoint(format!("tensor `{}` {problem}", param.name)))?;
        for field in fields(state, tensor) {
            for (name, dtype) in arrays(field, &param.name, &class.structure, &source.layout) {
                file.expect(&name, dtype, entry.held().end - entry.held().start)?;
            }
        }
        Ok(source)
    };
    params.iter().enumerate().map(source).collect()
}

fn check_tensor(
    state: &State<'_>,
    tensor: usize,
    saved: &SavedTensor,
    layout: Layout,
    version: u64,
) -> Result<Source, String> {
    let (param, class, group) =
        (&state.plan.params.list[tensor], state.plan.class(tensor), state.plan.group_of[tensor]);
    if (saved.len, saved.dtype) != (param.whole_len, param.weights) {
        return Err(format!(
            "has {} {} elements in the file, but {} {} here",
            saved.len, saved.dtype, param.whole_len, param.weights
        ));
    }
    if saved.group != group {
        return Err(format!("is in group {} in the file, but in group {group} here", saved.group));
    }
    let held = saved.held();
    if param.offset < held.start || param.offset + param.len > held.end {
        return Err(format!(
            "has only the shard {held:?} in this file; join the shards with `checkpoint::merge`"
        ));
    }
    let ratio_scale = (version == 1 && layout.moments().is_some()).then_some(saved.ratio_scale);
    if i64::try_from(saved.steps).is_err()
        || ratio_scale.is_some_and(|scale| !version1::is_scale(scale, saved.started))
    {
        return Err("has a step count or ratio scale that is out of range".into());
    }
    let mut counters = Counters { steps: saved.steps, started: saved.started, ..Counters::default() };
    for (value, name) in counters.saved.iter_mut().zip(&class.structure.scalars) {
        let finite = saved.scalars.get(*name).filter(|value| (**value as f32).is_finite());
        *value = *finite.ok_or_else(|| format!("lacks a finite scalar `{name}`"))?;
    }
    Ok(Source { layout, start: param.offset - held.start, ratio_scale, counters })
}

async fn load_tensor<F: Read + Seek>(
    state: &mut State<'_>,
    tensor: usize,
    source: &Source,
    file: &mut Container<F>,
) -> Result<()> {
    let (param, class) = (&state.plan.params.list[tensor], state.plan.class(tensor));
    let mut buffers = Vec::new();
    for field in fields(state, tensor) {
        let names = arrays(field, &param.name, &class.structure, &source.layout);
        for chunk in chunks(0..param.len, param.len) {
            let len = chunk.end - chunk.start;
            field.size(&source.layout, len, &mut buffers);
            for ((name, _), bytes) in names.iter().zip(&mut buffers) {
                file.read(name, source.start + chunk.start, bytes)?;
            }
            if field == Field::Planes && (source.layout != class.layout || source.ratio_scale.is_some()) {
                let mut decoded = Decoded::new(&source.layout, &buffers, len as usize);
                if let Some(scale) = source.ratio_scale {
                    version1::decode_moments(&source.layout, &buffers, scale, &mut decoded);
                }
                field.size(&class.layout, len, &mut buffers);
                let noise = state.noise(tensor, source.counters.steps, chunk.start);
                decoded.encode(&class.layout, noise, &mut buffers);
            }
            state.place.write(tensor, field, chunk, &buffers).await?;
        }
    }
    Ok(())
}

fn some_of(names: &[&String]) -> String {
    let shown: Vec<_> = names.iter().take(5).map(|name| format!("`{name}`")).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=5 => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - 5),
    }
}
