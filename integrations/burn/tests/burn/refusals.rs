//! Bad input names its cause and changes nothing.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Param, ParamGroup};
use burn::optim::GradientsParams;
use burn::prelude::*;
use fusestep_burn::fusestep::AdamW;
use fusestep_burn::{Gpu, OptimizerConfig, Result};

use crate::support::*;

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().expect("it should be refused").to_string();
    assert!(error.contains(cause), "{error}");
}

/// A run with the refused step in its middle must end where one without it does.
#[track_caller]
fn assert_step_refused(
    rate: impl Into<ModuleLearningRate>,
    spoil: fn(&Net, &mut GradientsParams),
    cause: &str,
) {
    let config = OptimizerConfig::new(adamw());
    let (mut model, mut undisturbed) = (Net::new(0), Net::new(0));
    let mut optimizer = config.init(&GPU, &model).unwrap();
    model.train_on(&mut optimizer, 0..1);
    let (_kept, mut grads) = (model.output.clone(), model.gradients(1));
    spoil(&model, &mut grads);
    assert_refused(optimizer.step(rate, &mut model, grads), cause);
    model.train_on(&mut optimizer, 1..3);

    undisturbed.train_on(&mut config.init(&GPU, &model).unwrap(), 0..3);
    assert_eq!(weights(&model), weights(&undisturbed));
}

#[test]
fn a_learning_rate_out_of_range() {
    assert_step_refused(f64::NAN, |_, _| {}, "learning rate must be finite");
    assert_step_refused(-0.1, |_, _| {}, "but is -0.1");
    assert_step_refused(1e300, |_, _| {}, "1e300");
}

#[test]
fn two_learning_rates_in_one_group() {
    let rates = ModuleLrScheduler::new(RATE).with_group(ParamGroup::from_predicate("output"), 0.5).step();
    assert_step_refused(rates, |_, _| {}, "`output.weight`: its learning rate is 0.5");
}

#[test]
fn a_gradient_of_another_shape() {
    let transpose =
        |model: &Net, grads: &mut GradientsParams| grads.register(model.output.weight.id, tensor([3, 7], 0));
    assert_step_refused(RATE, transpose, "`output.weight`: its gradients are F32 [3, 7]");
}

#[test]
fn a_parameter_that_was_frozen_at_the_start() {
    let mut model = Net::new(0);
    let mut optimizer = plain_sgd(&model.clone().freeze_group(ParamGroup::from_predicate("output")));
    let grads = model.gradients(0);
    assert_refused(
        optimizer.step(RATE, &mut model, grads),
        "`output.weight`: it has a gradient, but was frozen",
    );
    assert_eq!(weights(&model), weights(&Net::new(0)));
}

#[test]
fn settings_that_would_do_nothing() {
    let (config, model) = (OptimizerConfig::new(adamw()), Net::new(0));
    let misspelt = config.clone().group(ParamGroup::from_predicate("bais"), adamw());
    assert_refused(misspelt.init(&GPU, &model), "bais");
    let own_rate = config.clone().group(ParamGroup::from_predicate("bias"), AdamW { lr: 0.5, ..adamw() });
    assert_refused(own_rate.init(&GPU, &model), "ModuleLrScheduler::with_group");
    assert_refused(config.init(&GPU, &model.freeze()), "no trainable parameter");
}

#[test]
fn a_model_on_another_device() {
    let other = Gpu::from_setup(GPU.setup().clone()).unwrap();
    let mut model = Param::<Tensor<1>>::from_data([1.0], &other.device().autodiff());
    let config = OptimizerConfig::new(adamw());
    assert_refused(config.init(&GPU, &model), "use `Gpu::device`");

    let grads = gradient_of(&model, Tensor::from_floats([2.0], &other.device()));
    config.init(&other, &model).unwrap().step(0.5, &mut model, grads).unwrap();
    assert_close(&weights(&model), &[0.45], 1e-5);
}

#[test]
fn opening_the_same_adapter_twice() {
    GPU.device();
    assert_refused(Gpu::new(), "before Burn first uses");
}
