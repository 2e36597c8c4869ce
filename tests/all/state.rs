//! Reading and writing state and weights.

use std::io::Cursor;

use fusestep::checkpoint::Matching;
use fusestep::conformance::Place;
use fusestep::{
    Checkpoint, Config, Dtype, Guard, GuardConfig, LossScale, NAdam, Optimizer, ParamId, Params, State,
    StateFormat, bf16, cpu,
};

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
    assert_refused(state.set_average(id, 0, &[1.0; 4]), &["Config::average"]);
    assert_refused(state.scalar(id, "mu_product"), &["Adam", "`mu_product`"]);
    let mut report = state.report().unwrap();
    report.loss_scale = 0.0;
    assert_refused(state.set_report(report), &["loss_scale"]);
    assert_eq!(state.values(id, "exp_avg", ..).unwrap(), [0.0; 4]);
}

#[test]
fn a_run_that_is_copied_by_hand_has_the_same_checkpoint_and_steps() {
    for place in fast_places() {
        let config = Config::new(NAdam { lr: 0.1, ..Default::default() }).average(0.9);
        let [mut first, mut copy] =
            [(); 2].map(|()| One::with(place, config.clone(), 5001, Dtype::Bf16, None));
        first.steps(5, &noise(0, 5001));
        let (mut from, mut to) = (first.rig.state().unwrap(), copy.rig.state().unwrap());
        for name in ["exp_avg", "exp_avg_sq"] {
            to.set_values(copy.id, 0, &[(name, &from.values(first.id, name, ..).unwrap())]).unwrap();
        }
        assert_refused(to.set_steps(copy.id, 5), &["`mu_product`", "set_steps_with"]);
        assert_refused(to.set_steps_with(copy.id, 5, &[("mu_product", f64::NAN)]), &["`mu_product`", "NaN"]);
        to.set_steps_with(copy.id, 5, &[("mu_product", from.scalar(first.id, "mu_product").unwrap())])
            .unwrap();
        to.set_weights(copy.id, 0, &from.weights(first.id, ..).unwrap()).unwrap();
        to.set_average(copy.id, 0, &from.average(first.id, ..).unwrap()).unwrap();
        to.set_report(from.report().unwrap()).unwrap();
        drop((from, to));
        let [ours, theirs] = [copy, first].map(|mut one| {
            let mut file = Cursor::new(Vec::new());
            one.step(&noise(1, 5001)).rig.checkpoint().unwrap().write(&mut file).unwrap();
            file.into_inner()
        });
        assert!(ours == theirs);
    }
}

#[test]
fn an_average_that_has_not_started_is_not_handed_out_and_is_set_whole() {
    for place in fast_places() {
        let mut one = One::new(place, Config::new(adam()).average(0.5), 3);
        let mut state = one.rig.state().unwrap();
        assert_refused(state.set_average(one.id, 1, &[2.0; 2]), &["not started", "all 3"]);
        assert_refused(state.set_average(one.id, 0, &[2.0, f32::NAN, 2.0]), &["NaN"]);
        assert_refused(state.average(one.id, ..), &["`x`", "not started"]);
        state.set_average(one.id, 0, &[2.0; 3]).unwrap();
        state.set_average(one.id, 1, &[4.0]).unwrap();
        drop(state);
        one.step(&[1.0]);
        assert_close(&one.rig.state().unwrap().average(one.id, ..).unwrap(), &[1.45, 2.45, 1.45], 1e-6);
    }
}

#[test]
fn a_dynamic_loss_scale_is_set_by_hand() {
    let config = GuardConfig { loss_scale: LossScale::DYNAMIC, ..Default::default() };
    let (mut on_gpu, mut on_cpu) =
        (Guard::new(gpu().device(), config).unwrap(), cpu::Guard::new(config).unwrap());
    for mut state in [on_gpu.state(gpu().queue()), on_cpu.state()] {
        state.set_scaler(8.0, 1999).unwrap();
        assert_refused(state.set_scaler(0.0, 0), &["loss_scale"]);
        assert_eq!(state.scaler().unwrap(), (8.0, 1999));
    }
    assert_eq!(contents(gpu(), on_gpu.loss_scale()), [8.0]);
    on_cpu.step([]).unwrap();
    assert_eq!(on_cpu.loss_scale(), 16.0);
    let mut unscaled = cpu::Guard::new(GuardConfig::default()).unwrap();
    assert_refused(unscaled.state().set_scaler(8.0, 0), &["not dynamic"]);
}

