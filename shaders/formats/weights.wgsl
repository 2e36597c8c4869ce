// 16-bit weights and their remainders. The Rust twin, which explains the wide form, is
// src/formats/weights.rs. All rounding is on integers: `pack2x16float` may truncate.

const DTYPE_F32 = 0u;
const DTYPE_BF16 = 1u;
const DTYPE_F16 = 2u;

const REMAINDER_NONE = 0u;
const REMAINDER_WHOLE = 1u;
const REMAINDER_PACKED = 2u;

const SIGN = 0x80000000u;
const F16_NORMAL = 113u << 23u;
const F16_REBIAS = 112u << 23u;

fn dtype_bits(dtype: u32) -> u32 {
    return select(16u, 32u, dtype == DTYPE_F32);
}

fn to_wide(dtype: u32, value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    if dtype != DTYPE_F16 {
        return bits;
    }
    let normal = ((bits & ~SIGN) - F16_REBIAS) << 3u;
    let subnormal = (bitcast<u32>(abs(value) + 0x1p-14f) - F16_NORMAL) << 3u;
    return (bits & SIGN) | select(normal, subnormal, (bits & ~SIGN) < F16_NORMAL);
}

// Gives f32 bits, not an f32, so that NaN and infinity can still be told.
fn from_wide(dtype: u32, wide: u32) -> u32 {
    if dtype != DTYPE_F16 {
        return wide;
    }
    let size = wide & ~SIGN;
    let subnormal = bitcast<u32>(f32(size) * 0x1p-40f);
    let normal = (size >> 3u) + select(F16_REBIAS, 2u * F16_REBIAS, size >= 0x7c000000u);
    return (wide & SIGN) | select(normal, subnormal, size < 0x04000000u);
}

// The full-precision weight, from the weight in the upper half of `rounded`.
fn join(dtype: u32, rounded: u32, remainder: i32) -> f32 {
    let wide = rounded + bitcast<u32>(remainder);
    let stale = select(bitcast<i32>(wide ^ rounded) < 0, bitcast<f32>(rounded) == 0.0, dtype == DTYPE_BF16);
    return bitcast<f32>(from_wide(dtype, select(wide, rounded, stale)));
}

// Two words: the weight is the upper half of the first, and the bits of the remainder that are
// kept lead the lower half of the second.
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

// Whether the f32 with these bits is no larger than the one with the bits `limit`. WGSL may
// assume that floats are finite, so only an integer test is sure to catch those that are not.
fn within(bits: u32, limit: u32) -> bool {
    return (bits << 1u) <= (limit << 1u);
}

const LARGEST_F32 = 0x7f7fffffu;
