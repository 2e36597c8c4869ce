//! Moves tensors out of Burn's lazy fusion layer and back in.
//!
//! That layer runs on a thread of its own. One custom operation carries all of a model's tensors
//! across, where `resolve_tensor_float` would wait for the thread once for each.

use std::sync::{Arc, Mutex, PoisonError};

use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{Client, FusionHandle, FusionTensor};
use burn::backend::{ExecutionError, TensorMetadata, Wgpu};
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;

use crate::{Result, device_error};

/// A tensor that may not have been computed yet.
pub(crate) type Lazy = FusionTensor<FusionCubeRuntime>;

type Handles = HandleContainer<FusionHandle<FusionCubeRuntime>>;

pub(crate) fn lazy<const D: usize>(tensor: Tensor<D>) -> Result<Lazy> {
    tensor.inner().try_into_primitive::<Wgpu>().map_err(|cause| device_error(format!("{cause:?}")))
}

/// The fusion layer of one device.
pub(crate) struct Fusion(Client<FusionCubeRuntime>);

impl Fusion {
    pub fn of(tensor: &Lazy) -> Self {
        Self(tensor.client.clone())
    }

    /// Launches all of this thread's lazy work and returns `tensors`. The fusion layer keeps a
    /// handle only on those that something else still refers to.
    pub fn take(&self, tensors: Vec<Lazy>) -> Result<Vec<CubeTensor>> {
        let inputs: Vec<_> = tensors.into_iter().map(Lazy::into_ir).collect();
        let (count, taken) = (inputs.len(), Parcel::default());
        let description = OperationIr::Custom(CustomOpIr::new("fusestep_take", &inputs, &[]));
        self.0.register(StreamId::current(), description, Take { inputs, taken: taken.clone() });
        self.0.try_sync(|| ()).map_err(|cause| device_error(format!("{cause:?}")))?;
        let taken = taken.swap(Vec::new());
        if taken.len() != count {
            return Err(device_error(
                "Burn failed to compute a tensor of this step; reading it gives the cause",
            ));
        }
        Ok(taken)
    }

    pub fn give(&self, tensors: Vec<CubeTensor>) -> Vec<Lazy> {
        let describe = |tensor: &CubeTensor| {
            TensorIr::uninit(self.0.create_empty_handle(), tensor.shape(), tensor.dtype)
        };
        let outputs: Vec<_> = tensors.iter().map(describe).collect();
        let description = OperationIr::Custom(CustomOpIr::new("fusestep_give", &[], &outputs));
        let given = Parcel(Arc::new(Mutex::new(tensors)));
        self.0.register(StreamId::current(), description, Give { outputs, given })
    }
}

/// Tensors on their way between the threads. They are moved, since a clone would look like an alias.
#[derive(Clone, Debug, Default)]
struct Parcel(Arc<Mutex<Vec<CubeTensor>>>);

impl Parcel {
    fn swap(&self, tensors: Vec<CubeTensor>) -> Vec<CubeTensor> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), tensors)
    }
}

#[derive(Debug)]
struct Take {
    inputs: Vec<TensorIr>,
    taken: Parcel,
}

impl Operation<FusionCubeRuntime> for Take {
    fn execute(&self, handles: &mut Handles) -> Result<(), ExecutionError> {
        self.taken
            .swap(self.inputs.iter().map(|input| handles.get_float_tensor::<CubeBackend>(input)).collect());
        Ok(())
    }
}

#[derive(Debug)]
struct Give {
    outputs: Vec<TensorIr>,
    given: Parcel,
}

impl Operation<FusionCubeRuntime> for Give {
    fn execute(&self, handles: &mut Handles) -> Result<(), ExecutionError> {
        for (output, tensor) in self.outputs.iter().zip(self.given.swap(Vec::new())) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor);
        }
        Ok(())
    }
}
