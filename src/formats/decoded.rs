//! The formats on runs of any length, outside a step.

use std::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};

use super::codec::{self, PACKED_REMAINDER, Planes};
use super::noise::{Noise, WEIGHT_FIELD};
use super::weights::{join, or_non_finite, split};
use super::{Dtype, Layout, Remainder};
use crate::lanes::{Lanes, MAX_LANES, starts};
use crate::rules::MAX_STATE;

/// A run of state in f32, on its way to the caller or to another format.
pub(crate) struct Decoded {
    pub slots: [Vec<f32>; MAX_STATE],
    pub remainders: Vec<i16>,
}

/// `values`, and zeros up to a whole number of lanes of any size.
fn padded<T: bytemuck::Pod>(values: &[T]) -> Vec<T> {
    let mut copy = vec![T::zeroed(); values.len().next_multiple_of(4 * MAX_LANES)];
    copy[..values.len()].copy_from_slice(values);
    copy
}

impl Decoded {
    /// `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        Self { slots: std::array::from_fn(|_| vec![0.0; len]), remainders: vec![0; len] }
    }

    pub fn new(layout: &Layout, planes: &[Vec<u8>], len: usize) -> Self {
        let mut planes: Vec<_> = planes.iter().map(|plane| padded(plane)).collect();
        let planes = Planes::new(layout, planes.iter_mut().map(Vec::as_mut_slice));
        let Self { mut slots, mut remainders } = Self::zeroed(len.next_multiple_of(MAX_LANES));
        dispatch!(Level::new(), simd => for at in starts(simd, len) {
            let (state, remainder) = planes.decode::<_, false>(simd, at);
            for (slot, values) in zip(&mut slots, state) {
                codec::store(4, cast_slice_mut(slot), at, values.bits());
            }
            codec::store(2, cast_slice_mut(&mut remainders), at, remainder << 16);
        });
        slots.iter_mut().for_each(|slot| slot.truncate(len));
        remainders.truncate(len);
        Self { slots, remainders }
    }

    /// Overwrites `planes`, which have the right sizes. Values must be finite.
    pub fn encode(self, layout: &Layout, noise: Noise, planes: &mut [Vec<u8>]) {
        let limit = layout.state_limit().next_down();
        let mut slots = self.slots.map(|slot| padded(&slot));
        slots.iter_mut().flatten().for_each(|value| *value = value.clamp(-limit, limit));
        let mut copies: Vec<_> = planes.iter().map(|plane| padded(plane)).collect();
        let mut encoded = Planes::new(layout, copies.iter_mut().map(Vec::as_mut_slice));
        dispatch!(Level::new(), simd => {
            let (draws, zero) = (noise.draws(simd), Lanes::zero(simd));
            for at in starts(simd, self.remainders.len()) {
                let mut state = [zero; MAX_STATE];
                for (values, slot) in zip(&mut state, &slots) {
                    *values = codec::load(simd, 4, cast_slice(slot), at).float();
                }
                encoded.encode::<_, false>(at, state, zero.bits(), &draws);
            }
        });
        zip(&mut *planes, copies).for_each(|(plane, copy)| {
            let len = plane.len();
            plane.copy_from_slice(&copy[..len]);
        });
        layout.encode_remainders(&self.remainders, planes);
    }
}

impl Layout {
    /// Stores as many of each remainder's leading bits as there is room for.
    pub fn encode_remainders(&self, remainders: &[i16], planes: &mut [Vec<u8>]) {
        let Some(plane) = self.remainder_plane() else { return };
        let own = if self.remainder == Remainder::Packed { PACKED_REMAINDER } else { u16::MAX };
        for (half, &remainder) in zip(planes[plane].as_chunks_mut().0, remainders) {
            *half = (u16::from_le_bytes(*half) & !own | remainder as u16 & own).to_le_bytes();
        }
    }

    /// The full-precision weights.
    pub fn decode_weights(&self, bytes: &[u8], remainders: &[i16]) -> Vec<f32> {
        if self.weights == Dtype::F32 {
            return Dtype::F32.decode(bytes);
        }
        let (len, bytes, remainders) = (remainders.len(), padded(bytes), padded(remainders));
        let mut weights = vec![0.0f32; remainders.len()];
        dispatch!(Level::new(), simd => for at in starts(simd, len) {
            let (stored, remainder) = (codec::load(simd, 2, &bytes, at), codec::load(simd, 2, cast_slice(&remainders), at));
            let joined = or_non_finite(self.weights, stored, join(self.weights, stored, remainder.signed_shr(16)));
            codec::store(4, cast_slice_mut(&mut weights), at, joined.bits());
        });
        weights.truncate(len);
        weights
    }

    /// Each weight must be within [`Layout::weight_limit`].
    pub fn encode_weights(&self, weights: &[f32], noise: Noise, bytes: &mut [u8], remainders: &mut [i16]) {
        if self.weights == Dtype::F32 {
            return bytes.copy_from_slice(cast_slice(weights));
        }
        let (len, weights) = (weights.len(), padded(weights));
        let (mut rounded, mut rest) = (padded(bytes), padded(remainders));
        dispatch!(Level::new(), simd => {
            let draws = noise.draws(simd);
            for at in starts(simd, len) {
                let value = codec::load(simd, 4, cast_slice(&weights), at).float();
                let (weight, remainder) = split(self.weights, self.remainder, value, draws.at(WEIGHT_FIELD, at));
                codec::store(2, &mut rounded, at, weight);
                codec::store(2, cast_slice_mut(&mut rest), at, remainder);
            }
        });
        bytes.copy_from_slice(&rounded[..2 * len]);
        remainders.copy_from_slice(&rest[..len]);
    }
}
