//! One thread's share of a tensor.

use std::iter::zip;

use crate::formats::Layout;
use crate::formats::noise::Noise;
use crate::lanes::MAX_LANES;
use crate::step::Step;

pub(super) struct Task<'a> {
    pub layout: &'a Layout,
    pub step: &'a Step,
    pub noise: Noise,
    pub weights: &'a mut [u8],
    /// Empty for a frozen tensor.
    pub gradient: &'a [u8],
    /// Those beyond the layout's are empty.
    pub planes: [&'a mut [u8]; Layout::MAX_PLANES],
    /// f32; empty if there is no moving average.
    pub average: &'a mut [u8],
}

/// Takes up to `count` bytes off the front of `slice`.
fn take<'a>(slice: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
    slice.split_off_mut(..count.min(slice.len())).unwrap_or_default()
}

impl Task<'_> {
    pub fn len(&self) -> usize {
        self.weights.len() / self.layout.weights.size()
    }

    /// Takes up to `count` elements off the front; `None` when there are none.
    pub fn split_off(&mut self, count: usize) -> Option<Self> {
        let count = Some(count.min(self.len())).filter(|count| *count > 0)?;
        let mut planes: [&mut [u8]; Layout::MAX_PLANES] = Default::default();
        for ((front, rest), plane) in zip(zip(&mut planes, &mut self.planes), &self.layout.planes) {
            *front = take(rest, count * plane.size());
        }
        let front = Self {
            weights: take(&mut self.weights, count * self.layout.weights.size()),
            gradient: self.gradient.split_off(..count * self.layout.gradient.size()).unwrap_or_default(),
            planes,
            average: take(&mut self.average, 4 * count),
            ..*self
        };
        self.noise = self.noise.skip(count);
        Some(front)
    }

    /// The weights and each plane, with the bytes in an entry.
    pub fn stored(&mut self) -> impl Iterator<Item = (&mut [u8], usize)> {
        let planes =
            zip(&mut self.planes, &self.layout.planes).map(|(bytes, plane)| (&mut **bytes, plane.size()));
        planes.chain([(&mut *self.weights, self.layout.weights.size())])
    }

    /// Adds up what `work` makes of the elements in whole lanes, and of a padded copy of the rest.
    /// It is told how many elements are real.
    pub fn in_whole_lanes(mut self, work: impl Fn(&mut Task<'_>, usize) -> u64) -> u64 {
        let whole = self.len() / MAX_LANES * MAX_LANES;
        let total = self.split_off(whole).map_or(0, |mut task| work(&mut task, whole));
        let len = self.len();
        if len == 0 {
            return total;
        }
        let mut room = [[0; 4 * MAX_LANES]; Layout::MAX_PLANES + 3];
        let mut room = room.iter_mut();
        let mut pad = |bytes: &[u8]| {
            let copy = &mut room.next().expect("room for each array")[..bytes.len() / len * MAX_LANES];
            copy[..bytes.len()].copy_from_slice(bytes);
            copy
        };
        let mut padded = Task {
            weights: pad(self.weights),
            gradient: pad(self.gradient),
            planes: self.planes.each_ref().map(|plane| pad(plane)),
            average: pad(self.average),
            ..self
        };
        let rest = work(&mut padded, len);
        let copies = padded.planes.into_iter().chain([padded.weights, padded.average]);
        for (bytes, copy) in zip(self.planes.into_iter().chain([self.weights, self.average]), copies) {
            bytes.copy_from_slice(&copy[..bytes.len()]);
        }
        total + rest
    }
}
