//! The fast CPU place: the same rules, options and checkpoints over slices, on SIMD lanes chosen at
//! run time and on rayon's threads.
//!
//! ```
//! use fusestep::{AdamW, Dtype, Params, cpu};
//!
//! let mut params = Params::new();
//! let w = params.add("w", 3, Dtype::F32);
//! let mut adam = cpu::Optimizer::new(AdamW::default(), &params)?;
//!
//! let (mut weights, grads) = (vec![1.0f32; 3], vec![0.5f32; 3]);
//! adam.step([(w, weights.as_mut_slice().into(), grads.as_slice().into())])?;
//! assert!(weights[0] < 1.0);
//! # Ok::<(), fusestep::Error>(())
//! ```
//!
//! Results do not depend on the number of threads, which `RAYON_NUM_THREADS` or an enclosing
//! `rayon::ThreadPool::install` sets.

mod accumulate;
mod average;
mod guard;
mod kernel;
mod memory;
mod norm;
mod optimizer;
mod place;
mod task;
mod tensors;
mod threads;

pub use accumulate::accumulate;
pub(crate) use guard::Guarded;
pub use guard::{Guard, Part};
pub use optimizer::Optimizer;
pub use tensors::{Gradient, Weights};
