use fusestep::{Adagrad, Config, Dtype, GuardConfig, LossScale, Sgd, StateFormat};

use crate::common::*;

fn dynamic(initial: f64, interval: u32) -> Option<GuardConfig> {
    Some(GuardConfig {
        loss_scale: LossScale::Dynamic { initial, growth: 2.0, backoff: 0.5, interval },
        ..Default::default()
    })
}

#[test]
fn an_element_with_a_bad_gradient_stays_as_it_was_and_is_counted() {
    for place in places() {
        let mut one = One::new(place, adam(), 5);
        assert_close(
            &one.step(&[1.0, f32::NAN, f32::INFINITY, -2e19, 1.8e19]).x(),
            &[0.9, 1.0, 1.0, 1.0, 0.9],
            1e-6,
        );
        assert_eq!(one.values("exp_avg_sq")[1..4], [0.0; 3]);
        assert_eq!((one.report().non_finite, one.report().steps_taken), (3, 1));
    }
}

#[test]
fn refused_elements_keep_their_bits_in_every_format() {
    for (dtype, format) in formats() {
        for place in fast_places() {
            let mut one = One::with(place, Config::new(adam()).state(format), 99, dtype, None);
            let all = |one: &mut One<_>| (one.x(), one.values("exp_avg"), one.values("exp_avg_sq"));
            let before = all(one.step(&noise(1, 99)).step(&noise(2, 99)));
            assert_eq!(all(one.step(&[f32::NAN, f32::NEG_INFINITY])), before);
            assert_eq!(one.report().non_finite, 99);
        }
    }
}

/// One bad element sends its whole unit down the careful path, which must give the others the same bits.
#[test]
fn a_refused_element_changes_nothing_for_its_neighbours() {
    for (dtype, format) in formats() {
        for place in fast_places() {
            let config = Config::new(adam()).state(format).average(0.5);
            let [calm, disturbed] = [0.5, f32::NAN].map(|odd| {
                let mut one = One::with(place, config.clone(), 99, dtype, None);
                for seed in 0..4 {
                    let mut gradient = noise(seed, 99);
                    gradient.iter_mut().step_by(7).for_each(|g| *g = odd);
                    one.step(&gradient);
                }
                let average = block_on(one.rig.average(one.id, 0..99)).unwrap();
                [one.x(), one.values("exp_avg"), one.values("exp_avg_sq"), average].map(|mut values| {
                    values.iter_mut().step_by(7).for_each(|value| *value = 0.0);
                    values
                })
            });
            assert_eq!(calm, disturbed, "{dtype} {format}");
        }
    }
}

#[test]
fn a_weight_that_is_not_finite_stays_so_and_is_counted() {
    for (dtype, format) in formats() {
        for place in fast_places() {
            let rule = fusestep::AdamW { lr: 0.5, weight_decay: 1.0, ..Default::default() };
            let mut one = One::with(place, Config::new(rule).state(format), 64, dtype, None);
            let stored = one.set(&[f32::INFINITY, f32::NAN, 1.0, 1.0]).step(&[0.0]).stored();
            assert!(stored.chunks(4).all(|x| x[0] == f64::INFINITY && x[1].is_nan() && x[2..] == [0.5; 2]));
            assert_eq!(one.report().non_finite, 32);
        }
    }
}

#[test]
fn state_that_decays_below_f32s_least_normal_becomes_zero() {
    for format in [StateFormat::Full, StateFormat::Compact] {
        for place in fast_places() {
            let rule = fusestep::Adam { betas: (0.9, 0.9), ..adam() };
            let mut one = One::new(place, Config::new(rule).state(format), 65);
            one.rig
                .state()
                .unwrap()
                .set_values(one.id, 0, &[("exp_avg", &[1.0; 65]), ("exp_avg_sq", &[1.0; 65])])
                .unwrap();
            for _ in 0..20 {
                let values = [one.steps(50, &[0.0]).values("exp_avg"), one.values("exp_avg_sq")].concat();
                assert!(values.iter().all(|value| *value == 0.0 || *value >= f32::MIN_POSITIVE.into()));
            }
            assert_eq!([one.values("exp_avg"), one.values("exp_avg_sq")], [[0.0; 65]; 2]);
        }
    }
}

#[test]
fn a_rule_that_does_not_square_takes_any_finite_gradient() {
    for place in places() {
        let mut one = One::new(place, Sgd { lr: 1e-30, ..Default::default() }, 1);
        assert_close(&one.step(&[1e30]).x(), &[0.0], 1e-6);
    }
}

#[test]
fn a_result_that_would_overflow_is_not_stored() {
    for place in places() {
        let mut one = One::new(place, Adagrad::default(), 1);
        assert!(one.steps(5, &[1.5e19]).values("sum")[0] < 3e38);
        assert_eq!(one.report().non_finite, 4);

        let mut one = One::new(place, Sgd { lr: 1e10, ..Default::default() }, 1);
        assert_eq!((one.step(&[1e30]).x(), one.report().non_finite), (vec![1.0], 1));
    }
}

#[test]
fn with_loss_scaling_a_bad_step_is_skipped_whole_and_not_counted() {
    for place in places() {
        let mut one = One::with(place, adam(), 2, Dtype::F32, dynamic(8.0, 100));
        let report = one.step(&[1.0, f32::INFINITY]).report();
        assert_eq!((report.steps_taken, report.steps_skipped, report.non_finite), (0, 1, 1));
        assert_eq!((report.loss_scale, report.gradient_norm, one.x()), (4.0, None, vec![1.0; 2]));
        assert_close(&one.step(&[4.0]).x(), &[0.9; 2], 1e-6);
        assert_close(&one.values("exp_avg"), &[0.1; 2], 1e-6);
    }
}

#[test]
fn a_loss_scale_grows_after_its_interval_and_stays_within_bounds() {
    for place in places() {
        let mut one = One::with(place, adam(), 1, Dtype::F32, dynamic(8.0, 3));
        let scales = [1.0, 1.0, f32::NAN, 1.0, 1.0, 1.0, 1.0].map(|g| one.step(&[g]).report().loss_scale);
        assert_eq!(scales, [8.0, 8.0, 4.0, 4.0, 4.0, 8.0, 8.0]);

        let mut one = One::with(place, adam(), 1, Dtype::F32, dynamic(8.0, 1));
        assert_eq!(one.steps(200, &[1.0]).report().loss_scale, 2f64.powi(64));
        assert_eq!(one.steps(200, &[f32::NAN]).report().loss_scale, 1.0);
    }
}
