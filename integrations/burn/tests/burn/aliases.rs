//! A step writes in place, and yet nothing that shared the old weights may see it.

use std::sync::{Arc, Barrier};

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use fusestep_burn::Copies;

use crate::support::*;

const SHAPE: [usize; 2] = [3, 5];

/// Steps a matrix while `alias` of it lives, and returns that alias.
fn step_beside<T>(expected_copies: usize, alias: impl FnOnce(&Param<Tensor<2>>) -> T) -> T {
    let mut model = param(SHAPE, 0);
    let mut optimizer = plain_sgd(&model);
    let grads = gradient_of(&model, tensor(SHAPE, 1));
    let alias = alias(&model);
    let copies = optimizer.step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), minus(&wave(15, 0), &wave(15, 1)));
    assert_eq!(copies, Copies { weights: expected_copies, gradients: 0 });
    alias
}

#[test]
fn a_training_loop_copies_no_weights() {
    let mut model = Net::new(0);
    let mut optimizer = plain_sgd(&model);
    for batch in 0..3 {
        let loss = model.loss(batch);
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        assert_eq!(optimizer.step(RATE, &mut model, grads).unwrap().weights, 0);
        assert!(loss.into_scalar::<f32>() > 0.0);
    }
}

#[test]
fn a_kept_clone_keeps_its_weights_and_costs_one_copy() {
    let mut model = Net::new(0);
    let mut optimizer = plain_sgd(&model);
    let best = model.clone();
    for (batch, expected_copies) in [4, 0, 0].into_iter().enumerate() {
        let grads = model.gradients(batch);
        assert_eq!(optimizer.step(RATE, &mut model, grads).unwrap().weights, expected_copies);
    }
    assert_eq!(weights(&best), weights(&Net::new(0)));

    let mut never_cloned = Net::new(0);
    never_cloned.train_on(&mut plain_sgd(&best), 0..3);
    assert_eq!(weights(&model), weights(&never_cloned));
}

#[test]
fn a_validation_copy_keeps_its_weights() {
    assert_eq!(weights(&step_beside(1, Module::valid)), wave(15, 0));
}

#[test]
fn a_reshaped_view_keeps_its_values() {
    let lazy = step_beside(1, |model| model.val().inner().reshape([15]));
    assert_eq!(values(lazy), wave(15, 0));
    let computed = step_beside(1, |model| {
        let view = model.val().inner().reshape([15]);
        GPU.device().sync().unwrap();
        view
    });
    assert_eq!(values(computed), wave(15, 0));
}

#[test]
fn data_that_burn_reads_lazily_keeps_its_values() {
    let data = step_beside(1, |model| model.val().into_data());
    assert_eq!(data.iter::<f32>().collect::<Vec<_>>(), wave(15, 0));
}

#[test]
fn a_record_that_is_not_yet_written_keeps_its_values() {
    let mut model = Net::new(0);
    let record = model.clone().into_record();
    let mut optimizer = plain_sgd(&model);
    model.train_on(&mut optimizer, 0..1);
    assert_eq!(weights(&Net::new(9).load_record(record)), weights(&Net::new(0)));
}

#[test]
fn earlier_lazy_work_reads_the_old_weights() {
    let doubled = step_beside(0, |model| model.val().inner() * 2.0);
    assert_eq!(values(doubled), wave(15, 0).iter().map(|value| 2.0 * value).collect::<Vec<_>>());
}

#[test]
fn another_threads_lazy_work_reads_the_old_weights() {
    let turn = Arc::new(Barrier::new(2));
    let reader = step_beside(1, |model| {
        let (shared, its_turn) = (model.val().inner(), turn.clone());
        let reader = std::thread::spawn(move || {
            let doubled = shared * 2.0;
            its_turn.wait();
            its_turn.wait();
            values(doubled)
        });
        turn.wait();
        reader
    });
    turn.wait();
    assert_eq!(reader.join().unwrap(), wave(15, 0).iter().map(|value| 2.0 * value).collect::<Vec<_>>());
}

#[test]
fn tensors_from_another_thread_are_computed_before_the_step() {
    let make = || (Param::from_tensor((tensor(SHAPE, 0) * -1.0).autodiff()), tensor(SHAPE, 1) * -1.0);
    let mut optimizer = plain_sgd(&param(SHAPE, 0));
    let (mut model, gradient) = std::thread::spawn(make).join().unwrap();
    let grads = gradient_of(&model, gradient);
    optimizer.step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), minus(&wave(15, 1), &wave(15, 0)));
}

#[test]
fn two_gradients_may_be_the_same_bytes() {
    let mut model = [param(SHAPE, 0), param(SHAPE, 1)];
    let loss = ((model[0].val() + model[1].val()) * tensor(SHAPE, 2)).sum();
    let grads = GradientsParams::from_grads(loss.backward(), &model);
    let copies = plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), [0, 1].map(|seed| minus(&wave(15, seed), &wave(15, 2))).concat());
    assert_eq!(copies, Copies::default());
}

#[test]
fn a_gradient_may_be_another_parameters_weights() {
    let mut model = [param(SHAPE, 0), param(SHAPE, 1)];
    let mut grads = gradient_of(&model[0], model[1].val().inner());
    grads.register(model[1].id, model[0].val().inner());
    plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    let (first, second) = (wave(15, 0), wave(15, 1));
    assert_eq!(weights(&model), [minus(&first, &second), minus(&second, &first)].concat());
}

#[test]
fn parameters_made_from_one_tensor_part_ways() {
    let start = tensor(SHAPE, 0);
    let mut model = [start.clone(), start].map(|tensor| Param::from_tensor(tensor.autodiff()));
    let mut grads = gradient_of(&model[0], tensor(SHAPE, 1));
    grads.register(model[1].id, tensor(SHAPE, 2));
    plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), [1, 2].map(|seed| minus(&wave(15, 0), &wave(15, seed))).concat());
}

#[test]
fn tied_weights_stay_tied_and_get_both_gradients() {
    let tied = param(SHAPE, 0);
    let mut model = [tied.clone(), tied];
    let mut optimizer = plain_sgd(&model);
    for _ in 0..2 {
        let grads = GradientsParams::from_grads((model[0].val() + model[1].val()).sum().backward(), &model);
        assert_eq!(optimizer.step(1.0, &mut model, grads).unwrap().weights, 0);
    }
    assert_close(&weights(&model), &minus(&wave(15, 0), &[4.0; 15]).repeat(2), 1e-6);
}
