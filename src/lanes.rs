//! A few of the widest vectors of a SIMD level: f32 as a [`Number`], and their bits.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Shl, Shr, Sub};

use fearless_simd::prelude::*;

use crate::rules::Number;

/// The most lanes of any level.
pub(crate) const MAX_LANES: usize = 16 * VECTORS;

const VECTORS: usize = 4;

/// Four vectors at a time share the cost of the branches on options and formats, and overlap the
/// latency of their roots and divisions.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<S: Simd>([S::f32s; VECTORS]);

/// As many `u32`, whose arithmetic wraps.
#[derive(Clone, Copy)]
pub(crate) struct Words<S: Simd>([S::u32s; VECTORS]);

#[derive(Clone, Copy)]
pub(crate) struct Mask<S: Simd>([S::mask32s; VECTORS]);

/// Evaluates an expression for each vector. A closure might not be inlined, and would
/// then be compiled without the SIMD level.
macro_rules! each {
    ($i:ident => $value:expr) => {
        each!($i in [0, 1, 2, 3] => $value)
    };
    ($i:ident in [$($index:literal),+] => $value:expr) => {
        [$({
            let $i = $index;
            $value
        }),+]
    };
}

impl<S: Simd> Lanes<S> {
    pub const LEN: usize = VECTORS * S::f32s::LEN;

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self([S::f32s::splat(simd, 0.0); VECTORS])
    }

    #[inline(always)]
    pub fn bits(self) -> Words<S> {
        Words(each!(i => self.0[i].to_bits()))
    }

    /// Fills the lanes from f16, where there is an instruction for that.
    #[inline(always)]
    pub fn load_f16(simd: S, bytes: &[u8]) -> Option<Self> {
        Some(Self(
            each!(i => crate::x86::widen_f16(simd, &bytes[2 * i * S::f32s::LEN..][..2 * S::f32s::LEN])?),
        ))
    }

    /// The vectors added up, in a tree: a chain would keep the CPU waiting.
    #[inline(always)]
    fn folded(self) -> S::f32s {
        (self.0[0] + self.0[1]) + (self.0[2] + self.0[3])
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.folded().reduce_sum()
    }

    /// Only if every lane is below `limit`, and surely if all are below a quarter of it. None is negative.
    #[inline(always)]
    pub fn add_up_below(self, limit: f32) -> bool {
        self.folded().simd_lt(limit).all_true()
    }

    #[inline(always)]
    pub fn fract(self) -> Self {
        Self(each!(i => self.0[i] - self.0[i].floor()))
    }
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: u32) -> Self {
        Self([S::u32s::splat(simd, value); VECTORS])
    }

    /// 0, 1, 2 and so on.
    #[inline(always)]
    pub fn numbered(simd: S) -> Self {
        Self(each!(i => S::u32s::from_fn(simd, |lane| (i * S::u32s::LEN + lane) as u32)))
    }

    /// The f32 with these bits.
    #[inline(always)]
    pub fn float(self) -> Lanes<S> {
        Lanes(each!(i => S::f32s::from_bits(self.0[i])))
    }

    /// The value as a signed number.
    #[inline(always)]
    pub fn signed_value(self) -> Lanes<S> {
        Lanes(each!(i => self.0[i].cast_signed().to_float()))
    }

    #[inline(always)]
    pub fn signed_shr(self, count: u32) -> Self {
        Self(each!(i => (self.0[i].cast_signed() >> count).cast_unsigned()))
    }

    #[inline(always)]
    pub fn min(self, limit: u32) -> Self {
        Self(each!(i => self.0[i].min(limit)))
    }

    #[inline(always)]
    pub fn is_zero(self) -> Mask<S> {
        Mask(each!(i => self.0[i].simd_eq(0)))
    }

    /// Fills the lanes from 4-byte entries.
    #[inline(always)]
    pub fn load(simd: S, bytes: &[u8]) -> Self {
        Self(each!(i => S::u8s::from_slice(simd, &bytes[i * S::u8s::LEN..][..S::u8s::LEN]).bitcast()))
    }

    #[inline(always)]
    pub fn store(self, bytes: &mut [u8]) {
        each!(i => self.0[i].to_bytes().store_slice(&mut bytes[i * S::u8s::LEN..][..S::u8s::LEN]));
    }

    /// Fills each lane's upper half from 2-byte entries.
    #[inline(always)]
    pub fn load_halves(simd: S, bytes: &[u8]) -> Self {
        let zero = S::u16s::splat(simd, 0);
        let [(a, b), (c, d)] = each!(i in [0, 1] => zero.interleave(S::u16s::from_bytes(S::u8s::from_slice(simd, &bytes[i * S::u8s::LEN..][..S::u8s::LEN]))));
        Self([a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()])
    }

    #[inline(always)]
    pub fn store_halves(self, bytes: &mut [u8]) {
        let halves: [S::u16s; VECTORS] = each!(i => self.0[i].bitcast());
        each!(i in [0, 1] => halves[2 * i].unzip_high(halves[2 * i + 1]).to_bytes().store_slice(&mut bytes[i * S::u8s::LEN..][..S::u8s::LEN]));
    }

    /// Fills the lanes from signed 1-byte entries.
    #[inline(always)]
    pub fn load_bytes(simd: S, bytes: &[u8]) -> Self {
        Self(
            each!(i => S::u32s::from_fn(simd, #[inline(always)] |lane| bytes[i * S::u32s::LEN + lane] as i8 as u32)),
        )
    }

    /// Stores each lane's lowest byte.
    #[inline(always)]
    pub fn store_bytes(self, bytes: &mut [u8]) {
        let [a, b, c, d]: [S::u16s; VECTORS] = each!(i => self.0[i].bitcast());
        a.unzip_low(b).to_bytes().unzip_low(c.unzip_low(d).to_bytes()).store_slice(bytes);
    }
}

macro_rules! word_operators {
    ($($trait:ident::$method:ident),+; $($by_number:ident::$number_method:ident),+) => {
        $(impl<S: Simd> $trait for Words<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(each!(i => self.0[i].$method(other.0[i])))
            }
        })+

        $(impl<S: Simd> $by_number<u32> for Words<S> {
            type Output = Self;
            #[inline(always)]
            fn $number_method(self, other: u32) -> Self {
                Self(each!(i => self.0[i].$number_method(other)))
            }
        })+
    };
}

word_operators!(
    Add::add, Sub::sub, BitOr::bitor, BitXor::bitxor;
    Add::add, Sub::sub, Mul::mul, BitAnd::bitand, BitOr::bitor, BitXor::bitxor, Shl::shl, Shr::shr
);

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub fn all(self) -> bool {
        (self.0[0] & self.0[1] & self.0[2] & self.0[3]).all_true()
    }

    /// A bit for each lane.
    #[inline(always)]
    pub fn bits(self) -> u64 {
        each!(i => self.0[i].to_bitmask() << (i * S::f32s::LEN)).iter().sum()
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
        Self([S::f32s::splat(self.0[0].token(), value as f32); VECTORS])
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

/// Where the lanes start that cover `len` elements.
#[inline(always)]
pub(crate) fn starts<S: Simd>(_: S, len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(Lanes::<S>::LEN)
}

/// `condition`, with a hint to spend registers and moves in favour of the other branch.
#[inline(always)]
pub(crate) fn seldom(condition: bool) -> bool {
    #[cold]
    fn cold() {}
    if condition {
        cold();
    }
    condition
}
