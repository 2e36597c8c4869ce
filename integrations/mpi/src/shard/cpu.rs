use fusestep::cpu::{Gradient, Guard, Optimizer, Part, Weights};
use fusestep::{Checkpoint, Config, GuardConfig, Measurement, Params, Report, Result, Rule, State};

use super::Shard;
use crate::model::Replica;

/// Steps the shard where it lies in the replicas.
pub(super) struct CpuShard<R> {
    optimizer: Optimizer<R>,
    guard: Guard,
}

impl<R: Rule> CpuShard<R> {
    pub fn new(config: Config<R>, guard: GuardConfig, params: &Params) -> Result<Self> {
        Ok(Self { guard: Guard::new(guard)?, optimizer: Optimizer::new(config, params)? })
    }
}

fn part<'a, R: Rule>(optimizer: &'a mut Optimizer<R>, replicas: &'a mut [&mut Replica]) -> Result<Part<'a>> {
    let tensors = replicas.iter_mut().map(|replica| {
        let (id, dtype) = (replica.id, replica.dtype);
        let (weights, gradient) = replica.shard_mut();
        Ok((id, Weights::from_bytes(dtype, weights)?, Gradient::from_bytes(dtype, gradient)?))
    });
    optimizer.on(tensors.collect::<Result<Vec<_>>>()?)
}

impl<R: Rule> Shard<R> for CpuShard<R> {
    fn settings(&self) -> (&Config<R>, &GuardConfig) {
        (self.optimizer.config(), self.guard.config())
    }

    fn settings_mut(&mut self) -> (&mut Config<R>, &mut GuardConfig) {
        (self.optimizer.config_mut(), self.guard.config_mut())
    }

    fn loss_scale(&self) -> Result<f32> {
        Ok(self.guard.loss_scale())
    }

    fn report(&self) -> Result<Report> {
        Ok(self.optimizer.report())
    }

    fn state(&mut self) -> State<'_> {
        self.optimizer.state()
    }

    fn prepare(&mut self, replicas: &mut [&mut Replica]) -> Result<Option<Measurement>> {
        let part = part(&mut self.optimizer, replicas)?;
        Ok(self.guard.config().measures().then(|| part.measure()))
    }

    fn step(&mut self, replicas: &mut [&mut Replica], total: Option<Measurement>) -> Result<()> {
        let parts = [part(&mut self.optimizer, replicas)?];
        match total {
            Some(total) => self.guard.step_measured(total, parts),
            None => self.guard.step(parts),
        }
    }

    fn checkpoint<'a>(&'a mut self, replicas: &'a mut [Replica], with_guard: bool) -> Result<Checkpoint<'a>> {
        let weights = replicas
            .iter_mut()
            .map(|replica| Ok((replica.id, Weights::from_bytes(replica.dtype, replica.shard_mut().0)?)));
        let state = self.optimizer.state_with_weights(weights.collect::<Result<Vec<_>>>()?)?;
        let checkpoint = Checkpoint::new(state);
        Ok(if with_guard { checkpoint.guard(self.guard.state()) } else { checkpoint })
    }

    fn publish(&self, _: &mut [Replica]) -> Result<()> {
        Ok(())
    }
}
