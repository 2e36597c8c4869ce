// 16-bit weights and their remainders. The Rust twin, which explains the wide form, is
// src/formats/weights.rs. All rounding is on integers: `pack2x16float` may truncate.

const DTYPE_F32 = 0u;
const DTYPE_BF16 = 1u;
const DTYPE_F16 = 2u;

const REMAINDER_NONE = 0u;
const REMAINDER_WHOLE = 1u;
const REMAINDER_PACKED = 2u;

const SIGN = 0x80000000u;
const LARGEST_F32 = 0x7f7fffffu;
const F16_REBIAS = 112u << 23u;

fn dtype_bits(dtype: u32) -> u32 {
    return select(16u, 32u, dtype == DTYPE_F32);
}

fn to_wide(dtype: u32, value: f32) -> u32 {
    if dtype != DTYPE_F16 {
        return bitcast<u32>(value);
    }
    let normal = max(abs(value), fma(abs(value), 0.5, 0x1p-15f));
    return (bitcast<u32>(value) & SIGN) | ((bitcast<u32>(normal) - F16_REBIAS) << 3u);
}

// An f16 that is not finite comes out as 65,536 or more.
fn from_wide(dtype: u32, wide: u32) -> f32 {
    if dtype != DTYPE_F16 {
        return bitcast<f32>(wide);
    }
    let normal = bitcast<f32>(((wide & ~SIGN) >> 3u) + F16_REBIAS);
    return bitcast<f32>((wide & SIGN) | bitcast<u32>(min(normal, fma(normal, 2.0, -0x1p-14f))));
}

// Whether the float with these bits is no larger than the one with the bits `limit`. WGSL may
// assume that floats are finite, so only an integer test is sure to catch those that are not.
fn within(bits: u32, limit: u32) -> bool {
    return (bits << 1u) <= (limit << 1u);
}

fn is_finite(dtype: u32, wide: u32) -> bool {
    return within(wide, select(LARGEST_F32, 0x7bffffffu, dtype == DTYPE_F16));
}

// The full-precision weight, from the weight in the upper half of `rounded`.
fn join(dtype: u32, rounded: u32, remainder: i32) -> f32 {
    let wide = rounded + bitcast<u32>(remainder);
    let stale = select(bitcast<i32>(wide ^ rounded) < 0, within(rounded, 0u), dtype == DTYPE_BF16);
    return from_wide(dtype, select(wide, rounded, stale));
}

// The weight is the upper half of the first word, and the bits of the remainder that are kept
// lead the lower half of the second.
fn split(dtype: u32, kept: u32, value: f32, noise: u32) -> vec2u {
    var wide = to_wide(dtype, value);
    if kept == REMAINDER_NONE {
        return vec2u(wide + (noise >> 16u), 0u);
    }
    if kept == REMAINDER_PACKED {
        wide += noise >> 21u;
    }
    return vec2u(wide + 0x8000u, wide);
}
