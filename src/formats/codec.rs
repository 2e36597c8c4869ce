//! Converts runs of elements between their stored bytes and f32.
//!
//! Everything is inlined so that the CPU place can compile it for its SIMD level. Each `match`
//! stands outside its loop for the same reason.

use std::iter::zip;

use super::moments::{decode_mean, decode_squares, encode_mean, encode_squares, mean_unit};
use super::noise::{Noise, WEIGHT_FIELD};
use super::weights::{from_wide, join, split};
use super::{Dtype, Layout, Plane, Remainder};
use crate::rules::MAX_STATE;

/// The bits of a [`Plane::Moments`] below a [`Remainder::Packed`].
const SQUARES: u16 = 0x7ff;

/// The bits of the ratio and of the mean square: in 2 bytes, and in 3 with a remainder.
const NARROW: (u32, u32) = (6, 10);
const WIDE: (u32, u32) = (8, 11);

#[inline(always)]
fn halves(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes.as_chunks().0.iter().map(|half| u16::from_le_bytes(*half))
}

#[inline(always)]
fn halves_mut(bytes: &mut [u8]) -> impl Iterator<Item = &mut [u8; 2]> {
    bytes.as_chunks_mut().0.iter_mut()
}

#[inline(always)]
pub fn decode_values(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    #[inline(always)]
    fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
        for (value, half) in zip(values, halves(bytes)) {
            *value = from_wide(dtype, u32::from(half) << 16);
        }
    }
    match dtype {
        Dtype::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
        Dtype::Bf16 => widen(Dtype::Bf16, bytes, values),
        Dtype::F16 => widen(Dtype::F16, bytes, values),
    }
}

impl Layout {
    /// Reads the weights' remainders, or zeros where there are none.
    #[inline(always)]
    pub fn decode_remainders(&self, planes: &[impl AsRef<[u8]>], remainders: &mut [i16]) {
        let Some(plane) = self.remainder_plane() else { return remainders.fill(0) };
        let others = if self.remainder == Remainder::Packed { SQUARES } else { 0 };
        for (remainder, half) in zip(remainders, halves(planes[plane].as_ref())) {
            *remainder = (half & !others) as i16;
        }
    }

    /// Stores as many of each remainder's leading bits as there is room for.
    #[inline(always)]
    pub fn encode_remainders(&self, remainders: &[i16], planes: &mut [impl AsMut<[u8]>]) {
        let Some(plane) = self.remainder_plane() else { return };
        let others = if self.remainder == Remainder::Packed { SQUARES } else { 0 };
        for (half, &remainder) in zip(halves_mut(planes[plane].as_mut()), remainders) {
            *half = (u16::from_le_bytes(*half) & others | remainder as u16 & !others).to_le_bytes();
        }
    }

    #[inline(always)]
    pub fn decode_weights(&self, bytes: &[u8], remainders: &[i16], weights: &mut [f32]) {
        #[inline(always)]
        fn join_all(dtype: Dtype, bytes: &[u8], remainders: &[i16], weights: &mut [f32]) {
            for (weight, (half, &remainder)) in zip(weights, zip(halves(bytes), remainders)) {
                *weight = join(dtype, half, remainder);
            }
        }
        match self.weights {
            Dtype::F32 => decode_values(Dtype::F32, bytes, weights),
            Dtype::Bf16 => join_all(Dtype::Bf16, bytes, remainders, weights),
            Dtype::F16 => join_all(Dtype::F16, bytes, remainders, weights),
        }
    }

    /// Each weight must be within [`Layout::weight_limit`].
    #[inline(always)]
    pub fn encode_weights(&self, weights: &[f32], noise: Noise, bytes: &mut [u8], remainders: &mut [i16]) {
        let mut draw = noise.draws(WEIGHT_FIELD);
        macro_rules! split_all {
            ($dtype:ident, $kept:ident) => {
                for ((half, remainder), &weight) in zip(zip(halves_mut(bytes), remainders), weights) {
                    let parts = split(Dtype::$dtype, Remainder::$kept, weight, draw());
                    (*half, *remainder) = (parts.0.to_le_bytes(), parts.1);
                }
            };
        }
        match (self.weights, self.remainder) {
            (Dtype::F32, _) => bytes.copy_from_slice(bytemuck::cast_slice(weights)),
            (Dtype::Bf16, Remainder::None) => split_all!(Bf16, None),
            (Dtype::Bf16, Remainder::Whole) => split_all!(Bf16, Whole),
            (Dtype::Bf16, Remainder::Packed) => split_all!(Bf16, Packed),
            (Dtype::F16, Remainder::None) => split_all!(F16, None),
            (Dtype::F16, Remainder::Whole) => split_all!(F16, Whole),
            (Dtype::F16, Remainder::Packed) => split_all!(F16, Packed),
        }
    }

