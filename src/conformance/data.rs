//! A case's weights and gradients.

use super::Case;
use crate::{ParamId, Rule};

/// Data repeats after this many elements, so that the reference is quick at any size. It is prime,
/// so no stride of a kernel or a buffer hides behind it.
pub(super) const PERIOD: u64 = 4099;

/// Thousands of short tensors would make the reference as large as the model. So where a case only
/// samples them, they share a few short patterns. Both numbers are prime too.
const SHARED_PATTERNS: usize = 31;
const SHARED_PERIOD: u64 = 251;

/// Tensors of the same types whose data are each the start of the `longest` one's.
pub(super) struct Peers {
    pub ids: Vec<ParamId>,
    pub longest: usize,
}

impl<R: Rule> Case<R> {
    fn shares_patterns(&self) -> bool {
        !self.thorough && !self.awkward && self.spike.is_none() && self.params.list.len() > SHARED_PATTERNS
    }

    pub(super) fn period(&self) -> u64 {
        if self.shares_patterns() { SHARED_PERIOD } else { PERIOD }
    }

    fn pattern_number(&self, tensor: usize) -> usize {
        if self.shares_patterns() { tensor % SHARED_PATTERNS } else { tensor }
    }

    pub(super) fn peers(&self) -> Vec<Peers> {
        let params = &self.params.list;
        let mut tensors: Vec<_> = self.params.ids().enumerate().collect();
        tensors.sort_by_key(|&(tensor, _)| (self.pattern_number(tensor), params[tensor].len));
        let kind = |tensor| (self.pattern_number(tensor), params[tensor].weights, params[tensor].gradient);
        let peers = |alike: &[(usize, ParamId)]| Peers {
            ids: alike.iter().map(|(_, id)| *id).collect(),
            longest: alike[alike.len() - 1].0,
        };
        tensors.chunk_by(|a, b| kind(a.0) == kind(b.0)).map(peers).collect()
    }

    /// One period of a tensor's start weights, for draw 0, or of the gradient of step `draw` − 1.
    pub(super) fn pattern(&self, tensor: usize, draw: u32) -> Vec<f32> {
        let (len, number) = (self.params.list[tensor].len, self.pattern_number(tensor) as u64);
        let mut random = fastrand::Rng::with_seed(
            self.seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (number << 32 | u64::from(draw)),
        );
        // Sizes differ between elements, and gradients keep a drift so that means are not all noise.
        let value = |index: u64| {
            (random.f32() * 2.0 - if draw == 0 { 1.0 } else { 0.7 }) * 0.5f32.powi((index % 7) as i32)
        };
        let mut values: Vec<_> = (0..len.min(self.period())).map(value).collect();
        if draw == 0 {
            values.iter_mut().for_each(|weight| *weight *= 0.1);
            return values;
        }
        values.iter_mut().for_each(|g| *g *= self.scale);
        // A periodic reference would count each fault only once.
        let may_have_faults = len <= PERIOD;
        if self.awkward {
            values.iter_mut().skip(2).step_by(11).for_each(|g| *g = 0.0);
        }
        if let Some(spike) = self.spike.filter(|_| may_have_faults) {
            values
                .iter_mut()
                .step_by(13)
                .zip([spike, -spike].iter().cycle())
                .for_each(|(g, spike)| *g = *spike);
        }
        if self.awkward && draw == 3 && may_have_faults {
            let faults = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
            values.iter_mut().rev().step_by(5).zip(faults).for_each(|(g, fault)| *g = fault);
        }
        values
    }
}
