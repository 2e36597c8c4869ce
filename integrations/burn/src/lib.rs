//! Steps a whole [Burn](burn) module in place through [fusestep]'s kernels.
//!
//! ```
//! use burn::{module::ParamGroup, nn::LinearConfig, optim::GradientsParams, tensor::Tensor};
//! use fusestep_burn::fusestep::{AdamW, StateFormat};
//! use fusestep_burn::{Gpu, OptimizerConfig};
//!
//! let gpu = Gpu::new()?;
//! let device = gpu.device().autodiff();
//! let mut model = LinearConfig::new(4, 2).init(&device);
//! let mut optimizer = OptimizerConfig::new(AdamW::default())
//!     .group(ParamGroup::from_predicate("bias"), AdamW { weight_decay: 0.0, ..Default::default() })
//!     .clip_norm(1.0)
//!     .state(StateFormat::Compact)
//!     .init(&gpu, &model)?;
//!
//! let loss = model.forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
//! let grads = GradientsParams::from_grads(loss.backward(), &model);
//! optimizer.step(1e-3, &mut model, grads)?;
//! assert_eq!(optimizer.report()?.steps_taken, 1);
//! # Ok::<(), fusestep_burn::Error>(())
//! ```
//!
//! Under Burn's `Learner`, see [`optimize`].

#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod config;
mod copier;
mod fusion;
mod gpu;
mod learner;
mod learning_rate;
mod memory;
mod optimizer;
mod parameters;
mod stepper;
mod swap;
mod walk;

pub use config::OptimizerConfig;
pub use fusestep::{self, Error, Result};
pub use gpu::Gpu;
pub use learner::optimize;
pub use memory::Copies;
pub use optimizer::Optimizer;

fn tensor_error(path: &str, problem: impl Into<String>) -> Error {
    Error::Tensor { name: path.to_owned(), problem: problem.into() }
}

fn device_error(cause: impl std::fmt::Display) -> Error {
    Error::Device(cause.to_string())
}
