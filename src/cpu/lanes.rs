//! [`Number`] on a few of the widest f32 vectors of a SIMD level.

use std::ops::{Add, BitAnd, Div, Mul, Neg, Sub};

use fearless_simd::prelude::*;

use crate::rules::Number;

/// Two vectors at a time halve the cost of the branches on a rule's options, and overlap the
/// latency of their roots and divisions.
#[derive(Clone, Copy)]
pub(super) struct Lanes<S: Simd>([S::f32s; 2]);

#[derive(Clone, Copy)]
pub(super) struct Mask<S: Simd>([S::mask32s; 2]);

/// Evaluates an expression for each of the two vectors. A closure might not be inlined, and would
/// then be compiled without the SIMD level.
macro_rules! each {
    ($i:ident => $value:expr) => {
        [
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
        ]
    };
}

impl<S: Simd> Lanes<S> {
    pub const LEN: usize = 2 * S::f32s::LEN;

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self([S::f32s::splat(simd, 0.0); 2])
    }

    #[inline(always)]
    pub fn load(simd: S, values: &[f32]) -> Self {
        Self(each!(i => S::f32s::from_slice(simd, &values[i * S::f32s::LEN..][..S::f32s::LEN])))
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        each!(i => self.0[i].store_slice(&mut values[i * S::f32s::LEN..][..S::f32s::LEN]));
    }
}

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub fn all(self) -> bool {
        (self.0[0] & self.0[1]).all_true()
    }

    /// A bit for each lane.
    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0[0].to_bitmask() | self.0[1].to_bitmask() << S::f32s::LEN
    }
}

impl<S: Simd> BitAnd for Mask<S> {
    type Output = Self;
    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(each!(i => self.0[i] & other.0[i]))
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident),+) => {$(
        impl<S: Simd> $trait for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each!(i => self.0[i].$method(other.0[i])))
            }
        }

        impl<S: Simd> $trait<f64> for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.$method(self.constant(other))
            }
        }
    )+};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<S: Simd> Neg for Lanes<S> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Self(each!(i => -self.0[i]))
    }
}

impl<S: Simd> Number for Lanes<S> {
    type Mask = Mask<S>;

    #[inline(always)]
    fn constant(self, value: f64) -> Self {
        Self([S::f32s::splat(self.0[0].token(), value as f32); 2])
    }
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(each!(i => self.0[i].mul_add(factor.0[i], term.0[i])))
    }
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(each!(i => self.0[i].sqrt()))
    }
    #[inline(always)]
    fn abs(self) -> Self {
        Self(each!(i => self.0[i].abs()))
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(each!(i => self.0[i].min(other.0[i])))
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(each!(i => self.0[i].max(other.0[i])))
    }
    #[inline(always)]
    fn less(self, other: Self) -> Mask<S> {
        Mask(each!(i => self.0[i].simd_lt(other.0[i])))
    }
    #[inline(always)]
    fn select(if_false: Self, if_true: Self, condition: Mask<S>) -> Self {
        Self(each!(i => condition.0[i].select(if_true.0[i], if_false.0[i])))
    }
}
