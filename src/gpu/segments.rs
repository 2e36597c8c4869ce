//! Checks the tensors of a binding and cuts them into segments.

use wgpu::{Buffer, BufferSlice, BufferUsages};

use super::batch::{Segment, Span};
use super::device::ALIGNMENT;
use super::engine::Engine;
use super::overlaps::{self, Numbering, Use};
use super::tensor::Tensor;
use crate::{ParamId, Result};

pub(super) struct Segments {
    pub buffers: Vec<Buffer>,
    /// In rising order, each with whether it is frozen.
    pub tensors: Vec<(usize, bool)>,
    /// In the same order.
    pub list: Vec<Segment>,
}

impl Segments {
    /// `role` is what errors call the first of each tensor's two.
    pub fn new<'a>(
        engine: &Engine,
        role: &str,
        given: impl IntoIterator<Item = (ParamId, impl Into<Tensor<'a>>, impl Into<Tensor<'a>>)>,
    ) -> Result<Self> {
        let params = &engine.plan.params;
        let given = params.resolve(
            given.into_iter().map(|(id, weights, gradient)| (id, (weights.into(), gradient.into()))),
        )?;
        let (mut buffers, mut tensors, mut list) =
            (Numbering::default(), Vec::new(), Vec::with_capacity(given.len()));

        for (tensor, (weights, mut gradient)) in given {
            let (param, frozen) = (&params.list[tensor], gradient.is_none());
            weights.check(param, role, param.weights, BufferUsages::STORAGE)?;
            let mut dtypes = [param.weights, param.gradient];
            if frozen {
                // No pass reads it, so the weights can stand in.
                (gradient, dtypes[1]) = (weights, param.weights);
            } else {
                gradient.check(param, "gradients", param.gradient, BufferUsages::STORAGE)?;
            }
            tensors.push((tensor, frozen));
            let (arena, placement) = engine.arena(tensor);
            let (sizes, unit) = (dtypes.map(|dtype| dtype.size() as u64), arena.tiling.unit as u64);

            let mut done = 0;
            while done < param.len {
                let run = arena.run(placement, done, param.len);
                let slices = [(weights, sizes[0]), (gradient, sizes[1])]
                    .map(|(tensor, size)| tensor.run(done * size, param.len * size));
                let mut len = (run.elements.end - run.elements.start).min(bindable(engine, slices, sizes));
                let wide = len >= unit && slices.iter().all(|slice| slice.offset().is_multiple_of(16));
                if wide {
                    len -= len % unit;
                }
                let [weights, gradient] = [0, 1].map(|role| {
                    let (buffer, start) = (buffers.of(slices[role].buffer()), slices[role].offset());
                    Span { buffer, start, end: start + (len * sizes[role]).next_multiple_of(4) }
                });
                list.push(Segment {
                    tensor,
                    class: engine.plan.class_of[tensor],
                    record: engine.tensors[tensor].record,
                    wide,
                    frozen,
                    first: (param.offset + done) as u32,
                    len: len as u32,
                    chunk: run.chunk,
                    own_at: (run.elements.start / unit) as u32,
                    weights,
                    gradient,
                });
                done += len;
            }
        }
        let uses = list.iter().flat_map(|segment| Use::of(segment, params)).collect();
        overlaps::check(uses, role, "; give them bytes of their own")?;
        Ok(Self { buffers: buffers.1, tensors, list })
    }

    /// Those of the tensors that have a gradient.
    pub fn stepped(&self) -> impl Iterator<Item = Segment> {
        self.list.iter().copied().filter(|segment| !segment.frozen)
    }

    pub fn frozen(&self) -> impl Iterator<Item = Segment> {
        self.list.iter().copied().filter(|segment| segment.frozen)
    }
}

/// The most elements from the start of these slices that one dispatch can bind.
fn bindable(engine: &Engine, slices: [BufferSlice<'_>; 2], sizes: [u64; 2]) -> u64 {
    // In one buffer the two windows may touch, and then one binding must hold both.
    let room = engine.resources.window / if slices[0].buffer() == slices[1].buffer() { 2 } else { 1 };
    let elements = |role: usize| {
        let bound = (room - slices[role].offset() % ALIGNMENT) / sizes[role] / ALIGNMENT * ALIGNMENT;
        bound.min(slices[role].size() / sizes[role])
    };
    elements(0).min(elements(1))
}
