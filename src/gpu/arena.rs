//! Where state lies in GPU memory.
//!
//! All of a class's planes share one binding, since a device may have only eight. They are
//! interleaved in tiles, so that each load of neighbouring invocations is contiguous.

use std::ops::Range;

use wgpu::{Buffer, BufferSlice};

use super::device::Resources;
use crate::formats::Layout;
use crate::plan::Plan;
use crate::{Dtype, Result};

/// The units in a tile. A large tile's rows fill whole pages, which a CPU's prefetcher needs: a
/// software driver steps 1.5 times as fast on them. A small one pads each tensor less.
const LARGE_TILE: usize = 256;
const SMALL_TILE: usize = 32;
const _: () = assert!(crate::state::GRAIN.is_multiple_of(8 * LARGE_TILE as u64));

/// The most bytes of padding for which large tiles are used.
const PADDING_BYTES: u64 = 2 << 20;

/// Each invocation's share of a row: some of one plane's bytes for its unit.
#[derive(Clone)]
pub(super) struct Row {
    plane: usize,
    /// Where these bytes start among the `stride` that the plane has for a unit.
    offset: usize,
    stride: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub(super) struct Tiling {
    /// The elements in a unit: as many as make 16 bytes of the narrower tensor.
    pub unit: usize,
    /// The units in a tile.
    pub units: usize,
    pub rows: Vec<Row>,
}

impl Tiling {
    /// The tiling of one of `plan`'s classes, for bindings of `window` bytes.
    pub fn new(plan: &Plan, class: usize, window: u64) -> Self {
        let layout = &plan.classes[class].layout;
        let unit = 16 / layout.weights.size().min(layout.gradient.size());
        let rows = layout.planes.iter().enumerate().flat_map(|(plane, kind)| {
            let stride = kind.size() * unit;
            (0..stride).step_by(16).map(move |offset| Row { plane, offset, stride, bytes: stride.min(16) })
        });
        let (large, bytes) =
            ((unit * LARGE_TILE) as u64, layout.bytes() as u64 + if plan.averaged { 4 } else { 0 });
        let members = plan.params.list.iter().zip(&plan.class_of).filter(|(_, own)| **own == class);
        let padding: u64 = members.map(|(param, _)| param.len.next_multiple_of(large) - param.len).sum();
        let fits = padding * bytes <= PADDING_BYTES && large <= capacity(layout, window);
        Self { unit, units: if fits { LARGE_TILE } else { SMALL_TILE }, rows: rows.collect() }
    }

    /// The words of state in a unit.
    pub fn words(&self) -> usize {
        self.rows.iter().map(|row| row.bytes / 4).sum()
    }

    /// The elements in a tile.
    pub fn tile(&self) -> u64 {
        (self.unit * self.units) as u64
    }

    /// Calls `copy` with each run of bytes in the tiles of so many elements: its place in them, its
    /// plane, and its place in that plane.
    pub fn for_each_run(&self, elements: u64, mut copy: impl FnMut(Range<usize>, usize, Range<usize>)) {
        let mut tiled = 0;
        for tile in 0..elements.div_ceil(self.tile()) as usize {
            for row in &self.rows {
                let (runs, len) = if row.bytes == row.stride {
                    (1, row.bytes * self.units)
                } else {
                    (self.units, row.bytes)
                };
                for run in 0..runs {
                    let planar = (tile * self.units + run) * row.stride + row.offset;
                    copy(tiled..tiled + len, row.plane, planar..planar + len);
                    tiled += len;
                }
            }
        }
    }
}

/// The most elements in a chunk. It is a power of two, as a vector's pieces are, so that the cuts
/// in a long tensor coincide.
fn capacity(layout: &Layout, window: u64) -> u64 {
    1 << (window / layout.bytes().max(Dtype::F32.size()) as u64).ilog2()
}

/// One class's state, in chunks that each fit one binding.
pub(super) struct Arena {
    pub tiling: Tiling,
    bytes: u64,
    capacity: u64,
    lens: Vec<u64>,
    pub chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub tiles: Option<Buffer>,
    pub average: Option<Buffer>,
}

/// Where a tensor's state starts: a chunk, and an element in it.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    chunk: usize,
    offset: u64,
}

