//! What the optimizer promises a host that owns the device, the buffers and the encoder.

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{Adam, Binding, Config, Dtype, Guard, GuardConfig, LossScale, Optimizer, Params, Sgd, wgpu};

use crate::common::*;

/// Adam on four weights of 1 with gradients of 1.
fn embedded(config: impl Into<Config<Adam>>) -> (Optimizer<Adam>, Binding, wgpu::Buffer, Params) {
    let (params, weights) = (Params::vector(4), buffer(gpu(), &[1.0; 4]));
    let adam = Optimizer::new(gpu().device(), config, &params).unwrap();
    let binding = adam.bind([(params.id("x").unwrap(), &weights, &buffer(gpu(), &[1.0; 4]))]).unwrap();
    (adam, binding, weights, params)
}

fn encoder() -> wgpu::CommandEncoder {
    gpu().device().create_command_encoder(&Default::default())
}

#[test]
fn steps_in_one_encoder_each_keep_their_learning_rate() {
    let ((mut adam, binding, weights, _), mut encoder) = (embedded(adam()), encoder());
    for lr in [0.1, 0.01, 0.001] {
        adam.config_mut().rule.lr = lr;
        adam.step(&mut encoder, &binding).unwrap();
    }
    assert_eq!(contents(gpu(), weights.slice(..)), [1.0; 4], "a step only records");
    gpu().queue().submit([encoder.finish()]);
    assert_close(&contents(gpu(), weights.slice(..)), &[0.889; 4], 1e-6);
}

/// More steps than Metal has passes for.
#[test]
fn one_pass_of_the_host_holds_thousands_of_steps() {
    let ((mut adam, binding, weights, _), mut encoder) = (embedded(Adam { lr: 1e-4, ..adam() }), encoder());
    let mut guard = Guard::new(gpu().device(), GuardConfig::default()).unwrap();
    let mut pass = encoder.begin_compute_pass(&Default::default());
    for _ in 0..1100 {
        adam.step_in_pass(&mut pass, &binding).unwrap();
        guard.step_in_pass(&mut pass, [adam.on(&binding).unwrap()]).unwrap();
    }
    drop(pass);
    gpu().queue().submit([encoder.finish()]);
    assert_close(&contents(gpu(), weights.slice(..)), &[0.78; 4], 5e-5);
}

#[test]
fn a_dropped_encoder_changes_nothing() {
    let ((mut adam, binding, weights, params), mut dropped) = (embedded(adam()), encoder());
    adam.step(&mut dropped, &binding).unwrap();
    let report = adam.report(&mut dropped).unwrap();
    drop(dropped);
    assert_refused(report.wait(), &["dropped"]);
    gpu().submit(|encoder| adam.step(encoder, &binding)).unwrap();
    assert_close(&contents(gpu(), weights.slice(..)), &[0.9; 4], 1e-6);
    assert_eq!(adam.state(gpu().queue()).steps(params.id("x").unwrap()).unwrap(), 1);
}

#[test]
fn a_report_shows_its_point_in_the_encoder_and_never_stalls() {
    let ((mut adam, binding, ..), mut encoder) = (embedded(adam()), encoder());
    adam.step(&mut encoder, &binding).unwrap();
    let mut report = adam.report(&mut encoder).unwrap();
    adam.step(&mut encoder, &binding).unwrap();
    assert_eq!(report.try_get().unwrap(), None);
    gpu().queue().submit([encoder.finish()]);
    assert_eq!(std::iter::repeat_with(|| report.try_get().unwrap()).flatten().next().unwrap().steps_taken, 1);
}

#[test]
fn tensors_may_share_a_gradient_and_one_buffer_may_hold_everything() {
    let mut params = Params::new();
    let [a, b] = ["a", "b"].map(|name| params.add(name, 4, Dtype::F32));
    let pool = buffer(gpu(), &[1.0; 13]);
    let mut adam = Optimizer::new(gpu().device(), adam(), &params).unwrap();
    let binding = adam
        .bind([(b, pool.slice(36..52), pool.slice(16..32)), (a, pool.slice(..16), pool.slice(16..32))])
        .unwrap();
    gpu().submit(|encoder| adam.step(encoder, &binding)).unwrap();
    assert_close(&contents(gpu(), pool.slice(..)), &[&[0.9; 4][..], &[1.0; 5], &[0.9; 4]].concat(), 1e-6);
}

