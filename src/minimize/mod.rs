//! Minimizing an objective in one call, given its gradient.
//!
//! ```
//! use fusestep::minimize::{Stop, WgslObjective};
//! use fusestep::{Adam, Gpu, Minimize};
//!
//! let gpu = Gpu::new()?;
//! let x = gpu.vector(&[0.0f32; 1000])?;
//! let objective = WgslObjective::new(&gpu, "
//!     fn objective(i: u32) -> Term {
//!         let miss = x[i] - 3.0;
//!         return Term(miss * miss, 2.0 * miss);
//!     }", &[])?;
//! fusestep::minimize::check_gradient(&gpu, &x, &objective)?;
//!
//! let adam = Adam { lr: 0.1, ..Default::default() };
//! let outcome = Minimize::new(adam).gradient_norm(1e-2).run(&gpu, &x, &objective)?;
//! assert_eq!(outcome.stop, Stop::GradientNorm);
//! assert!((x.to_vec::<f32>()?[0] - 3.0).abs() < 1e-3);
//! # Ok::<(), fusestep::Error>(())
//! ```

mod cpu;
mod gpu;
mod gradient_check;
mod objective;
mod stopping;
mod wgsl;

use std::ops::{ControlFlow, Range};

#[cfg(not(target_family = "wasm"))]
pub use gradient_check::check_gradient;
pub use gradient_check::check_gradient_async;
pub use objective::{Buffers, Objective};
pub use wgsl::{WgslObjective, random};

use crate::error::in_range;
use crate::{Config, Element, Error, Gpu, Result, Rule, Vector};
use stopping::{Observation, Stopping};

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// It took all its [steps](Minimize::steps).
    StepLimit,
    /// The [gradient's norm](Minimize::gradient_norm) fell to the limit.
    GradientNorm,
    /// The loss [stopped improving](Minimize::patience).
    NoImprovement,
    /// The [callback](Minimize::callback) said so.
    Callback,
    /// The loss or the gradient is no longer finite, or has grown far beyond its start.
    /// Try a smaller learning rate, and check the gradient.
    Diverged,
}

/// A run so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// The steps taken.
    pub steps: u64,
    /// The loss at the start and after each step. Empty if the objective has no loss terms.
    pub losses: Vec<f64>,
    /// The L2 norm of the gradient at the current vector.
    pub gradient_norm: f64,
}

/// A finished run. The result itself is in the vector that was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "a run may have diverged"]
pub struct Outcome {
    /// Why it ended.
    pub stop: Stop,
    /// Its steps, losses and last gradient norm.
    pub progress: Progress,
}

type Callback<'a> = Box<dyn FnMut(&Progress) -> ControlFlow<()> + 'a>;

/// The settings of a run. The [module](self) has an example.
#[must_use]
pub struct Minimize<'a, R> {
    config: Config<R>,
    steps: u64,
    check_every: u32,
    gradient_norm: Option<f64>,
    patience: Option<(u64, f64)>,
    schedule: Box<dyn Fn(u64) -> f64 + 'a>,
    callback: Callback<'a>,
}

/// An objective and an optimizer in one place.
trait Problem {
    /// Takes `steps`, the first with the gradient that the last call left, and evaluates after
    /// each. With no steps, it evaluates the start.
    async fn advance(&mut self, steps: Range<u64>, lr_factor: &dyn Fn(u64) -> f64) -> Result<Observation>;
}

impl<'a, R: Rule> Minimize<'a, R> {
    /// A run of at most 1,000 steps with this rule or [`Config`].
    pub fn new(config: impl Into<Config<R>>) -> Self {
        let (schedule, callback) =
            (Box::new(crate::schedule::constant), Box::new(|_: &Progress| ControlFlow::Continue(())));
        Self {
            config: config.into(),
            steps: 1000,
            check_every: 50,
            gradient_norm: None,
            patience: None,
            schedule,
            callback,
        }
    }

