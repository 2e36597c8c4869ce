//! 16-bit weights and their remainders. Twin of `shaders/formats/weights.wgsl`.
//!
//! Both 16-bit types go through a *wide* form: the type's own bits followed by 16 more of
//! mantissa. For bf16 that is simply the f32. A weight is its wide form rounded to the upper half,
//! and its remainder is the signed difference.

use super::{Dtype, Remainder};

const SIGN: u32 = 1 << 31;
/// The smallest normal f16, and f32's exponent bias less f16's, as f32 bits.
const F16_NORMAL: u32 = 113 << 23;
const F16_REBIAS: u32 = 112 << 23;

#[inline(always)]
pub fn to_wide(dtype: Dtype, value: f32) -> u32 {
    let bits = value.to_bits();
    if dtype != Dtype::F16 {
        return bits;
    }
    let normal = (bits & !SIGN).wrapping_sub(F16_REBIAS) << 3;
    // Adding the smallest normal lines a subnormal's bits up as a mantissa.
    let subnormal = (value.abs() + f32::from_bits(F16_NORMAL)).to_bits().wrapping_sub(F16_NORMAL) << 3;
    bits & SIGN | if bits & !SIGN < F16_NORMAL { subnormal } else { normal }
}

#[inline(always)]
pub fn from_wide(dtype: Dtype, wide: u32) -> f32 {
    if dtype != Dtype::F16 {
        return f32::from_bits(wide);
    }
    let size = wide & !SIGN;
    let subnormal = (size as i32 as f32 * (1.0 / (1u64 << 40) as f32)).to_bits();
    let normal = (size >> 3) + if size >= 0x7c00_0000 { 2 * F16_REBIAS } else { F16_REBIAS };
    f32::from_bits(wide & SIGN | if size < 0x0400_0000 { subnormal } else { normal })
}

/// The full-precision weight.
#[inline(always)]
pub fn join(dtype: Dtype, weight: u16, remainder: i16) -> f32 {
    let rounded = u32::from(weight) << 16;
    let wide = rounded.wrapping_add_signed(remainder.into());
    // The caller may have written zero over a weight with a negative remainder. Beside a bf16 zero
    // any remainder is subnormal, so there the cheaper test will do.
    let stale = if dtype == Dtype::Bf16 { rounded & !SIGN == 0 } else { (wide ^ rounded) & SIGN != 0 };
    from_wide(dtype, if stale { rounded } else { wide })
}

/// The weight and remainder of `value`, rounding with `noise` what `kept` has no room for.
#[inline(always)]
pub fn split(dtype: Dtype, kept: Remainder, value: f32, noise: u32) -> (u16, i16) {
    let wide = to_wide(dtype, value);
    let wide = match kept {
        Remainder::Whole => wide,
        Remainder::Packed => wide.wrapping_add(noise >> 21) & !0x7ff,
        Remainder::None => wide.wrapping_add(noise >> 16) & !0xffff,
    };
    ((wide.wrapping_add(0x8000) >> 16) as u16, wide as i16)
}
