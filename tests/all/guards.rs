//! A guard's loss scale as its settings change, and the norm of each tensor.

use fusestep::{Dtype, Guard, GuardConfig, LossScale, Optimizer, Params, Sgd, cpu, f16};

use crate::common::*;

fn descent() -> Sgd {
    Sgd { lr: 1.0, ..Default::default() }
}

fn scaled(loss_scale: LossScale) -> GuardConfig {
    GuardConfig { loss_scale, ..Default::default() }
}

#[test]
fn a_dynamic_scale_stops_at_its_floor_and_skips_in_a_row_are_reported() {
    for place in places() {
        let mut one = One::with(place, descent(), 1, Dtype::F16, Some(scaled(LossScale::DYNAMIC)));
        let report = one.steps(50, &[f32::NAN]).report();
        assert_eq!((report.loss_scale, report.skipped_in_a_row), (1.0, 50));
        let report = one.step(&[0.01 * report.loss_scale as f32]).report();
        assert_close(&one.x(), &[0.99], 1e-5);
        assert_eq!((report.skipped_in_a_row, report.steps_skipped), (0, 50));

        let lower = GuardConfig { min_loss_scale: 0.25, ..scaled(LossScale::DYNAMIC) };
        assert_eq!(
            One::with(place, descent(), 1, Dtype::F32, Some(lower))
                .steps(50, &[f32::NAN])
                .report()
                .loss_scale,
            0.25
        );
    }
}

#[test]
fn a_scale_below_a_new_floor_is_lifted() {
    let (params, [x, g]) = (Params::vector(1), [(); 2].map(|()| gpu().zeros(1, Dtype::F32).unwrap()));
    let config =
        scaled(LossScale::Dynamic { initial: 256.0, growth: 2.0, backoff: 1.0 / 256.0, interval: 100 });
    let (mut sgd, mut guard) = (
        Optimizer::new(gpu().device(), descent(), &params).unwrap(),
        Guard::new(gpu().device(), config).unwrap(),
    );
    let (tensors, mut on_cpu) =
        (sgd.bind(params.ids().map(|id| (id, &x, &g))).unwrap(), cpu::Guard::new(config).unwrap());
    let mut cpu_sgd = cpu::Optimizer::new(descent(), &params).unwrap();
    for (floor, gradient) in [(1.0, f32::NAN), (128.0, 1.0)] {
        (guard.config_mut().min_loss_scale, on_cpu.config_mut().min_loss_scale) = (floor, floor);
        g.fill(gradient)
            .and_then(|()| gpu().submit(|encoder| guard.step(encoder, [sgd.on(&tensors)?])))
            .unwrap();
        let (mut x, g) = ([0.0f32], [gradient]);
        on_cpu
            .step([cpu_sgd
                .on([(params.id("x").unwrap(), x.as_mut_slice().into(), g.as_slice().into())])
                .unwrap()])
            .unwrap();
        assert_eq!([contents(gpu(), guard.loss_scale())[0], on_cpu.loss_scale()], [floor as f32; 2]);
    }
}

/// Each setting, and the scale of the step after it. Scales double at every step while they are dynamic.
fn changes() -> [(LossScale, f32); 7] {
    let dynamic = |initial, backoff| LossScale::Dynamic { initial, growth: 2.0, backoff, interval: 1 };
    [
        (LossScale::DYNAMIC, 65_536.0),
        (LossScale::None, 1.0),
        (LossScale::Fixed(8.0), 8.0),
        (dynamic(4.0, 0.5), 4.0),
        (dynamic(4.0, 0.25), 8.0),
        (dynamic(2.0, 0.25), 2.0),
        (LossScale::Fixed(2.0), 2.0),
    ]
}

#[test]
fn a_changed_loss_scale_holds_from_the_next_step_on_the_cpu() {
    let params = Params::vector(1);
    let (mut sgd, mut guard) =
        (cpu::Optimizer::new(descent(), &params).unwrap(), cpu::Guard::new(Default::default()).unwrap());
    for (setting, scale) in changes() {
        guard.config_mut().loss_scale = setting;
        assert_eq!(guard.loss_scale(), scale);
        let (mut x, g) = ([0.0f32], [scale]);
        guard
            .step([sgd
                .on([(params.id("x").unwrap(), x.as_mut_slice().into(), g.as_slice().into())])
                .unwrap()])
            .unwrap();
        assert_eq!(x, [-1.0], "{setting:?}");
    }
}

