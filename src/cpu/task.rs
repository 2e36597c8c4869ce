//! One thread's share of a tensor: decoding, the kernel and encoding, a cached block at a time.

use std::iter::zip;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};

use super::kernel::{Block, Faults, Kernel, MAX_LANES};
use super::prefetch::prefetch;
use crate::formats::noise::Noise;
use crate::formats::{Layout, Plane, codec};
use crate::rules::{MAX_STATE, moving_average};
use crate::step::Step;

/// The elements that are updated in place at a time, and those decoded at a time: both few enough
/// to stay in cache for a second pass.
const PLAIN_BLOCK: usize = 8192;
const CODED_BLOCK: usize = 512;

pub(super) struct Task<'a> {
    pub kernel: &'a dyn Kernel,
    pub layout: &'a Layout,
    pub step: Step,
    pub noise: Noise,
    pub weights: &'a mut [u8],
    pub gradient: &'a [u8],
    /// Those beyond the layout's are empty.
    pub planes: [&'a mut [u8]; Layout::MAX_PLANES],
    /// Empty if there is no moving average.
    pub average: &'a mut [f32],
}

#[repr(align(64))]
struct Decoded {
    weights: [f32; CODED_BLOCK],
    gradient: [f32; CODED_BLOCK],
    state: [[f32; CODED_BLOCK]; MAX_STATE],
    remainders: [i16; CODED_BLOCK],
}

/// Takes up to `count` entries off the front of `slice`.
#[inline(always)]
fn take<'a, T>(slice: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    slice.split_off_mut(..count.min(slice.len())).unwrap_or_default()
}

impl Task<'_> {
    pub fn len(&self) -> usize {
        self.weights.len() / self.layout.weights.size()
    }

    /// Takes up to `count` elements off the front; `None` when there are none.
    #[inline(always)]
    pub fn split_off(&mut self, count: usize) -> Option<Self> {
        let count = Some(count.min(self.len())).filter(|count| *count > 0)?;
        let mut planes: [&mut [u8]; Layout::MAX_PLANES] = Default::default();
        for ((front, rest), plane) in zip(zip(&mut planes, &mut self.planes), &self.layout.planes) {
            *front = take(rest, count * plane.size());
        }
        let front = Self {
            weights: take(&mut self.weights, count * self.layout.weights.size()),
            gradient: self.gradient.split_off(..count * self.layout.gradient.size())?,
            planes,
            average: take(&mut self.average, count),
            ..*self
        };
        self.noise = self.noise.skip(count);
        Some(front)
    }

    /// Returns how many elements were refused, and how many clamped.
    pub fn run(mut self) -> (u64, u64) {
        let (mut faults, mut refused) = (Faults::default(), 0);
        if self.layout.is_plain() {
            while let Some(block) = self.split_off(PLAIN_BLOCK.min(self.len() / MAX_LANES * MAX_LANES)) {
                block.run_plain(&mut faults);
                refused += faults.refused.drain(..).len();
            }
        }
        if self.len() > 0 {
            // Wide state makes a block wait longer for memory, and so is better in shorter ones.
            let block_len = if self.layout.bytes() > 4 { CODED_BLOCK / 2 } else { CODED_BLOCK };
            let zeros = [0.0; CODED_BLOCK];
            let mut decoded = Decoded {
                weights: zeros,
                gradient: zeros,
                state: [zeros; MAX_STATE],
                remainders: [0; CODED_BLOCK],
            };
            dispatch!(Level::new(), _ => while let Some(block) = self.split_off(block_len) {
                block.run_coded(&mut decoded, &mut faults);
                refused += faults.refused.drain(..).len();
            });
        }
        (refused as u64, faults.clamped)
    }

    fn run_plain(self, faults: &mut Faults) {
        let mut state: [&mut [f32]; MAX_STATE] = Default::default();
        for (bytes, plane) in zip(self.planes, &self.layout.planes) {
            if let Plane::F32(slot) = *plane {
                state[slot] = cast_slice_mut(bytes);
            }
        }
        let weights = cast_slice_mut(self.weights);
        self.kernel.run(
            &self.step,
            Block { weights, gradient: cast_slice(self.gradient), state: &mut state },
            faults,
        );
        dispatch!(Level::new(), _ => follow(self.average, weights, self.step.average_rate));
    }

    #[inline(always)]
    fn run_coded(mut self, decoded: &mut Decoded, faults: &mut Faults) {
        let (layout, len) = (self.layout, self.len());
        let level = Level::new();
        for bytes in
            [&*self.weights, self.gradient].into_iter().chain(self.planes.iter().map(|plane| &**plane))
        {
            prefetch(level, bytes, 2 * bytes.len());
        }
        let padded = len.next_multiple_of(MAX_LANES);
        let remainders = &mut decoded.remainders[..len];
        layout.decode_remainders(&self.planes, remainders);
        layout.decode_weights(self.weights, remainders, &mut decoded.weights[..len]);
        codec::decode_values(layout.gradient, self.gradient, &mut decoded.gradient[..len]);
        layout.decode_state(&self.planes, self.step.ratio_scales[0], &mut fronts(&mut decoded.state, len));

        // A NaN gradient keeps the padding out of every count but the one that is cut below.
        decoded.gradient[len..padded].fill(f32::NAN);
        let (weights, gradient) = (&mut decoded.weights[..padded], &decoded.gradient[..padded]);
        self.kernel.run(
            &self.step,
            Block { weights, gradient, state: &mut fronts(&mut decoded.state, padded) },
            faults,
        );
        faults.refused.retain(|index| *index < len);
        follow(self.average, weights, self.step.average_rate);

        let untouched = (!faults.refused.is_empty())
            .then(|| self.stored().map(|bytes| bytes.to_vec()).collect::<Vec<_>>());
        layout.encode_state(
            &fronts(&mut decoded.state, len),
            self.step.ratio_scales[1],
            self.noise,
            &mut self.planes,
        );
        layout.encode_weights(&weights[..len], self.noise, self.weights, remainders);
        layout.encode_remainders(remainders, &mut self.planes);
        // Encoding need not give back the bits that were decoded, so put those of refused elements back.
        if let Some(untouched) = untouched {
            for (bytes, before) in zip(self.stored(), untouched) {
                let size = bytes.len() / len;
                for index in &faults.refused {
                    bytes[index * size..][..size].copy_from_slice(&before[index * size..][..size]);
                }
            }
        }
    }

    fn stored(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.planes.iter_mut().map(|plane| &mut **plane).chain([&mut *self.weights])
    }
}

#[inline(always)]
fn fronts(state: &mut [[f32; CODED_BLOCK]; MAX_STATE], len: usize) -> [&mut [f32]; MAX_STATE] {
    let [a, b, c, d] = state;
    [&mut a[..len], &mut b[..len], &mut c[..len], &mut d[..len]]
}

/// Moves the moving average towards the weights.
#[inline(always)]
fn follow(average: &mut [f32], weights: &[f32], rate: f64) {
    for (average, &x) in zip(average, weights) {
        *average = moving_average(f64::from(*average), x.into(), 1.0 - rate) as f32;
    }
}
