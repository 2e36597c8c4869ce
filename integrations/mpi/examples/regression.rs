//! Fits a linear model to data that each rank draws for itself. `docs/mpi.md` has the command.

use std::iter::zip;
use std::path::PathBuf;

use clap::Parser;
use fusestep::{AdamW, Config, GuardConfig};
use fusestep_mpi::{Model, Optimizer, Place};

const FEATURES: usize = 100;
const BATCH: usize = 64;

/// Fits a linear model on all ranks. Start it with mpirun.
#[derive(Parser)]
struct Options {
    /// Steps to take in this run.
    #[arg(long, default_value_t = 200)]
    steps: u64,
    /// Step on each rank's GPU.
    #[arg(long)]
    gpu: bool,
    /// Resume from this file if it exists, and save to it at the end.
    #[arg(long)]
    checkpoint: Option<PathBuf>,
}

fn main() {
    let options = Options::parse();
    fusestep_mpi::run(|job| {
        let mut model = Model::new(job);
        let slopes = model.add("slopes", vec![0.0f32; FEATURES]);
        let bias = model.add("bias", vec![0.0f32]);
        let rule = AdamW { lr: 0.03, weight_decay: 1e-4, ..Default::default() };
        let config = Config::new(rule).group(AdamW { weight_decay: 0.0, ..rule }, [bias.id()]);
        let place = if options.gpu { job.gpu()?.into() } else { Place::Cpu };
        let mut adam = Optimizer::new(model, config, Some(GuardConfig::clip_norm(1.0)), place)?;
        if let Some(path) = options.checkpoint.as_ref().filter(|path| path.exists()) {
            adam.load(path)?;
        }

        let done = adam.next_step()?;
        for step in done + 1..=done + options.steps {
            let seed = step * job.ranks() as u64 + job.rank() as u64;
            let (loss, slopes_gradient, bias_gradient) =
                batch(seed, adam.weights(slopes)?, adam.weights(bias)?[0]);
            adam.step([slopes.gradient(&slopes_gradient), bias.gradient(&[bias_gradient])])?;
            if job.rank() == 0 && (step == done + 1 || step.is_multiple_of(50)) {
                println!("step {step:4}: loss {loss:.2e} on rank 0 of {}", job.ranks());
            }
        }
        if let Some(path) = &options.checkpoint {
            adam.save(path)?;
        }
        Ok(())
    });
}

/// The mean squared error on one batch of y = Σ sin(i)·xᵢ + 0.5, and its gradients.
fn batch(seed: u64, slopes: &[f32], bias: f32) -> (f32, Vec<f32>, f32) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut loss, mut slopes_gradient, mut bias_gradient) = (0.0, vec![0.0; FEATURES], 0.0);
    for _ in 0..BATCH {
        let x: [f32; FEATURES] = std::array::from_fn(|_| 2.0 * random.f32() - 1.0);
        let error = (0..FEATURES).map(|i| (slopes[i] - (i as f32).sin()) * x[i]).sum::<f32>() + bias - 0.5;
        let derivative = 2.0 * error / BATCH as f32;
        loss += error * error / BATCH as f32;
        zip(&mut slopes_gradient, x).for_each(|(gradient, x)| *gradient += derivative * x);
        bias_gradient += derivative;
    }
    (loss, slopes_gradient, bias_gradient)
}
