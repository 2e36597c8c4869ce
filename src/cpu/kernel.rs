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
fn update<S: Simd, R: Rule>(simd: S, rule: &R, step: &Step, mut block: Block<'_, '_>, faults: &mut Faults) {
    let mut at = 0;
    loop {
        at = block.update_ordinary(simd, rule, step, at);
        if at == block.weights.len() {
            return;
        }
        block.update_carefully(simd, rule, step, at, faults);
        at += Lanes::<S>::LEN;
    }
}

impl Block<'_, '_> {
    /// Updates from `start` until some lanes are out of the ordinary, and returns where that is.
    #[inline(always)]
    fn update_ordinary<S: Simd, R: Rule>(&mut self, simd: S, rule: &R, step: &Step, start: usize) -> usize {
        // Local copies cannot alias the slices, so their numbers stay in registers.
        let (rule, step, [a, b, c, d]) = (rule.clone(), *step, &mut *self.state);
        let mut block = Block { weights: self.weights, gradient: self.gradient, state: &mut [a, b, c, d] };
        let mut at = start;
        while at < block.weights.len() {
            let (x, raw, mut state) = block.load(simd, &step, at);
            let (x, ordinary) = step.ordinary_element(&rule, x, raw, &mut state);
            if !ordinary.all() {
                break;
            }
            block.store(&step, at, x, state);
            at += Lanes::<S>::LEN;
        }
        at
    }

    #[inline(always)]
    fn update_carefully<S: Simd, R: Rule>(
        &mut self,
        simd: S,
        rule: &R,
        step: &Step,
        at: usize,
        faults: &mut Faults,
    ) {
        let (x, raw, before) = self.load(simd, step, at);
        let mut state = before;
        let outcome = step.element(rule, x, raw, &mut state);
        for (value, before) in state.iter_mut().zip(before) {
            *value = Lanes::select(before, *value, outcome.accepted);
        }
        self.store(step, at, Lanes::select(x, outcome.x, outcome.accepted), state);
        let accepted = outcome.accepted.bits();
        faults
            .refused
            .extend((0..Lanes::<S>::LEN).filter(|lane| accepted >> lane & 1 == 0).map(|lane| at + lane));
        faults.clamped += u64::from(outcome.clamped.bits().count_ones());
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, step: &Step, at: usize) -> (Lanes<S>, Lanes<S>, [Lanes<S>; MAX_STATE]) {
        let mut state = [Lanes::zero(simd); MAX_STATE];
        for (slot, value) in state.iter_mut().enumerate() {
            if step.stored[slot] {
                *value = load(simd, self.state[slot], at);
            }
        }
        (load(simd, self.weights, at), load(simd, self.gradient, at), state)
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, step: &Step, at: usize, x: Lanes<S>, state: [Lanes<S>; MAX_STATE]) {
        x.store(&mut self.weights[at..at + Lanes::<S>::LEN]);
        for (slot, value) in state.iter().enumerate() {
            if step.stored[slot] {
                let kept = x.constant(FLUSH_BELOW).less(value.abs());
                Lanes::select(x.constant(0.0), *value, kept)
                    .store(&mut self.state[slot][at..at + Lanes::<S>::LEN]);
            }
        }
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32], at: usize) -> Lanes<S> {
    let values = &values[at..at + Lanes::<S>::LEN];
    prefetch(simd.level(), values, PREFETCH_BYTES);
    Lanes::load(simd, values)
}
