//! Small inputs with known answers, on which other optimizers have failed.

use fusestep::conformance::Place;
use fusestep::{Adam, AdamW, AnyRule, Config, Lion, Params, RAdam, RmsProp, Sgd, cpu};

use crate::common::*;

#[test]
fn a_learning_rate_of_zero_still_updates_the_moments() {
    for place in places() {
        let mut one = One::new(place, Adam { lr: 0.0, ..adam() }, 2);
        assert_eq!(one.step(&[0.0, 1.0]).x(), [1.0, 1.0]);
        assert_close(&one.values("exp_avg"), &[0.0, 0.1], 1e-7);
    }
}

#[test]
fn known_answers() {
    let sgd = Sgd { lr: 0.1, ..Default::default() };
    let lion = Lion { lr: 0.1, ..Default::default() };
    let rows: [(AnyRule, &[(f32, f64)]); 8] = [
        (adam().into(), &[(0.0, 1.0)]),
        (AdamW { lr: 0.1, weight_decay: 0.5, ..Default::default() }.into(), &[(1.0, 0.85)]),
        (Sgd { maximize: true, weight_decay: 0.5, ..sgd }.into(), &[(1.0, 1.05)]),
        (
            Sgd { maximize: true, weight_decay: 0.5, decoupled_weight_decay: true, ..sgd }.into(),
            &[(2.0, 1.15)],
        ),
        (Sgd { momentum: 0.9, dampening: 0.5, ..sgd }.into(), &[(1.0, 0.9), (1.0, 0.76)]),
        (Adam { betas: (0.9, 0.5), amsgrad: true, ..adam() }.into(), &[(1.0, 0.9), (0.0, 0.841986)]),
        (Lion { weight_decay: 0.5, ..lion }.into(), &[(-0.1, 1.05)]),
        (lion.into(), &[(0.0, 1.0)]),
    ];
    for (rule, steps) in rows {
        for place in places() {
            let mut one = One::new(place, rule, 1);
            for &(g, x) in steps {
                assert_close(&one.step(&[g]).x(), &[x], 1e-6);
            }
        }
    }
}

#[test]
fn centered_rmsprop_never_has_a_negative_variance() {
    let gradient: Vec<_> = (1..=100u8).map(f32::from).collect();
    for place in places() {
        let mut one = One::new(place, RmsProp { alpha: 0.9, centered: true, ..Default::default() }, 100);
        assert!(one.steps(300, &gradient).x().iter().all(|x| x.is_finite()));
        assert!(one.values("variance").iter().all(|variance| *variance >= 0.0));
        assert_eq!(one.report().non_finite, 0);
    }
}

#[test]
fn an_eps_of_zero_is_refused() {
    assert_refused(
        cpu::Optimizer::new(Adam { eps: 0.0, ..adam() }, &Params::vector(1)),
        &["Adam", "`eps`", "1e-18", "0.0"],
    );
}

#[test]
fn radam_rectifies_from_step_six() {
    let radam = RAdam { lr: 0.1, betas: (0.9, 0.9999), ..Default::default() };
    let mut reference = One::new(Place::Reference, radam, 1);
    let sixth = 0.5 - reference.steps(6, &[1.0]).x()[0];
    assert!(sixth > 0.0 && sixth < 0.001);
    for place in fast_places() {
        let mut one = One::new(place, radam, 1);
        assert_close(&one.steps(5, &[1.0]).x(), &[0.5], 1e-6);
        assert_close(&one.set(&[0.0]).step(&[1.0]).x(), &[-sixth], sixth * 1e-4);
    }
}

/// f32's own 1 − β and 1 − βᵗ would be off by several percent here.
#[test]
fn betas_near_one_and_of_zero_are_exact() {
    for betas in [(0.999_999, 0.999_999_9), (0.0, 0.0)] {
        for place in places() {
            let mut one = One::new(place, Adam { betas, ..adam() }, 1);
            assert_close(&one.steps(3, &[1e3]).x(), &[0.7], 1e-6);
        }
    }
    for place in places() {
        let mut one = One::new(place, Adam { betas: (0.0, 0.0), ..adam() }, 1);
        assert_close(&one.step(&[1e6]).step(&[-1e-3]).x(), &[1.0], 1e-5);
    }
}

/// Subnormal state would slow every later step, and rounding would keep it from ever reaching 0.
#[test]
fn a_decaying_mean_reaches_zero_without_turning_subnormal() {
    let mut one = One::new(Place::Cpu, adam(), 67);
    one.step(&[10.0]);
    for _ in 0..3000 {
        assert!(one.step(&[0.0]).values("exp_avg").iter().all(|mean| !(*mean as f32).is_subnormal()));
    }
    assert_eq!(one.values("exp_avg"), [0.0; 67]);
}

#[test]
fn the_moving_average_starts_at_the_first_new_weights() {
    for place in places() {
        let mut one = One::new(place, Config::new(Sgd { lr: 0.1, ..Default::default() }).average(0.75), 1);
        one.steps(2, &[1.0]);
        assert_close(&block_on(one.rig.average(one.id, 0..1)).unwrap(), &[0.875], 1e-6);
    }
}

#[test]
fn a_method_moves_only_the_state_that_its_options_need() {
    let moved = |name: &str| {
        Config::new(name.parse::<AnyRule>().unwrap()).footprint(&Params::vector(1)).unwrap().moved
    };
    let names =
        ["sgd", "momentum", "rmsprop", "rmsprop-centered", "rmsprop-centered-momentum", "adam", "amsgrad"];
    assert_eq!(names.map(moved), [12, 20, 20, 28, 36, 28, 36]);
}
