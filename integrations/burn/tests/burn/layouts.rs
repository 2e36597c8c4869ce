//! Strides, offsets in Burn's pool, and number types.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use fusestep_burn::Copies;

use crate::support::*;

#[test]
fn weights_and_gradients_pair_up_whatever_their_strides() {
    let matrix =
        |transposed, seed| if transposed { tensor([5, 3], seed).transpose() } else { tensor([3, 5], seed) };
    for (by_column, gradient_by_column) in [(false, true), (true, false), (true, true)] {
        let mut model = Param::from_tensor(matrix(by_column, 0).autodiff());
        let grads = gradient_of(&model, matrix(gradient_by_column, 1));
        let copies = plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
        assert_eq!(weights(&model), values(matrix(by_column, 0) - matrix(gradient_by_column, 1)));
        assert_eq!(copies, Copies { weights: by_column.into(), gradients: gradient_by_column.into() });
    }
}

#[test]
fn broadcast_weights_and_gradients_are_spread_out() {
    let mut model = Param::from_tensor(tensor([1, 5], 0).expand([3, 5]).autodiff());
    let grads = gradient_of(&model, tensor([3, 1], 1).expand([3, 5]));
    plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), values(tensor([1, 5], 0) - tensor([3, 1], 1)));
}

#[test]
fn a_slice_of_a_larger_tensor_steps_alone() {
    let whole = tensor([4, 64], 0);
    let mut model = Param::from_tensor(whole.clone().slice(s![1..3]).autodiff());
    let grads = gradient_of(&model, tensor([4, 64], 1).slice(s![2..4]));
    plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    assert_eq!(weights(&model), minus(&wave(256, 0)[64..192], &wave(256, 1)[128..]));
    assert_eq!(values(whole), wave(256, 0));
}

#[test]
fn neighbours_in_the_pool_keep_their_bytes() {
    let (mut model, bystanders): (Vec<_>, Vec<_>) =
        (1..40).map(|len| (param([len], len), tensor([len], 0))).unzip();
    let mut optimizer = plain_sgd(&model);
    let mut expected = weights(&model);
    for step in 0..3 {
        let mut grads = GradientsParams::new();
        model.iter().for_each(|param| grads.register(param.id, tensor(param.dims(), step)));
        optimizer.step(1.0, &mut model, grads).unwrap();
        expected = minus(&expected, &(1..40).flat_map(|len| wave(len, step)).collect::<Vec<_>>());
    }
    assert_eq!(weights(&model), expected);
    for (len, bystander) in (1..).zip(bystanders) {
        assert_eq!(values(bystander), wave(len, 0));
    }
}

#[test]
fn small_weights_leave_their_own_buffers_once() {
    let mut model = [0, 1].map(|seed| Param::<Tensor<1>>::from_data(wave(9, seed).as_slice(), &device()));
    let mut optimizer = plain_sgd(&model);
    let mut expected = weights(&model);
    for expected_copies in [2, 0] {
        let mut grads = GradientsParams::new();
        model.iter().for_each(|param| grads.register(param.id, tensor([9], 2)));
        assert_eq!(optimizer.step(1.0, &mut model, grads).unwrap().weights, expected_copies);
        expected = minus(&expected, &wave(9, 2).repeat(2));
    }
    assert_eq!(weights(&model), expected);
}

#[test]
fn a_clone_of_more_than_the_scratch_buffer_is_copied_whole() {
    let lengths = [1_200_001, 300_000, 300_001, 300_002, 300_003, 5];
    let mut model = lengths.map(|len| param([len], len));
    let (kept, mut grads) = (model.clone(), GradientsParams::new());
    model.iter().for_each(|param| grads.register(param.id, tensor(param.dims(), 1)));
    plain_sgd(&model).step(1.0, &mut model, grads).unwrap();
    let start = lengths.map(|len| wave(len, len)).concat();
    assert_close(&weights(&kept), &start, 0.0);
    assert_close(&weights(&model), &minus(&start, &lengths.map(|len| wave(len, 1)).concat()), 0.0);
}

#[test]
fn f16_weights_gather_steps_below_their_precision() {
    let ones = || Tensor::<1>::from_data(TensorData::from([1.0f32; 7]), (&GPU.device(), DType::F16));
    let mut model = Param::from_tensor(ones().autodiff());
    let mut optimizer = plain_sgd(&model);
    for _ in 0..100 {
        let grads = gradient_of(&model, ones());
        optimizer.step(1e-4, &mut model, grads).unwrap();
    }
    assert_eq!(model.dtype(), DType::F16);
    assert_close(&weights(&model), &[0.99; 7], 5e-4);
}
