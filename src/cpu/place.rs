//! A CPU optimizer's memory, as [`State`](crate::State) and checkpoints see it.

use std::ops::Range;

use super::memory::Memory;
use super::tensors::Weights;
use crate::Report;
use crate::plan::Plan;
use crate::state::{Field, Piece, Place, Task, done};
use crate::step::Counters;

pub(super) struct CpuPlace<'a> {
    pub plan: &'a Plan,
    pub memory: &'a mut Memory,
    /// Sorted by tensor.
    pub weights: Vec<(usize, Weights<'a>)>,
}

impl CpuPlace<'_> {
    fn position(&self, tensor: usize) -> Option<usize> {
        self.weights.binary_search_by_key(&tensor, |(index, _)| *index).ok()
    }

    /// The bytes of the elements `range` in each of a field's arrays.
    fn arrays(&mut self, tensor: usize, field: Field, range: Range<u64>) -> impl Iterator<Item = &mut [u8]> {
        let (position, sizes) = (self.position(tensor), field.sizes(&self.plan.class(tensor).layout));
        let own = self.memory.tensors([tensor]).next().expect("one tensor");
        let whole: Vec<&mut [u8]> = match field {
            Field::Planes => own.planes.into(),
            Field::Average => vec![own.average],
            Field::Weights => {
                vec![self.weights[position.expect("`State` asks only for weights that it has")].1.bytes]
            }
        };
        whole
            .into_iter()
            .zip(sizes)
            .map(move |(bytes, size)| &mut bytes[range.start as usize * size..range.end as usize * size])
    }
}

impl Place for CpuPlace<'_> {
    fn has_weights(&self, tensor: usize) -> bool {
        self.position(tensor).is_some()
    }

    fn read<'s>(&'s mut self, pieces: &'s mut [Piece]) -> Task<'s, ()> {
        for Piece { tensor, field, range, arrays } in pieces {
            let stored = self.arrays(*tensor, *field, range.clone());
            stored.zip(arrays).for_each(|(stored, array)| array.copy_from_slice(stored));
        }
        done(())
    }

    fn write<'s>(&'s mut self, pieces: &'s [Piece]) -> Task<'s, ()> {
        for Piece { tensor, field, range, arrays } in pieces {
            let stored = self.arrays(*tensor, *field, range.clone());
            stored.zip(arrays).for_each(|(stored, array)| stored.copy_from_slice(array));
        }
        done(())
    }

    fn read_counters(&mut self, tensors: Range<usize>) -> Task<'_, Vec<Counters>> {
        done(self.memory.counters[tensors].to_vec())
    }

    fn write_counters(&mut self, first: usize, counters: Vec<Counters>) -> Task<'_, ()> {
        self.memory.counters[first..][..counters.len()].copy_from_slice(&counters);
        done(())
    }

    fn read_report(&mut self) -> Task<'_, Report> {
        done(self.memory.report)
    }

    fn write_report(&mut self, report: Report) -> Task<'_, ()> {
        self.memory.report = report;
        done(())
    }
}