    /// The most steps to take. No run takes more than 2³² − 2.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: steps.min((u32::MAX - 1).into()), ..self }
    }

    /// How often the other conditions are tested and the callback is called: every 50 steps unless
    /// set, from 1 to 4,096. The host waits for the GPU only then.
    pub fn check_every(self, steps: u32) -> Self {
        Self { check_every: steps, ..self }
    }

    /// Stops once the gradient's L2 norm is at most `limit`.
    pub fn gradient_norm(self, limit: f64) -> Self {
        Self { gradient_norm: Some(limit), ..self }
    }

    /// Stops once the mean loss between two checks has not, for `steps`, beaten the best such
    /// mean by the share `tolerance` of its size.
    pub fn patience(self, steps: u64, tolerance: f64) -> Self {
        Self { patience: Some((steps, tolerance)), ..self }
    }

    /// Multiplies the learning rate by a [function of the step](crate::schedule).
    pub fn schedule(self, factor: impl Fn(u64) -> f64 + 'a) -> Self {
        Self { schedule: Box::new(factor), ..self }
    }

    /// Is called at the start and at each check, and may stop the run.
    pub fn callback(self, callback: impl FnMut(&Progress) -> ControlFlow<()> + 'a) -> Self {
        Self { callback: Box::new(callback), ..self }
    }

    /// Minimizes `objective` on the GPU, from `x` and in `x`.
    pub async fn run_async(self, gpu: &Gpu, x: &Vector, objective: &impl Objective) -> Result<Outcome> {
        self.validate()?;
        if self.patience.is_some() && objective.loss_terms(x.len()) == 0 {
            return Err(Error::Setting(
                "`patience` needs a loss, but the objective has no loss terms".into(),
            ));
        }
        let workspace = objective::Workspace::new(gpu, x, objective).await?;
        let problem =
            gpu::GpuProblem::new(gpu, self.config.clone(), workspace.buffers(x), objective, self.check_every)
                .await?;
        self.drive(problem).await
    }

    /// Blocking form of [`run_async`](Self::run_async).
    #[cfg(not(target_family = "wasm"))]
    pub fn run(self, gpu: &Gpu, x: &Vector, objective: &impl Objective) -> Result<Outcome> {
        pollster::block_on(self.run_async(gpu, x, objective))
    }

    /// Minimizes on the CPU, from `x` and in `x`. `objective` gets the step's number and the
    /// vector, overwrites the gradient, which still holds the last one, and returns the loss.
    pub fn run_cpu<T: Element>(
        self,
        x: &mut [T],
        objective: impl FnMut(u64, &[T], &mut [T]) -> f64,
    ) -> Result<Outcome> {
        self.validate()?;
        let problem = cpu::CpuProblem::new(self.config.clone(), x, objective)?;
        // Nothing on the CPU is ever pending, so this does not block.
        pollster::block_on(self.drive(problem))
    }

    fn validate(&self) -> Result<()> {
        if !(1..=4096).contains(&self.check_every) {
            return Err(Error::Setting(format!(
                "`check_every` must be from 1 to 4096, but is {}",
                self.check_every
            )));
        }
        if self.config.average_decay.is_some() {
            return Err(Error::Setting(
                "`Minimize` returns no moving average; leave out `Config::average`".into(),
            ));
        }
        in_range("gradient_norm", self.gradient_norm.unwrap_or(0.0), 0.0..=f64::MAX)?;
        in_range("tolerance", self.patience.map_or(0.0, |(_, tolerance)| tolerance), 0.0..=1.0)
    }

    async fn drive(mut self, mut problem: impl Problem) -> Result<Outcome> {
        let mut stopping =
            Stopping::new(self.gradient_norm, self.patience, self.config.rule.declare().maximize);
        let lr_factor = |step| self.config.lr_factor * (self.schedule)(step);
        let mut progress = Progress::default();
        let mut next = 0;
        loop {
            let observation = problem.advance(progress.steps..next, &lr_factor).await?;
            (progress.steps, progress.gradient_norm) = (next, observation.gradient_norm());
            progress.losses.extend(&observation.losses);
            let called_off = (self.callback)(&progress).is_break().then_some(Stop::Callback);
            if let Some(stop) = stopping.check(next, &observation, next == self.steps).or(called_off) {
                return Ok(Outcome { stop, progress });
            }
            next = self.steps.min(next + u64::from(self.check_every));
        }
    }
}
