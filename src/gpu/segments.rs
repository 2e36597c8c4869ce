//! Checks the tensors of a binding and cuts them into segments.

use std::collections::HashMap;

use wgpu::{Buffer, BufferSlice, BufferUsages};

use super::batch::{Segment, Span};
use super::device::ALIGNMENT;
use super::engine::Engine;
use super::tensor::Tensor;
use crate::{Error, Result};

/// One class's share of a binding.
#[derive(Default)]
pub(super) struct ClassSegments {
    pub tensors: Vec<usize>,
    /// Whole units on 16-byte boundaries, and everything else.
    pub wide: Vec<Segment>,
    pub narrow: Vec<Segment>,
}

pub(super) struct Segments {
    pub buffers: Vec<Buffer>,
    pub classes: Vec<ClassSegments>,
}

/// A span in use, for the check of overlaps.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    span: Span,
    tensor: usize,
    written: bool,
}

impl Segments {
    /// `tensors` is sorted, which is the order of their state.
    pub fn new(engine: &Engine, tensors: &[(usize, (Tensor<'_>, Tensor<'_>))]) -> Result<Self> {
        let mut classes: Vec<_> = engine.classes.iter().map(|_| ClassSegments::default()).collect();
        let (mut buffers, mut uses) = (Vec::new(), Vec::with_capacity(2 * tensors.len()));
        #[allow(clippy::mutable_key_type, reason = "a buffer hashes by its identity")]
        let mut numbers = HashMap::new();

        for &(tensor, (weights, gradient)) in tensors {
            let param = &engine.plan.params.list[tensor];
            weights.check(param, "weights", param.weights, BufferUsages::STORAGE)?;
            gradient.check(param, "gradients", param.gradient, BufferUsages::STORAGE)?;
            let class = &mut classes[engine.plan.class_of[tensor]];
            class.tensors.push(tensor);
            let (arena, placement) = engine.arena(tensor);
            let (sizes, unit) =
                ([param.weights, param.gradient].map(|dtype| dtype.size() as u64), arena.tiling.unit as u64);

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
                    let buffer = *numbers.entry(slices[role].buffer()).or_insert_with(|| {
                        buffers.push(slices[role].buffer().clone());
                        buffers.len() - 1
                    });
                    let start = slices[role].offset();
                    Span { buffer, start, end: start + (len * sizes[role]).next_multiple_of(4) }
                });
                uses.extend([
                    Use { span: weights, tensor, written: true },
                    Use { span: gradient, tensor, written: false },
                ]);
                if wide { &mut class.wide } else { &mut class.narrow }.push(Segment {
                    record: engine.tensors[tensor].record,
                    first: (param.offset + done) as u32,
                    len: len as u32,
                    chunk: run.chunk,
                    state_unit: (run.elements.start / unit) as u32,
                    weights,
                    gradient,
                });
                done += len;
            }
        }
        check_overlaps(engine, uses)?;
        Ok(Self { buffers, classes })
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

/// Gradients may share bytes with each other; weights share them with nothing.
fn check_overlaps(engine: &Engine, mut uses: Vec<Use>) -> Result<()> {
    uses.sort_unstable();
    // Of the gradients and of the weights so far, those that reach furthest.
    let mut furthest: [Option<&Use>; 2] = [None, None];
    for this in &uses {
        let mut earlier = furthest.iter().flatten();
        if let Some(other) =
            earlier.find(|other| (this.written || other.written) && other.span.overlaps(&this.span))
        {
            let (writer, other) = if this.written { (this, *other) } else { (*other, this) };
            let [name, other_name] = [writer, other].map(|used| &engine.plan.params.list[used.tensor].name);
            let role = if other.written { "weights" } else { "gradients" };
            return Err(Error::tensor(
                name,
                format!("its weights overlap the {role} of `{other_name}`; give them bytes of their own"),
            ));
        }
        let same = &mut furthest[usize::from(this.written)];
        if same.is_none_or(|same| (same.span.buffer, same.span.end) < (this.span.buffer, this.span.end)) {
            *same = Some(this);
        }
    }
    Ok(())
}
