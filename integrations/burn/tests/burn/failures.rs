//! A step that fails part-way leaves the model with its weights.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::backend::fusion::FusionHandle;
use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn::backend::{ExecutionError, Wgpu};
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Param;
use burn::prelude::*;
use burn_cubecl::fusion::FusionCubeRuntime;

use crate::support::*;

#[derive(Debug)]
struct Failing;

impl Operation<FusionCubeRuntime> for Failing {
    fn execute(
        &self,
        _: &mut HandleContainer<FusionHandle<FusionCubeRuntime>>,
    ) -> Result<(), ExecutionError> {
        panic!("this kernel fails")
    }
}

/// A tensor whose lazy operation fails once it runs.
fn doomed(len: usize) -> Tensor<1> {
    let like = tensor([len], 0).try_into_primitive::<Wgpu>().unwrap();
    let output = TensorIr::uninit(like.client.create_empty_handle(), like.shape.clone(), like.dtype);
    let description = OperationIr::Custom(CustomOpIr::new("failing", &[], &[output]));
    Tensor::from_primitive::<Wgpu>(like.client.register(StreamId::current(), description, Failing).remove(0))
}

#[test]
fn weights_that_burn_fails_to_compute_do_not_cost_the_others() {
    let mut model = Net::new(0);
    let (mut optimizer, mut grads) = (plain_sgd(&model), model.gradients(0));
    let bias = Param::from_tensor(doomed(3).autodiff());
    grads.register(bias.id, tensor([3], 0));
    let sound = model.output.bias.replace(bias);
    assert!(optimizer.step(RATE, &mut model, grads).is_err());
    model.output.bias = sound;
    assert_eq!(weights(&model), weights(&Net::new(0)));
}

#[test]
fn a_panic_in_a_step_does_not_cost_the_weights() {
    struct BrokenSchedule;
    impl From<BrokenSchedule> for ModuleLearningRate {
        fn from(_: BrokenSchedule) -> Self {
            panic!("this schedule fails")
        }
    }
    let mut model = Net::new(0);
    let (mut optimizer, grads) = (plain_sgd(&model), model.gradients(0));
    assert!(catch_unwind(AssertUnwindSafe(|| optimizer.step(BrokenSchedule, &mut model, grads))).is_err());
    assert_eq!(weights(&model), weights(&Net::new(0)));
}
