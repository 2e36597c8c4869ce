use std::sync::OnceLock;

use wgpu::{BindGroup, Buffer, BufferSlice, BufferUsages};

use super::batch::{Batch, Packer};
use super::device::{ALIGNMENT, Resources};
use super::dispatch::Dispatch;
use super::engine::Engine;
use super::layouts::{self, Job, Partial};
use super::segments::Segments;
use super::source::{AVERAGE_BINDING, FIRST_WINDOW, Pass, STATE_BINDING, Variant};
use crate::Result;

/// The buffers of one step's tensors, checked and ready to dispatch; from
/// [`Optimizer::bind`](crate::Optimizer::bind).
///
/// It holds no state. Keep it while the buffers stay the same, or bind anew at every step.
pub struct Binding {
    pub(super) owner: u64,
    segments: Segments,
    /// With its class.
    pub(super) prepares: Vec<(usize, Dispatch)>,
    steps: Vec<Bound>,
    /// `steps` with their pipelines: those that do not clip by value, and those that do.
    ready: [OnceLock<Vec<Dispatch>>; 2],
    /// Planned when a guard first measures this binding.
    norm: OnceLock<Norm>,
}

pub(super) struct Norm {
    pub dispatches: Vec<Dispatch>,
    /// `None` if there are no elements.
    pub partials: Option<BindGroup>,
}

impl Binding {
    pub(super) fn new(engine: &Engine, segments: Segments) -> Result<Self> {
        let resources = &engine.resources;
        let mut tables = Tables::default();
        let (mut lists, leads) = (Vec::new(), engine.plan.params.leads().into());
        for (class, share) in
            segments.classes.iter().enumerate().filter(|(_, share)| !share.tensors.is_empty())
        {
            let bound = |(position, &tensor): (usize, &usize)| layouts::Bound {
                tensor: tensor as u32,
                record: engine.tensors[tensor].record,
                group: engine.tensors[tensor].group,
                noise_key: engine.plan.params.list[tensor].key,
                reports: (lists.is_empty() && position == 0).into(),
                leads,
            };
            let list: Vec<_> = share.tensors.iter().enumerate().map(bound).collect();
            lists.push((class, list.len() as u32, tables.add(resources, &list)));
        }
        let planned = plan(engine, &segments, Pass::Step, &mut tables, &mut 0);

        let (prepares, steps) = resources.caught(|| {
            let tables = tables.upload(resources)?;
            let prepare = |(class, count, list): (usize, u32, TableRange)| {
                let own = &engine.classes[class];
                let bindings = [list.slice(&tables), engine.ledger.slice(..), own.records.slice(..)];
                let bind_group = resources.bind_group(&engine.prepare_layout, (0..).zip(bindings));
                let width = count.div_ceil(64).min(resources.limits.max_compute_workgroups_per_dimension);
                (class, Dispatch { pipeline: own.prepare.clone(), bind_group, grid: (width, 1) })
            };
            let step = |planned: &Planned| {
                let own = &engine.classes[planned.class];
                let chunk = &own.arena.chunks[planned.batch.chunk];
                let bindings = [
                    (1, Some(&engine.ledger)),
                    (2, Some(&own.records)),
                    (STATE_BINDING, chunk.tiles.as_ref()),
                    (AVERAGE_BINDING, chunk.average.as_ref()),
                ];
                planned.bind(
                    engine,
                    &segments,
                    &tables,
                    bindings.into_iter().filter_map(|(number, buffer)| Some((number, buffer?))),
                )
            };
            Ok((lists.into_iter().map(prepare).collect(), planned.iter().map(step).collect()))
        })?;
        Ok(Self {
            owner: engine.serial,
            segments,
            prepares,
            steps,
            ready: Default::default(),
            norm: OnceLock::new(),
        })
    }

    /// The dispatches of an unguarded step: those over the elements, and a tiny one before them
    /// for each kind of tensor.
    pub fn dispatches(&self) -> usize {
        self.prepares.len() + self.steps.len()
    }

    pub(super) fn steps(&self, engine: &Engine, clamps: bool) -> Result<&[Dispatch]> {
        let ready = &self.ready[usize::from(clamps)];
        if let Some(steps) = ready.get() {
            return Ok(steps);
        }
        let steps = self.steps.iter().map(|step| step.compile(engine, clamps)).collect::<Result<_>>()?;
        Ok(ready.get_or_init(|| steps))
    }

    pub(super) fn norm(&self, engine: &Engine) -> Result<&Norm> {
        if let Some(norm) = self.norm.get() {
            return Ok(norm);
        }
        let resources = &engine.resources;
        let (mut tables, mut count) = (Tables::default(), 0);
        let planned = plan(engine, &self.segments, Pass::Norm, &mut tables, &mut count);
        let bytes = u64::from(count) * size_of::<Partial>() as u64;
        resources.check_fits("the partial sums of the norm", bytes)?;
        let norm = resources.caught(|| {
            let tables = tables.upload(resources)?;
            let partials = resources.buffer("fusestep partial sums", bytes, BufferUsages::STORAGE);
            let dispatches = planned.iter().map(|planned| {
                planned.bind(engine, &self.segments, &tables, [(2, &partials)]).compile(engine, false)
            });
            let bind_group =
                (count > 0).then(|| resources.bind_group(&engine.single_layout, [(0, partials.slice(..))]));
            Ok(Norm { dispatches: dispatches.collect::<Result<_>>()?, partials: bind_group })
        })?;
        Ok(self.norm.get_or_init(|| norm))
    }
}

