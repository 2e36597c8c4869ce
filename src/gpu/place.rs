//! A GPU optimizer's memory, as [`State`](crate::State) and checkpoints see it.

use std::ops::Range;

use super::engine::Engine;
use super::layouts;
use super::tensor::Tensor;
use super::transfer::Transfer;
use crate::Report;
use crate::state::{Field, Place, Task};
use crate::step::Counters;

pub(super) struct GpuPlace<'a> {
    engine: &'a Engine,
    transfer: Transfer<'a>,
    /// Sorted by tensor.
    weights: Vec<(usize, Tensor<'a>)>,
    tiles: Vec<u8>,
}

impl<'a> GpuPlace<'a> {
    pub fn new(engine: &'a Engine, queue: &'a wgpu::Queue, weights: Vec<(usize, Tensor<'a>)>) -> Self {
        Self { engine, transfer: Transfer::new(&engine.resources, queue), weights, tiles: Vec::new() }
    }

    fn position(&self, tensor: usize) -> Option<usize> {
        self.weights.binary_search_by_key(&tensor, |(index, _)| *index).ok()
    }

    /// A tensor's weights, and the byte at which its element `start` lies.
    fn weights(&self, tensor: usize, start: u64) -> (Tensor<'a>, u64) {
        let (_, weights) =
            self.weights[self.position(tensor).expect("`State` asks only for weights that it has")];
        (weights, start * self.engine.plan.params.list[tensor].weights.size() as u64)
    }

    /// Sizes `self.tiles` for the elements `range`, and returns how many tiles that is.
    fn size_tiles(&mut self, tensor: usize, range: &Range<u64>) -> usize {
        let (tile, bytes) = (
            self.engine.arena(tensor).0.tiling.tile() as usize,
            self.engine.plan.class(tensor).layout.bytes(),
        );
        let count = ((range.end - range.start) as usize).div_ceil(tile);
        self.tiles.resize(count * tile * bytes, 0);
        count
    }

    fn counters(&self, tensors: Range<usize>) -> wgpu::BufferSlice<'a> {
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

    fn read<'s>(
        &'s mut self,
        tensor: usize,
        field: Field,
        range: Range<u64>,
        arrays: &'s mut [Vec<u8>],
    ) -> Task<'s, ()> {
        Box::pin(async move {
            let (arena, placement) = self.engine.arena(tensor);
            match field {
                Field::Average => {
                    self.transfer.read(arena.averages(placement, range), 0, &mut arrays[0]).await
                }
                Field::Weights => {
                    let (weights, start) = self.weights(tensor, range.start);
                    self.transfer.read_tensor(weights, start, &mut arrays[0]).await
                }
                Field::Planes => {
                    let count = self.size_tiles(tensor, &range);
                    self.transfer.read(arena.tiles(placement, range), 0, &mut self.tiles).await?;
                    arena.tiling.for_each_run(count, |tiled, plane, planar| {
                        let planar = within(planar, arrays[plane].len());
                        arrays[plane][planar.clone()].copy_from_slice(&self.tiles[tiled][..planar.len()]);
                    });
                    Ok(())
                }
            }
        })
    }

    fn write<'s>(
        &'s mut self,
        tensor: usize,
        field: Field,
        range: Range<u64>,
        arrays: &'s [Vec<u8>],
    ) -> Task<'s, ()> {
        Box::pin(async move {
            let (arena, placement) = self.engine.arena(tensor);
            match field {
                Field::Average => self.transfer.write(arena.averages(placement, range), &arrays[0]).await,
                Field::Weights => {
                    let (weights, start) = self.weights(tensor, range.start);
                    self.transfer.write_tensor(weights, start, &arrays[0]).await
                }
                Field::Planes => {
                    let count = self.size_tiles(tensor, &range);
                    arena.tiling.for_each_run(count, |tiled, plane, planar| {
                        let bytes = &arrays[plane][within(planar, arrays[plane].len())];
                        let (used, padding) = self.tiles[tiled].split_at_mut(bytes.len());
                        used.copy_from_slice(bytes);
                        padding.fill(0);
                    });
                    self.transfer.write(arena.tiles(placement, range), &self.tiles).await
                }
            }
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
            let counters: Vec<_> = counters.into_iter().map(layouts::Counters::from).collect();
            self.transfer
                .write([self.counters(first..first + counters.len())], bytemuck::cast_slice(&counters))
                .await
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
            let header = self.engine.ledger.slice(..Engine::counters_offset(0));
            self.transfer.write([header], bytemuck::bytes_of(&layouts::Ledger::from(report))).await?;
            // An optimizer's load ends here.
            self.transfer.finish().await
        })
    }
}
