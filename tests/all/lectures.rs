//! What textbooks claim of the methods, on the GPU kernels.

use fusestep::conformance::Place;
use fusestep::{Adadelta, Adagrad, Adam, AnyRule, AveragedMomentum, RmsProp, Rule, Sgd, Velocity};

use crate::common::*;

/// The points that `rule` visits from `start`, given the gradient at a step and a point.
fn path<const N: usize>(
    rule: impl Rule,
    start: [f64; N],
    steps: usize,
    mut gradient: impl FnMut(usize, [f64; N]) -> [f64; N],
) -> Vec<[f64; N]> {
    let mut one = One::new(Place::Gpu(gpu()), rule, N as u64);
    one.set(&start.map(|x| x as f32));
    let mut points = vec![start];
    for step in 0..steps {
        points.push(one.step(&gradient(step, points[step]).map(|g| g as f32)).x().try_into().unwrap());
    }
    points
}

fn sgd(lr: f64, momentum: f64) -> Sgd {
    Sgd { lr, momentum, ..Default::default() }
}

fn valley(_: usize, [x, y]: [f64; 2]) -> [f64; 2] {
    [x, 20.0 * y]
}

fn assert_same_path(a: &[[f64; 2]], b: &[[f64; 2]]) {
    assert_close(a.as_flattened(), b.as_flattened(), 1e-5);
}

#[test]
fn momentum_of_zero_is_gradient_descent() {
    let descent = path(sgd(0.02, 0.0), [1.0; 2], 20, valley);
    assert_same_path(
        &path(Velocity { lr: 0.02, momentum: 0.0, ..Default::default() }, [1.0; 2], 20, valley),
        &descent,
    );
    assert_same_path(
        &path(AveragedMomentum { lr: 0.02, momentum: 0.0, ..Default::default() }, [1.0; 2], 20, valley),
        &descent,
    );
}

#[test]
fn the_three_forms_of_momentum_agree_at_a_constant_rate() {
    let usual = path(sgd(0.02, 0.9), [1.0; 2], 30, valley);
    assert_same_path(&path(Velocity { lr: 0.02, ..Default::default() }, [1.0; 2], 30, valley), &usual);
    assert_same_path(&path(AveragedMomentum { lr: 0.2, ..Default::default() }, [1.0; 2], 30, valley), &usual);
}

#[test]
fn the_velocity_form_coasts_when_the_rate_drops() {
    for (rule, expected) in
        [(AnyRule::from(sgd(0.1, 0.9)), 0.9), (Velocity { lr: 0.1, ..Default::default() }.into(), 0.81)]
    {
        let mut one = One::new(Place::Gpu(gpu()), rule, 1);
        one.step(&[1.0]).rig.config_mut().lr_factor = 0.0;
        assert_close(&one.step(&[1.0]).x(), &[expected], 1e-6);
    }
}

#[test]
fn nesterov_is_momentum_with_the_gradient_at_the_look_ahead_point() {
    let (mut x, mut v) = ([1.0; 2], [0.0; 2]);
    let textbook: Vec<_> = (0..=30)
        .map(|step| {
            let ahead = [0, 1].map(|i| x[i] + 0.9 * v[i]);
            v = [0, 1].map(|i| 0.9 * v[i] - 0.02 * valley(step, ahead)[i]);
            x = [0, 1].map(|i| x[i] + v[i]);
            ahead
        })
        .collect();
    assert_same_path(&path(Sgd { nesterov: true, ..sgd(0.02, 0.9) }, [1.0; 2], 30, valley), &textbook);
}

#[test]
fn momentum_crosses_flat_ground_faster() {
    let distance = |momentum| -path(sgd(0.1, momentum), [0.0], 50, |_, _| [0.01])[50][0];
    assert!(distance(0.9) > 5.0 * distance(0.0));
}

