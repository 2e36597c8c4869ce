//! Runs one `Minimize` with a progress bar and a stopwatch, on the GPU or the CPU.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use fusestep::minimize::{Outcome, Stop};
use fusestep::{Gpu, Minimize, Rule};
use indicatif::{ProgressBar, ProgressStyle};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Device {
    Gpu,
    Cpu,
    Both,
}

impl Device {
    /// Opens the GPU if it is wanted, and says which it is.
    pub fn gpu(self) -> fusestep::Result<Option<Gpu>> {
        let gpu = (self != Self::Cpu).then(Gpu::new).transpose()?;
        if let Some(gpu) = &gpu {
            println!(
                "GPU: {}{}",
                gpu.device().adapter_info().name,
                if gpu.is_software() { ", a software adapter" } else { "" }
            );
        }
        Ok(gpu)
    }
}

/// Returns the losses and the time taken.
pub fn timed<R: Rule>(
    label: &str,
    rule: R,
    steps: u64,
    run: impl FnOnce(Minimize<'_, R>) -> fusestep::Result<Outcome>,
) -> anyhow::Result<(Vec<f64>, Duration)> {
    let bar = ProgressBar::new(steps)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?)
        .with_message(label.to_owned());
    let minimize = Minimize::new(rule).steps(steps).check_every((steps / 20).clamp(1, 100) as u32).callback(
        |progress| {
            bar.set_position(progress.steps);
            ControlFlow::Continue(())
        },
    );
    let started = Instant::now();
    let outcome = run(minimize.schedule(move |step| fusestep::schedule::cosine(step, steps, 0.0)))?;
    bar.finish_and_clear();
    anyhow::ensure!(outcome.stop != Stop::Diverged, "{label} diverged");
    Ok((outcome.progress.losses, started.elapsed()))
}
