use std::collections::BTreeMap;
use std::sync::OnceLock;

use super::dispatch::Dispatch;
use super::engine::{Engine, next_serial};
use super::layouts;
use super::norm::Norm;
use super::passes::{self, Bound};
use super::segments::Segments;
use super::source::{Pass, STATE_BINDING};
use super::tables::Tables;
use crate::Result;

/// The buffers of one step's tensors, checked and ready to dispatch; from
/// [`Optimizer::bind`](crate::Optimizer::bind).
///
/// It holds no state. Keep it while the buffers stay the same, or bind anew at every step.
pub struct Binding {
    pub(super) serial: u64,
    pub(super) owner: u64,
    pub(super) segments: Segments,
    pub(super) prepares: Vec<Prepare>,
    steps: Vec<Bound>,
    /// `steps` with their pipelines: those that do not clip by value, and those that do.
    ready: [OnceLock<Vec<Dispatch>>; 2],
    /// Planned when they are first needed.
    norm: OnceLock<Norm>,
    swaps: OnceLock<Vec<Dispatch>>,
}

/// The dispatch that works out the numbers of one class's tensors.
pub(super) struct Prepare {
    pub class: usize,
    /// The groups whose numbers it reads, in that order.
    pub groups: Vec<usize>,
    pub dispatch: Dispatch,
}

impl Binding {
    pub(super) fn new(engine: &Engine, segments: Segments) -> Result<Self> {
        let own = |class, chunk, number| engine.buffer(class, chunk, number);
        let mut steps =
            passes::bind(engine, Pass::Step { clamps: false }, &segments.buffers, segments.stepped(), own)?;
        if engine.plan.averaged {
            steps.extend(passes::bind(engine, Pass::Follow, &segments.buffers, segments.frozen(), own)?);
        }
        Ok(Self {
            serial: next_serial(),
            owner: engine.serial,
            prepares: prepares(engine, &segments)?,
            segments,
            steps,
            ready: Default::default(),
            norm: OnceLock::new(),
            swaps: OnceLock::new(),
        })
    }

    /// The dispatches of an unguarded step: those over the elements, and a tiny one before them
    /// for each kind of tensor.
    pub fn dispatches(&self) -> usize {
        self.prepares.len() + self.steps.len()
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = usize> {
        self.segments.tensors.iter().map(|(tensor, _)| *tensor)
    }

    pub(super) fn steps(&self, engine: &Engine, clamps: bool) -> Result<&[Dispatch]> {
        let compile = |bound: &Bound| match bound.variant.pass {
            Pass::Step { .. } => bound.compile(engine, Pass::Step { clamps }),
            other => bound.compile(engine, other),
        };
        kept(&self.ready[usize::from(clamps)], || self.steps.iter().map(compile).collect()).map(Vec::as_slice)
    }

    pub(super) fn norm(&self, engine: &Engine) -> Result<&Norm> {
        kept(&self.norm, || Norm::new(engine, &self.segments))
    }

    pub(super) fn swaps(&self, engine: &Engine) -> Result<&[Dispatch]> {
        let plan = || {
            let stashes = engine.stashes()?;
            let own = |class: usize, chunk: usize, number| match number {
                STATE_BINDING => &stashes[class][chunk],
                _ => engine.buffer(class, chunk, number),
            };
            let bound = passes::bind(
                engine,
                Pass::Swap,
                &self.segments.buffers,
                self.segments.list.iter().copied(),
                own,
            )?;
            bound.iter().map(|bound| bound.compile(engine, Pass::Swap)).collect()
        };
        kept(&self.swaps, plan).map(Vec::as_slice)
    }
}

/// What `cell` holds, once `make` has succeeded.
pub(super) fn kept<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

fn prepares(engine: &Engine, segments: &Segments) -> Result<Vec<Prepare>> {
    let (resources, plan) = (&engine.resources, &engine.plan);
    let mut classes = BTreeMap::<usize, Vec<_>>::new();
    for &(tensor, frozen) in &segments.tensors {
        classes.entry(plan.class_of[tensor]).or_default().push((tensor, frozen));
    }
    let (mut tables, mut lists, leads) = (Tables::default(), Vec::new(), plan.params.leads().into());
    for (class, members) in classes {
        let mut groups: Vec<_> = members.iter().map(|(tensor, _)| plan.group_of[*tensor]).collect();
        groups.sort_unstable();
        groups.dedup();
        let bound = |&(tensor, frozen): &(usize, bool)| layouts::Bound {
            tensor: tensor as u32,
            record: engine.tensors[tensor].record,
            group: groups.partition_point(|group| *group < plan.group_of[tensor]) as u32,
            noise_key: plan.params.list[tensor].key,
            reports: (tensor == segments.tensors[0].0).into(),
            leads,
            frozen: frozen.into(),
        };
        let list: Vec<_> = members.iter().map(bound).collect();
        lists.push((class, groups, list.len() as u32, tables.add(resources, &list)));
    }
    resources.caught(|| {
        let tables = tables.upload(resources)?;
        let prepares = lists.into_iter().map(|(class, groups, count, list)| {
            let own = &engine.classes[class];
            let bindings = [list.slice(&tables), engine.ledger.slice(..), own.records.slice(..)];
            let bind_group = resources.bind_group(&engine.prepare_layout, (0..).zip(bindings));
            let width = count.div_ceil(64).min(resources.limits.max_compute_workgroups_per_dimension);
            Prepare {
                class,
                groups,
                dispatch: Dispatch { pipeline: own.prepare.clone(), bind_group, grid: (width, 1) },
            }
        });
        Ok(prepares.collect())
    })
}
