//! 16-bit weights and their remainders. Twin of `shaders/formats/weights.wgsl`.
//!
//! Both 16-bit types go through a *wide* form: the type's own bits followed by 16 more of
//! mantissa. For bf16 that is simply the f32. A weight is its wide form rounded to the upper half,
//! and its remainder is the signed difference.

use fearless_simd::Simd;

use super::{Dtype, Remainder};
use crate::lanes::{Lanes, Words};
use crate::rules::Number;

pub const SIGN: u32 = 1 << 31;
/// f32's exponent bias less f16's, as f32 bits.
const F16_REBIAS: u32 = 112 << 23;

/// The smallest normal f16. A subnormal a has the bits that (a + this) / 2 would have if it were
/// normal, and only for a subnormal is that the larger of the two.
const F16_NORMAL: f64 = 1.0 / 16_384.0;

#[inline(always)]
fn to_wide<S: Simd>(dtype: Dtype, value: Lanes<S>) -> Words<S> {
    if dtype != Dtype::F16 {
        return value.bits();
    }
    let normal = value.abs().max(value.abs().mul_add(value.constant(0.5), value.constant(F16_NORMAL / 2.0)));
    (value.bits() & SIGN) | (normal.bits() - F16_REBIAS) << 3
}

/// An f16 that is not finite comes out as 65,536 or more; see [`or_non_finite`].
#[inline(always)]
pub fn from_wide<S: Simd>(dtype: Dtype, wide: Words<S>) -> Lanes<S> {
    if dtype != Dtype::F16 {
        return wide.float();
    }
    let normal = (((wide & !SIGN) >> 3) + F16_REBIAS).float();
    let size = normal.min(normal.mul_add(normal.constant(2.0), normal.constant(-F16_NORMAL)));
    ((wide & SIGN) | size.bits()).float()
}

/// `value`, but the `stored` number that it comes from where that is infinite or NaN.
#[inline(always)]
pub fn or_non_finite<S: Simd>(dtype: Dtype, stored: Words<S>, value: Lanes<S>) -> Lanes<S> {
    let exponent = if dtype == Dtype::F16 { 0x7c00_0000 } else { 0x7f80_0000 };
    let widened = from_wide(dtype, stored).bits() | 0x7f80_0000;
    Lanes::select(value, widened.float(), ((stored & exponent) ^ exponent).is_zero())
}

/// The full-precision weight, from the weight in the upper half of `rounded`.
#[inline(always)]
pub fn join<S: Simd>(dtype: Dtype, rounded: Words<S>, remainder: Words<S>) -> Lanes<S> {
    let wide = rounded + remainder;
    // The caller may have written zero over a weight with a negative remainder. Beside a bf16 zero
    // any remainder is subnormal, so there the cheaper test will do.
    let joined = if dtype == Dtype::F16 {
        Lanes::select(rounded.float(), wide.float(), ((wide ^ rounded) & SIGN).is_zero())
    } else {
        Lanes::select(wide.float(), rounded.float(), (rounded & !SIGN).is_zero())
    };
    from_wide(dtype, joined.bits())
}

/// The weight and the remainder of `value`, each in an upper half, rounding with `noise` what `kept`
/// has no room for.
#[inline(always)]
pub fn split<S: Simd>(
    dtype: Dtype,
    kept: Remainder,
    value: Lanes<S>,
    noise: Words<S>,
) -> (Words<S>, Words<S>) {
    let mut wide = to_wide(dtype, value);
    if kept == Remainder::None {
        return (wide + (noise >> 16), value.constant(0.0).bits());
    }
    if kept == Remainder::Packed {
        wide = (wide + (noise >> 21)) & !0x7ff;
    }
    (wide + 0x8000, wide << 16)
}
