//! Adam's two moments in 2 or 3 bytes. Twin of `shaders/formats/moments.wgsl`.
//!
//! The mean square v is an f32 cut to 2 or 3 bits of mantissa, so it has f32's whole range. The mean m is
//! kept as its ratio to the root of the stored v, which the betas bound, on a scale that is finest near 0.
//! The root need only be rough, since encoding and decoding use the same one, so it comes from halving
//! v's bits. For a v of 0 that gives 8e-20, which suits the gradients whose squares f32 loses.
//!
//! A code means the same at every step and for any betas, and each element stands alone.

use fearless_simd::Simd;

use super::weights::SIGN;
use crate::lanes::{Lanes, Words};
use crate::rules::Number;
use crate::{Error, Result};

/// The largest v that either width holds.
pub const SQUARES_TOP: f32 = f32::from_bits(0x7f60_0000);

/// The largest code of either width stands for at least so many roots of v.
const RATIO_RANGE: f64 = 32.0;

/// Whether the codes reach the largest |m|/√v that any gradients give with these betas.
pub fn fit((beta1, beta2): (f64, f64)) -> bool {
    (1.0 - beta1).powi(2) * beta2 <= RATIO_RANGE.powi(2) * (1.0 - beta2) * (beta2 - beta1 * beta1)
}

/// Refuses betas that compact state cannot serve, with its moments `packed` or apart.
pub fn check((beta1, beta2): (f64, f64), packed: bool) -> Result<()> {
    let problem = if beta1 * beta1 >= beta2 {
        "compact state needs β₁² below β₂, which bounds m/√v"
    } else if packed && !fit((beta1, beta2)) {
        "this optimizer's moments are packed for an m/√v up to 32, and only one that is made with betas beyond that gets wider ones"
    } else {
        return Ok(());
    };
    Err(Error::Setting(format!("{problem}, but the betas are ({beta1}, {beta2}); use `StateFormat::Full`")))
}

/// The f32 bits of the mean square, rounded to `bits` bits after the sign.
#[inline(always)]
pub fn round_squares<S: Simd>(bits: u32, squares: Lanes<S>, noise: Words<S>) -> Words<S> {
    (squares.bits() + (noise >> (bits + 1))) & squares_mask(bits)
}

pub const fn squares_mask(bits: u32) -> u32 {
    ((1 << bits) - 1) << (31 - bits)
}

/// The mean in a byte: a sign, and 7 bits that count sixteenths of an octave from a unit u to |m| + u.
/// Float bits are linear between codes, so rounding them is unbiased, and it takes no division.
pub mod byte {
    use super::*;

    const CODE_AT: u32 = 19;

    /// About a seventh of the root of v.
    #[inline(always)]
    fn unit<S: Simd>(squares: Words<S>) -> Words<S> {
        (squares >> 1) + 0x1e50_0000
    }

    /// `code` has its sign extended.
    #[inline(always)]
    pub fn decode<S: Simd>(code: Words<S>, squares: Words<S>) -> Lanes<S> {
        let size = (unit(squares) + ((code & 127) << CODE_AT)).float() - unit(squares).float();
        (size.bits() | (code & SIGN)).float()
    }

    #[inline(always)]
    pub fn encode<S: Simd>(mean: Lanes<S>, squares: Words<S>, noise: Words<S>) -> Words<S> {
        let code = (mean.abs() + unit(squares).float()).bits() - unit(squares);
        ((code + (noise >> (32 - CODE_AT))) >> CODE_AT).min(127) | (mean.bits() >> 24 & 128)
    }
}

/// The mean in 6 bits: a signed code z for u·z / (62 − `SPAN`·|z|). So few codes reach the range only if
/// they spread faster than a logarithm's do.
pub mod six_bits {
    use super::*;

    const LARGEST: f64 = 31.0;
    /// Makes the largest code stand for 28 units.
    const SPAN: f64 = 2.0 - 1.0 / 28.0;

    /// About 1.2 times the root of v.
    #[inline(always)]
    fn unit<S: Simd>(squares: Words<S>) -> Lanes<S> {
        ((squares >> 1) + 0x1fe0_0000).float()
    }

    /// `code` has its sign extended.
    #[inline(always)]
    pub fn decode<S: Simd>(code: Words<S>, squares: Words<S>) -> Lanes<S> {
        let code = code.signed_value();
        code * unit(squares) / code.abs().mul_add(code.constant(-SPAN), code.constant(2.0 * LARGEST))
    }

    /// The code is in the low 6 bits of the result.
    #[inline(always)]
    pub fn encode<S: Simd>(mean: Lanes<S>, squares: Words<S>, noise: Words<S>) -> Words<S> {
        let share = mean / mean.abs().mul_add(mean.constant(SPAN), unit(squares));
        let code = share.clamp(-0.5, 0.5) * (2.0 * LARGEST);
        // Codes lie further apart away from 0, so even odds would bias the mean outwards.
        let pole = (code.constant(2.0 * LARGEST / SPAN).bits() | (code.bits() & SIGN)).float();
        let fraction = code.fract();
        let fair = code + fraction.mul_add(fraction, -fraction) / (pole - code);
        // Adding 768 leaves the code in fixed point, with 14 bits of fraction.
        ((fair + 768.0).bits() + (noise >> 18)) >> 14
    }
}
