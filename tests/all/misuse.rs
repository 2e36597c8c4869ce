//! Bad input gets an error that names its cause, before anything changes.

use fusestep::conformance::{Packing, Rig};
use fusestep::{
    Adam, AnyRule, Config, Dtype, Gpu, Guard, GuardConfig, Optimizer, Params, Sgd, bf16, cpu, wgpu,
};

use crate::common::*;

fn with_usage(size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
    gpu().device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

#[test]
fn bad_hyperparameters() {
    let rules: [(AnyRule, &[&str]); 6] = [
        (Adam { lr: -1.0, ..adam() }.into(), &["`lr`", "-1.0"]),
        (Adam { lr: f64::NAN, ..adam() }.into(), &["`lr`", "NaN"]),
        (Adam { betas: (0.9, 1.0), ..adam() }.into(), &["`beta2`", "below 1"]),
        (Adam { weight_decay: f64::INFINITY, ..adam() }.into(), &["`weight_decay`"]),
        (Sgd { nesterov: true, ..Default::default() }.into(), &["`nesterov`", "`momentum`"]),
        (fusestep::Rprop { step_sizes: (1.0, 0.5), ..Default::default() }.into(), &["max_step_size"]),
    ];
    for (rule, words) in rules {
        assert_refused(Optimizer::new(gpu().device(), rule, &Params::vector(1)), words);
        assert_refused(cpu::Optimizer::new(rule, &Params::vector(1)), words);
    }
    assert_refused(Guard::new(gpu().device(), GuardConfig::clip_norm(-1.0)), &["`max_norm`"]);
    assert_refused(
        cpu::Guard::new(GuardConfig { multiplier: f64::NAN, ..Default::default() }),
        &["`multiplier`"],
    );
    assert_refused(
        cpu::Optimizer::new(Config::new(adam()).average(1.0), &Params::vector(1)),
        &["average_decay"],
    );
}

#[test]
fn a_refused_step_changes_nothing() {
    type Edit = fn(&mut Config<Adam>);
    let edits: [(Edit, &str); 4] = [
        (|config| config.rule.lr = f64::NAN, "`lr`"),
        (|config| config.lr_factor = -1.0, "`lr_factor`"),
        (|config| config.rule.amsgrad = true, "`amsgrad` is on is fixed"),
        (|config| config.average_decay = Some(0.5), "moving average"),
    ];
    for place in places() {
        let mut one = One::new(place, adam(), 1);
        for (edit, word) in edits {
            edit(one.rig.config_mut());
            assert_refused(one.rig.step(), &[word]);
            *one.rig.config_mut() = adam().into();
        }
        assert_close(&one.step(&[1.0]).x(), &[0.9], 1e-6);
        assert_eq!(one.report().steps_taken, 1);
    }
}

#[test]
fn a_groups_members_cannot_change() {
    let mut params = Params::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| params.add(name, 1, Dtype::F32));
    let grouped = |members: [_; 2]| Config::new(adam()).group(adam(), members);
    for place in places() {
        let mut rig = block_on(Rig::new(place, grouped([a, b]), &params, None, Packing::Separate)).unwrap();
        *rig.config_mut() = grouped([a, c]);
        assert_refused(rig.step(), &["groups[0]", "fixed"]);
        assert_refused(rig.step(), &["groups[0]", "fixed"]);
        *rig.config_mut() = grouped([b, a]);
        rig.step().unwrap();
    }
}

#[test]
fn bytes_that_end_within_an_element_decode_as_far_as_they_go() {
    assert_eq!(Dtype::F32.decode(&[0, 0, 0x80, 0x3f, 7]), [1.0]);
    assert_eq!(Dtype::Bf16.decode(&[0x80, 0x3f, 0, 0x40, 7]), [1.0, 2.0]);
}

#[test]
fn bad_params() {
    let mut params = Params::new();
    let w = params.add("w", 1, Dtype::F32);
    assert_refused(
        cpu::Optimizer::new(Config::new(adam()).group(adam(), [w]).group(adam(), [w]), &params),
        &["`w`", "two groups"],
    );
    assert_refused(
        cpu::Optimizer::new(Config::new(adam()).group(adam(), [w]), &Params::vector(1)),
        &["not from the `Params`"],
    );
    params.add("w", 1, Dtype::F32);
    assert_refused(cpu::Optimizer::new(adam(), &params), &["`w`", "this name"]);
    assert_refused(cpu::Optimizer::new(adam(), &Params::vector(u64::MAX)), &["limit"]);
}

