//! Turns segments into the dispatches of one pass.

use wgpu::{BindGroup, Buffer};

use super::batch::{Batch, Packer, Segment};
use super::device::ALIGNMENT;
use super::dispatch::Dispatch;
use super::engine::Engine;
use super::layouts::Job;
use super::source::{FIRST_WINDOW, Pass, Variant};
use super::tables::Tables;
use crate::Result;

/// A dispatch but for its pipeline, which may depend on the step's settings.
pub(super) struct Bound {
    class: usize,
    pub variant: Variant,
    bind_group: BindGroup,
    grid: (u32, u32),
}

impl Bound {
    /// `pass` has the bindings of the pass that this was bound for.
    pub fn compile(&self, engine: &Engine, pass: Pass) -> Result<Dispatch> {
        let pipeline = engine.classes[self.class]
            .kernels
            .pipeline(&engine.resources, Variant { pass, ..self.variant })?;
        Ok(Dispatch { pipeline, bind_group: self.bind_group.clone(), grid: self.grid })
    }
}

/// Binds `segments` of the caller's `buffers`. `own` gives a class's and a chunk's buffer for each
/// of the pass's bindings other than its jobs and windows.
pub(super) fn bind<'a>(
    engine: &Engine,
    pass: Pass,
    buffers: &[Buffer],
    segments: impl Iterator<Item = Segment>,
    own: impl Fn(usize, usize, u32) -> &'a Buffer,
) -> Result<Vec<Bound>> {
    let resources = &engine.resources;
    let mut segments: Vec<_> = segments.collect();
    let kind = |segment: &Segment| (segment.class, !segment.wide);
    segments.sort_by_key(kind);
    let (mut tables, mut batches) = (Tables::default(), Vec::new());
    for alike in segments.chunk_by_mut(|a, b| kind(a) == kind(b)) {
        let Segment { class, wide, .. } = alike[0];
        for batch in packer(engine, pass, class, wide).pack(alike) {
            batches.push((class, wide, tables.add(resources, &batch.jobs), batch));
        }
    }
    resources.caught(|| {
        let tables = tables.upload(resources)?;
        let bind =
            batches.iter().map(|(class, wide, jobs, Batch { chunk, windows, kind, width, jobs: list })| {
                let kernels = &engine.classes[*class].kernels;
                let own = kernels.own_bindings(pass).into_iter().map(|(number, _)| {
                    (
                        number,
                        if number == 0 { jobs.slice(&tables) } else { own(*class, *chunk, number).slice(..) },
                    )
                });
                let windows = (0..kind.count()).map(|index| {
                    let spare = u64::from(index) * ALIGNMENT;
                    let slice = match windows.get(index as usize) {
                        Some(window) => buffers[window.buffer].slice(window.start..window.end),
                        None => engine.spare.slice(spare..spare + 16),
                    };
                    (FIRST_WINDOW + index, slice)
                });
                Bound {
                    class: *class,
                    variant: Variant { pass, wide: *wide, windows: *kind },
                    bind_group: resources
                        .bind_group(&kernels.layout(resources, pass, *kind), own.chain(windows)),
                    grid: (*width, list.len() as u32),
                }
            });
        Ok(bind.collect())
    })
}

fn packer(engine: &Engine, pass: Pass, class: usize, wide: bool) -> Packer {
    let (resources, own, layout) =
        (&engine.resources, &engine.classes[class], &engine.plan.classes[class].layout);
    let max_workgroups = resources.limits.max_compute_workgroups_per_dimension;
    Packer {
        pass,
        wide,
        window_bytes: resources.window,
        alignment: resources.limits.min_storage_buffer_offset_alignment.max(16).into(),
        max_windows: own.kernels.max_windows(resources, pass),
        max_grid: (max_workgroups, max_workgroups.min(resources.window as u32 / size_of::<Job>() as u32)),
        unit: own.arena.tiling.unit as u32,
        workgroup_elements: own.kernels.workgroup_elements(pass),
        sizes: (layout.weights.size() as u32, layout.gradient.size() as u32),
    }
}
