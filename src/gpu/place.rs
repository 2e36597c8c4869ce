//! A GPU optimizer's memory, as [`State`](crate::State) and checkpoints see it.

use std::iter::zip;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use wgpu::BufferSlice;

use super::engine::Engine;
use super::layouts;
use super::marks::Mark;
use super::tensor::Tensor;
use super::transfer::Transfer;
use crate::state::{Field, Piece, Place, Task};
use crate::step::Counters;
use crate::{Report, Result};

pub(super) struct GpuPlace<'a> {
    engine: &'a Engine,
    transfer: Transfer<'a>,
    /// Sorted by tensor.
    weights: Vec<(usize, Tensor<'a>)>,
    /// The pieces of one transfer, joined, as they lie on the GPU.
    stored: Vec<u8>,
}

impl<'a> GpuPlace<'a> {
    pub fn new(engine: &'a Engine, queue: &'a wgpu::Queue, weights: Vec<(usize, Tensor<'a>)>) -> Self {
        Self { engine, transfer: Transfer::new(&engine.resources, queue), weights, stored: Vec::new() }
    }

    fn position(&self, tensor: usize) -> Option<usize> {
        self.weights.binary_search_by_key(&tensor, |(index, _)| *index).ok()
    }

    /// The words that hold a piece. State comes in whole tiles, so that neighbouring tensors touch.
    fn slices(&self, Piece { tensor, field, range, .. }: &Piece) -> Vec<BufferSlice<'a>> {
        let (arena, placement) = self.engine.arena(*tensor);
        let whole_tiles = range.start..range.end.next_multiple_of(arena.tiling.tile());
        match field {
            Field::Planes => arena.tiles(placement, whole_tiles),
            Field::Average => arena.averages(placement, whole_tiles),
            Field::Weights => {
                let position = self.position(*tensor).expect("`State` asks only for weights that it has");
                let size = self.engine.plan.params.list[*tensor].weights.size() as u64;
                self.weights[position].1.runs(range.start * size..range.end * size).collect()
            }
        }
    }

    /// Sizes `self.stored` for `pieces`. Returns the slices that it stands for, in the order in which most
    /// of them touch, and each piece's bytes in it.
    fn lay_out(&mut self, pieces: &[Piece]) -> (Vec<BufferSlice<'a>>, Vec<Range<usize>>) {
        let mut order: Vec<_> = pieces.iter().enumerate().collect();
        order.sort_by_key(|(_, Piece { tensor, field, .. })| {
            (*field, (*field != Field::Weights).then_some(self.engine.plan.class_of[*tensor]))
        });
        let (mut slices, mut places, mut end) = (Vec::new(), vec![0..0; pieces.len()], 0);
        for (index, piece) in order {
            let (own, start) = (self.slices(piece), end);
            end += own.iter().map(|slice| slice.size() as usize).sum::<usize>();
            places[index] = start..end;
            slices.extend(own);
        }
        self.stored.resize(end, 0);
        (slices, places)
    }

    /// Copies move whole words, so the 2 bytes after an odd number of 16-bit weights are read, to be
    /// written back. This puts each such last word in its place in `self.stored`.
    async fn fetch_last_words(&mut self, pieces: &[Piece], places: &[Range<usize>]) -> Result<()> {
        let odd = zip(pieces, places)
            .filter(|(piece, place)| piece.field == Field::Weights && piece.arrays[0].len() < place.len());
        let last_word = |(piece, place): (&Piece, &Range<usize>)| {
            self.slices(piece).pop().map(|slice| (slice.slice(slice.size() - 4..), place.end))
        };
        let (slices, ends): (Vec<_>, Vec<_>) = odd.filter_map(last_word).unzip();
        let mut words = vec![[0; 4]; ends.len()];
        self.transfer.read(slices, 0, words.as_flattened_mut()).await?;
        zip(ends, words).for_each(|(end, word)| self.stored[end - 4..end].copy_from_slice(&word));
        Ok(())
    }

