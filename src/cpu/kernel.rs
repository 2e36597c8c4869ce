//! The loop over a task's elements: decoding, the rule and encoding, all in registers. Only this
//! loop is compiled for each rule and SIMD level, once for plain f32 and once for all other formats.
//! Decoding and encoding in passes of their own over a cached block takes a quarter longer.

use fearless_simd::{Level, Simd};

use super::task::Task;
use crate::Dtype;
use crate::formats::codec::{self, Planes, each_slot};
use crate::formats::noise::{Draws, WEIGHT_FIELD};
use crate::formats::weights::{join, or_non_finite, split};
use crate::formats::{Layout, Remainder};
use crate::lanes::{Lanes, MAX_LANES, seldom};
use crate::rules::{MAX_STATE, Number, Rule, Visitor};
use crate::step::Step;

/// A rule with its type erased.
pub(super) trait Kernel: Sync {
    /// Steps a task of whole lanes, and counts those of its first `len` elements that it refuses.
    fn run(&self, task: &mut Task<'_>, len: usize) -> u64;
}

impl<R: Rule> Kernel for R {
    fn run(&self, task: &mut Task<'_>, len: usize) -> u64 {
        self.visit(Run { task, len })
    }
}

struct Run<'a, 'b> {
    task: &'a mut Task<'b>,
    len: usize,
}

impl Visitor for Run<'_, '_> {
    type Output = u64;

    fn visit<R: Rule>(self, rule: &R) -> u64 {
        let level = Level::new();
        // SSE4.2 is left out: few CPUs stop there, and each level is a quarter of the build's time.
        #[cfg(target_arch = "x86_64")]
        return match (level.as_avx512(), level.as_avx2(), level.as_sse2().expect("x86-64 has SSE2")) {
            (Some(simd), ..) => self.steps(simd, rule),
            (_, Some(simd), _) => self.steps(simd, rule),
            (.., simd) => self.steps(simd, rule),
        };
        #[cfg(not(target_arch = "x86_64"))]
        fearless_simd::dispatch!(level, simd => self.steps(simd, rule))
    }
}

/// The results for some lanes, which are yet to be stored.
#[derive(Clone, Copy)]
struct Stepped<S: Simd> {
    at: usize,
    x: Lanes<S>,
    state: [Lanes<S>; MAX_STATE],
}

impl Run<'_, '_> {
    fn steps<S: Simd, R: Rule>(self, simd: S, rule: &R) -> u64 {
        simd.vectorize(
            #[inline(always)]
            || self.vectorized(simd, rule),
        )
    }

    #[inline(always)]
    fn vectorized<S: Simd, R: Rule>(self, simd: S, rule: &R) -> u64 {
        let (draws, plain) = (self.task.noise.draws(simd), self.task.layout.is_plain());
        let (mut at, mut refused) = (0, 0);
        loop {
            let mut arrays = Arrays::new(self.task);
            let unusual = if plain {
                arrays.step_ordinarily::<_, _, true>(simd, rule, &draws, at)
            } else {
                arrays.step_ordinarily::<_, _, false>(simd, rule, &draws, at)
            };
            let Some(stepped) = unusual else { return refused };
            at = stepped.at + Lanes::<S>::LEN;
            refused += store_carefully(simd, self.task, &draws, &stepped, self.len);
        }
    }
}

/// A task as the loop reads it. Being a local copy, it cannot alias the arrays, so it stays in registers.
struct Arrays<'a> {
    step: Step,
    len: usize,
    /// Of the weights and of the gradient.
    dtypes: [Dtype; 2],
    kept: Remainder,
    weights: &'a mut [u8],
    gradient: &'a [u8],
    planes: Planes<'a>,
    average: &'a mut [u8],
}

impl<'a> Arrays<'a> {
    #[inline(always)]
    fn new(task: &'a mut Task<'_>) -> Self {
        Self {
            step: *task.step,
            len: task.len(),
            dtypes: [task.layout.weights, task.layout.gradient],
            kept: task.layout.remainder,
            weights: task.weights,
            gradient: task.gradient,
            planes: Planes::new(task.layout, task.planes.iter_mut().map(|plane| &mut **plane)),
            average: task.average,
        }
    }