    /// Fills the slots that are stored. `scale` is the ratio scale that the planes were encoded with.
    #[inline(always)]
    pub fn decode_state(&self, planes: &[impl AsRef<[u8]>], scale: f32, slots: &mut [&mut [f32]; MAX_STATE]) {
        for (index, &plane) in self.planes.iter().enumerate() {
            let bytes = planes[index].as_ref();
            match plane {
                Plane::F32(slot) => decode_values(Dtype::F32, bytes, slots[slot]),
                Plane::Bf16(slot) => decode_values(Dtype::Bf16, bytes, slots[slot]),
                Plane::Moments(slot) => {
                    let (means, squares) = slots.split_at_mut(slot + 1);
                    let moments = zip(zip(means[slot].iter_mut(), squares[0].iter_mut()), halves(bytes));
                    let decode = |(ratio_bits, bits), half: u16, ratio| {
                        let code = u32::from(half) & ((1u32 << bits) - 1);
                        (
                            decode_mean(ratio_bits, ratio, mean_unit(bits, code, scale)),
                            decode_squares(bits, code),
                        )
                    };
                    if self.remainder == Remainder::Packed {
                        for (((mean, square), half), &ratio) in zip(moments, planes[index + 1].as_ref()) {
                            (*mean, *square) = decode(WIDE, half, (ratio as i8).into());
                        }
                    } else {
                        for ((mean, square), half) in moments {
                            (*mean, *square) = decode(NARROW, half, (half as i16 >> 10).into());
                        }
                    }
                }
                Plane::Ratio | Plane::Remainder => {}
            }
        }
    }

    /// Stores the slots, and leaves the remainders as they are.
    #[inline(always)]
    pub fn encode_state(
        &self,
        slots: &[&mut [f32]; MAX_STATE],
        scale: f32,
        noise: Noise,
        planes: &mut [impl AsMut<[u8]>],
    ) {
        for (index, &plane) in self.planes.iter().enumerate() {
            let (bytes, later) = planes[index..].split_at_mut(1);
            let bytes = bytes[0].as_mut();
            match plane {
                Plane::F32(slot) => bytes.copy_from_slice(bytemuck::cast_slice(slots[slot])),
                Plane::Bf16(slot) => {
                    let mut draw = noise.draws(slot);
                    for (half, &value) in zip(halves_mut(bytes), slots[slot].iter()) {
                        *half = split(Dtype::Bf16, Remainder::None, value, draw()).0.to_le_bytes();
                    }
                }
                Plane::Moments(slot) => {
                    let (mut draw_mean, mut draw_squares) = (noise.draws(slot), noise.draws(slot + 1));
                    let moments = zip(halves_mut(bytes), zip(slots[slot].iter(), slots[slot + 1].iter()));
                    let mut encode = |(ratio_bits, bits), mean, square| {
                        let code = encode_squares(bits, square, draw_squares());
                        (encode_mean(ratio_bits, mean, mean_unit(bits, code, scale), draw_mean()), code)
                    };
                    if self.remainder == Remainder::Packed {
                        for ((half, (&mean, &square)), byte) in zip(moments, later[0].as_mut()) {
                            let (ratio, code) = encode(WIDE, mean, square);
                            (*byte, *half) = (
                                ratio as u8,
                                (u16::from_le_bytes(*half) & !SQUARES | code as u16).to_le_bytes(),
                            );
                        }
                    } else {
                        for (half, (&mean, &square)) in moments {
                            let (ratio, code) = encode(NARROW, mean, square);
                            *half = ((ratio << 10 | code) as u16).to_le_bytes();
                        }
                    }
                }
                Plane::Ratio | Plane::Remainder => {}
            }
        }
    }
}
