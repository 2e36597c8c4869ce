//! One rule over f32 slices. Only this loop is compiled for each rule and SIMD level.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::lanes::Lanes;
use crate::rules::{MAX_STATE, Number, Rule, Visitor};
use crate::step::Step;

/// The most lanes of any level. A block's length is a multiple of it.
pub(super) const MAX_LANES: usize = 16;

/// Smaller state is stored as 0, as a GPU flushes it. Many CPUs slow down a hundredfold on
/// subnormals, which a decaying mean would reach and never leave.
const FLUSH_BELOW: f64 = f32::MIN_POSITIVE as f64;

/// Slices of one length. Those of slots that are not stored may be empty.
pub(super) struct Block<'a, 'b> {
    pub weights: &'a mut [f32],
    pub gradient: &'a [f32],
    pub state: &'a mut [&'b mut [f32]; MAX_STATE],
}

#[derive(Default)]
pub(super) struct Faults {
    /// The block's elements that were left as they were.
    pub refused: Vec<usize>,
    pub clamped: u64,
}

/// A rule with its type erased.
pub(super) trait Kernel: Sync {
    fn run(&self, step: &Step, block: Block<'_, '_>, faults: &mut Faults);
}

impl<R: Rule> Kernel for R {
    fn run(&self, step: &Step, block: Block<'_, '_>, faults: &mut Faults) {
        self.visit(Run { step, block, faults });
    }
}

struct Run<'a, 'b, 'c> {
    step: &'a Step,
    block: Block<'b, 'c>,
    faults: &'a mut Faults,
}

impl Visitor for Run<'_, '_, '_> {
    type Output = ();

    fn visit<R: Rule>(self, rule: &R) {
        dispatch!(Level::new(), simd => update(simd, rule, self.step, self.block, self.faults));
    }
}

#[inline(always)]
fn update<S: Simd, R: Rule>(simd: S, rule: &R, step: &Step, block: Block<'_, '_>, faults: &mut Faults) {
    // Local copies cannot alias the slices, so their numbers stay in registers.
    let (rule, step) = (rule.clone(), *step);
    let Block { weights, gradient, state: [a, b, c, d] } = block;
    let stored: [&mut [f32]; MAX_STATE] = [a, b, c, d];
    let (lanes, zero) = (S::f32s::LEN, Lanes::<S>(S::f32s::splat(simd, 0.0)));

    for (index, (weights, gradient)) in
        weights.chunks_exact_mut(lanes).zip(gradient.chunks_exact(lanes)).enumerate()
    {
        let at = index * lanes..(index + 1) * lanes;
        let mut before = [zero; MAX_STATE];
        for slot in 0..MAX_STATE {
            if step.stored[slot] {
                before[slot] = Lanes(S::f32s::from_slice(simd, &stored[slot][at.clone()]));
            }
        }
        let (x, g) = (Lanes(S::f32s::from_slice(simd, weights)), Lanes(S::f32s::from_slice(simd, gradient)));
        let mut after = before;
        let outcome = step.element(&rule, x, g, &mut after);
        Lanes::select(x, outcome.x, outcome.accepted).0.store_slice(weights);
        for slot in 0..MAX_STATE {
            if step.stored[slot] {
                let flushed =
                    Lanes::select(after[slot], zero, after[slot].abs().less(zero.constant(FLUSH_BELOW)));
                Lanes::select(before[slot], flushed, outcome.accepted)
                    .0
                    .store_slice(&mut stored[slot][at.clone()]);
            }
        }
        if (!outcome.accepted | outcome.clamped).any_true() {
            faults.note(at, outcome.accepted.to_bitmask(), outcome.clamped.to_bitmask());
        }
    }
}

impl Faults {
    #[cold]
    fn note(&mut self, at: std::ops::Range<usize>, accepted: u64, clamped: u64) {
        self.refused.extend(at.clone().filter(|index| accepted >> (index - at.start) & 1 == 0));
        self.clamped += u64::from(clamped.count_ones());
    }
}