    /// Steps from `at` on, until some lanes are out of the ordinary.
    #[inline(always)]
    fn step_ordinarily<S: Simd, R: Rule, const PLAIN: bool>(
        &mut self,
        simd: S,
        rule: &R,
        draws: &Draws<S>,
        mut at: usize,
    ) -> Option<Stepped<S>> {
        let rule = rule.clone();
        while at < self.len {
            let (before, raw, mut state) = self.decode::<_, PLAIN>(simd, at);
            let x = self.step.element(&rule, before, raw, &mut state);
            // Sums of squares carry any NaN or infinity, and nearly always make the exact tests needless.
            let (mut tensors, mut slots) = (raw * raw, Lanes::zero(simd));
            if !PLAIN && self.dtypes[0] == Dtype::F16 && self.kept != Remainder::None {
                // Joined with its remainder, an f16 that is not finite is only large.
                tensors = before.mul_add(before, tensors);
            }
            each_slot!(slot => if self.step.stored[slot] { slots = state[slot].mul_add(state[slot], slots) });
            if !(slots.add_up_below(f32::MAX)
                && x.mul_add(x, tensors).add_up_below(self.step.ordinary_square))
            {
                return Some(Stepped { at, x, state });
            }
            self.follow(simd, at, x);
            self.encode::<_, PLAIN>(at, x, state, draws);
            at += Lanes::<S>::LEN;
        }
        None
    }

    /// The weights, the gradients and the state.
    #[inline(always)]
    fn decode<S: Simd, const PLAIN: bool>(
        &self,
        simd: S,
        at: usize,
    ) -> (Lanes<S>, Lanes<S>, [Lanes<S>; MAX_STATE]) {
        let ((state, remainder), [weights, gradient]) =
            (self.planes.decode::<_, PLAIN>(simd, at), self.dtypes);
        let x = if PLAIN || self.kept == Remainder::None {
            codec::load_values(simd, if PLAIN { Dtype::F32 } else { weights }, self.weights, at)
        } else {
            join(weights, codec::load(simd, 2, self.weights, at), remainder)
        };
        let raw = codec::load_values(simd, if PLAIN { Dtype::F32 } else { gradient }, self.gradient, at);
        (x, raw, state)
    }

    #[inline(always)]
    fn encode<S: Simd, const PLAIN: bool>(
        &mut self,
        at: usize,
        x: Lanes<S>,
        state: [Lanes<S>; MAX_STATE],
        draws: &Draws<S>,
    ) {
        let mut remainder = x.constant(0.0).bits();
        if PLAIN || self.dtypes[0] == Dtype::F32 {
            codec::store(4, self.weights, at, x.bits());
        } else {
            let rounded;
            (rounded, remainder) = split(self.dtypes[0], self.kept, x, draws.at(WEIGHT_FIELD, at));
            codec::store(2, self.weights, at, rounded);
        }
        self.planes.encode::<_, PLAIN>(at, state, remainder, draws);
    }

    #[inline(always)]
    fn follow<S: Simd>(&mut self, simd: S, at: usize, x: Lanes<S>) {
        if seldom(!self.average.is_empty()) {
            let average = self.step.follow(codec::load(simd, 4, self.average, at).float(), x);
            codec::store(4, self.average, at, average.bits());
        }
    }
}

/// Stores the lanes that pass every test, and counts the others among the task's first `len`.
#[cold]
#[inline(never)]
fn store_carefully<S: Simd>(
    simd: S,
    task: &mut Task<'_>,
    draws: &Draws<S>,
    stepped: &Stepped<S>,
    len: usize,
) -> u64 {
    let (Stepped { at, x, state }, lanes) = (*stepped, Lanes::<S>::LEN);
    // Encoding need not give back the bits that were decoded, so those of refused elements are put back.
    let mut untouched = [[0; 4 * MAX_LANES]; Layout::MAX_PLANES + 1];
    for ((bytes, size), copy) in task.stored().zip(&mut untouched) {
        copy[..lanes * size].copy_from_slice(&bytes[at * size..][..lanes * size]);
    }
    let mut arrays = Arrays::new(task);
    let accepted = simd.vectorize(
        #[inline(always)]
        || {
            let ((before, raw, _), weights) = (arrays.decode::<_, false>(simd, at), arrays.dtypes[0]);
            let before =
                or_non_finite(weights, codec::load(simd, weights.size(), arrays.weights, at), before);
            let accepted = arrays.step.accepts([before, x], raw, &state);
            arrays.follow(simd, at, Lanes::select(before, x, accepted));
            arrays.encode::<_, false>(at, x, state, draws);
            accepted.bits()
        },
    );
    let refused = || (0..lanes).filter(|lane| accepted >> lane & 1 == 0);
    for ((bytes, size), copy) in task.stored().zip(&untouched) {
        for lane in refused() {
            bytes[(at + lane) * size..][..size].copy_from_slice(&copy[lane * size..][..size]);
        }
    }
    refused().filter(|lane| at + lane < len).count() as u64
}
