use fusestep::conformance::Place;
use fusestep::{Dtype, Guard, GuardConfig, LossScale, Optimizer, Params, Sgd, cpu};

use crate::common::*;

fn descent() -> Sgd {
    Sgd { lr: 1.0, ..Default::default() }
}

/// The gradient as the rule sees it, and the norm reported.
fn seen(place: Place<'_>, guard: GuardConfig, dtype: Dtype, gradient: &[f32]) -> (Vec<f64>, Option<f64>) {
    let mut one = One::with(place, descent(), gradient.len() as u64, dtype, Some(guard));
    (one.set(&[0.0]).step(gradient).x().iter().map(|x| -x).collect(), one.report().gradient_norm)
}

#[test]
fn the_norm_neither_overflows_nor_underflows() {
    for place in places() {
        for size in [1e20, f32::MAX, 2e12, 1e-30] {
            let (gradient, norm) = seen(place, GuardConfig::clip_norm(1.0), Dtype::F32, &[size; 100]);
            let clipped = f64::from(size).min(0.1);
            assert_close(&gradient, &[clipped; 100], clipped * 1e-5);
            assert_close(&[norm.unwrap() / f64::from(size)], &[10.0], 1e-4);
        }
    }
}

/// The kernel sums gradients above and below 2⁴⁰ and 2⁻⁴⁰ apart.
#[test]
fn gradients_of_neighbouring_sizes_add_up() {
    for edge in [2f32.powi(40), 2f32.powi(-40)] {
        let gradient = [[0.75 * edge; 8], [edge; 8]].concat();
        let (_, norm) = seen(Place::Gpu(gpu()), GuardConfig::clip_norm(1.0), Dtype::F32, &gradient);
        assert_close(&[norm.unwrap() / f64::from(edge)], &[1.25 * 8f64.sqrt()], 1e-5);
    }
}

#[test]
fn known_answers() {
    let clip = GuardConfig::clip_norm(1.0);
    let rows: [(GuardConfig, Dtype, &[f32], &[f64]); 7] = [
        (clip, Dtype::F16, &[300.0], &[1.0]),
        (clip, Dtype::F32, &[0.0], &[0.0]),
        (clip, Dtype::F32, &[0.3, 0.4], &[0.3, 0.4]),
        (
            GuardConfig { loss_scale: LossScale::Fixed(1024.0), ..clip },
            Dtype::F32,
            &[3072.0, 4096.0],
            &[0.6, 0.8],
        ),
        (GuardConfig { multiplier: 0.1, ..clip }, Dtype::F32, &[3.0, 4.0], &[0.3, 0.4]),
        (GuardConfig { max_value: Some(0.7), ..clip }, Dtype::F32, &[3.0, -4.0], &[0.6, -0.7]),
        (
            GuardConfig { max_value: Some(2.0), ..Default::default() },
            Dtype::F32,
            &[1.0, f32::INFINITY, -1e30],
            &[1.0, 0.0, -2.0],
        ),
    ];
    for (guard, dtype, gradient, expected) in rows {
        for place in places() {
            assert_close(&seen(place, guard, dtype, gradient).0, expected, 1e-5);
        }
    }
}

#[test]
fn a_clipped_gradient_may_be_squared() {
    for guard in [GuardConfig::clip_norm(1.0), GuardConfig { max_value: Some(1.0), ..Default::default() }] {
        for place in places() {
            assert_close(
                &One::with(place, adam(), 3, Dtype::F32, Some(guard)).step(&[1e20, 1e30, 1e30]).x()[1..],
                &[0.9; 2],
                1e-6,
            );
        }
    }
}

/// A running f32 sum would stick at 2²⁴.
#[test]
fn the_norm_of_many_ones_is_exact() {
    for place in fast_places() {
        let mut one = One::with(place, descent(), 1 << 26, Dtype::F32, Some(GuardConfig::clip_norm(1.0)));
        assert_close(&[one.step(&[1.0]).report().gradient_norm.unwrap()], &[8192.0], 0.01);
    }
}

#[test]
fn optimizers_that_share_a_guard_clip_and_skip_as_one() {
    let (gpu, params) = (gpu(), Params::vector(1));
    let id = params.id("x").unwrap();
    for (second, expected) in [(4.0, [-0.6, -0.8]), (f32::NAN, [0.0, 0.0])] {
        let (weights, gradient) = (buffer(gpu, &[0.0; 2]), buffer(gpu, &[3.0, second]));
        let mut a = Optimizer::new(gpu.device(), descent(), &params).unwrap();
        let mut b =
            Optimizer::new(gpu.device(), fusestep::Velocity { lr: 1.0, ..Default::default() }, &params)
                .unwrap();
        let on_a = a.bind([(id, weights.slice(..4), gradient.slice(..4))]).unwrap();
        let on_b = b.bind([(id, weights.slice(4..), gradient.slice(4..))]).unwrap();
        let mut guard = Guard::new(gpu.device(), GuardConfig::clip_norm(1.0)).unwrap();
        gpu.submit(|encoder| guard.step(encoder, [a.on(&on_a)?, b.on(&on_b)?])).unwrap();
        assert_close(&contents(gpu, weights.slice(..)), &expected, 1e-5);

        let (mut x, g) = ([[0.0f32]; 2], [[3.0], [second]]);
        let mut optimizers = [(); 2].map(|()| cpu::Optimizer::new(descent(), &params).unwrap());
        let parts = optimizers.iter_mut().zip(x.iter_mut().zip(&g)).map(|(optimizer, (x, g))| {
            optimizer.on([(id, x.as_mut_slice().into(), g.as_slice().into())]).unwrap()
        });
        cpu::Guard::new(GuardConfig::clip_norm(1.0)).unwrap().step(parts).unwrap();
        assert_close(x.as_flattened(), &expected, 1e-5);
    }
}

#[test]
fn a_measurement_from_elsewhere_joins_the_norm() {
    let (gpu, params) = (gpu(), Params::vector(1));
    let (weights, gradient) = (buffer(gpu, &[0.0]), buffer(gpu, &[3.0]));
    let mut sgd = Optimizer::new(gpu.device(), descent(), &params).unwrap();
    let binding = sgd.bind([(params.id("x").unwrap(), &weights, &gradient)]).unwrap();
    let mut guard = Guard::new(gpu.device(), GuardConfig::clip_norm(1.0)).unwrap();
    let own = gpu.submit(|encoder| guard.measure(encoder, [sgd.on(&binding)?])).unwrap().wait().unwrap();
    let total = [own, fusestep::Measurement { sum_of_squares: 16.0, non_finite: 0 }].into_iter().sum();
    gpu.submit(|encoder| guard.step_measured(encoder, total, [sgd.on(&binding)?])).unwrap();
    assert_close(&contents(gpu, weights.slice(..)), &[-0.6], 1e-5);
}
