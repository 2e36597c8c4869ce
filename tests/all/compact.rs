//! Compact state on small inputs. `quality` has its accuracy on long runs.

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{Adam, Config, Dtype, Params, Sgd, StateFormat, cpu};

use crate::common::*;

const FORMATS: [(Dtype, StateFormat); 3] = [
    (Dtype::F32, StateFormat::Compact),
    (Dtype::Bf16, StateFormat::Compact),
    (Dtype::Bf16, StateFormat::Minimal),
];

/// `rule` over `len` weights, in each compact format and place.
fn each(rule: Adam, len: u64) -> impl Iterator<Item = One<Adam>> {
    FORMATS.into_iter().flat_map(move |(dtype, format)| {
        fast_places().map(|place| One::with(place, Config::new(rule).state(format), len, dtype, None))
    })
}

fn every(values: &[f64], first: usize, stride: usize) -> Vec<f64> {
    values.iter().skip(first).step_by(stride).copied().collect()
}

#[test]
fn the_formats_have_their_sizes() {
    let bytes = |rule: fusestep::AnyRule, (dtype, format)| {
        let mut params = Params::new();
        params.add("x", 1, dtype);
        Config::new(rule)
            .state(format)
            .footprint(&params)
            .map(|footprint| (footprint.state, footprint.moved))
            .unwrap()
    };
    assert_eq!(FORMATS.map(|format| bytes(adam().into(), format)), [(2, 16), (3, 12), (2, 10)]);
    assert_eq!(bytes(Sgd::default().into(), FORMATS[2]), (0, 6));
}

#[test]
fn a_weight_whose_gradient_is_always_zero_never_moves() {
    for mut one in each(adam(), 3000) {
        assert_eq!(every(&one.steps(500, &[1.0, -0.3, 0.0]).x(), 2, 3), [1.0; 1000]);
    }
}

#[test]
fn an_outlier_harms_no_neighbour() {
    for (mut calm, mut disturbed) in each(adam(), 64).zip(each(adam(), 64)) {
        for seed in 0..20 {
            let mut gradient: Vec<_> = noise(seed, 64).iter().map(|g| g * 1e-4).collect();
            calm.step(&gradient);
            gradient[0] = 1e4;
            disturbed.step(&gradient);
        }
        assert_eq!(calm.x()[1..], disturbed.x()[1..]);
    }
}

#[test]
fn a_small_gradient_beside_a_large_one_keeps_its_momentum() {
    for mut one in each(adam(), 8000) {
        let before = mean(&every(&one.step(&[1.0, 0.001]).x(), 1, 2));
        assert_close(&[before - mean(&every(&one.step(&[1.0, 0.0]).x(), 1, 2))], &[0.067], 0.001);
    }
}

#[test]
fn the_mean_square_decays_and_the_weights_come_to_rest() {
    for beta1 in [0.9, 0.99] {
        for mut one in each(Adam { lr: 1e-3, betas: (beta1, 0.999), ..adam() }, 8000) {
            one.rig
                .state()
                .unwrap()
                .set_values(one.id, 0, &[("exp_avg", &[0.3; 8000]), ("exp_avg_sq", &[1.0; 8000])])
                .unwrap();
            assert_close(&[mean(&one.steps(1000, &[0.0]).values("exp_avg_sq"))], &[0.368], 0.008);
            assert!(one.steps(1000, &[0.0]).x() == one.steps(20, &[0.0]).x());
        }
    }
}

#[test]
fn early_steps_on_a_constant_gradient_are_the_learning_rate() {
    for mut one in each(Adam { lr: 0.01, betas: (0.9, 0.9999), ..adam() }, 2000) {
        let gradient: Vec<_> = noise(0, 2000).iter().map(|g| 2f32.powf(*g)).collect();
        assert_close(&[mean(&one.steps(100, &gradient).x())], &[0.0], 0.02);
    }
}

#[test]
fn equal_tensors_and_other_seeds_round_independently() {
    for place in fast_places() {
        let rounded_down = |seed| {
            let mut params = Params::new();
            let ids = ["a", "b"].map(|name| params.add(name, 4000, Dtype::Bf16));
            // The step is half of the last place.
            let config = Config::new(Sgd { lr: 2f64.powi(-9), ..Default::default() })
                .state(StateFormat::Minimal)
                .seed(seed);
            let mut rig = block_on(Rig::new(place, config, &params, None, Packing::Separate)).unwrap();
            for id in ids {
                block_on(rig.set_weights(id, &[1.0])).unwrap();
                block_on(rig.set_gradient(id, &[1.0])).unwrap();
            }
            rig.step().unwrap();
            ids.map(|id| block_on(rig.weights(id, 0..4000)).unwrap())
        };
        let agreement =
            |a: &[f64], b: &[f64]| a.iter().zip(b).filter(|(a, b)| a == b).count() as f64 / 4000.0;
        let ([a, b], [again, _], [reseeded, _]) = (rounded_down(0), rounded_down(0), rounded_down(1));
        assert_close(
            &[agreement(&a, &b), agreement(&a, &reseeded), agreement(&a, &again)],
            &[0.5, 0.5, 1.0],
            0.04,
        );
    }
}