#[test]
fn bad_bindings() {
    let mut params = Params::new();
    let [a, b] = ["a", "b"].map(|name| params.add(name, 4, Dtype::F32));
    let odd = params.add("odd", 3, Dtype::Bf16);
    let mut adam = Optimizer::new(gpu().device(), adam(), &params).unwrap();
    let (w, g) = (buffer(gpu(), &[1.0; 16]), buffer(gpu(), &[1.0; 16]));
    let (uniform, short) =
        (with_usage(16, wgpu::BufferUsages::UNIFORM), with_usage(6, wgpu::BufferUsages::STORAGE));
    let first = (a, w.slice(..16), g.slice(..16));

    assert_refused(adam.bind([(a, w.slice(..12), g.slice(..16))]), &["`a`", "weights", "16 bytes", "12"]);
    assert_refused(adam.bind([(a, w.slice(..16), g.slice(..))]), &["`a`", "gradients", "64"]);
    assert_refused(adam.bind([(a, w.slice(2..18), g.slice(..16))]), &["`a`", "multiple of 4"]);
    assert_refused(adam.bind([(a, w.slice(..16), uniform.slice(..))]), &["`a`", "STORAGE"]);
    assert_refused(adam.bind([(odd, short.slice(..), g.slice(..6))]), &["`odd`", "last word"]);
    assert_refused(adam.bind([(a, fusestep::gpu::Tensor::NONE, g.slice(..16))]), &["`a`", "weights", "None"]);
    assert_refused(adam.bind([first, first]), &["`a`", "twice"]);
    assert_refused(
        adam.bind([first, (b, w.slice(..16), g.slice(16..32))]),
        &["overlap the weights", "`a`", "`b`"],
    );
    assert_refused(adam.bind([first, (b, w.slice(12..28), g.slice(16..32))]), &["overlap the weights"]);
    assert_refused(
        adam.bind([first, (b, w.slice(32..48), w.slice(4..20))]),
        &["`a`", "overlap the gradients of `b`"],
    );
    assert_refused(adam.bind([(a, w.slice(..16), w.slice(..16))]), &["overlap the gradients of `a`"]);
    assert_refused(
        adam.bind([(odd, &gpu().zeros(3, Dtype::F16).unwrap(), g.slice(..6))]),
        &["`odd`", "bf16", "f16"],
    );
    assert_refused(
        adam.state_with_weights(gpu().queue(), [(a, &with_usage(16, wgpu::BufferUsages::STORAGE))]),
        &["`a`", "COPY_SRC"],
    );

    let foreign = Optimizer::new(gpu().device(), Adam::default(), &params).unwrap().bind([first]).unwrap();
    assert_refused(gpu().submit(|encoder| adam.step(encoder, &foreign)), &["another optimizer"]);
    let (own, mut stranger) =
        (adam.bind([first]).unwrap(), Guard::new(tiny().device(), GuardConfig::default()).unwrap());
    assert_refused(gpu().submit(|encoder| stranger.step(encoder, [adam.on(&own)?])), &["another device"]);
    g.destroy();
    assert_refused(adam.bind([first]), &["destroyed"]);
    assert_eq!(contents(gpu(), w.slice(..)), [1.0; 16]);
}

#[test]
fn a_bad_slice_on_the_cpu_stops_the_whole_step() {
    let mut params = Params::new();
    let [a, b] = ["a", "b"].map(|name| params.add(name, 2, Dtype::F32));
    let mut adam = cpu::Optimizer::new(adam(), &params).unwrap();
    let (mut x, mut y, g) = ([1.0f32; 2], [1.0f32; 2], [1.0f32; 3]);
    let gradients: [(cpu::Gradient<'_>, &[&str]); 2] =
        [(g[..].into(), &["`b`", "2 elements", "3"]), ([bf16::ONE; 2][..].into(), &["`b`", "bf16"])];
    for (gradient, words) in gradients {
        assert_refused(
            adam.step([(a, x.as_mut_slice().into(), g[..2].into()), (b, y.as_mut_slice().into(), gradient)]),
            words,
        );
    }
    assert_refused(adam.step_vector(&mut x, &g[..2]), &["2 tensors"]);
    assert_eq!((x, y, adam.report().steps_taken), ([1.0; 2], [1.0; 2], 0));
}

#[test]
fn a_device_that_is_too_small() {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = block_on(instance.request_adapter(&Default::default())).unwrap();
    assert_refused(
        Gpu::open(&adapter, wgpu::Limits::downlevel_defaults()),
        &["max_storage_buffers_per_shader_stage"],
    );

    let mut params = Params::new();
    (0..2000).for_each(|index| _ = params.add(index.to_string(), 1, Dtype::F32));
    assert_refused(Optimizer::new(tiny().device(), adam(), &params), &["2000 tensors", "several optimizers"]);
}