    fn counters(&self, tensors: Range<usize>) -> BufferSlice<'a> {
        self.engine.ledger.slice(Engine::counters_offset(tensors.start)..Engine::counters_offset(tensors.end))
    }
}

/// The part of `range` below `len`: a plane ends before its last tile does.
fn within(range: Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

impl Place for GpuPlace<'_> {
    fn has_weights(&self, tensor: usize) -> bool {
        self.position(tensor).is_some()
    }

    fn read<'s>(&'s mut self, pieces: &'s mut [Piece]) -> Task<'s, ()> {
        Box::pin(async move {
            let (slices, places) = self.lay_out(pieces);
            self.transfer.read(slices, 0, &mut self.stored).await?;
            for (Piece { tensor, field, range, arrays }, place) in zip(pieces, places) {
                let stored = &self.stored[place];
                if *field != Field::Planes {
                    let len = arrays[0].len();
                    arrays[0].copy_from_slice(&stored[..len]);
                    continue;
                }
                let tiling = &self.engine.arena(*tensor).0.tiling;
                tiling.for_each_run(range.end - range.start, |tiled, plane, planar| {
                    let planar = within(planar, arrays[plane].len());
                    arrays[plane][planar.clone()].copy_from_slice(&stored[tiled][..planar.len()]);
                });
            }
            Ok(())
        })
    }

    fn write<'s>(&'s mut self, pieces: &'s [Piece]) -> Task<'s, ()> {
        Box::pin(async move {
            // Padding is written too, as zeros.
            self.stored.clear();
            let (slices, places) = self.lay_out(pieces);
            self.fetch_last_words(pieces, &places).await?;
            for (Piece { tensor, field, range, arrays }, place) in zip(pieces, places) {
                let stored = &mut self.stored[place];
                if *field != Field::Planes {
                    stored[..arrays[0].len()].copy_from_slice(&arrays[0]);
                    continue;
                }
                let tiling = &self.engine.arena(*tensor).0.tiling;
                tiling.for_each_run(range.end - range.start, |tiled, plane, planar| {
                    let bytes = &arrays[plane][within(planar, arrays[plane].len())];
                    stored[tiled][..bytes.len()].copy_from_slice(bytes);
                });
            }
            self.transfer.write(slices, &self.stored).await?;
            self.transfer.finish().await
        })
    }

    fn read_counters(&mut self, tensors: Range<usize>) -> Task<'_, Vec<Counters>> {
        Box::pin(async move {
            let mut counters = vec![layouts::Counters::default(); tensors.len()];
            self.transfer.read([self.counters(tensors)], 0, bytemuck::cast_slice_mut(&mut counters)).await?;
            Ok(counters.into_iter().map(Counters::from).collect())
        })
    }

    fn write_counters(&mut self, first: usize, counters: Vec<Counters>) -> Task<'_, ()> {
        Box::pin(async move {
            let marks = counters.iter().map(|&Counters { started, swapped, .. }| Mark { started, swapped });
            self.engine.marks.lock().set(first, marks);
            let counters: Vec<_> = counters.into_iter().map(layouts::Counters::from).collect();
            self.transfer
                .write([self.counters(first..first + counters.len())], bytemuck::cast_slice(&counters))
                .await?;
            self.transfer.finish().await
        })
    }

    fn read_report(&mut self) -> Task<'_, Report> {
        Box::pin(async {
            let (mut ledger, header) =
                (layouts::Ledger::default(), self.engine.ledger.slice(..Engine::counters_offset(0)));
            self.transfer.read([header], 0, bytemuck::bytes_of_mut(&mut ledger)).await?;
            Ok(ledger.into())
        })
    }

    fn write_report(&mut self, report: Report) -> Task<'_, ()> {
        Box::pin(async move {
            self.engine.with_norms.store(0, Relaxed);
            let header = self.engine.ledger.slice(..Engine::counters_offset(0));
            self.transfer.write([header], bytemuck::bytes_of(&layouts::Ledger::from(report))).await?;
            self.transfer.finish().await
        })
    }
}
