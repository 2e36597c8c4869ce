//! What all rules share on the host: the twins of `shaders/prepare.wgsl` and `shaders/element.wgsl`.

use crate::formats::moments;
use crate::guard::Verdict;
use crate::plan::{Class, Numbers};
use crate::rules::{MAX_STATE, Number, Rule};

/// The largest bf16, so that no format rounds a state value up to infinity.
pub(crate) const STATE_LIMIT: f32 = f32::from_bits(0x7f7f_0000);

/// 2⁶⁴, from which a square overflows f32, and 2¹²⁸, which f32 rounds to infinity.
const SQUARE_LIMIT: f64 = (1u128 << 64) as f64;
const BEYOND_F32: f64 = SQUARE_LIMIT * SQUARE_LIMIT;

/// What is kept for each tensor besides its planes. The GPU's `Counters` is its twin.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counters {
    pub steps: u64,
    pub saved: [f64; 4],
    /// The scale that compact moments were last encoded with.
    pub ratio_scale: f32,
    /// Whether a step has run, and so started the moving average. `steps` may have been set without one.
    pub started: bool,
}

/// The numbers of one tensor's step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub k: [f64; 4],
    /// The gradient's scale, as two factors, since their product may underflow f32.
    scale: [f64; 2],
    max_value: f64,
    weight_decay: f64,
    decoupled: bool,
    /// Whether scaling and clipping take more than one multiplication.
    guarded: bool,
    /// Sizes that are refused: of the gradient as stored, and of the new weight.
    gradient_limit: f64,
    weight_limit: f64,
    /// The size beyond which compact moments clamp a gradient.
    clamp: Option<f64>,
    pub stored: [bool; MAX_STATE],
    pub average_rate: f64,
    /// The ratio scale to decode with, and the one to encode with.
    pub ratio_scales: [f32; 2],
}

/// One element's step, to be stored only where `accepted`.
pub(crate) struct Outcome<N: Number> {
    pub x: N,
    pub accepted: N::Mask,
    pub clamped: N::Mask,
}

impl Step {
    /// Counts a step in `counters` and works out its numbers.
    pub fn prepare<R: Rule>(
        rule: &R,
        class: &Class,
        numbers: &Numbers,
        verdict: &Verdict,
        counters: &mut Counters,
    ) -> Self {
        counters.steps = counters.steps.saturating_add(1);
        let t = counters.steps as f64;
        let previous_scale = counters.ratio_scale;
        counters.ratio_scale = moments::ratio_scale(numbers.ratio_unit, numbers.squares_decay, t);
        let coarse = if verdict.scale < 1e-30 { 1e-30 } else { 1.0 };
        Self {
            k: rule.prepare(numbers.lr, t, &mut counters.saved),
            scale: [coarse, numbers.sign * verdict.scale / coarse],
            max_value: verdict.max_value,
            weight_decay: numbers.weight_decay,
            decoupled: class.structure.decoupled,
            guarded: coarse != 1.0 || verdict.max_value < Verdict::UNGUARDED.max_value,
            gradient_limit: if class.structure.squares_gradient() && verdict.max_value >= SQUARE_LIMIT {
                (SQUARE_LIMIT / verdict.scale).min(BEYOND_F32)
            } else {
                BEYOND_F32
            },
            weight_limit: f64::from(class.layout.weight_limit().next_up()).min(BEYOND_F32),
            clamp: class.layout.moments().map(|_| moments::GRADIENT_LIMIT),
            stored: std::array::from_fn(|slot| {
                class.structure.slots.get(slot).is_some_and(|(_, kind)| kind.is_some())
            }),
            average_rate: if std::mem::replace(&mut counters.started, true) {
                numbers.average_rate
            } else {
                1.0
            },
            ratio_scales: [previous_scale, counters.ratio_scale],
        }
    }

    /// The weight and the gradient as the rule is to see them.
    #[inline(always)]
    fn inputs<N: Number>(&self, x: N, raw: N) -> (N, N) {
        let mut g = raw * self.scale[1];
        if self.guarded {
            g = (raw * self.scale[0] * self.scale[1]).clamp(-self.max_value, self.max_value);
        }
        if self.decoupled {
            (x.mul_add(x.constant(-self.weight_decay), x), g)
        } else {
            (x, x.mul_add(x.constant(self.weight_decay), g))
        }
    }

    /// What [`element`](Self::element) gives where the mask is set, which is nearly everywhere.
    /// Sums of squares, which carry any NaN or infinity, are far cheaper than its exact checks.
    #[inline(always)]
    pub fn ordinary_element<R: Rule, N: Number>(
        &self,
        rule: &R,
        x: N,
        raw: N,
        state: &mut [N; MAX_STATE],
    ) -> (N, N::Mask) {
        let (x, g) = self.inputs(x, raw);
        let x = rule.update(self.k, x, g, state);
        let mut results = x * x;
        for value in state.iter() {
            results = value.mul_add(*value, results);
        }
        // Clipping by value would hide an infinite gradient.
        let gradient = g.mul_add(g, raw * 0.0);
        let (most_gradient, most_result) = (self.clamp.unwrap_or(1e18), self.weight_limit.min(1e18));
        (
            x,
            gradient.less(g.constant(most_gradient * most_gradient))
                & results.less(x.constant(most_result * most_result)),
        )
    }

    #[inline(always)]
    pub fn element<R: Rule, N: Number>(
        &self,
        rule: &R,
        x: N,
        raw: N,
        state: &mut [N; MAX_STATE],
    ) -> Outcome<N> {
        let (x, mut g) = self.inputs(x, raw);
        let mut accepted = raw.abs().less(raw.constant(self.gradient_limit));
        let clamped = g.constant(self.clamp.unwrap_or(f64::INFINITY)).less(g.abs());
        if let Some(limit) = self.clamp {
            g = g.clamp(-limit, limit);
        }
        let x = rule.update(self.k, x, g, state);
        accepted = accepted & x.abs().less(x.constant(self.weight_limit));
        #[allow(clippy::needless_range_loop, reason = "a constant count unrolls in the SIMD kernel")]
        for slot in 0..MAX_STATE {
            if self.stored[slot] {
                accepted = accepted & state[slot].abs().less(x.constant(STATE_LIMIT.into()));
            }
        }
        Outcome { x, accepted, clamped: clamped & accepted }
    }
}
