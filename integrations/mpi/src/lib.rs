//! Data-parallel training over MPI, with [`fusestep`]'s optimizer state sharded as in ZeRO stage 1.
//!
//! Every rank holds all the weights and computes a gradient from its own data. A step averages
//! the gradients into one shard a rank, steps that shard on the rank's CPU or GPU, and gathers the
//! new weights on every rank. Start the program with `mpirun`.
//!
//! ```no_run
//! use fusestep::{AdamW, GuardConfig};
//! use fusestep_mpi::{Model, Optimizer, Place};
//!
//! fusestep_mpi::run(|job| {
//!     let mut model = Model::new(job);
//!     let w = model.add("w", vec![0.0f32; 1000]);
//!     let guard = Some(GuardConfig::clip_norm(1.0));
//!     let mut adam = Optimizer::new(model, AdamW::default(), guard, Place::Cpu)?;
//!     for _ in 0..100 {
//!         let gradient: Vec<f32> = adam.weights(w)?.iter().map(|x| x - job.rank() as f32).collect();
//!         adam.step([w.gradient(&gradient)])?;
//!     }
//!     Ok(adam.save("run.safetensors")?)
//! });
//! ```

#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod adapter;
mod error;
mod exchange;
mod job;
mod model;
mod optimizer;
mod partition;
mod shard;

pub use error::{Error, Result};
pub use job::{Job, run};
pub use model::{Gradient, Model, Tensor};
pub use mpi;
pub use optimizer::{Optimizer, Step};
pub use shard::Place;
