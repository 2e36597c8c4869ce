//! The moving average outside a rule's step. Twin of `shaders/follow.wgsl` and `shaders/swap.wgsl`.

use std::collections::HashMap;
use std::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};

use super::kernel::Kernel;
use super::memory::Memory;
use super::task::Task;
use super::tensors::Weights;
use crate::formats::noise::Noise;
use crate::formats::{Layout, Remainder, codec};
use crate::lanes::starts;
use crate::plan::Plan;
use crate::{Dtype, Error, Result};

/// The elements that are rounded at a time.
const CHUNK: usize = 4096;

/// The kernel of a frozen tensor.
pub(super) struct Follow;

impl Kernel for Follow {
    fn run(&self, task: &mut Task<'_>, _: usize) -> u64 {
        let dtype = task.layout.weights;
        dispatch!(Level::new(), simd => for at in starts(simd, task.average.len() / 4) {
            let average = codec::load(simd, 4, task.average, at).float();
            let average = task.step.follow(average, codec::load_values(simd, dtype, task.weights, at));
            codec::store(4, task.average, at, average.bits());
        });
        0
    }
}

/// By tensor, the 16-bit weights that have made way for their average.
#[derive(Default)]
pub(super) struct Stashes(HashMap<usize, Vec<u8>>);

impl Stashes {
    /// Swaps the average in, or else out, wherever it has started and is not so already.
    pub fn swap(
        &mut self,
        plan: &Plan,
        memory: &mut Memory,
        mut weights: Vec<(usize, Weights<'_>)>,
        into: bool,
    ) -> Result<()> {
        weights.retain(|(tensor, _)| {
            let counters = memory.counters[*tensor];
            counters.swapped != (into && counters.started)
        });
        let stashed = || weights.iter().filter(|(_, weights)| into && weights.dtype != Dtype::F32);
        let copies = stashed().map(|(tensor, weights)| {
            let mut copy = bytemuck::try_zeroed_vec(weights.bytes.len()).ok()?;
            copy.copy_from_slice(weights.bytes);
            Some((*tensor, copy))
        });
        self.0.extend(copies.collect::<Option<Vec<_>>>().ok_or_else(|| Error::OutOfMemory {
            needed: stashed().map(|(_, weights)| weights.bytes.len() as u64).sum(),
            advice: "swapping fewer tensors needs less".into(),
        })?);

        let tensors: Vec<_> = weights.iter().map(|(tensor, _)| *tensor).collect();
        for ((tensor, weights), own) in zip(weights, memory.tensors(tensors)) {
            own.counters.swapped = into;
            if weights.bytes.is_empty() {
                continue;
            }
            if weights.dtype == Dtype::F32 {
                for (x, average) in
                    zip(cast_slice_mut::<_, f32>(weights.bytes), cast_slice_mut::<_, f32>(own.average))
                {
                    (*x, *average) = if moves(*x, *average) { (*average, *x) } else { (*x, *average) };
                }
            } else if into {
                round(&plan.class(tensor).layout, cast_slice(own.average), weights.bytes);
            } else if let Some(stash) = self.0.remove(&tensor) {
                weights.bytes.copy_from_slice(&stash);
            }
        }
        Ok(())
    }
}

/// A weight that is not finite, such as a mask's, stays. So does one that has no average.
fn moves(weight: f32, average: f32) -> bool {
    weight.is_finite() & average.is_finite()
}

/// Sets 16-bit `weights` to the nearest values to `average`.
fn round(layout: &Layout, average: &[f32], weights: &mut [u8]) {
    let (limit, nearest) = (layout.weight_limit(), Layout { remainder: Remainder::Whole, ..layout.clone() });
    let (mut rounded, mut remainders) = ([[0; 2]; CHUNK], [0; CHUNK]);
    for (average, weights) in zip(average.chunks(CHUNK), weights.as_chunks_mut().0.chunks_mut(CHUNK)) {
        let (held, len): (Vec<_>, _) =
            (average.iter().map(|value| value.clamp(-limit, limit)).collect(), average.len());
        nearest.encode_weights(
            &held,
            Noise::new(0, 0, 0, 0),
            rounded[..len].as_flattened_mut(),
            &mut remainders[..len],
        );
        let before = layout.weights.decode(weights.as_flattened());
        for ((weight, before), (average, rounded)) in zip(zip(weights, before), zip(average, &rounded)) {
            *weight = if moves(before, *average) { *rounded } else { *weight };
        }
    }
}
