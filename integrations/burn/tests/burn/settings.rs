//! What Burn's optimizers have no counterpart for, and parameters that sit a step out.

use burn::module::{Param, ParamGroup};
use burn::optim::GradientsParams;
use burn::prelude::*;
use fusestep_burn::OptimizerConfig;
use fusestep_burn::fusestep::{Sgd, StateFormat};

use crate::support::*;

fn step_pair(config: OptimizerConfig<Sgd>, gradients: [f32; 2]) -> (Vec<f32>, fusestep_burn::Optimizer) {
    let mut model = [(); 2].map(|()| Param::<Tensor<1>>::from_data([0.0], &device()));
    let mut grads = GradientsParams::new();
    for (param, gradient) in model.iter().zip(gradients) {
        grads.register(param.id, Tensor::<1>::from_floats([gradient], &GPU.device()));
    }
    let mut optimizer = config.init(&GPU, &model).unwrap();
    optimizer.step(1.0, &mut model, grads).unwrap();
    (weights(&model), optimizer)
}

#[test]
fn clipping_takes_one_norm_over_all_groups() {
    let config = OptimizerConfig::new(Sgd::default())
        .group(ParamGroup::from_path("1"), Sgd { momentum: 0.9, ..Default::default() })
        .clip_norm(1.0);
    let (weights, optimizer) = step_pair(config, [3.0, 4.0]);
    assert_close(&weights, &[-0.6, -0.8], 1e-6);
    assert!((optimizer.report().unwrap().gradient_norm.unwrap() - 5.0).abs() < 1e-5);
}

#[test]
fn an_infinite_gradient_never_reaches_the_weights() {
    let config = OptimizerConfig::new(Sgd::default());
    let (weights, optimizer) = step_pair(config.clone(), [f32::INFINITY, 4.0]);
    assert_eq!((weights, optimizer.report().unwrap().non_finite), (vec![0.0, -4.0], 1));
    let (weights, optimizer) = step_pair(config.clip_norm(1.0), [f32::INFINITY, 4.0]);
    assert_eq!((weights, optimizer.report().unwrap().steps_skipped), (vec![0.0, 0.0], 1));
}

#[test]
fn compact_state_follows_full_state() {
    let [full, compact] = [StateFormat::Full, StateFormat::Compact].map(|format| {
        let mut model = Net::new(0);
        let mut optimizer = OptimizerConfig::new(adamw()).state(format).init(&GPU, &model).unwrap();
        model.train_on(&mut optimizer, 0..20);
        weights(&model)
    });
    assert_ne!(compact, full);
    let norm = |values: Vec<f32>| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let error = norm(minus(&compact, &full)) / norm(minus(&full, &weights(&Net::new(0))));
    // The update error that docs/formats.md gives for this format.
    assert!(error < 0.19, "{error} of the distance travelled");
}

#[test]
fn a_layer_rests_while_frozen_and_trains_once_thawed() {
    let mut model = Net::new(0);
    let mut optimizer = OptimizerConfig::new(adamw()).init(&GPU, &model).unwrap();
    model.hidden = model.hidden.freeze();
    model.train_on(&mut optimizer, 0..2);
    assert_eq!(weights(&model.hidden), weights(&Net::new(0).hidden));
    assert_ne!(weights(&model.output), weights(&Net::new(0).output));

    model = model.unfreeze();
    model.train_on(&mut optimizer, 2..3);
    assert_ne!(weights(&model.hidden), weights(&Net::new(0).hidden));
}

#[test]
fn gradient_checkpointing_survives_a_step() {
    let device = device().gradient_checkpointing();
    let mut model = Param::<Tensor<1>>::from_data([1.0], &device);
    let mut optimizer = plain_sgd(&model);
    for _ in 0..2 {
        let loss = model.val() * Tensor::from_floats([3.0], &device);
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        optimizer.step(1.0, &mut model, grads).unwrap();
    }
    assert_eq!(weights(&model), [-5.0]);
    assert_eq!(model.gradient_checkpointing_strategy(), device.gradient_checkpointing_strategy());
}
