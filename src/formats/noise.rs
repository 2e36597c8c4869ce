//! The noise of stochastic rounding. Twin of `shaders/formats/noise.wgsl`.

use fearless_simd::Simd;

use crate::lanes::Words;

/// What the weight's rounding draws from; the state values draw from their slots' numbers.
pub(crate) const WEIGHT_FIELD: usize = 4;

/// For each field, the fraction of a badly approximable number: φ, √2, (√13 − 1)/2, √7 and √3.
const STRIDES: [u32; 5] = [0x9e37_79b9, 0x6a09_e667, 0x4d82_b447, 0xa54f_f53b, 0xbb67_ae85];

/// The noise of one tensor at one step, from some element on.
///
/// A draw is a point of the unit circle. It moves round by an irrational stride at each step, and
/// from one element to the next by a stride that the tensor's key picks at random. Draws are
/// uniform; successive ones spread evenly, so their errors largely cancel; and each costs one addition.
///
/// A state value's next change depends on how it was last rounded, so a long even sequence would
/// bias it by up to half a code. Its draws therefore take a new key at every eighth step, which also
/// keeps the errors of a tensor's elements from leaning one way.
#[derive(Clone, Copy)]
pub(crate) struct Noise {
    key: u32,
    step: u32,
    first: u32,
}

impl Noise {
    pub fn new(seed: u64, tensor_key: u32, step: u64, first: u64) -> Self {
        Self { key: tensor_key.wrapping_add(seed_key(seed)), step: step as u32, first: first as u32 }
    }

    pub fn skip(self, elements: usize) -> Self {
        Self { first: self.first.wrapping_add(elements as u32), ..self }
    }

    /// The draws of every field, for element `first` and those after it.
    #[inline(always)]
    pub fn draws<S: Simd>(self, simd: S) -> Draws<S> {
        let jumping = scramble(self.key.wrapping_add(self.step >> 3));
        let mut draws = Draws([(Words::splat(simd, 0), 0); STRIDES.len()]);
        for (field, stride) in STRIDES.into_iter().enumerate() {
            let origin = if field == WEIGHT_FIELD { self.key } else { jumping }.wrapping_mul(stride);
            let across = origin.rotate_left(16) | 1;
            let start = origin.wrapping_add(self.step.wrapping_mul(stride));
            draws.0[field] = ((Words::numbered(simd) + self.first) * across + start, across);
        }
        draws
    }
}

/// For each field, the draws of the first lanes, and the stride from one element to the next.
pub(crate) struct Draws<S: Simd>([(Words<S>, u32); STRIDES.len()]);

impl<S: Simd> Draws<S> {
    /// 32 uniform bits for one field of each element from `at` on.
    #[inline(always)]
    pub fn at(&self, field: usize, at: usize) -> Words<S> {
        let (first, across) = self.0[field];
        first + across.wrapping_mul(at as u32)
    }
}

/// A hash of 32 bits. Twin of `shaders/scramble.wgsl`.
pub(crate) fn scramble(value: u32) -> u32 {
    let a = (value ^ (value >> 16)).wrapping_mul(0x2c1b_3c6d);
    let b = (a ^ (a >> 13)).wrapping_mul(0x297a_2d39);
    b ^ (b >> 16)
}

/// Keys decide a resumed run's bits, so they cannot come from the standard hasher, which may
/// change between Rust releases.
pub(crate) fn name_key(name: &str) -> u32 {
    seed_key(name.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte))))
}

pub(crate) fn seed_key(seed: u64) -> u32 {
    (mix(seed) >> 32) as u32
}

pub(crate) fn mix(value: u64) -> u64 {
    let spread = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ (spread >> 29)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