/// Consecutive elements in one chunk.
pub(super) struct Run {
    pub chunk: usize,
    pub elements: Range<u64>,
}

impl Arena {
    pub fn new(plan: &Plan, class: usize, window: u64) -> Self {
        let (layout, tiling) = (&plan.classes[class].layout, Tiling::new(plan, class, window));
        Self {
            tiling,
            bytes: layout.bytes() as u64,
            capacity: capacity(layout, window),
            lens: Vec::new(),
            chunks: Vec::new(),
        }
    }

    /// Reserves room for a tensor. Only one that is longer than a chunk is split.
    pub fn place(&mut self, len: u64) -> Placement {
        let mut rest = len.next_multiple_of(self.tiling.tile());
        if let Some(used) = self.lens.last_mut().filter(|used| **used + rest <= self.capacity) {
            let offset = std::mem::replace(used, *used + rest);
            return Placement { chunk: self.lens.len() - 1, offset };
        }
        let placement = Placement { chunk: self.lens.len(), offset: 0 };
        while rest > 0 {
            self.lens.push(rest.min(self.capacity));
            rest -= rest.min(self.capacity);
        }
        placement
    }

    /// Allocates what has been reserved, adding to `granted`. Returns whether there was room.
    pub async fn allocate(
        &mut self,
        resources: &Resources,
        averaged: bool,
        granted: &mut u64,
    ) -> Result<bool> {
        for &len in &self.lens {
            let mut buffers = [None, None];
            for (buffer, size) in
                buffers.iter_mut().zip([len * self.bytes, if averaged { len * 4 } else { 0 }])
            {
                if size > 0 {
                    let Some(allocated) = resources.allocate("fusestep state", size).await? else {
                        return Ok(false);
                    };
                    *buffer = Some(allocated);
                    *granted += size;
                }
            }
            let [tiles, average] = buffers;
            self.chunks.push(Chunk { tiles, average });
        }
        Ok(true)
    }

    /// The longest run that starts at a tensor's element `start` and ends by `end`.
    pub fn run(&self, placement: Placement, start: u64, end: u64) -> Run {
        let at = placement.offset + start;
        let offset = at % self.capacity;
        Run {
            chunk: placement.chunk + (at / self.capacity) as usize,
            elements: offset..self.capacity.min(offset + end - start),
        }
    }

    fn runs(&self, placement: Placement, mut range: Range<u64>) -> impl Iterator<Item = Run> {
        std::iter::from_fn(move || {
            let run = (!range.is_empty()).then(|| self.run(placement, range.start, range.end))?;
            range.start += run.elements.end - run.elements.start;
            Some(run)
        })
    }

    /// The state of a tensor's elements `range`, which are whole tiles.
    pub fn tiles(&self, placement: Placement, range: Range<u64>) -> Vec<BufferSlice<'_>> {
        self.slices(placement, range, self.bytes, |chunk| &chunk.tiles)
    }

    pub fn averages(&self, placement: Placement, range: Range<u64>) -> Vec<BufferSlice<'_>> {
        self.slices(placement, range, 4, |chunk| &chunk.average)
    }

    fn slices(
        &self,
        placement: Placement,
        range: Range<u64>,
        size: u64,
        of: fn(&Chunk) -> &Option<Buffer>,
    ) -> Vec<BufferSlice<'_>> {
        let slice = |Run { chunk, elements }| {
            Some(of(&self.chunks[chunk]).as_ref()?.slice(elements.start * size..elements.end * size))
        };
        self.runs(placement, range).filter_map(slice).collect()
    }
}
