//! How weights, gradients and state are stored. Formats know no device, and of a rule only
//! what it declares.
//!
//! The element-wise functions are twins of those in `shaders/formats/`. They work on SIMD lanes,
//! and are inlined so that the CPU's kernel keeps everything in registers.

pub(crate) mod codec;
mod decoded;
mod layout;
pub(crate) mod moments;
pub(crate) mod noise;
pub(crate) mod weights;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

pub(crate) use decoded::Decoded;
pub(crate) use layout::{Layout, Plane, Remainder};

/// The largest bf16. No format takes a state value of this size, which might round up to infinity.
pub(crate) const STATE_LIMIT: f32 = bf16::MAX.to_f32_const();

/// The number type of a tensor's weights or gradients. Arithmetic is always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// bfloat16: the upper half of an f32.
    Bf16,
    /// IEEE half precision. The device need not have `shader-f16`.
    F16,
}

impl Dtype {
    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// Rounds `values` to the nearest numbers of this type, as little-endian bytes.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => bytemuck::cast_slice(values).to_vec(),
            Self::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        }
    }

    /// Reads little-endian `bytes` of this type. Bytes after the last whole element, such as a
    /// buffer's padding, are left out.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let halves = bytes.as_chunks().0.iter();
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word)).collect(),
            Self::Bf16 => halves.map(|half| bf16::from_le_bytes(*half).to_f32()).collect(),
            Self::F16 => halves.map(|half| f16::from_le_bytes(*half).to_f32()).collect(),
        }
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a tensor can hold: `f32`, [`bf16`] or [`f16`](struct@f16).
pub trait Element: bytemuck::Pod {
    /// Its number type.
    const DTYPE: Dtype;
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;
}

impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}

impl Element for f16 {
    const DTYPE: Dtype = Dtype::F16;
}

/// How an optimizer stores its state. `docs/formats.md` gives each one's speed and accuracy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StateFormat {
    /// f32 state. 16-bit weights keep 16 more bits, and so follow the f32 run.
    #[default]
    Full,
    /// State rounded stochastically: 2 bytes for both of Adam's moments, or 3 with the extra bits
    /// of a 16-bit weight; 2 bytes for each other value that bears it.
    Compact,
    /// Compact state with no extra bits: 16-bit weights are rounded stochastically.
    Minimal,
}

impl StateFormat {
    /// Every format, from the largest to the smallest.
    pub const ALL: [Self; 3] = [Self::Full, Self::Compact, Self::Minimal];
}

impl std::fmt::Display for StateFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
