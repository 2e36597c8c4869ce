//! One rank's optimizer and guard, in either place. Nothing here talks to another rank.

mod cpu;
mod gpu;

use fusestep::{Checkpoint, Config, Gpu, GuardConfig, Measurement, Params, Report, Result, Rule, State};

use crate::model::Replica;

/// Where a rank keeps and steps its shard. Either all ranks use a GPU, or none.
#[derive(Clone, Debug)]
pub enum Place {
    /// In host memory, on rayon's threads.
    Cpu,
    /// On this device, such as that of [`Job::gpu`](crate::Job::gpu).
    Gpu(Box<Gpu>),
}

impl From<Gpu> for Place {
    fn from(gpu: Gpu) -> Self {
        Self::Gpu(Box::new(gpu))
    }
}

pub(crate) trait Shard<R> {
    fn settings(&self) -> (&Config<R>, &GuardConfig);
    fn settings_mut(&mut self) -> (&mut Config<R>, &mut GuardConfig);
    fn loss_scale(&self) -> Result<f32>;
    fn report(&self) -> Result<Report>;
    fn state(&mut self) -> State<'_>;

    /// Does all of a step that changes nothing: checks the settings, takes the mean gradients, and
    /// measures them if the guard needs that.
    fn prepare(&mut self, replicas: &mut [&mut Replica]) -> Result<Option<Measurement>>;
    /// Takes the step that was prepared, and leaves the shard's new weights in `replicas`.
    fn step(&mut self, replicas: &mut [&mut Replica], total: Option<Measurement>) -> Result<()>;

    fn checkpoint<'a>(&'a mut self, replicas: &'a mut [Replica], with_guard: bool) -> Result<Checkpoint<'a>>;
    /// Leaves the shard's weights in `replicas`, after a load.
    fn publish(&self, replicas: &mut [Replica]) -> Result<()>;
}

pub(crate) fn new<R: Rule>(
    place: Place,
    config: Config<R>,
    guard: GuardConfig,
    params: &Params,
    replicas: &mut [Replica],
) -> Result<Box<dyn Shard<R>>> {
    Ok(match place {
        Place::Cpu => Box::new(cpu::CpuShard::new(config, guard, params)?),
        Place::Gpu(gpu) => Box::new(gpu::GpuShard::new(*gpu, config, guard, params, replicas)?),
    })
}
