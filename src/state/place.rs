//! What a place gives [`State`](super::State): its stored bytes, in element order.

use std::ops::Range;
use std::pin::Pin;

use crate::formats::Layout;
use crate::plan::Plan;
use crate::step::Counters;
use crate::{Report, Result};

/// A place is asked for ranges that start on a multiple of this, and end on one or at the
/// tensor's end. It is a whole number of the GPU's tiles.
pub(crate) const GRAIN: u64 = 2048;

/// The elements moved at a time, which bounds the memory of every transfer.
const CHUNK: u64 = 1 << 18;

/// What a tensor adds to a batch beyond its elements: the most that a GPU pads one among many.
const PADDING: u64 = 256;

pub(crate) type Task<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

pub(crate) fn done<'a, T: 'a>(value: T) -> Task<'a, T> {
    Box::pin(std::future::ready(Ok(value)))
}

/// Arrays of a tensor that are moved together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Field {
    Planes,
    Weights,
    Average,
}

impl Field {
    /// The bytes in an entry of each array.
    pub fn sizes(self, layout: &Layout) -> Vec<usize> {
        match self {
            Self::Planes => layout.planes.iter().map(|plane| plane.size()).collect(),
            Self::Weights => vec![layout.weights.size()],
            Self::Average => vec![4],
        }
    }
}

/// One field of a run of a tensor's elements, on its way to or from a place.
pub(crate) struct Piece {
    pub tensor: usize,
    pub field: Field,
    pub range: Range<u64>,
    pub arrays: Vec<Vec<u8>>,
}

impl Piece {
    pub fn zeroed(plan: &Plan, tensor: usize, field: Field, range: Range<u64>) -> Self {
        let (sizes, len) = (field.sizes(&plan.class(tensor).layout), (range.end - range.start) as usize);
        Self { tensor, field, range, arrays: sizes.into_iter().map(|size| vec![0; len * size]).collect() }
    }
}

/// The ranges to ask a place for, to cover the elements `wanted` of a tensor of `len`.
pub(crate) fn chunks(wanted: Range<u64>, len: u64) -> impl Iterator<Item = Range<u64>> {
    let (first, end) = (
        wanted.start / GRAIN * GRAIN,
        if wanted.is_empty() { 0 } else { wanted.end.next_multiple_of(GRAIN).min(len) },
    );
    (first..end).step_by(CHUNK as usize).map(move |start| start..end.min(start + CHUNK))
}

/// The chunks of all of `plan`'s tensors, in batches to move at once: a GPU pays for each round trip.
pub(crate) fn batches(plan: &Plan) -> impl Iterator<Item = Vec<(usize, Range<u64>)>> {
    let tensors = plan.params.list.iter().enumerate();
    let mut all =
        tensors.flat_map(|(tensor, param)| chunks(0..param.len, param.len).map(move |chunk| (tensor, chunk)));
    std::iter::from_fn(move || {
        let (mut batch, mut elements) = (Vec::new(), 0);
        while elements < CHUNK
            && let Some((tensor, chunk)) = all.next()
        {
            elements += chunk.end - chunk.start + PADDING;
            batch.push((tensor, chunk));
        }
        (!batch.is_empty()).then_some(batch)
    })
}

pub(crate) trait Place {
    fn has_weights(&self, tensor: usize) -> bool;
    fn read<'s>(&'s mut self, pieces: &'s mut [Piece]) -> Task<'s, ()>;
    fn write<'s>(&'s mut self, pieces: &'s [Piece]) -> Task<'s, ()>;
    fn read_counters(&mut self, tensors: Range<usize>) -> Task<'_, Vec<Counters>>;
    fn write_counters(&mut self, first: usize, counters: Vec<Counters>) -> Task<'_, ()>;
    fn read_report(&mut self) -> Task<'_, Report>;
    fn write_report(&mut self, report: Report) -> Task<'_, ()>;
}