#[test]
fn a_changed_loss_scale_holds_from_the_next_step_on_the_gpu() {
    let (params, [x, g]) = (Params::vector(1), [(); 2].map(|()| gpu().zeros(1, Dtype::F32).unwrap()));
    let mut sgd = Optimizer::new(gpu().device(), descent(), &params).unwrap();
    let tensors = sgd.bind(params.ids().map(|id| (id, &x, &g))).unwrap();
    for looks in [false, true] {
        let mut guard = Guard::new(gpu().device(), Default::default()).unwrap();
        for (setting, scale) in changes() {
            guard.config_mut().loss_scale = setting;
            if looks {
                assert_eq!(contents(gpu(), guard.loss_scale()), [scale]);
            }
            x.fill(0.0).and_then(|()| g.fill(scale)).unwrap();
            gpu().submit(|encoder| guard.step(encoder, [sgd.on(&tensors)?])).unwrap();
            assert_eq!(x.to_vec::<f32>().unwrap(), [-1.0], "{setting:?}");
        }
        // A loss kernel that is still bound to the old scale would have multiplied by it.
        guard.config_mut().loss_scale = LossScale::None;
        let result = gpu().submit(|encoder| guard.step(encoder, [sgd.on(&tensors)?]));
        if looks { assert_refused(result, &["Guard::loss_scale", "again"]) } else { assert!(result.is_ok()) }
    }
}

#[test]
fn a_loss_scale_that_is_switched_off_after_a_load_or_before_a_save_is_off() {
    let (params, [x, g]) = (Params::vector(1), [(); 2].map(|()| gpu().vector(&[1.0f32]).unwrap()));
    let mut sgd = Optimizer::new(gpu().device(), descent(), &params).unwrap();
    let tensors = sgd.bind(params.ids().map(|id| (id, &x, &g))).unwrap();
    for early in [false, true] {
        let [mut saved, mut guard] = [LossScale::DYNAMIC, LossScale::None]
            .map(|setting| Guard::new(gpu().device(), scaled(setting)).unwrap());
        if early {
            saved.config_mut().loss_scale = LossScale::None;
        }
        let (mut file, queue) = (std::io::Cursor::new(Vec::new()), gpu().queue());
        fusestep::Checkpoint::new(sgd.state(queue)).guard(saved.state(queue)).write(&mut file).unwrap();
        fusestep::Checkpoint::new(sgd.state(queue)).guard(guard.state(queue)).read(&mut file).unwrap();
        guard.config_mut().loss_scale = LossScale::None;
        x.fill(1.0).unwrap();
        gpu().submit(|encoder| guard.step(encoder, [sgd.on(&tensors)?])).unwrap();
        assert_eq!(x.to_vec::<f32>().unwrap(), [0.0]);
    }
}

#[test]
fn a_norm_limit_of_zero_leaves_no_gradient() {
    for place in places() {
        let mut one = One::with(place, adam(), 2, Dtype::F32, Some(GuardConfig::clip_norm(0.0)));
        assert_eq!(one.step(&[3.0, 4.0]).x(), [1.0; 2]);
        let report = one.report();
        assert_eq!((report.steps_taken, report.non_finite, report.gradient_norm), (1, 0, Some(5.0)));
    }
}