#[test]
fn a_shard_rounds_as_its_part_of_the_whole() {
    for place in fast_places() {
        let config = Config::new(adam()).state(StateFormat::Compact);
        let mut whole = One::with(place, config.clone(), 100, Dtype::Bf16, None);
        let mut params = Params::new();
        let id = params.add_shard("x", 37..100, 100, Dtype::Bf16);
        let mut shard = block_on(Rig::new(place, config, &params, None, Packing::Separate)).unwrap();
        block_on(shard.set_weights(id, &[1.0])).unwrap();
        for seed in 0..5 {
            whole.step(&noise(seed, 100));
            block_on(shard.set_gradient(id, &noise(seed, 100)[37..])).unwrap();
            shard.step().unwrap();
        }
        assert_eq!(block_on(shard.weights(id, 0..63)).unwrap(), whole.x()[37..]);
    }
}

/// Nine gradients in ten pull towards 0, and the tenth, which is far larger, towards 10.
#[test]
fn large_rare_gradients_count_in_full() {
    for mut one in each(Adam { lr: 0.01, ..adam() }, 64) {
        let mut late = Vec::new();
        for step in 0..3000 {
            let (x, target) = (one.stored(), if step % 10 == 0 { 10.0 } else { 0.0 });
            one.step(&x.iter().map(|x| 65_536.0 * (x - target) as f32).collect::<Vec<_>>());
            late.extend((step >= 2900).then(|| mean(&x)));
        }
        assert_close(&[mean(&late)], &[1.0], 0.05);
    }
}

#[test]
fn gradients_at_either_end_of_f32s_range_travel_as_with_full_state() {
    for (g, eps) in [(1e-15, 1e-15), (1e-17, 1e-18), (1e15, 1e-8), (1.7e19, 1e-8)] {
        let rule = Adam { lr: 0.01, eps, ..adam() };
        let gradient: Vec<_> = noise(0, 500).iter().map(|share| g * (0.75 + share / 4.0)).collect();
        let travel = 1.0 - mean(&One::new(Place::Cpu, rule, 500).steps(50, &gradient).x());
        for mut one in each(rule, 500) {
            assert_close(&[1.0 - mean(&one.steps(50, &gradient).x())], &[travel], 0.02 * travel);
            assert_eq!(one.report().non_finite, 0);
        }
    }
}

#[test]
fn an_element_that_sits_out_keeps_its_moments() {
    for mut one in each(adam(), 2000) {
        let moments = |one: &mut One<Adam>| (one.values("exp_avg"), one.values("exp_avg_sq"));
        let before = moments(one.step(&[1.0]));
        assert_eq!(moments(one.steps(999, &[f32::NAN])), before);
        assert_close(&[mean(&one.x()) - mean(&one.step(&[0.0]).x())], &[0.226], 0.005);
    }
}

#[test]
fn betas_beyond_the_codes_range_keep_wider_moments() {
    let slow = Adam { lr: 0.01, betas: (0.9, 0.999_999), ..adam() };
    let config = Config::new(slow).state(StateFormat::Compact);
    assert_eq!(config.footprint(&Params::vector(1)).unwrap().state, 4);
    for mut one in each(slow, 500) {
        assert_close(&[mean(&one.steps(100, &[1.0]).x())], &[0.0], 0.01);
    }
    for mut one in each(adam(), 1) {
        one.rig.config_mut().rule = slow;
        assert_refused(one.rig.step(), &["0.999999", "wider", "Full"]);
    }
}

#[test]
fn betas_that_leave_the_ratio_unbounded_are_refused() {
    let unbounded = Adam { betas: (0.99, 0.95), ..adam() };
    assert_refused(
        cpu::Optimizer::new(Config::new(unbounded).state(StateFormat::Compact), &Params::vector(1)),
        &["0.99", "Full"],
    );
    let mut one = One::new(Place::Cpu, Config::new(adam()).state(StateFormat::Compact), 1);
    one.rig.config_mut().rule = unbounded;
    assert_refused(one.rig.step(), &["0.99", "Full"]);
}
