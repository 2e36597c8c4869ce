//! Schedules against the values of `torch.optim.lr_scheduler`.

use std::collections::HashMap;

use fusestep::schedule::{self, Plateau};

use crate::common::assert_close;

fn recorded(name: &str) -> Vec<f64> {
    serde_json::from_str::<HashMap<String, Vec<f64>>>(include_str!("../recordings/schedules.json"))
        .unwrap()
        .remove(name)
        .unwrap()
}

#[test]
fn functions_of_the_step_match_pytorch() {
    type Schedule = fn(u64) -> f64;
    let schedules: [(&str, Schedule); 8] = [
        ("step", |step| schedule::step(step, 7, 0.5)),
        ("exponential", |step| schedule::exponential(step, 0.9)),
        ("linear", |step| schedule::linear(step, 30, 0.25, 0.75)),
        ("cosine", |step| schedule::cosine(step, 39, 0.1)),
        ("warm_restarts", |step| schedule::warm_restarts(step, 4, 2, 0.05)),
        ("equal_restarts", |step| schedule::warm_restarts(step, 9, 1, 0.0)),
        ("one_cycle", |step| schedule::one_cycle(step, 40, 0.3, 1.0 / 25.0, 1.0 / 250_000.0)),
        ("warm_cosine", |step| schedule::warm_up(step, 5, |step| schedule::cosine(step, 35, 0.0))),
    ];
    for (name, factor) in schedules {
        assert_close(&(0..40).map(factor).collect::<Vec<_>>(), &recorded(name), 1e-12);
    }
}

#[test]
fn inverse_sqrt_behind_a_warm_up_is_the_transformers_schedule() {
    let factor = |step| schedule::warm_up(step, 100, |step| schedule::inverse_sqrt(step, 100));
    assert_close(&[25, 100, 400, 10_000].map(factor), &[0.25, 1.0, 0.5, 0.1], 1e-12);
}

#[test]
fn extreme_arguments_give_finite_factors() {
    for (step, length) in [(0, 0), (5, 0), (0, 1), (u64::MAX, 1), (u64::MAX, u64::MAX)] {
        let factors = [
            schedule::step(step, length, 0.5),
            schedule::linear(step, length, 1.0, 0.0),
            schedule::warm_restarts(step, length, 3, 0.0),
            schedule::one_cycle(step, length, 0.3, 0.1, 0.0),
            schedule::warm_up(step, length, |step| schedule::inverse_sqrt(step, length)),
        ];
        assert!(factors.iter().all(|factor| (0.0..=1.0).contains(factor)), "{factors:?}");
    }
}

#[test]
fn plateau_matches_pytorch_across_serialization() {
    let mut plateau =
        Plateau { gamma: 0.5, patience: 2, threshold: 0.05, cooldown: 3, floor: 0.1, ..Default::default() };
    let factors = recorded("plateau_losses").into_iter().map(|loss| {
        plateau = serde_json::from_str(&serde_json::to_string(&plateau).unwrap()).unwrap();
        let factor = plateau.factor();
        plateau.observe(loss);
        factor
    });
    assert_close(&factors.collect::<Vec<_>>(), &recorded("plateau"), 1e-12);
}