/// A batch whose jobs have their place in a table.
struct Planned {
    class: usize,
    variant: Variant,
    batch: Batch,
    jobs: TableRange,
}

fn plan(
    engine: &Engine,
    segments: &Segments,
    pass: Pass,
    tables: &mut Tables,
    partials: &mut u32,
) -> Vec<Planned> {
    let resources = &engine.resources;
    let max_workgroups = resources.limits.max_compute_workgroups_per_dimension;
    let mut planned = Vec::new();
    for (class, share) in segments.classes.iter().enumerate() {
        let (own, layout) = (&engine.classes[class], &engine.plan.classes[class].layout);
        let (launch, unit) = (own.kernels.launch(pass), own.arena.tiling.unit as u32);
        for (wide, segments) in [(true, &share.wide), (false, &share.narrow)] {
            let packer = Packer {
                pass,
                wide,
                window_bytes: resources.window,
                alignment: resources.limits.min_storage_buffer_offset_alignment.max(16).into(),
                max_windows: own.kernels.max_windows(resources, pass),
                max_grid: (
                    max_workgroups,
                    max_workgroups.min(resources.window as u32 / size_of::<Job>() as u32),
                ),
                unit,
                workgroup_elements: launch.workgroup_size * launch.units * unit,
                sizes: (layout.weights.size() as u32, layout.gradient.size() as u32),
            };
            planned.extend(packer.pack(segments, partials).into_iter().map(|batch| {
                let variant = Variant { pass, wide, clamps: false, windows: batch.kind };
                Planned { class, variant, jobs: tables.add(resources, &batch.jobs), batch }
            }));
        }
    }
    planned
}

impl Planned {
    fn bind<'a>(
        &self,
        engine: &Engine,
        segments: &Segments,
        tables: &[Buffer],
        own: impl IntoIterator<Item = (u32, &'a Buffer)>,
    ) -> Bound {
        let Self { class, variant, .. } = *self;
        let layout = engine.classes[class].kernels.layout(&engine.resources, variant.pass, variant.windows);
        let mut bindings = vec![(0, self.jobs.slice(tables))];
        for (number, buffer) in own {
            bindings.push((number, buffer.slice(..)));
        }
        bindings.extend((0..self.variant.windows.count()).map(|index| {
            let spare = u64::from(index) * ALIGNMENT;
            let slice = match self.batch.windows.get(index as usize) {
                Some(window) => segments.buffers[window.buffer].slice(window.start..window.end),
                None => engine.spare.slice(spare..spare + 16),
            };
            (FIRST_WINDOW + index, slice)
        }));
        let bind_group = engine.resources.bind_group(&layout, bindings);
        Bound { class, variant, bind_group, grid: (self.batch.width, self.batch.jobs.len() as u32) }
    }
}

/// A dispatch but for its pipeline, which depends on whether the step clips by value.
struct Bound {
    class: usize,
    variant: Variant,
    bind_group: BindGroup,
    grid: (u32, u32),
}

impl Bound {
    fn compile(&self, engine: &Engine, clamps: bool) -> Result<Dispatch> {
        let pipeline = engine.classes[self.class]
            .kernels
            .pipeline(&engine.resources, Variant { clamps, ..self.variant })?;
        Ok(Dispatch { pipeline, bind_group: self.bind_group.clone(), grid: self.grid })
    }
}

/// Many small tables, uploaded in as few buffers as hold them.
#[derive(Default)]
struct Tables(Vec<Vec<u8>>);

struct TableRange {
    page: usize,
    bytes: std::ops::Range<u64>,
}

impl Tables {
    fn add(&mut self, resources: &Resources, table: &[impl bytemuck::Pod]) -> TableRange {
        let table: &[u8] = bytemuck::cast_slice(table);
        if self.0.last().is_none_or(|page| (page.len() + table.len()) as u64 > resources.window) {
            self.0.push(Vec::new());
        }
        let page = self.0.len() - 1;
        let start = self.0[page].len();
        self.0[page].extend_from_slice(table);
        self.0[page].resize((start + table.len()).next_multiple_of(ALIGNMENT as usize), 0);
        TableRange { page, bytes: start as u64..(start + table.len()) as u64 }
    }

    fn upload(self, resources: &Resources) -> Result<Vec<Buffer>> {
        self.0.iter().map(|page| resources.table("fusestep jobs", page, BufferUsages::empty())).collect()
    }
}

impl TableRange {
    fn slice<'a>(&self, pages: &'a [Buffer]) -> BufferSlice<'a> {
        pages[self.page].slice(self.bytes.clone())
    }
}
