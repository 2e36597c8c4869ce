use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use fusestep::{
    Binding, Checkpoint, Config, Dtype, Gpu, Guard, GuardConfig, Measurement, Optimizer, ParamId, Params,
    Report, Result, Rule, State, Vector, bf16, f16,
};

use super::Shard;
use crate::model::Replica;

/// Keeps the shard's weights on the device, so a step uploads gradients and downloads weights.
pub(super) struct GpuShard<R> {
    gpu: Gpu,
    optimizer: Optimizer<R>,
    guard: Guard,
    tensors: HashMap<ParamId, Resident>,
    /// Of the tensors `bound`: those of the step that was last prepared.
    binding: Binding,
    bound: Vec<ParamId>,
}

struct Resident {
    weights: Vector,
    gradient: Vector,
}

impl<R: Rule> GpuShard<R> {
    pub fn new(
        gpu: Gpu,
        config: Config<R>,
        guard: GuardConfig,
        params: &Params,
        replicas: &mut [Replica],
    ) -> Result<Self> {
        let guard = Guard::new(gpu.device(), guard)?;
        let optimizer = Optimizer::new(gpu.device(), config, params)?;
        let mut tensors = HashMap::new();
        for replica in replicas {
            let zeros = || gpu.zeros(replica.shard.len() as u64, replica.dtype);
            let resident = Resident { weights: zeros()?, gradient: zeros()? };
            upload(&resident.weights, replica.shard_mut().0)?;
            tensors.insert(replica.id, resident);
        }
        let bound: Vec<_> = params.ids().collect();
        let binding = bind(&optimizer, &tensors, &bound)?;
        Ok(Self { gpu, optimizer, guard, tensors, binding, bound })
    }

    fn download_weights(&self, replica: &mut Replica) -> Result<()> {
        download(&self.tensors[&replica.id].weights, replica.shard_mut().0)
    }
}

impl<R: Rule> Shard<R> for GpuShard<R> {
    fn settings(&self) -> (&Config<R>, &GuardConfig) {
        (self.optimizer.config(), self.guard.config())
    }

    fn settings_mut(&mut self) -> (&mut Config<R>, &mut GuardConfig) {
        (self.optimizer.config_mut(), self.guard.config_mut())
    }

    fn loss_scale(&self) -> Result<f32> {
        let scale = self.gpu.submit(|encoder| self.gpu.read_back(encoder, self.guard.loss_scale()))?;
        Ok(bytemuck::pod_read_unaligned(&scale.wait()?))
    }

    fn report(&self) -> Result<Report> {
        self.gpu.submit(|encoder| self.optimizer.report(encoder))?.wait()
    }

    fn state(&mut self) -> State<'_> {
        self.optimizer.state(self.gpu.queue())
    }

    fn prepare(&mut self, replicas: &mut [&mut Replica]) -> Result<Option<Measurement>> {
        let ids: Vec<_> = replicas.iter().map(|replica| replica.id).collect();
        if ids != self.bound {
            self.binding = bind(&self.optimizer, &self.tensors, &ids)?;
            self.bound = ids;
        }
        let part = self.optimizer.on(&self.binding)?;
        for replica in replicas {
            upload(&self.tensors[&replica.id].gradient, replica.mean_gradient.bytes())?;
        }
        if !self.guard.config().measures() {
            return Ok(None);
        }
        self.gpu.submit(|encoder| self.guard.measure(encoder, [part]))?.wait().map(Some)
    }

    fn step(&mut self, replicas: &mut [&mut Replica], total: Option<Measurement>) -> Result<()> {
        let parts = [self.optimizer.on(&self.binding)?];
        self.gpu.submit(|encoder| match total {
            Some(total) => self.guard.step_measured(encoder, total, parts),
            None => self.guard.step(encoder, parts),
        })?;
        replicas.iter_mut().try_for_each(|replica| self.download_weights(replica))
    }

    fn checkpoint<'a>(&'a mut self, _: &'a mut [Replica], with_guard: bool) -> Result<Checkpoint<'a>> {
        let weights = self.tensors.iter().map(|(id, resident)| (*id, &resident.weights));
        let checkpoint = Checkpoint::new(self.optimizer.state_with_weights(self.gpu.queue(), weights)?);
        Ok(if with_guard { checkpoint.guard(self.guard.state(self.gpu.queue())) } else { checkpoint })
    }

    fn publish(&self, replicas: &mut [Replica]) -> Result<()> {
        replicas.iter_mut().try_for_each(|replica| self.download_weights(replica))
    }
}

fn bind<R: Rule>(
    optimizer: &Optimizer<R>,
    tensors: &HashMap<ParamId, Resident>,
    ids: &[ParamId],
) -> Result<Binding> {
    optimizer.bind(ids.iter().map(|id| (*id, &tensors[id].weights, &tensors[id].gradient)))
}

fn upload(vector: &Vector, bytes: &[u8]) -> Result<()> {
    match vector.dtype() {
        Dtype::F32 => vector.upload::<f32>(0, cast_slice(bytes)),
        Dtype::Bf16 => vector.upload::<bf16>(0, cast_slice(bytes)),
        Dtype::F16 => vector.upload::<f16>(0, cast_slice(bytes)),
    }
}

fn download(vector: &Vector, bytes: &mut [u8]) -> Result<()> {
    match vector.dtype() {
        Dtype::F32 => vector.download::<f32>(0, cast_slice_mut(bytes)),
        Dtype::Bf16 => vector.download::<bf16>(0, cast_slice_mut(bytes)),
        Dtype::F16 => vector.download::<f16>(0, cast_slice_mut(bytes)),
    }
}
