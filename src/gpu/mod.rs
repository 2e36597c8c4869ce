//! The GPU place. Its main types are at the crate's root.

mod accumulator;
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
mod marks;
mod names;
mod norm;
mod optimizer;
mod overlaps;
mod part;
mod passes;
mod place;
mod readback;
mod scale;
mod segments;
#[macro_use]
mod source;
mod staging;
mod standalone;
mod tables;
mod tensor;
mod transfer;
mod vector;

pub use accumulator::{Accumulator, Sums};
pub use binding::Binding;
pub(crate) use device::Access;
pub(crate) use dispatch::{Dispatch, begin_pass};
pub(crate) use fill::fill;
pub use guard::Guard;
pub use optimizer::Optimizer;
pub use part::Part;
pub use readback::Readback;
pub use source::{Shader, shaders};
pub use standalone::{Gpu, VectorOptimizer};
pub use tensor::Tensor;
pub(crate) use transfer::Transfer;
pub use vector::{Piece, Vector};