#[test]
fn the_same_weights_under_two_optimizers_are_refused() {
    let (params, [x, y, g]) = (Params::vector(4), [(); 3].map(|()| buffer(gpu(), &[1.0; 8])));
    let id = params.id("x").unwrap();
    let [mut first, mut second] =
        [(); 2].map(|()| Optimizer::new(gpu().device(), descent(), &params).unwrap());
    let mut guard = Guard::new(gpu().device(), Default::default()).unwrap();
    let ours = first.bind([(id, x.slice(..16), g.slice(..16))]).unwrap();
    let mut step = |weights, gradient| {
        let theirs = second.bind([(id, weights, gradient)])?;
        gpu().submit(|encoder| guard.step(encoder, [first.on(&ours)?, second.on(&theirs)?]))
    };
    step(x.slice(16..), g.slice(..16)).unwrap();
    assert_refused(step(x.slice(..16), g.slice(16..)), &["`x`", "overlap the weights", "another optimizer"]);
    assert_refused(step(y.slice(..16), x.slice(12..28)), &["overlap the gradients", "another optimizer"]);
    assert_eq!(contents(gpu(), x.slice(..)), [0.0; 8]);
}

/// The tensors are cut, have tails, are empty or have no gradient.
#[test]
fn each_tensors_norm_comes_from_the_guards_pass() {
    let lens = [30_001, 0, 7, 100, 64, 5];
    let mut params = Params::new();
    let ids: Vec<_> = lens
        .iter()
        .map(|&len| params.add_mixed(len.to_string(), len as u64, Dtype::F32, Dtype::F16))
        .collect();
    let config = GuardConfig { loss_scale: LossScale::Fixed(4.0), ..GuardConfig::clip_norm(0.1) };
    for last in [1.0, f32::NAN] {
        let values = [Some(2.0), Some(1.0), Some(-8.0), None, Some(0.0), Some(last)];
        let gradients: Vec<_> =
            lens.iter().zip(values).map(|(&len, g)| g.map(|g| vec![f16::from_f32(g); len])).collect();
        let check = |norms: Vec<Option<f64>>| {
            assert_eq!(norms.iter().map(Option::is_some).collect::<Vec<_>>(), values.map(|g| g.is_some()));
            let norms: Vec<_> = norms.into_iter().flatten().collect();
            assert_close(&norms[..4], &[30_001f64.sqrt() / 2.0, 0.0, 2.0 * 7f64.sqrt(), 0.0], 1e-4);
            assert_eq!(norms[4], if last.is_nan() { f64::INFINITY } else { 5f64.sqrt() / 4.0 });
        };

        let (mut sgd, mut weights) =
            (cpu::Optimizer::new(descent(), &params).unwrap(), lens.map(|len| vec![0.0f32; len]));
        assert_refused(sgd.gradient_norms(), &["guard", "max_norm"]);
        let tensors = ids
            .iter()
            .zip(&mut weights)
            .zip(&gradients)
            .map(|((&id, x), g)| (id, x.as_mut_slice().into(), g.as_deref().into()));
        cpu::Guard::new(config).unwrap().step([sgd.on(tensors).unwrap()]).unwrap();
        check(sgd.gradient_norms().unwrap());

        for gpu in [gpu(), tiny()] {
            let weights = lens.map(|len| gpu.zeros(len as u64, Dtype::F32).unwrap());
            let gradients: Vec<_> =
                gradients.iter().map(|g| g.as_ref().map(|g| gpu.vector(g).unwrap())).collect();
            let (mut sgd, mut guard) = (
                Optimizer::new(gpu.device(), descent(), &params).unwrap(),
                Guard::new(gpu.device(), config).unwrap(),
            );
            let tensors = sgd
                .bind(ids.iter().zip(&weights).zip(&gradients).map(|((&id, x), g)| (id, x, g.as_ref())))
                .unwrap();
            gpu.submit(|encoder| guard.step(encoder, [sgd.on(&tensors)?])).unwrap();
            check(gpu.submit(|encoder| sgd.gradient_norms(encoder, &tensors)).unwrap().wait().unwrap());
            gpu.submit(|encoder| guard.measure(encoder, [sgd.on(&tensors)?])).unwrap().wait().unwrap();
            assert_refused(gpu.submit(|encoder| sgd.gradient_norms(encoder, &tensors)), &["guard"]);
            gpu.submit(|encoder| sgd.step(encoder, &tensors)).unwrap();
            assert_refused(
                gpu.submit(|encoder| sgd.gradient_norms(encoder, &tensors)),
                &["guard", "max_norm"],
            );
        }
    }
}
