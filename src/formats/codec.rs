//! Converts a lane's worth of elements between their stored bytes and f32. Twin of
//! `shaders/formats/codec.wgsl`.
//!
//! The branches on formats go the same way all through a tensor, so they cost little, and one
//! compiled loop serves every format. The hints favour packed moments: wider state waits on memory.

use fearless_simd::Simd;

use super::moments::{byte, round_squares, six_bits, squares_mask};
use super::noise::Draws;
use super::weights::{from_wide, or_non_finite};
use super::{Dtype, Layout, Plane, Remainder};
use crate::lanes::{Lanes, Words, seldom};
use crate::rules::{MAX_STATE, Number};
use crate::x86::prefetch;

/// The bits of the mean square: in 2 bytes, and in 3 with a remainder.
const NARROW: u32 = 10;
const WIDE: u32 = 11;

/// The bits of a [`Plane::Moments`] that hold a [`Remainder::Packed`].
pub const PACKED_REMAINDER: u16 = 0xf800;

/// The entries of `size` bytes from `at` on: each in the top of its lane.
#[inline(always)]
pub fn load<S: Simd>(simd: S, size: usize, bytes: &[u8], at: usize) -> Words<S> {
    if size == 4 {
        Words::load(simd, entries(simd, 4, bytes, at))
    } else {
        Words::load_halves(simd, entries(simd, 2, bytes, at))
    }
}

/// The numbers from `at` on.
#[inline(always)]
pub fn load_values<S: Simd>(simd: S, dtype: Dtype, bytes: &[u8], at: usize) -> Lanes<S> {
    match dtype {
        Dtype::F32 => load(simd, 4, bytes, at).float(),
        Dtype::Bf16 => load(simd, 2, bytes, at).float(),
        Dtype::F16 => match Lanes::load_f16(simd, entries(simd, 2, bytes, at)) {
            Some(values) => values,
            None => {
                let stored = load(simd, 2, bytes, at);
                or_non_finite(dtype, stored, from_wide(dtype, stored))
            }
        },
    }
}

#[inline(always)]
pub fn store<S: Simd>(size: usize, bytes: &mut [u8], at: usize, entries: Words<S>) {
    if size == 4 {
        entries.store(&mut bytes[4 * at..4 * (at + Lanes::<S>::LEN)]);
    } else {
        entries.store_halves(&mut bytes[2 * at..2 * (at + Lanes::<S>::LEN)]);
    }
}

#[inline(always)]
fn entries<S: Simd>(simd: S, size: usize, bytes: &[u8], at: usize) -> &[u8] {
    let bytes = &bytes[size * at..size * (at + Lanes::<S>::LEN)];
    prefetch(simd.level(), bytes);
    bytes
}

/// Some CPUs slow down a hundredfold on subnormals, which a decaying value would reach and never leave.
#[inline(always)]
fn flushed<S: Simd>(value: Lanes<S>, size: Lanes<S>) -> Lanes<S> {
    Lanes::select(value.constant(0.0), value, value.constant(f32::MIN_POSITIVE.next_down().into()).less(size))
}

/// The planes of a run of elements, by what they hold. Those that a layout lacks are empty.
///
/// With `PLAIN`, each method compiles just what a layout of f32 planes needs.
pub struct Planes<'a> {
    slots: [&'a mut [u8]; MAX_STATE],
    /// The bytes in an entry of each of `slots`, or 0.
    sizes: [u8; MAX_STATE],
    mean_slot: Option<u8>,
    moments: &'a mut [u8],
    ratios: &'a mut [u8],
    kept: Remainder,
    remainders: &'a mut [u8],
}

/// Repeats a statement for each slot. A loop with so large a body would not be unrolled.
macro_rules! each_slot {
    ($slot:ident => $body:expr) => {{
        let $slot = 0;
        $body;
        let $slot = 1;
        $body;
        let $slot = 2;
        $body;
        let $slot = 3;
        $body;
    }};
}

pub(crate) use each_slot;