/// The file of one step on two bf16 weights of 1.
fn one_step(config: Config<fusestep::Adam>) -> Cursor<Vec<u8>> {
    let (mut one, mut file) = (One::with(Place::Cpu, config, 2, Dtype::Bf16, None), Cursor::default());
    one.step(&[1.0]).rig.checkpoint().unwrap().write(&mut file).unwrap();
    file
}

fn assert_swapped_until_a_whole_load(mut state: State<'_>, id: ParamId) {
    let fix = &["`x`", "swap_out_average"];
    assert_refused(state.average(id, ..), fix);
    assert_refused(state.set_average(id, 0, &[1.0]), fix);
    assert_refused(state.weights(id, ..), fix);
    assert_refused(state.set_weights(id, 0, &[1.0]), fix);
    let mut checkpoint = Checkpoint::new(state);
    assert_refused(checkpoint.write(Cursor::new(Vec::new())), fix);
    assert_refused(checkpoint.read_matching(one_step(adam().into()), &Matching::new()), fix);
    checkpoint.read(one_step(Config::new(adam()).average(0.5))).unwrap();
}

#[test]
fn a_swapped_tensor_is_neither_read_nor_saved_and_only_a_whole_load_restores_it() {
    let (mut params, config) = (Params::new(), Config::new(adam()).average(0.5));
    let (id, mut file) = (params.add("x", 2, Dtype::Bf16), one_step(config.clone()));
    let mut assert_needs_weights = |state: State<'_>| {
        assert_refused(
            Checkpoint::new(state).read_matching(&mut file, &Matching::new()),
            &["swap_out_average"],
        );
    };

    let (mut on_cpu, mut x) = (cpu::Optimizer::new(config.clone(), &params).unwrap(), [bf16::ZERO; 2]);
    on_cpu.step_vector(&mut x, &[bf16::ONE; 2]).unwrap();
    on_cpu.swap_in_average([(id, x.as_mut_slice().into())]).unwrap();
    assert_needs_weights(on_cpu.state());
    assert_swapped_until_a_whole_load(
        on_cpu.state_with_weights([(id, x.as_mut_slice().into())]).unwrap(),
        id,
    );
    on_cpu.swap_out_average([(id, x.as_mut_slice().into())]).unwrap();
    on_cpu.step_vector(&mut x, &[bf16::ONE; 2]).unwrap();
    assert_close(on_cpu.average(id).unwrap(), &[0.85; 2], 1e-6);

    let (x, g) = (gpu().vector(&[bf16::ZERO; 2]).unwrap(), gpu().vector(&[bf16::ONE; 2]).unwrap());
    let mut on_gpu = Optimizer::new(gpu().device(), config, &params).unwrap();
    let tensors = on_gpu.bind([(id, &x, &g)]).unwrap();
    gpu().submit(|encoder| on_gpu.step(encoder, &tensors)).unwrap();
    gpu().submit(|encoder| on_gpu.swap_in_average(encoder, &tensors)).unwrap();
    assert_needs_weights(on_gpu.state(gpu().queue()));
    assert_swapped_until_a_whole_load(on_gpu.state_with_weights(gpu().queue(), [(id, &x)]).unwrap(), id);
    gpu().submit(|encoder| on_gpu.step(encoder, &tensors)).unwrap();
    assert_close(&contents(gpu(), on_gpu.average(id).unwrap()[0]), &[0.85; 2], 1e-6);
}

#[test]
fn a_gpu_hands_out_the_average_that_a_load_brings_and_no_other() {
    let (mut params, config) = (Params::new(), Config::new(adam()).average(0.5));
    let id = params.add("x", 2, Dtype::Bf16);
    let mut on_gpu = Optimizer::new(gpu().device(), config.clone(), &params).unwrap();
    for (config, started) in [(config, true), (adam().into(), false)] {
        let loaded =
            Checkpoint::new(on_gpu.state(gpu().queue())).read_matching(one_step(config), &Matching::new());
        assert_eq!((loaded.unwrap().missing.is_empty(), on_gpu.average(id).is_ok()), (started, started));
    }
}
