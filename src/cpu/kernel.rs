//! One rule over f32 slices. Only this loop is compiled for each rule and SIMD level.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::lanes::Lanes;
use super::prefetch::prefetch;
use crate::rules::{MAX_STATE, Number, Rule, Visitor};
use crate::step::Step;

/// The most lanes of any level. A block's length is a multiple of it.
pub(super) const MAX_LANES: usize = 32;

/// Smaller state is stored as 0, as a GPU flushes it. Many CPUs slow down a hundredfold on
/// subnormals, which a decaying mean would reach and never leave.
const FLUSH_BELOW: f64 = f32::MIN_POSITIVE as f64;

const PREFETCH_BYTES: usize = 1024;

/// Slices of one length. Those of slots that are not stored may be empty.
pub(super) struct Block<'a, 'b> {
    pub weights: &'a mut [f32],
    pub gradient: &'a [f32],
    pub state: &'a mut [&'b mut [f32]; MAX_STATE],
    /// Whether the slices are the stored data itself, and not a decoded copy in cache.
    pub in_place: bool,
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
        let Self { step, block, faults } = self;
        if block.in_place {
            dispatch!(Level::new(), simd => update::<_, _, true>(simd, rule, step, block, faults));
        } else {
            dispatch!(Level::new(), simd => update::<_, _, false>(simd, rule, step, block, faults));
        }
    }
}

#[inline(always)]
fn update<S: Simd, R: Rule, const IN_PLACE: bool>(
    simd: S,
    rule: &R,
    step: &Step,
    block: Block<'_, '_>,
    faults: &mut Faults,
) {
    // Local copies cannot alias the slices, so their numbers stay in registers.
    let (rule, step) = (rule.clone(), *step);
    let Block { weights, gradient, state: [a, b, c, d], .. } = block;
    let stored: [&mut [f32]; MAX_STATE] = [a, b, c, d];
    let (lanes, zero) = (Lanes::<S>::LEN, Lanes::zero(simd));

    for (index, (weights, gradient)) in
        weights.chunks_exact_mut(lanes).zip(gradient.chunks_exact(lanes)).enumerate()
    {
        let at = index * lanes..(index + 1) * lanes;
        let mut state = [zero; MAX_STATE];
        for slot in 0..MAX_STATE {
            if step.stored[slot] {
                state[slot] = load::<S, IN_PLACE>(simd, &stored[slot][at.clone()]);
            }
        }
        let mut outcome = step.element(
            &rule,
            load::<S, IN_PLACE>(simd, weights),
            load::<S, IN_PLACE>(simd, gradient),
            &mut state,
        );
        if !outcome.accepted.all_and_none_of(outcome.clamped) {
            faults.note(at.clone(), outcome.accepted.bits(), outcome.clamped.bits());
            outcome.x = Lanes::select(Lanes::load(simd, weights), outcome.x, outcome.accepted);
            for slot in 0..MAX_STATE {
                if step.stored[slot] {
                    state[slot] = Lanes::select(
                        Lanes::load(simd, &stored[slot][at.clone()]),
                        state[slot],
                        outcome.accepted,
                    );
                }
            }
        }
        outcome.x.store(weights);
        for slot in 0..MAX_STATE {
            if step.stored[slot] {
                let tiny = state[slot].abs().less(zero.constant(FLUSH_BELOW));
                Lanes::select(state[slot], zero, tiny).store(&mut stored[slot][at.clone()]);
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd, const IN_PLACE: bool>(simd: S, values: &[f32]) -> Lanes<S> {
    if IN_PLACE {
        prefetch(simd.level(), values, PREFETCH_BYTES);
    }
    Lanes::load(simd, values)
}

impl Faults {
    #[cold]
    fn note(&mut self, at: std::ops::Range<usize>, accepted: u64, clamped: u64) {
        self.refused.extend(at.clone().filter(|index| accepted >> (index - at.start) & 1 == 0));
        self.clamped += u64::from(clamped.count_ones());
    }
}
