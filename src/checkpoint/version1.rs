//! The compact moments of format version 1, which lie in the same planes as today's but in other codes.

use super::manifest::SavedTensor;
use crate::formats::{Decoded, Layout, Plane, Remainder};

/// The type of a `ratio/` array, which was in two's complement.
pub(super) const RATIO: safetensors::Dtype = safetensors::Dtype::I8;

/// A tensor's `ratio_scale`, if it is one that was ever written. 0 goes with moments that never were.
pub(super) fn ratio_scale(tensor: &SavedTensor) -> Result<f32, String> {
    let scale = tensor.ratio_scale.unwrap_or(0.0);
    let valid = (0.25..=1e18).contains(&scale) || (scale == 0.0 && !tensor.started);
    valid.then_some(scale).ok_or_else(|| format!("its `ratio_scale` cannot be {scale:?}"))
}

/// Replaces the moments in `decoded` with those that `planes` stood for.
///
/// v had 7 bits of exponent from 2⁻¹⁰⁰, which stood for 0. m was u·z / (K − |z|) for its code z, where
/// K was 1.05 times the largest code, and u about `scale` times the root of v.
pub(super) fn decode_moments(layout: &Layout, planes: &[Vec<u8>], scale: f32, decoded: &mut Decoded) {
    let Some(slot) = layout.moments() else { return };
    let plane = layout.planes.iter().take_while(|plane| **plane != Plane::Moments(slot)).count();
    for (index, half) in planes[plane].as_chunks().0.iter().map(|half| i16::from_le_bytes(*half)).enumerate()
    {
        let (bits, pole, ratio) = if layout.remainder == Remainder::Packed {
            (11, 127.0 * 1.05, f32::from(planes[plane + 1][index] as i8))
        } else {
            (10, 31.0 * 1.05, f32::from(half >> 10))
        };
        let code = half as u32 & ((1 << bits) - 1);
        let unit = f32::from_bits((code << (29 - bits)) + scale.to_bits().saturating_sub(50 << 23));
        decoded.slots[slot][index] = ratio * unit / (pole - ratio.abs());
        decoded.slots[slot + 1][index] =
            if code == 0 { 0.0 } else { f32::from_bits((code << (30 - bits)) + (27 << 23)) };
    }
}