impl<'a> Planes<'a> {
    /// `planes` are in the layout's order.
    pub fn new(layout: &Layout, planes: impl IntoIterator<Item = &'a mut [u8]>) -> Self {
        let mut sorted = Self {
            slots: Default::default(),
            sizes: [0; MAX_STATE],
            mean_slot: None,
            moments: &mut [],
            ratios: &mut [],
            kept: layout.remainder,
            remainders: &mut [],
        };
        for (plane, bytes) in std::iter::zip(&layout.planes, planes) {
            match *plane {
                Plane::F32(slot) | Plane::Bf16(slot) => {
                    (sorted.slots[slot], sorted.sizes[slot]) = (bytes, plane.size() as u8);
                }
                Plane::Moments(slot) => (sorted.moments, sorted.mean_slot) = (bytes, Some(slot as u8)),
                Plane::Ratio => sorted.ratios = bytes,
                Plane::Remainder => sorted.remainders = bytes,
            }
        }
        sorted
    }

    /// The state of the elements from `at` on, and their weights' remainders as signed numbers.
    #[inline(always)]
    pub fn decode<S: Simd, const PLAIN: bool>(
        &self,
        simd: S,
        at: usize,
    ) -> ([Lanes<S>; MAX_STATE], Words<S>) {
        let (zero, mut remainder) = (Lanes::zero(simd), Words::splat(simd, 0));
        let mut state = [zero; MAX_STATE];
        if !PLAIN && let Some(mean_slot) = self.mean_slot {
            let packed = load(simd, 2, self.moments, at);
            let (mean, squares);
            if self.kept == Remainder::Packed {
                remainder = (packed & (u32::from(PACKED_REMAINDER) << 16)).signed_shr(16);
                squares = (packed << (15 - WIDE)) & squares_mask(WIDE);
                mean = byte::decode(Words::load_bytes(simd, entries(simd, 1, self.ratios, at)), squares);
            } else {
                squares = (packed << (15 - NARROW)) & squares_mask(NARROW);
                mean = six_bits::decode(packed.signed_shr(16 + NARROW), squares);
            }
            state = [mean, squares.float(), zero, zero];
            if seldom(mean_slot != 0) {
                state = if mean_slot == 1 {
                    [zero, state[0], state[1], zero]
                } else {
                    [zero, zero, state[0], state[1]]
                };
            }
        }
        if PLAIN || seldom(self.sizes != [0; MAX_STATE]) {
            each_slot!(slot => if self.sizes[slot] != 0 {
                state[slot] = load(simd, if PLAIN { 4 } else { self.sizes[slot].into() }, self.slots[slot], at).float();
            });
        }
        if !PLAIN && seldom(self.kept == Remainder::Whole) {
            remainder = load(simd, 2, self.remainders, at).signed_shr(16);
        }
        (state, remainder)
    }

    /// Stores state that is within [`Layout::state_limit`], and remainders as `split` gives them.
    #[inline(always)]
    pub fn encode<S: Simd, const PLAIN: bool>(
        &mut self,
        at: usize,
        state: [Lanes<S>; MAX_STATE],
        remainder: Words<S>,
        draws: &Draws<S>,
    ) {
        if PLAIN || seldom(self.sizes != [0; MAX_STATE]) {
            each_slot!(slot => if self.sizes[slot] != 0 {
                let bits = flushed(state[slot], state[slot].abs()).bits();
                if PLAIN || self.sizes[slot] == 4 {
                    store(4, self.slots[slot], at, bits);
                } else {
                    store(2, self.slots[slot], at, bits + (draws.at(slot, at) >> 16));
                }
            });
        }
        if !PLAIN && seldom(self.kept == Remainder::Whole) {
            store(2, self.remainders, at, remainder);
        }
        if !PLAIN && let Some(mean_slot) = self.mean_slot {
            let ([mut mean, mut squares, ..], field) = (state, usize::from(mean_slot));
            if seldom(mean_slot != 0) {
                (mean, squares) = if mean_slot == 1 { (state[1], state[2]) } else { (state[2], state[3]) };
            }
            let (squares, mean_noise, noise) =
                (flushed(squares, squares), draws.at(field, at), draws.at(field + 1, at));
            if self.kept == Remainder::Packed {
                let squares = round_squares(WIDE, squares, noise);
                let ratio = byte::encode(mean, squares, mean_noise);
                ratio.store_bytes(&mut self.ratios[at..at + Lanes::<S>::LEN]);
                store(2, self.moments, at, remainder | squares >> (15 - WIDE));
            } else {
                let squares = round_squares(NARROW, squares, noise);
                let ratio = six_bits::encode(mean, squares, mean_noise);
                store(2, self.moments, at, ratio << (16 + NARROW) | squares >> (15 - NARROW));
            }
        }
    }
}
