use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::GradientsParams;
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
    /// Refused input leaves the model and the state as they were.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut M,
        grads: GradientsParams,
    ) -> Result<Copies> {
        let Gathered { updates, weights, gradients } = self.parameters.gather(model, grads)?;
        let Some(fusion) = weights.first().map(Fusion::of) else { return Ok(Copies::default()) };
        // Gradients go first, so that a backward pass that failed leaves the model whole.
        let gradients = fusion.take(gradients)?;

        swap::vacate(model, &updates, self.parameters.device());
        let mut weights = fusion.take(weights)?;
        let result = self.stepper.step(&lr.into(), &updates, &mut weights, gradients);
        swap::refill(model, &updates, fusion.give(weights));
        result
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

    /// What [`save`](Self::save) and [`load`](Self::load) act on, for other sinks and sources.
    pub fn checkpoint(&mut self) -> Checkpoint<'_> {
        self.stepper.checkpoint()
    }
}
