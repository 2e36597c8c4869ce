//! Adam's two moments in 2 or 3 bytes. Twin of `shaders/formats/moments.wgsl`.
//!
//! The mean square v is an f32 cut to 7 bits of exponent and 3 or 4 of mantissa. The mean m is kept as
//! its ratio to the root of the stored v, which the betas bound, on a scale that is finest near 0.
//! Each element stands alone, so an outlier costs its neighbours nothing.

use crate::rules::bias_correction;
use crate::{Error, Result};

/// The largest gradient whose square v can hold. Larger ones are clamped and reported.
pub const GRADIENT_LIMIT: f64 = 15_000.0;

/// The f32 bits of v's least and largest values: 2⁻¹⁰⁰, which stands for 0, and about 2.5e8.
const SQUARES_FLOOR: u32 = 27 << 23;
pub const SQUARES_TOP: u32 = SQUARES_FLOOR + (1023 << 20);

/// The largest ratio, in units of the scale.
const RATIO_RANGE: f32 = 20.0;

/// The unit of the ratio once v is unbiased. Its range covers the bound that the default betas
/// give, 7.3, and the step of a lone gradient.
pub fn ratio_unit((beta1, beta2): (f64, f64)) -> Result<f64> {
    if beta1 * beta1 >= beta2 {
        return Err(Error::Setting(format!(
            "compact state needs β₁² below β₂, which bounds m/√v, but the betas are ({beta1}, {beta2}); use `StateFormat::Full`"
        )));
    }
    Ok(((1.0 - beta1) / (1.0 - beta2).sqrt()).max(8.0) / f64::from(RATIO_RANGE))
}

/// What a ratio of 1 means at step `t`, in roots of v.
pub fn ratio_scale(unit: f64, beta2: f64, t: f64) -> f32 {
    (unit / bias_correction(beta2, t).sqrt()) as f32
}

#[inline(always)]
pub fn decode_squares(bits: u32, code: u32) -> f32 {
    f32::from_bits((code << (30 - bits)) + SQUARES_FLOOR)
}

#[inline(always)]
pub fn encode_squares(bits: u32, squares: f32, noise: u32) -> u32 {
    (squares.to_bits().clamp(SQUARES_FLOOR, SQUARES_TOP) - SQUARES_FLOOR + (noise >> (bits + 2)))
        >> (30 - bits)
}

/// The mean whose ratio is 1: about `scale` times the root of the v with this code.
///
/// Halving and adding float bits comes within 9% of that. No more is needed, since encoding and
/// decoding use the same value.
#[inline(always)]
pub fn mean_unit(bits: u32, squares_code: u32, scale: f32) -> f32 {
    f32::from_bits((squares_code << (29 - bits)).wrapping_add(scale.to_bits().wrapping_sub(50 << 23)))
}

/// The largest code of `bits` bits with a sign, and the code that an infinite ratio would have.
#[inline(always)]
fn ratio_codes(bits: u32) -> (f32, f32) {
    let largest = ((1 << (bits - 1)) - 1) as f32;
    (largest, largest * (1.0 + 1.0 / RATIO_RANGE))
}

#[inline(always)]
pub fn decode_mean(bits: u32, code: i32, unit: f32) -> f32 {
    let (_, pole) = ratio_codes(bits);
    code as f32 * unit / (pole - (code as f32).abs())
}

/// The code is in the low `bits` bits of the result, in two's complement.
#[inline(always)]
pub fn encode_mean(bits: u32, mean: f32, unit: f32, noise: u32) -> u32 {
    let (largest, pole) = ratio_codes(bits);
    let mut code = mean / (unit + mean.abs()) * pole;
    code = if code < largest { code } else { largest };
    code = if code > -largest { code } else { -largest };
    if bits < 8 {
        // Codes lie further apart away from 0, so even odds would bias the mean outwards. The
        // reciprocal is within 7%. With 8 bits the bias is below 0.1% anyway.
        let fraction = code - code.floor();
        let reciprocal = f32::from_bits(0x7ef3_0000 - (pole - code.abs()).to_bits());
        code -= (fraction - fraction * fraction) * reciprocal.copysign(code);
    }
    // Adding 768 leaves the code in fixed point, with 14 bits of fraction.
    (code + 768.0).to_bits().wrapping_add(noise >> 18) >> 14
}
