//! Reading and writing state and weights.

use fusestep::conformance::Place;
use fusestep::{Config, Dtype, Params, StateFormat, cpu};

use crate::common::*;

#[test]
fn a_part_of_the_state_is_written_and_the_rest_kept() {
    for place in [Place::Gpu(tiny()), Place::Cpu] {
        for (dtype, format, tolerance) in [
            (Dtype::F32, StateFormat::Full, 0.0),
            (Dtype::Bf16, StateFormat::Full, 0.0),
            (Dtype::Bf16, StateFormat::Compact, 0.07),
        ] {
            let mut one = One::with(place, Config::new(adam()).state(format), 20_001, dtype, None);
            let (before, weights) = (one.step(&noise(0, 20_001)).values("exp_avg"), one.x());
            let means = noise(1, 9001);
            one.rig
                .state()
                .unwrap()
                .set_values(one.id, 4099, &[("exp_avg", &means), ("exp_avg_sq", &[0.001; 9001])])
                .unwrap();
            let after = one.values("exp_avg");
            assert_close(&means, &after[4099..13_100], tolerance);
            assert_eq!(
                (&after[..4099], &after[13_100..], one.x()),
                (&before[..4099], &before[13_100..], weights)
            );
        }
    }
}

#[test]
fn full_precision_weights_are_set_and_read() {
    for place in [Place::Gpu(tiny()), Place::Cpu] {
        for (dtype, format, tolerance) in [
            (Dtype::Bf16, StateFormat::Full, 0.0),
            (Dtype::F16, StateFormat::Full, 1e-11),
            (Dtype::Bf16, StateFormat::Compact, 1.3e-4),
        ] {
            let mut one = One::with(place, Config::new(adam()).state(format), 20_001, dtype, None);
            let (before, means, values) =
                (one.step(&noise(0, 20_001)).x(), one.values("exp_avg"), noise(1, 19_000));
            one.rig.state().unwrap().set_weights(one.id, 1001, &values).unwrap();
            assert_close(&values, &one.x()[1001..], tolerance);
            assert_close(&values, &one.stored()[1001..], 0.004);
            assert_eq!((&one.x()[..1001], one.values("exp_avg")), (&before[..1001], means));
        }
    }
}

#[test]
fn bad_requests_are_refused() {
    let params = Params::vector(4);
    let id = params.id("x").unwrap();
    let mut adam = cpu::Optimizer::new(Config::new(adam()).state(StateFormat::Compact), &params).unwrap();
    let mut state = adam.state();
    assert_refused(state.values(id, "velocity", ..), &["`velocity`", "exp_avg_sq"]);
    assert_refused(state.values(id, "exp_avg", 2..=4), &["2..5", "4 elements"]);
    assert_refused(state.set_values(id, 0, &[("exp_avg", &[1.0])]), &["both"]);
    assert_refused(
        state.set_values(id, 0, &[("exp_avg", &[1.0]), ("exp_avg_sq", &[-1.0])]),
        &["exp_avg_sq", "-1.0"],
    );
    assert_refused(state.set_values(id, 0, &[("exp_avg", &[f32::NAN]), ("exp_avg_sq", &[1.0])]), &["NaN"]);
    assert_refused(state.weights(id, ..), &["state_with_weights"]);
    assert_refused(state.average(id, ..), &["Config::average"]);
    assert_eq!(state.values(id, "exp_avg", ..).unwrap(), [0.0; 4]);
}