#[test]
fn momentum_damps_oscillation_across_a_valley() {
    let swings = |momentum| {
        path(sgd(0.098, momentum), [1.0; 2], 40, valley)
            .windows(2)
            .map(|pair| (pair[1][1] - pair[0][1]).abs())
            .sum::<f64>()
    };
    assert!(swings(0.5) < swings(0.0) / 3.0);
}

#[test]
fn nesterov_overshoots_less() {
    let overshoot = |nesterov| {
        path(Sgd { nesterov, ..sgd(0.1, 0.9) }, [1.0], 40, |_, x| x).iter().map(|[x]| -x).fold(0.0, f64::max)
    };
    assert!(overshoot(true) > 0.0 && overshoot(true) < 0.7 * overshoot(false));
}

#[test]
fn adagrad_is_less_sensitive_to_its_rate() {
    let converging = |rule: fn(f64) -> AnyRule| {
        let converges = |lr: &f64| path(rule(*lr), [1.0; 2], 60, valley)[60].iter().all(|x| x.abs() < 0.05);
        [0.01, 0.08, 0.5, 3.0, 20.0].into_iter().filter(converges).count()
    };
    assert!(
        converging(|lr| Adagrad { lr, ..Default::default() }.into())
            >= converging(|lr| sgd(lr, 0.0).into()) + 2
    );
}

#[test]
fn adagrad_favours_rare_gradients() {
    let sparse = |step: usize, _| [1.0, f64::from(step.is_multiple_of(25))];
    let [dense, rare] = path(Adagrad::default(), [0.0; 2], 100, sparse)[100];
    assert!(rare / 4.0 < 3.0 * dense / 100.0);
}

#[test]
fn adagrads_steps_shrink_for_good_and_rmsprop_follows_a_moving_target() {
    let lag =
        |rule: AnyRule| 0.05 * 200.0 - path(rule, [0.0], 200, |step, [x]| [x - 0.05 * step as f64])[200][0];
    assert!(lag(Adagrad { lr: 0.1, ..Default::default() }.into()) > 4.0);
    assert!(lag(RmsProp { lr: 0.1, alpha: 0.9, ..Default::default() }.into()).abs() < 0.2);
}

#[test]
fn adadelta_leaves_its_start() {
    assert_close(&path(Adadelta::default(), [0.0], 1, |_, _| [1.0])[1], &[-(1e-5f64).sqrt()], 1e-7);
}

#[test]
fn adams_first_step_is_its_rate_at_any_scale() {
    assert_close(&path(adam(), [0.0; 3], 1, |_, _| [1e-3, -1.0, 1e9])[1], &[-0.1, 0.1, -0.1], 1e-5);
}

#[test]
fn adams_step_can_exceed_the_quoted_bound() {
    let last_step = |gradients: &[f32]| {
        let mut one = One::new(Place::Gpu(gpu()), Adam { lr: 1.0, ..adam() }, 1);
        one.rig.state().unwrap().set_steps(one.id, 1_000_000).unwrap();
        gradients.iter().for_each(|g| _ = one.set(&[0.0]).step(&[*g]));
        -one.x()[0]
    };
    let growing: Vec<_> = (0..60).map(|step| (0.999f32 / 0.9).powi(step)).collect();
    assert_close(&[last_step(&[1.0]), last_step(&growing)], &[3.16, 7.27], 0.005);
}

#[test]
fn every_method_converges_on_mini_batches() {
    let targets = noise(0, 300);
    for (name, mut rule) in AnyRule::presets() {
        *rule.lr_mut() = match rule {
            AnyRule::Adadelta(_) => 8.0,
            AnyRule::Adagrad(_) | AnyRule::RAdam(_) => 0.3,
            _ if name.ends_with("-momentum") => 0.003,
            _ => 0.03,
        };
        let points = path(rule, [0.0], 300, |step, [x]| [x - (2.0 + 0.3 * f64::from(targets[step]))]);
        let end = mean(points[250..].as_flattened());
        assert!((end - 2.0).abs() < 0.2, "{name} ends at {end}");
    }
}
