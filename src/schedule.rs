//! Learning-rate schedules: plain functions from the caller's step, counted from 0, to a factor
//! for [`Config::lr_factor`](crate::Config::lr_factor).
//!
//! ```
//! use fusestep::schedule::{cosine, warm_up};
//!
//! // Rise for 100 steps, then fall along a cosine to a tenth over 900 more.
//! let factor = |step| warm_up(step, 100, |step| cosine(step, 900, 0.1));
//! assert_eq!((factor(50), factor(100), factor(1000)), (0.5, 1.0, 0.1));
//! ```
//!
//! Each gives the values of the `torch.optim.lr_scheduler` class that it names. A floor is a share
//! of the base rate, so PyTorch's `eta_min` is `floor × lr`. A length of 0 counts as 1, and a
//! schedule with an end holds its last value beyond it.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// Always 1: a schedule to put behind [`warm_up`].
pub fn constant(_step: u64) -> f64 {
    1.0
}

/// Falls by `gamma` once `every` so many steps: `StepLR`.
pub fn step(step: u64, every: u64, gamma: f64) -> f64 {
    exponential(step / every.max(1), gamma)
}

/// Falls by `gamma` at each step: `ExponentialLR`.
pub fn exponential(step: u64, gamma: f64) -> f64 {
    gamma.powf(step as f64)
}

/// Goes straight from `start` to `end` in `steps`: `LinearLR`.
pub fn linear(step: u64, steps: u64, start: f64, end: f64) -> f64 {
    let done = progress(step as f64, steps.max(1) as f64);
    start * (1.0 - done) + end * done
}

/// Falls along half a cosine from 1 to `floor` in `steps`: `CosineAnnealingLR`.
pub fn cosine(step: u64, steps: u64, floor: f64) -> f64 {
    half_cosine(1.0, floor, progress(step as f64, steps.max(1) as f64))
}

/// Repeats [`cosine`], first over `period` steps and then each time `growth` times longer:
/// `CosineAnnealingWarmRestarts`.
pub fn warm_restarts(mut step: u64, period: u64, growth: u64, floor: f64) -> f64 {
    let mut period = period.max(1);
    while growth > 1 && step >= period {
        step -= period;
        period = period.saturating_mul(growth);
    }
    cosine(step % period, period, floor)
}

/// Rises from `start` to 1 over the first share `rise` of `steps`, then falls to `end`, both along
/// cosines: `OneCycleLR`, whose defaults are `rise` 0.3, `start` 1/25 and `end` 1/250,000.
pub fn one_cycle(step: u64, steps: u64, rise: f64, start: f64, end: f64) -> f64 {
    let (step, last) = (step as f64, steps.max(1) as f64 - 1.0);
    let peak = rise * (last + 1.0) - 1.0;
    if step <= peak {
        half_cosine(start, 1.0, progress(step, peak))
    } else {
        half_cosine(1.0, end, progress(step - peak, last - peak))
    }
}

/// √(`timescale` / (`timescale` + step)). Behind a [`warm_up`] of `timescale` steps it is the
/// schedule of the original Transformer.
pub fn inverse_sqrt(step: u64, timescale: u64) -> f64 {
    let timescale = timescale.max(1) as f64;
    (timescale / (timescale + step as f64)).sqrt()
}

/// Rises straight from 0 to `then(0)` in `steps`, and from there follows `then` from its step 0.
pub fn warm_up(step: u64, steps: u64, then: impl Fn(u64) -> f64) -> f64 {
    match step.checked_sub(steps) {
        Some(since) => then(since),
        None => linear(step, steps, 0.0, then(0)),
    }
}

fn progress(done: f64, total: f64) -> f64 {
    if done >= total { 1.0 } else { done / total }
}

fn half_cosine(from: f64, to: f64, progress: f64) -> f64 {
    to + (from - to) * (1.0 + (PI * progress).cos()) / 2.0
}

/// Lowers the factor when a loss stops improving: `ReduceLROnPlateau` in its default modes, `min`
/// and `rel`. Serialize it beside a checkpoint to resume.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plateau {
    /// Multiplies the factor at each reduction. Default: 0.1.
    pub gamma: f64,
    /// How many observations without improvement are borne. Default: 10.
    pub patience: u32,
    /// A loss improves if it is below the best by this share of the best's size. Default: 1e-4.
    pub threshold: f64,
    /// Observations after a reduction that count for nothing. Default: 0.
    pub cooldown: u32,
    /// The least factor. Default: 0.
    pub floor: f64,
    /// What has been observed so far.
    pub state: PlateauState,
}

/// The memory of a [`Plateau`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlateauState {
    best: Option<f64>,
    stale: u32,
    cooling: u32,
    factor: Option<f64>,
}

impl Default for Plateau {
    fn default() -> Self {
        Self {
            gamma: 0.1,
            patience: 10,
            threshold: 1e-4,
            cooldown: 0,
            floor: 0.0,
            state: PlateauState::default(),
        }
    }
}

impl Plateau {
    /// Takes the latest loss and returns the factor from now on.
    pub fn observe(&mut self, loss: f64) -> f64 {
        let lowered = (self.factor() * self.gamma).max(self.floor);
        let state = &mut self.state;
        if loss.is_finite() && state.best.is_none_or(|best| loss < best - self.threshold * best.abs()) {
            (state.best, state.stale) = (Some(loss), 0);
        } else {
            state.stale = state.stale.saturating_add(1);
        }
        if state.cooling > 0 {
            (state.cooling, state.stale) = (state.cooling - 1, 0);
        }
        if state.stale > self.patience {
            (state.factor, state.cooling, state.stale) = (Some(lowered), self.cooldown, 0);
        }
        self.factor()
    }

    /// The current factor.
    pub fn factor(&self) -> f64 {
        self.state.factor.unwrap_or(1.0)
    }
}
