//! Fused optimizer kernels for [wgpu] 30, with a fast CPU path and an f64 reference.
//!
//! One dispatch does a method's moments, bias correction and weight step, and moves each byte
//! once. There are three ways in, with the same [`rules`], options and [`Checkpoint`]s.
//!
//! # On your own device
//!
//! [`Optimizer`] records into your encoder, over ranges of your buffers.
//!
//! ```
//! use fusestep::{AdamW, Dtype, Optimizer, Params};
//! # let gpu = fusestep::Gpu::new()?;
//! # let (device, queue) = (gpu.device(), gpu.queue());
//! # let buffer = || gpu.zeros(1000, Dtype::F32).map(|v| v.slice().unwrap().buffer().clone());
//! # let (weights, grads) = (buffer()?, buffer()?);
//!
//! let mut params = Params::new();
//! let w = params.add("w", 1000, Dtype::F32);
//! let mut adam = Optimizer::new(device, AdamW { lr: 3e-4, ..Default::default() }, &params)?;
//! let tensors = adam.bind([(w, weights.slice(..), grads.slice(..))])?;
//!
//! let mut encoder = device.create_command_encoder(&Default::default());
//! // Your forward and backward passes go here.
//! adam.step(&mut encoder, &tensors)?;
//! queue.submit([encoder.finish()]);
//! # Ok::<(), fusestep::Error>(())
//! ```
//!
//! # Standalone
//!
//! [`Gpu`] opens the best adapter and manages [`Vector`]s of any length. [`Minimize`] runs a whole
//! loop on them, given the gradient.
//!
//! # On the CPU
//!
//! [`cpu::Optimizer`] steps slices, and [`reference::Optimizer`] does the same in f64.
//!
//! # A whole training step
//!
//! | To | Use |
//! |---|---|
//! | Give tensors their own hyperparameters | [`Config::group`] |
//! | Change the learning rate | [`Config::lr_factor`] and [`schedule`] |
//! | Clip, scale the loss, skip overflows | [`Guard`] |
//! | Sum micro-batches | [`Accumulator`] |
//! | Average the weights, and evaluate that | [`Config::average`] and [`Optimizer::swap_in_average`] |
//! | Save memory and time | [`Dtype::Bf16`] and [`StateFormat`] |
//! | See norms and counts without a stall | [`Optimizer::report`] and [`Optimizer::gradient_norms`] |
//! | Read or write state | [`State`] |
//! | Add a method | [`Rule`] |
//!
//! An element whose gradient is NaN or infinite, or would overflow when squared or applied, stays
//! as it was and is counted in the [`Report`]. Whatever allocates or reads back has an `_async`
//! form, which is the only one in a browser.

#![deny(missing_docs)]
#![forbid(unsafe_code)]

#[macro_use]
mod blocking;

pub mod checkpoint;
mod config;
pub mod conformance;
pub mod cpu;
mod error;
mod formats;
#[macro_use]
pub mod gpu;
mod guard;
mod lanes;
pub mod minimize;
mod params;
mod plan;
pub mod reference;
mod report;
pub mod rules;
pub mod schedule;
mod state;
mod step;
mod x86;

pub use checkpoint::Checkpoint;
pub use config::{Config, Footprint, Group, Launch};
pub use error::{Error, Result};
pub use formats::{Dtype, Element, StateFormat};
pub use gpu::{Accumulator, Binding, Gpu, Guard, Optimizer, Readback, Vector};
pub use guard::{GuardConfig, LossScale, Measurement};
pub use half::{bf16, f16};
pub use minimize::Minimize;
pub use params::{MAX_ELEMENTS, ParamId, Params};
pub use report::Report;
pub use rules::{AnyRule, Rule, builtin::*};
pub use state::State;
pub use wgpu;

/// Runs the manual's examples as doctests.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/checkpoints.md"),
    include_str!("../docs/embedding.md"),
    include_str!("../docs/formats.md"),
    include_str!("../docs/methods.md"),
    include_str!("../docs/minimize.md"),
    include_str!("../docs/training.md"),
)]
struct Manual;
