//! The noise of stochastic rounding. Twin of `shaders/formats/noise.wgsl`.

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
/// bias it by up to half a code. Its draws therefore jump to a random point at every eighth step.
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

    /// One field's draws, of 32 bits, for element `first` and those after it.
    #[inline(always)]
    pub fn draws(self, field: usize) -> impl FnMut() -> u32 {
        let origin = self.key.wrapping_mul(STRIDES[field]);
        let across = origin.rotate_left(16) | 1;
        let step = if field == WEIGHT_FIELD { self.step } else { jumping(self.key, self.step) };
        let mut next = origin
            .wrapping_add(step.wrapping_mul(STRIDES[field]))
            .wrapping_add(self.first.wrapping_mul(across));
        move || {
            let draw = next;
            next = draw.wrapping_add(across);
            draw
        }
    }
}

fn jumping(key: u32, step: u32) -> u32 {
    step.wrapping_add(scramble(key.wrapping_add(step >> 3)))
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

fn mix(value: u64) -> u64 {
    let spread = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ (spread >> 29)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