#[test]
fn many_tensors_take_few_dispatches() {
    let mut params = Params::new();
    (0..1000).for_each(|index| _ = params.add(index.to_string(), 64 + index * 4, Dtype::F32));
    let dispatches = |packing| {
        let mut rig = block_on(Rig::new(Place::Gpu(gpu()), adam().into(), &params, None, packing)).unwrap();
        let count = rig.step().unwrap();
        assert_eq!(block_on(rig.report()).unwrap().steps_taken, 1);
        count
    };
    assert_eq!(
        [Packing::Packed { gap: 0 }, Packing::Shared { gap: 0 }, Packing::Separate].map(dispatches),
        [2, 2, 501]
    );
}

#[test]
fn the_moving_average_and_the_loss_scale_are_in_buffers() {
    let (mut adam, binding, _, params) = embedded(Config::new(adam()).average(0.5));
    let loss_scale = LossScale::Dynamic { initial: 1.0, growth: 4.0, backoff: 0.5, interval: 2 };
    let mut guard = Guard::new(gpu().device(), GuardConfig { loss_scale, ..Default::default() }).unwrap();
    assert_eq!(contents(gpu(), guard.loss_scale()), [1.0]);
    for _ in 0..2 {
        gpu().submit(|encoder| guard.step(encoder, [adam.on(&binding)?])).unwrap();
    }
    assert_eq!(contents(gpu(), guard.loss_scale()), [4.0]);
    assert_close(&contents(gpu(), adam.average(params.id("x").unwrap()).unwrap()[0]), &[0.85; 4], 1e-6);
}

#[test]
fn a_run_repeats_bit_for_bit() {
    let run = || {
        let mut one =
            One::with(Place::Gpu(gpu()), adam(), 300_007, Dtype::F32, Some(GuardConfig::clip_norm(1.0)));
        (one.step(&noise(1, 10_007)).step(&noise(2, 10_007)).x(), one.report())
    };
    assert_eq!(run(), run());
}

#[test]
fn two_threads_step_two_optimizers_on_one_device() {
    std::thread::scope(|scope| {
        for lr in [0.001, 0.002] {
            scope.spawn(move || {
                let mut one = One::new(Place::Gpu(gpu()), Sgd { lr, ..Default::default() }, 1001);
                for step in 1..=200 {
                    assert_close(&one.step(&[1.0]).x(), &[1.0 - lr * f64::from(step); 1001], 1e-5);
                }
            });
        }
    });
}

#[test]
fn the_types_can_cross_threads() {
    fn send_and_sync<T: Send + Sync>() {}
    send_and_sync::<(
        Optimizer<Adam>,
        Binding,
        Guard,
        fusestep::Vector,
        fusestep::cpu::Optimizer<Adam>,
        fusestep::Error,
    )>();
}

#[test]
fn the_order_of_tensors_in_shared_buffers_costs_no_dispatches() {
    let mut params = Params::new();
    let ids: Vec<_> = (0..8192).map(|index| params.add(index.to_string(), 16, Dtype::F32)).collect();
    assert_eq!((params.id("8191"), params.id("8192")), (Some(ids[8191]), None));
    let mut adam = Optimizer::new(gpu().device(), adam(), &params).unwrap();
    let mut slots: Vec<u64> = (0..8192).collect();
    let mut dispatches = |slots: &[u64]| {
        let pools = [(); 4].map(|()| [(); 2].map(|()| buffer(gpu(), &[1.0; 2048 * 16])));
        let slice =
            |slot: u64, role: usize| pools[slot as usize / 2048][role].slice(slot % 2048 * 64..).slice(..64);
        let tensors = adam
            .bind(ids.iter().zip(slots).map(|(&id, &slot)| (id, slice(slot, 0), slice(slot, 1))))
            .unwrap();
        gpu().submit(|encoder| adam.step(encoder, &tensors)).unwrap();
        pools.iter().for_each(|[weights, _]| {
            assert_close(&contents(gpu(), weights.slice(..)), &[0.9; 2048 * 16], 1e-6)
        });
        tensors.dispatches()
    };
    let in_order = dispatches(&slots);
    fastrand::Rng::with_seed(0).shuffle(&mut slots);
    assert_eq!(dispatches(&slots), in_order);
}
