//! The accuracy that the docs promise of compact state. `conformance` ties the GPU to the CPU.

#[path = "../../benches/quality/update_error.rs"]
mod update_error;

use fusestep::conformance::Place;
use fusestep::{Adam, AnyRule, Config, Params, StateFormat};
use update_error::{DENSE, FORMATS, Gradients, Quality, measure};

const LEN: usize = 2048;

const TWO_BYTES: Quality = Quality { error: 0.20, bias: 0.04 };
/// For each of `FORMATS`.
const MOST: [Quality; 3] = [TWO_BYTES, Quality { error: 0.12, bias: 0.02 }, TWO_BYTES];

#[test]
fn adams_update_error_is_bounded_at_every_spread_and_scale() {
    let spreads = [0.0, 1.0, 2.0, 3.0].map(|spread| (Adam::default(), Gradients { spread, ..DENSE }));
    let extremes =
        [1e-15, 1e15].map(|scale| (Adam { eps: 1e-18, ..Default::default() }, Gradients { scale, ..DENSE }));
    for (rule, gradients) in spreads.into_iter().chain(extremes) {
        for (format, most) in FORMATS.into_iter().zip(MOST) {
            let Quality { error, bias } = measure(Place::Cpu, rule, format, gradients, 4 * LEN, 3000);
            let Gradients { scale, spread, .. } = gradients;
            assert!(
                error <= most.error && bias.abs() <= most.bias,
                "{format:?} at {scale}, spread {spread}: {error}, {bias}"
            );
        }
    }
}

#[test]
fn adams_mean_step_is_unbiased_early_and_late() {
    for (beta2, steps) in
        [0.9, 0.99, 0.999, 0.9999].into_iter().flat_map(|beta2| [(beta2, 100), (beta2, 3000)])
    {
        for (format, most) in FORMATS.into_iter().zip(MOST) {
            let Quality { bias, .. } = measure(
                Place::Cpu,
                Adam { betas: (0.9, beta2), ..Default::default() },
                format,
                DENSE,
                LEN,
                steps,
            );
            assert!(bias.abs() <= most.bias, "{format:?} at β₂ {beta2} after {steps} steps: {bias}");
        }
    }
}

#[test]
fn every_rules_compact_state_is_sound() {
    for (name, rule) in AnyRule::presets() {
        let state = |format| Config::new(rule).state(format).footprint(&Params::vector(1)).unwrap().state;
        let packs_moments = 2 * state(StateFormat::Compact) < state(StateFormat::Full)
            || matches!(rule, AnyRule::AdEMAMix(_));
        // One flipped sign in 200 is an error of 14%.
        let error = if matches!(rule, AnyRule::Lion(_)) { 0.16 } else { 0.06 };
        let most = if packs_moments { TWO_BYTES } else { Quality { error, bias: 0.02 } };
        let Quality { error, bias } =
            measure(Place::Cpu, rule, FORMATS[0], Gradients { drift: 0.2, ..DENSE }, LEN, 3000);
        assert!(error <= most.error && bias.abs() <= most.bias, "{name}: error {error}, bias {bias}");
    }
}
