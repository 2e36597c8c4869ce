//! Takes weights out of a module and puts them back.
//!
//! A cloned module shares its `Param`s without counting as a user of their tensors. Only once this
//! module has let go of a `Param` does the tensor's count show whether a clone still holds it.

use std::collections::HashMap;

use burn::backend::{DispatchTensor, Wgpu};
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};

use crate::fusion::Lazy;
use crate::parameters::Update;

/// How autodiff treats a parameter.
#[derive(Clone, Copy)]
pub(crate) struct Tracking {
    /// `None` without autodiff.
    checkpointing: Option<GradientCheckpointingStrategy>,
    require_grad: bool,
}

impl Tracking {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self {
            checkpointing: tensor.gradient_checkpointing_strategy(),
            require_grad: tensor.is_require_grad(),
        }
    }

    fn leaf(self, weights: Lazy) -> DispatchTensor {
        // The rank is erased again before anything reads it.
        let tensor = Tensor::<1>::from_primitive::<Wgpu>(weights);
        let Some(strategy) = self.checkpointing else { return tensor.into_dispatch() };
        let tracked = tensor.autodiff().with_gradient_checkpointing_strategy(strategy);
        tracked.set_require_grad(self.require_grad).into_dispatch()
    }
}

/// Leaves placeholders in `module`, until [`refill`].
pub(crate) fn vacate(module: &mut impl Module, updates: &[Update<'_>], device: &Device) {
    let placeholder = Tensor::<1>::empty([1], device).into_dispatch();
    replace(module, updates.iter().map(|update| (update.id, placeholder.clone())).collect());
}

/// Tied parameters get the same tensor, and so stay tied.
pub(crate) fn refill(module: &mut impl Module, updates: &[Update<'_>], weights: Vec<Lazy>) {
    let leaves =
        updates.iter().zip(weights).map(|(update, weights)| (update.id, update.tracking.leaf(weights)));
    replace(module, leaves.collect());
}

fn replace(module: &mut impl Module, tensors: HashMap<ParamId, DispatchTensor>) {
    *module = module.clone().map(&mut Replacer(tensors));
}

struct Replacer(HashMap<ParamId, DispatchTensor>);

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.0.get(&param.id) {
            Some(tensor) => param.map(|_| Tensor::from_dispatch(tensor.clone())),
            None => param,
        }
    }
}
