//! The GPU place. Its main types are at the crate's root.

mod arena;
mod batch;
mod binding;
mod device;
mod dispatch;
mod engine;
mod fill;
mod guard;
mod kernels;
mod layouts;
mod loss;
mod optimizer;
mod place;
mod readback;
mod segments;
#[macro_use]
mod source;
mod staging;
mod standalone;
mod tensor;
mod transfer;
mod vector;

pub use binding::Binding;
pub(crate) use device::Access;
pub(crate) use dispatch::{Dispatch, begin_pass};
pub(crate) use fill::fill;
pub use guard::{Guard, Part};
pub use optimizer::Optimizer;
pub use readback::Readback;
pub use source::{Shader, shaders};
pub use standalone::{Gpu, VectorOptimizer};
pub use tensor::Tensor;
pub(crate) use transfer::Transfer;
pub use vector::{Piece, Vector};
