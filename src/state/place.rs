//! What a place gives [`State`](super::State): its stored bytes, in element order.

use std::ops::Range;
use std::pin::Pin;

use crate::formats::Layout;
use crate::step::Counters;
use crate::{Report, Result};

/// A place is asked for ranges that start on a multiple of this, and end on one or at the
/// tensor's end. It is a whole number of the GPU's tiles.
pub(crate) const GRAIN: u64 = 2048;

/// The elements moved at a time, which bounds the memory of every transfer.
const CHUNK: u64 = 1 << 18;

pub(crate) type Task<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

pub(crate) fn done<'a, T: 'a>(value: T) -> Task<'a, T> {
    Box::pin(std::future::ready(Ok(value)))
}

/// Arrays of a tensor that are moved together.
#[derive(Clone, Copy, PartialEq, Eq)]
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

    /// Makes `arrays` the right size for `len` elements.
    pub fn size(self, layout: &Layout, len: u64, arrays: &mut Vec<Vec<u8>>) {
        let sizes = self.sizes(layout);
        arrays.resize(sizes.len(), Vec::new());
        arrays.iter_mut().zip(sizes).for_each(|(array, size)| array.resize(len as usize * size, 0));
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

pub(crate) trait Place {
    fn has_weights(&self, tensor: usize) -> bool;
    /// `arrays` are as [`Field::size`] leaves them.
    fn read<'s>(
        &'s mut self,
        tensor: usize,
        field: Field,
        range: Range<u64>,
        arrays: &'s mut [Vec<u8>],
    ) -> Task<'s, ()>;
    fn write<'s>(
        &'s mut self,
        tensor: usize,
        field: Field,
        range: Range<u64>,
        arrays: &'s [Vec<u8>],
    ) -> Task<'s, ()>;
    fn read_counters(&mut self, tensors: Range<usize>) -> Task<'_, Vec<Counters>>;
    fn write_counters(&mut self, first: usize, counters: Vec<Counters>) -> Task<'_, ()>;
    fn read_report(&mut self) -> Task<'_, Report>;
    fn write_report(&mut self, report: Report) -> Task<'_, ()>;
}
