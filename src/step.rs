//! What all rules share on the host: the twins of `shaders/prepare.wgsl` and `shaders/element.wgsl`.

use crate::Dtype;
use crate::guard::Verdict;
use crate::lanes::seldom;
use crate::plan::{Class, Numbers};
use crate::rules::{MAX_STATE, Number, Rule, moving_average};

/// 2⁶⁴, from which a square overflows f32, and 2¹²⁸, which f32 rounds to infinity.
const SQUARE_LIMIT: f64 = (1u128 << 64) as f64;
const BEYOND_F32: f64 = SQUARE_LIMIT * SQUARE_LIMIT;

/// What is kept for each tensor besides its planes. The GPU's `Counters` is its twin.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counters {
    pub steps: u64,
    pub saved: [f64; 4],
    /// Whether a step has run, and so started the moving average. `steps` may have been set without one.
    pub started: bool,
    /// Whether the weights hold the moving average, for evaluation.
    pub swapped: bool,
}

/// The numbers of one tensor's step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    k: [f64; 4],
    /// The gradient's scale, as two factors, since their product may underflow f32.
    scale: [f64; 2],
    max_value: f64,
    weight_decay: f64,
    decoupled: bool,
    /// Whether scaling and clipping take more than one multiplication.
    clamps: bool,
    /// Sizes that are refused: of the gradient as stored, of the new weight and of new state.
    gradient_limit: f64,
    weight_limit: f64,
    state_limit: f64,
    /// A gradient or weight whose square is below this is sure to be accepted.
    pub ordinary_square: f32,
    pub stored: [bool; MAX_STATE],
    average_rate: f64,
}

impl Step {
    /// Counts a step in `counters` and works out its numbers.
    pub fn prepare<R: Rule>(
        rule: &R,
        Class { structure, layout }: &Class,
        numbers: &Numbers,
        verdict: &Verdict,
        counters: &mut Counters,
    ) -> Self {
        counters.steps = counters.steps.saturating_add(1);
        let coarse = if verdict.scale < 1e-30 { 1e-30 } else { 1.0 };
        let gradient_limit = if structure.squares_gradient() && verdict.max_value >= SQUARE_LIMIT {
            (SQUARE_LIMIT / verdict.scale).min(BEYOND_F32)
        } else {
            BEYOND_F32
        };
        let has_f16 = layout.weights == Dtype::F16 || layout.gradient == Dtype::F16;
        let ordinary = gradient_limit.min(if has_f16 { half::f16::MAX.into() } else { 1e18 });
        Self {
            k: rule.prepare(numbers.lr, counters.steps as f64, &mut counters.saved),
            scale: [coarse, numbers.sign * verdict.scale / coarse],
            max_value: verdict.max_value,
            weight_decay: numbers.weight_decay,
            decoupled: structure.decoupled,
            clamps: coarse != 1.0 || verdict.max_value < Verdict::UNGUARDED.max_value,
            gradient_limit,
            weight_limit: f64::from(layout.weight_limit().next_up()).min(BEYOND_F32),
            state_limit: layout.state_limit().into(),
            ordinary_square: (ordinary * ordinary) as f32,
            stored: structure.stored_slots(),
            average_rate: if std::mem::replace(&mut counters.started, true) {
                numbers.average_rate
            } else {
                1.0
            },
        }
    }

    /// Returns the new weight and updates `state`. Both are to be stored only if
    /// [accepted](Self::accepts).
    #[inline(always)]
    pub fn element<R: Rule, N: Number>(&self, rule: &R, x: N, raw: N, state: &mut [N; MAX_STATE]) -> N {
        let mut g = raw * self.scale[1];
        if seldom(self.clamps) {
            g = (raw * self.scale[0] * self.scale[1]).clamp(-self.max_value, self.max_value);
        }
        let (x, g) = if self.decoupled {
            (x.mul_add(x.constant(-self.weight_decay), x), g)
        } else {
            (x, x.mul_add(x.constant(self.weight_decay), g))
        };
        rule.update(self.k, x, g, state)
    }

    /// Whether an element whose weight goes from `before` to `x` takes its step.
    #[inline(always)]
    pub fn accepts<N: Number>(&self, [before, x]: [N; 2], raw: N, state: &[N; MAX_STATE]) -> N::Mask {
        let mut accepted = raw.abs().less(x.constant(self.gradient_limit))
            & before.abs().less(x.constant(BEYOND_F32))
            & x.abs().less(x.constant(self.weight_limit));
        for (value, stored) in std::iter::zip(state, self.stored) {
            if stored {
                accepted = accepted & value.abs().less(x.constant(self.state_limit));
            }
        }
        accepted
    }

    /// The moving average, once it has moved towards the weight `x`. A weight that is not finite is
    /// passed over, and an average that has seen no other is NaN until it does.
    #[inline(always)]
    pub fn follow<N: Number>(&self, average: N, x: N) -> N {
        let average = if self.average_rate == 1.0 { x.constant(f64::NAN) } else { average };
        let moved = moving_average(average, x, 1.0 - self.average_rate);
        let followed = N::select(x, moved, average.abs().less(x.constant(BEYOND_F32)));
        N::select(average, followed, x.abs().less(x.constant(BEYOND_F32)))
    }
}
