//! Loading is in two passes: the first reads and checks everything, and changes nothing.

use std::io::{Read, Seek};
use std::iter::zip;

use super::container::Reader;
use super::manifest::{SavedGuard, SavedOptimizer};
use super::pairing::{Entry, pair_groups, pair_tensors, taken_settings};
use super::source::Source;
use super::{Checkpoint, Item, Matching, Unmatched, strict};
use crate::state::{Piece, TakenSettings, batches, check_report};
use crate::step::Counters;
use crate::{Error, Report, Result, State};

/// A load that has passed every check.
pub(super) struct Load<F> {
    file: Reader<F>,
    optimizers: Vec<OptimizerLoad>,
    guard: Option<SavedGuard>,
    keep_settings: bool,
    unmatched: Unmatched,
}

struct OptimizerLoad {
    /// By tensor.
    sources: Vec<Option<Source>>,
    counters: Vec<Counters>,
    report: Option<Report>,
    settings: Option<TakenSettings>,
}

/// The first pass. Without `matching` the load is strict.
pub(super) async fn check<F: Read + Seek>(
    checkpoint: &mut Checkpoint<'_>,
    source: F,
    matching: Option<&Matching<'_>>,
) -> Result<Load<F>> {
    checkpoint.require_distinct_names()?;
    let (mut file, manifest) = Reader::open(source)?;
    let (is_strict, same_names) = (matching.is_none(), Matching::new());
    let (matching, mut unmatched) = (matching.unwrap_or(&same_names), Unmatched::default());
    if is_strict {
        strict::require_same_optimizers(&checkpoint.optimizers, &manifest)?;
    }
    let paired = pair_tensors(&checkpoint.optimizers, &manifest, &file, matching, &mut unmatched.left_over)?;

    let mut optimizers = Vec::new();
    for (index, (state, entries)) in zip(&mut checkpoint.optimizers, &paired).enumerate() {
        let sources = sources(state, entries, (&file, manifest.version), &mut unmatched)?;
        // A run goes on from the optimizer that saved its first tensor.
        let first = entries.iter().flatten().find_map(|entry| entry.stepped).map(|(saved, _)| saved);
        let saved = if is_strict { Some(&manifest.optimizers[index]) } else { first };
        let settings = saved.filter(|_| !matching.keep_settings).map(|saved| {
            let groups = if is_strict {
                saved.settings.groups.iter().cloned().map(Some).collect()
            } else {
                pair_groups((index, state), entries, &mut unmatched.missing)
            };
            taken_settings(state, saved, groups)
        });
        settings.iter().try_for_each(|settings| check_settings(state, settings))?;
        let report = saved.map(|saved| report(state, saved)).transpose()?;
        optimizers.push(OptimizerLoad {
            counters: counters(state, &sources).await?,
            sources,
            report,
            settings,
        });
    }
    match (&checkpoint.guard, &manifest.guard) {
        (Some(_), Some(saved)) => saved.validate()?,
        (Some(_), None) => unmatched.missing.push(Item::Guard),
        (None, Some(_)) => unmatched.left_over.push(Item::Guard),
        (None, None) => {}
    }
    if is_strict {
        strict::require_none(&unmatched)?;
    } else if paired.iter().flatten().all(Option::is_none) && !unmatched.missing.is_empty() {
        return Err(Error::Checkpoint(format!(
            "none of its tensors match; {unmatched}. See `Matching::rename`"
        )));
    }

    for (state, load) in zip(&checkpoint.optimizers, &optimizers) {
        batches(state.plan).try_for_each(|batch| load.read(state, batch, &mut file).map(drop))?;
    }
    Ok(Load { file, optimizers, guard: manifest.guard, keep_settings: matching.keep_settings, unmatched })
}

impl<F: Read + Seek> Load<F> {
    /// The second pass, on the checkpoint that the first had.
    pub async fn apply(mut self, checkpoint: &mut Checkpoint<'_>) -> Result<Unmatched> {
        // A report shows the scale of the next step, which is no longer the saved one under another guard.
        let mut loss_scale = self.guard.map(|_| 1.0);
        if let Some(guard) = &mut checkpoint.guard {
            if let Some(saved) = self.guard {
                guard.load(saved, self.keep_settings).await?;
            }
            let (scale, _) = guard.scaler_async().await?;
            loss_scale =
                self.guard.is_none_or(|saved| saved.scaler.loss_scale != scale).then_some(scale.into());
        }
        for (state, load) in zip(&mut checkpoint.optimizers, self.optimizers) {
            for batch in batches(state.plan) {
                let pieces = load.read(state, batch, &mut self.file)?;
                state.place.write(&pieces).await?;
            }
            state.place.write_counters(0, load.counters).await?;
            let mut report = match load.report {
                Some(report) => report,
                None => state.place.read_report().await?,
            };
            report.loss_scale = loss_scale.unwrap_or(report.loss_scale);
            state.place.write_report(report).await?;
            load.settings.iter().try_for_each(|settings| state.settings.load(settings))?;
        }
        Ok(self.unmatched)
    }
}

impl OptimizerLoad {
    fn read(
        &self,
        state: &State<'_>,
        batch: Vec<(usize, std::ops::Range<u64>)>,
        file: &mut Reader<impl Read + Seek>,
    ) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for (tensor, chunk) in batch {
            if let Some(source) = &self.sources[tensor] {
                source.read((state, tensor), chunk, file, &mut pieces)?;
            }
        }
        Ok(pieces)
    }
}

fn sources(
    state: &State<'_>,
    entries: &[Option<Entry<'_>>],
    file: (&Reader<impl Read + Seek>, u64),
    unmatched: &mut Unmatched,
) -> Result<Vec<Option<Source>>> {
    let source = |(tensor, entry): (usize, &Option<Entry<'_>>)| match entry {
        Some(entry) => Source::new((state, tensor), entry, file, unmatched).map(Some),
        None => {
            unmatched.missing.push(Item::Tensor(state.plan.params.list[tensor].name.clone()));
            Ok(None)
        }
    };
    entries.iter().enumerate().map(source).collect()
}

/// Every tensor's counters after the load. Only one that brings both weights and average undoes a swap.
async fn counters(state: &mut State<'_>, sources: &[Option<Source>]) -> Result<Vec<Counters>> {
    let mut counters = state.place.read_counters(0..sources.len()).await?;
    for (tensor, (counters, source)) in zip(&mut counters, sources).enumerate() {
        let Some(source) = source else { continue };
        if !source.weights || source.average != state.plan.averaged {
            state.plan.check_not_swapped(tensor, counters.swapped)?;
        }
        *counters = source.counters;
    }
    Ok(counters)
}

fn check_settings(state: &State<'_>, settings: &TakenSettings) -> Result<()> {
    state.settings.check(settings, state.plan).map_err(|error| {
        Error::Checkpoint(format!(
            "this optimizer cannot take its settings: {error}. To do without them, see `Matching::keep_settings`"
        ))
    })
}

fn report(state: &State<'_>, saved: &SavedOptimizer) -> Result<Report> {
    let mut report = saved.report();
    check_report(&report).map_err(|error| Error::Checkpoint(format!("its report: {error}")))?;
    if !state.plan.params.leads() && saved.tensors.values().all(|tensor| tensor.shard.is_none()) {
        report.non_finite = 0;
    }
    Ok(report)
}
