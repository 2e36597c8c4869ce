use fusestep::conformance::{Packing, Rig};
use fusestep::{Dtype, Params};

use crate::common::*;

#[test]
fn a_tensor_counts_only_the_steps_at_which_it_has_a_gradient() {
    for place in places() {
        let mut params = Params::new();
        let [early, late] = ["early", "late"].map(|name| params.add(name, 5, Dtype::F32));
        let mut rig =
            block_on(Rig::new(place, adam().into(), &params, None, Packing::Packed { gap: 0 })).unwrap();
        for id in [early, late] {
            block_on(rig.set_weights(id, &[1.0])).unwrap();
            block_on(rig.set_gradient(id, &[1.0])).unwrap();
        }
        rig.set_present([early]);
        (0..9).for_each(|_| _ = rig.step().unwrap());
        assert_eq!(block_on(rig.values(late, "exp_avg", 0..5)).unwrap(), [0.0; 5]);
        rig.set_present([late, early]);
        rig.step().unwrap();
        assert_close(&block_on(rig.weights(late, 0..5)).unwrap(), &[0.9; 5], 1e-6);
        assert_close(&block_on(rig.weights(early, 0..5)).unwrap(), &[0.0; 5], 1e-5);
        assert_eq!(block_on(rig.report()).unwrap().steps_taken, 10);
    }
}

#[test]
fn counts_pass_the_limits_of_f32_and_u32() {
    for steps in [1 << 24, (1 << 31) - 1, (1 << 32) - 1, (1 << 63) - 9] {
        for place in fast_places() {
            let mut one = One::new(place, adam(), 1);
            let mut state = one.rig.state().unwrap();
            state.set_values(one.id, 0, &[("exp_avg", &[1.0]), ("exp_avg_sq", &[1.0])]).unwrap();
            state.set_steps(one.id, steps).unwrap();
            drop(state);
            assert_close(&one.steps(2, &[1.0]).x(), &[0.8], 1e-6);
            assert_eq!(one.rig.state().unwrap().steps(one.id).unwrap(), steps + 2);
        }
    }
}

#[test]
fn a_count_that_is_set_does_not_spoil_the_average_or_a_rules_scalars() {
    for place in fast_places() {
        let mut one = One::new(place, fusestep::Config::new(adam()).average(0.999), 1);
        one.rig.state().unwrap().set_steps(one.id, 100).unwrap();
        assert_eq!(one.step(&[1.0]).x(), block_on(one.rig.average(one.id, 0..1)).unwrap());

        let mut one = One::new(place, fusestep::Asgd::default(), 1);
        assert_refused(one.rig.state().unwrap().set_steps(one.id, 100), &["`eta`", "checkpoint"]);
    }
}
