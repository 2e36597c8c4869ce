use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;
use fusestep::checkpoint::{Matching, Unmatched};
use fusestep::{Checkpoint, Report};

use crate::fusion::Fusion;
use crate::parameters::{Gathered, Parameters};
use crate::stepper::Stepper;
use crate::{Copies, Result, swap};

/// Steps all parameters of a module at once; from [`OptimizerConfig::init`](crate::OptimizerConfig::init).
pub struct Optimizer {
    parameters: Parameters,
    stepper: Box<dyn Stepper>,
}

impl Optimizer {
    pub(crate) fn new(parameters: Parameters, stepper: impl Stepper + 'static) -> Self {
        Self { parameters, stepper: Box::new(stepper) }
    }

    /// Updates each parameter of `model` that has a gradient, without waiting for the GPU.
    ///
    /// `lr` is a number, or what a `ModuleLrScheduler` gives. Clones and views of the weights keep
    /// their values: weights that have one are copied first, and the rest are written in place.
    /// A step that is refused or fails leaves the model and the state as they were.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut M,
        grads: GradientsParams,
    ) -> Result<Copies> {
        let Gathered { updates, weights, gradients } = self.parameters.gather(model, grads)?;
        let Some(fusion) = weights.first().map(Fusion::of) else { return Ok(Copies::default()) };
        // The weights are taken while the model still has them, so that any failure can put them back.
        let mut gradients = fusion.take(gradients.into_iter().chain(weights.iter().cloned()).collect())?;
        let mut taken = gradients.split_off(weights.len());

        swap::vacate(model, &updates, self.parameters.device());
        let result = catch_unwind(AssertUnwindSafe(|| {
            // This makes the fusion layer let go of those that nothing else refers to.
            drop(fusion.take(weights)?);
            self.stepper.step(&lr.into(), &updates, &mut taken, gradients)
        }));
        swap::refill(model, &updates, fusion.give(taken));
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// The number of the run's next step, from 0, counting those that were skipped: where a loop and
    /// its schedule go on after a load. It waits for the GPU.
    pub fn next_step(&mut self) -> Result<u64> {
        self.stepper.next_step()
    }

    /// Step counts, the last gradient norm and the non-finite gradients. It waits for the GPU.
    pub fn report(&self) -> Result<Report> {
        self.stepper.report()
    }

    /// Writes the state and settings, keyed by parameter path. The weights are Burn's to save.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.checkpoint().save(path)
    }

    /// Restores what an optimizer with the same paths, groups and rules [saved](Self::save).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.checkpoint().load(path)
    }

    /// Restores [what matches](Checkpoint::read_matching_async), by path, in the file of a model or an
    /// optimizer that has changed since.
    pub fn load_matching(&mut self, path: impl AsRef<Path>, matching: &Matching<'_>) -> Result<Unmatched> {
        self.checkpoint().load_matching(path, matching)
    }

    /// What [`save`](Self::save) and [`load`](Self::load) act on, for other sinks and sources.
    pub fn checkpoint(&mut self) -> Checkpoint<'_> {
        self.stepper.checkpoint()
    }
}
