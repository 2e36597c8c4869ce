//! The noise of stochastic rounding. Twin of `shaders/formats/noise.wgsl`.

/// What the weight's rounding draws from; the state values draw from their slots' numbers.
pub(crate) const WEIGHT_FIELD: usize = 4;

/// For each field, the fraction of a badly approximable number: φ, √2, (√13 − 1)/2, √7 and √3.
pub(crate) const STRIDES: [u32; 5] = [0x9e37_79b9, 0x6a09_e667, 0x4d82_b447, 0xa54f_f53b, 0xbb67_ae85];

/// The noise of one tensor at one step, from some element on.
///
/// Each element starts at a hashed point of the unit circle and moves round it by an irrational
/// stride at each step. Every draw is uniform, so rounding is unbiased, and successive draws
/// spread evenly, so their errors largely cancel in a moving average.
#[derive(Clone, Copy)]
pub(crate) struct Noise {
    pub key: u32,
    pub step: u32,
    pub first: u32,
}

impl Noise {
    pub fn new(seed: u64, tensor_key: u32, step: u64, first: u64) -> Self {
        Self { key: tensor_key.wrapping_add(seed_key(seed)), step: step as u32, first: first as u32 }
    }

    pub fn skip(self, elements: usize) -> Self {
        Self { first: self.first.wrapping_add(elements as u32), ..self }
    }

    /// 32 uniform bits for one field of element `first + index`.
    #[inline(always)]
    pub fn draw(self, index: usize, field: usize) -> u32 {
        let spread = self.first.wrapping_add(index as u32).wrapping_mul(0x2c1b_3c6d).wrapping_add(self.key);
        let hash = (spread ^ (spread >> 15)).wrapping_mul(0x297a_2d39);
        (hash << (field * 7 % 25)).wrapping_add(self.step.wrapping_mul(STRIDES[field]))
    }
}

/// Keys are part of the checkpoint format, so they cannot come from the standard hasher, which
/// may change between Rust releases.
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
