//! The number type that rules are generic over, and the twins of `shaders/rules/prelude.wgsl`.

use std::ops::{Add, BitAnd, Div, Mul, Neg, Sub};

/// An `f64` in the reference, and SIMD lanes of `f32` on the fast CPU path.
///
/// A hyperparameter goes on the right of an operator: `g * self.lr`.
pub trait Number:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + Add<f64, Output = Self>
    + Sub<f64, Output = Self>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
{
    /// The result of a comparison, lane by lane.
    type Mask: Copy + BitAnd<Output = Self::Mask>;

    /// `value` as a number of the same type as `self`.
    fn constant(self, value: f64) -> Self;
    /// `self`·`factor` + `term`, with one rounding where the CPU has an instruction for it.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The square root.
    fn sqrt(self) -> Self;
    /// The absolute value.
    fn abs(self) -> Self;
    /// The smaller of the two.
    fn min(self, other: Self) -> Self;
    /// The larger of the two.
    fn max(self, other: Self) -> Self;
    /// Whether `self < other`; false for NaN.
    fn less(self, other: Self) -> Self::Mask;
    /// `if_true` where `condition` holds and `if_false` elsewhere, in WGSL's argument order.
    fn select(if_false: Self, if_true: Self, condition: Self::Mask) -> Self;

    /// `self` held between `low` and `high`.
    #[inline(always)]
    fn clamp(self, low: f64, high: f64) -> Self {
        self.max(self.constant(low)).min(self.constant(high))
    }

    /// −1, 0 or 1, as WGSL's `sign`.
    #[inline(always)]
    fn sign(self) -> Self {
        let zero = self.constant(0.0);
        let positive = Self::select(zero, self.constant(1.0), zero.less(self));
        Self::select(positive, self.constant(-1.0), self.less(zero))
    }
}

impl Number for f64 {
    type Mask = bool;

    #[inline]
    fn constant(self, value: f64) -> Self {
        value
    }
    #[inline]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }
    #[inline]
    fn sqrt(self) -> Self {
        f64::sqrt(self)
    }
    #[inline]
    fn abs(self) -> Self {
        f64::abs(self)
    }
    #[inline]
    fn min(self, other: Self) -> Self {
        f64::min(self, other)
    }
    #[inline]
    fn max(self, other: Self) -> Self {
        f64::max(self, other)
    }
    #[inline]
    fn less(self, other: Self) -> bool {
        self < other
    }
    #[inline]
    fn select(if_false: Self, if_true: Self, condition: bool) -> Self {
        if condition { if_true } else { if_false }
    }
}

/// β·`mean` + (1 − β)·`value`, in a form that stays accurate in f32 for β near 0 and near 1.
#[inline(always)]
pub fn moving_average<N: Number>(mean: N, value: N, beta: f64) -> N {
    value.mul_add(value.constant(1.0 - beta), mean.mul_add(mean.constant(beta - 1.0), mean))
}

/// 1 − βᵗ, accurate for β near 1.
#[inline]
pub fn bias_correction(beta: f64, t: f64) -> f64 {
    -(t * beta.ln()).exp_m1()
}
