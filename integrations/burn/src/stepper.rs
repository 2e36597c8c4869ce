//! The half of an optimizer that knows buffers and not modules.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::wgpu::WgpuSetup;
use burn_cubecl::tensor::CubeTensor;
use fusestep::wgpu::{Device, Queue};
use fusestep::{Checkpoint, Config, Guard, GuardConfig, Params, Report, Rule};

use crate::copier::Copier;
use crate::memory::{self, Copies, Place};
use crate::parameters::Update;
use crate::{Result, learning_rate};

/// Hides the rule's type, which [`optimize`](crate::optimize) has no way to name.
pub(crate) trait Stepper: Send {
    /// Submits one step. On an error, `weights` and the settings stay as they were.
    fn step(
        &mut self,
        rates: &ModuleLearningRate,
        updates: &[Update<'_>],
        weights: &mut [CubeTensor],
        gradients: Vec<CubeTensor>,
    ) -> Result<Copies>;

    fn report(&self) -> Result<Report>;

    fn next_step(&mut self) -> Result<u64>;

    fn checkpoint(&mut self) -> Checkpoint<'_>;
}

pub(crate) struct RuleStepper<R> {
    device: Device,
    queue: Queue,
    optimizer: fusestep::Optimizer<R>,
    guard: Option<Guard>,
    copier: Copier,
}

impl<R: Rule> RuleStepper<R> {
    pub fn new(
        setup: &WgpuSetup,
        config: Config<R>,
        params: &Params,
        guard: Option<GuardConfig>,
    ) -> Result<Self> {
        let WgpuSetup { device, queue, .. } = setup.clone();
        let guard = guard.map(|guard| Guard::new(&device, guard)).transpose()?;
        let optimizer = fusestep::Optimizer::new(&device, config, params)?;
        Ok(Self { device, queue, optimizer, guard, copier: Copier::default() })
    }

    fn submit(&mut self, updates: &[Update<'_>], places: &[Place]) -> Result<()> {
        let tensors = updates.iter().map(|update| update.parameter.state).zip(places);
        let binding = self
            .optimizer
            .bind(tensors.map(|(id, place)| (id, place.weights.slice(), place.gradient.slice())))?;

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let shared =
            places.iter().filter_map(|place| Some((place.source.as_ref()?.slice(), place.weights.slice())));
        self.copier.record(&self.device, &mut encoder, shared);
        if let Some(guard) = &mut self.guard {
            guard.step(&mut encoder, [self.optimizer.on(&binding)?])?;
        } else {
            self.optimizer.step(&mut encoder, &binding)?;
        }
        self.queue.submit([encoder.finish()]);
        Ok(())
    }
}

impl<R: Rule> Stepper for RuleStepper<R> {
    fn step(
        &mut self,
        rates: &ModuleLearningRate,
        updates: &[Update<'_>],
        weights: &mut [CubeTensor],
        gradients: Vec<CubeTensor>,
    ) -> Result<Copies> {
        let config = learning_rate::apply(self.optimizer.config(), rates, updates)?;
        let (places, copies) = memory::pin(weights, gradients)?;
        let previous = std::mem::replace(self.optimizer.config_mut(), config);
        self.submit(updates, &places).inspect_err(|_| *self.optimizer.config_mut() = previous)?;

        // The pins can go: whatever Burn does with this memory now comes later in the same queue.
        for (weights, place) in weights.iter_mut().zip(places) {
            if let Some(replacement) = place.replacement {
                *weights = replacement;
            }
        }
        Ok(copies)
    }

    fn report(&self) -> Result<Report> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let report = self.optimizer.report(&mut encoder)?;
        self.queue.submit([encoder.finish()]);
        report.wait()
    }

    fn next_step(&mut self) -> Result<u64> {
        self.optimizer.state(&self.queue).next_step()
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        let checkpoint = Checkpoint::new(self.optimizer.state(&self.queue));
        match &mut self.guard {
            Some(guard) => checkpoint.guard(guard.state(&self.queue)),
            None => checkpoint,
        }
    }
}
