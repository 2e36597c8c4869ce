use std::iter::zip;
use std::ops::Range;

use super::gpu_tensors::{GpuTensors, Packing};
use crate::cpu::{self, Gradient, Weights};
use crate::{
    Binding, Checkpoint, Config, Error, Gpu, Guard, GuardConfig, Measurement, Optimizer, ParamId, Params,
    Report, Result, Rule, State, reference,
};

/// Where a [`Rig`] runs.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    /// On this device.
    Gpu(&'a Gpu),
    /// On the fast CPU path.
    Cpu,
    /// In f64.
    Reference,
    /// In f64, for data that repeats after so many elements: it stores and steps only those.
    PeriodicReference(u64),
}

/// An optimizer, a guard and their tensors in any one place, so that one script can drive all three.
///
/// Its methods are async for the GPU's sake; `pollster::block_on` runs them natively.
pub struct Rig<R> {
    params: Params,
    present: Vec<ParamId>,
    backend: Backend<R>,
}

#[allow(clippy::large_enum_variant, reason = "a rig is made once and seldom moved")]
enum Backend<R> {
    Gpu(Box<OnGpu<R>>),
    Cpu { optimizer: cpu::Optimizer<R>, guard: Option<cpu::Guard>, tensors: Vec<[Vec<u32>; 2]> },
    Reference { optimizer: reference::Optimizer<R>, guard: Option<cpu::Guard>, tensors: Vec<[Vec<f64>; 2]> },
}

struct OnGpu<R> {
    gpu: Gpu,
    optimizer: Optimizer<R>,
    guard: Option<Guard>,
    tensors: GpuTensors,
    binding: Option<Binding>,
}

/// The first `len` bytes of a host tensor, which is kept in words for their alignment.
fn bytes(words: &mut [u32], len: u64) -> &mut [u8] {
    &mut bytemuck::cast_slice_mut(words)[..len as usize]
}

impl<R: Rule> Rig<R> {
    /// Allocates everything, with weights and gradients of 0. Only a GPU heeds `packing`.
    pub async fn new(
        place: Place<'_>,
        config: Config<R>,
        params: &Params,
        guard: Option<GuardConfig>,
        packing: Packing,
    ) -> Result<Self> {
        let footprint = config.footprint(params)?;
        let needed = footprint.state + footprint.tensors;
        let out_of_memory = || Error::OutOfMemory {
            needed,
            advice: "fewer parameters, 16-bit ones or compact state need less".into(),
        };
        let host_guard = guard.map(cpu::Guard::new).transpose()?;
        let backend = match place {
            Place::Gpu(gpu) if !gpu.resources.may_hold(needed) => return Err(out_of_memory()),
            Place::Gpu(gpu) => Backend::Gpu(Box::new(OnGpu {
                gpu: gpu.clone(),
                optimizer: Optimizer::new_async(gpu.device(), config, params).await?,
                guard: guard.map(|guard| Guard::new(gpu.device(), guard)).transpose()?,
                tensors: GpuTensors::new(gpu, params, packing).await?,
                binding: None,
            })),
            Place::Cpu if !crate::error::host_has_room(needed) => return Err(out_of_memory()),
            Place::Cpu => {
                let words = |len: u64, size: usize| vec![0; (len as usize * size).div_ceil(4)];
                let tensors = params
                    .list
                    .iter()
                    .map(|param| [param.weights, param.gradient].map(|dtype| words(param.len, dtype.size())));
                Backend::Cpu {
                    optimizer: cpu::Optimizer::new(config, params)?,
                    guard: host_guard,
                    tensors: tensors.collect(),
                }
            }
            Place::Reference | Place::PeriodicReference(_) => {
                let mut stored = params.clone();
                if let Place::PeriodicReference(period) = place {
                    stored.list.iter_mut().for_each(|param| param.len = param.len.min(period.max(1)));
                }
                let optimizer = reference::Optimizer::new(config, &stored)?;
                let tensors = stored.list.iter().map(|param| [(); 2].map(|()| vec![0.0; param.len as usize]));
                Backend::Reference { optimizer, guard: host_guard, tensors: tensors.collect() }
            }
        };
        Ok(Self { params: params.clone(), present: params.ids().collect(), backend })
    }

    /// The optimizer's settings.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        match &mut self.backend {
            Backend::Gpu(on) => on.optimizer.config_mut(),
            Backend::Cpu { optimizer, .. } => optimizer.config_mut(),
            Backend::Reference { optimizer, .. } => optimizer.config_mut(),
        }
    }

    /// Overwrites a tensor's weights with `pattern`, repeated and rounded to their type.
    pub async fn set_weights(&mut self, id: ParamId, pattern: &[f32]) -> Result<()> {
        self.fill(&[id], 0, pattern)
    }

    /// Overwrites a tensor's gradient with `pattern`, repeated and rounded to its type.
    pub async fn set_gradient(&mut self, id: ParamId, pattern: &[f32]) -> Result<()> {
        self.fill(&[id], 1, pattern)
    }

    /// Overwrites the weights, for role 0, or the gradients of tensors whose types are the same.
    pub(super) fn fill(&mut self, ids: &[ParamId], role: usize, pattern: &[f32]) -> Result<()> {
        let indices = ids.iter().map(|&id| self.params.index(id)).collect::<Result<Vec<_>>>()?;
        let params = &self.params.list;
        if pattern.is_empty() {
            return indices.iter().try_for_each(|&tensor| params[tensor].check_len("values", 0));
        }
        let dtype = [params[indices[0]].weights, params[indices[0]].gradient][role];
        let once = dtype.encode(pattern);
        let sized: Vec<_> =
            indices.iter().map(|&tensor| (tensor, params[tensor].len * dtype.size() as u64)).collect();
        match &mut self.backend {
            Backend::Gpu(on) => on.tensors.fill(&on.gpu, role, &sized, &once)?,
            Backend::Cpu { tensors, .. } => {
                // A short pattern is lengthened, so that copies are few.
                let block = once.repeat(4096usize.div_ceil(once.len()));
                for (tensor, len) in sized {
                    bytes(&mut tensors[tensor][role], len)
                        .chunks_mut(block.len())
                        .for_each(|part| part.copy_from_slice(&block[..part.len()]));
                }
            }
            Backend::Reference { tensors, .. } => {
                let rounded = dtype.decode(&once);
                for tensor in indices {
                    zip(&mut tensors[tensor][role], rounded.iter().cycle())
                        .for_each(|(stored, &value)| *stored = value.into());
                }
            }
        }
        Ok(())
    }

    /// Chooses the tensors that have a gradient from now on; at first all have. A GPU binds anew.
    pub fn set_present(&mut self, present: impl IntoIterator<Item = ParamId>) {
        self.present = present.into_iter().collect();
        if let Backend::Gpu(on) = &mut self.backend {
            on.binding = None;
        }
    }

    /// Takes a step. A GPU submits it, does not wait, and returns its number of dispatches.
    pub fn step(&mut self) -> Result<usize> {
        if let Backend::Gpu(on) = &self.backend {
            return on.gpu.clone().submit(|encoder| self.record(encoder));
        }
        let mut given = vec![None; self.params.list.len()];
        for &id in &self.present {
            given[self.params.index(id)?] = Some(id);
        }
        let params = zip(&self.params.list, given);
        let (part, guard, total) = match &mut self.backend {
            Backend::Gpu(_) => unreachable!("handled above"),
            Backend::Cpu { optimizer, guard, tensors } => {
                let mut slices = Vec::with_capacity(tensors.len());
                for ((param, id), [weights, gradient]) in zip(params, tensors) {
                    let weights = Weights::from_bytes(
                        param.weights,
                        bytes(weights, param.len * param.weights.size() as u64),
                    )?;
                    let gradient = Gradient::from_bytes(
                        param.gradient,
                        bytes(gradient, param.len * param.gradient.size() as u64),
                    )?;
                    slices.extend(id.map(|id| (id, weights, gradient)));
                }
                (optimizer.on(slices)?, guard, None)
            }
            Backend::Reference { optimizer, guard, tensors } => {
                let given: Vec<_> = zip(params, tensors)
                    .filter_map(|((param, id), [weights, gradient])| {
                        Some((id?, param.len, weights, &*gradient))
                    })
                    .collect();
                let total = given.iter().map(|(_, len, _, gradient)| measure_repeated(gradient, *len)).sum();
                let slices = given
                    .into_iter()
                    .map(|(id, _, weights, gradient)| (id, weights.as_mut_slice(), gradient.as_slice()));
                (optimizer.on(slices)?, guard, Some(total))
            }
        };
        match (guard, total) {
            (Some(guard), Some(total)) if guard.config().measures() => guard.step_measured(total, [part])?,
            (Some(guard), _) => guard.step([part])?,
            (None, _) => part.step_unguarded(),
        }
        Ok(0)
    }

    /// Records a GPU rig's step into `encoder`, and returns its number of dispatches.
    pub fn record(&mut self, encoder: &mut wgpu::CommandEncoder) -> Result<usize> {
        self.record_in_pass(&mut crate::gpu::begin_pass(encoder))
    }

    /// Like [`record`](Self::record), but into a pass of yours, such as one with timestamps.
    pub fn record_in_pass(&mut self, pass: &mut wgpu::ComputePass<'_>) -> Result<usize> {
        let Backend::Gpu(on) = &mut self.backend else {
            return Err(Error::Setting("only a rig on a GPU records".into()));
        };
        let OnGpu { optimizer, guard, tensors, binding, .. } = &mut **on;
        let binding = match binding {
            Some(binding) => binding,
            None => {
                let present = self.params.resolve(self.present.iter().map(|&id| (id, id)))?;
                binding.insert(
                    optimizer.bind(
                        present
                            .into_iter()
                            .map(|(tensor, id)| (id, tensors.get(tensor, 0), tensors.get(tensor, 1))),
                    )?,
                )
            }
        };
        match guard {
            Some(guard) => guard.step_in_pass(pass, [optimizer.on(binding)?]),
            None => optimizer.step_in_pass(pass, binding).map(|()| binding.dispatches()),
        }
    }

    /// The elements `range` of a tensor's weights, with their extra bits.
    pub async fn weights(&mut self, id: ParamId, range: Range<u64>) -> Result<Vec<f64>> {
        match &self.backend {
            Backend::Reference { tensors, .. } => Ok(repeated(&tensors[self.params.index(id)?][0], range)),
            _ => Ok(widened(self.open(&[id])?.0.weights_async(id, range).await?)),
        }
    }

    /// The elements `range` of a tensor's state value called `name`.
    pub async fn values(&mut self, id: ParamId, name: &str, range: Range<u64>) -> Result<Vec<f64>> {
        match &self.backend {
            Backend::Reference { optimizer, .. } => Ok(repeated(&optimizer.state(id, name)?, range)),
            _ => Ok(widened(self.open(&[])?.0.values_async(id, name, range).await?)),
        }
    }

    /// The elements `range` of a tensor's moving average.
    pub async fn average(&mut self, id: ParamId, range: Range<u64>) -> Result<Vec<f64>> {
        match &self.backend {
            Backend::Reference { optimizer, .. } => Ok(repeated(optimizer.average(id)?, range)),
            _ => Ok(widened(self.open(&[])?.0.average_async(id, range).await?)),
        }
    }

    /// The elements `range` of a tensor's weights as they lie in memory, without extra bits.
    pub async fn stored_weights(&mut self, id: ParamId, range: Range<u64>) -> Result<Vec<f32>> {
        self.stored(id, 0, range).await
    }

    /// The elements `range` of a tensor's gradient as they lie in memory.
    pub async fn stored_gradient(&mut self, id: ParamId, range: Range<u64>) -> Result<Vec<f32>> {
        self.stored(id, 1, range).await
    }

    async fn stored(&mut self, id: ParamId, role: usize, range: Range<u64>) -> Result<Vec<f32>> {
        let tensor = self.params.index(id)?;
        let param = &self.params.list[tensor];
        param.check_range(&range)?;
        let dtype = [param.weights, param.gradient][role];
        let (start, end) = (range.start * dtype.size() as u64, range.end * dtype.size() as u64);
        match &mut self.backend {
            Backend::Gpu(on) => {
                let mut stored = vec![0; (end - start) as usize];
                on.gpu.transfer().read_tensor(on.tensors.get(tensor, role), start, &mut stored).await?;
                Ok(dtype.decode(&stored))
            }
            Backend::Cpu { tensors, .. } => {
                Ok(dtype.decode(&bytes(&mut tensors[tensor][role], end)[start as usize..]))
            }
            Backend::Reference { tensors, .. } => {
                Ok(repeated(&tensors[tensor][role], range).into_iter().map(|value| value as f32).collect())
            }
        }
    }

    /// The optimizer's report. A GPU waits for it, and so for every step before it.
    pub async fn report(&mut self) -> Result<Report> {
        match &self.backend {
            Backend::Gpu(on) => on.gpu.submit(|encoder| on.optimizer.report(encoder))?.wait_async().await,
            Backend::Cpu { optimizer, .. } => Ok(optimizer.report()),
            Backend::Reference { optimizer, .. } => Ok(optimizer.report()),
        }
    }

    /// Checks that no byte between a GPU's tensors has been written.
    pub async fn check_gaps(&self) -> Result<()> {
        match &self.backend {
            Backend::Gpu(on) => on.tensors.check_gaps(&on.gpu).await,
            _ => Ok(()),
        }
    }

    /// The state, with all weights. The reference has none to give.
    pub fn state(&mut self) -> Result<State<'_>> {
        let ids: Vec<_> = self.params.ids().collect();
        Ok(self.open(&ids)?.0)
    }

    /// A checkpoint of the state, all weights and the guard. The reference has none to give.
    pub fn checkpoint(&mut self) -> Result<Checkpoint<'_>> {
        let ids: Vec<_> = self.params.ids().collect();
        let (state, guard) = self.open(&ids)?;
        Ok(guard.into_iter().fold(Checkpoint::new(state), Checkpoint::guard))
    }

    fn open(
        &mut self,
        weights: &[ParamId],
    ) -> Result<(State<'_>, Option<crate::checkpoint::GuardState<'_>>)> {
        let wanted = self.params.resolve(weights.iter().map(|&id| (id, id)))?;
        match &mut self.backend {
            Backend::Gpu(on) => {
                let OnGpu { gpu, optimizer, guard, tensors, .. } = &mut **on;
                let state = optimizer.state_with_weights(
                    gpu.queue(),
                    wanted.into_iter().map(|(tensor, id)| (id, tensors.get(tensor, 0))),
                )?;
                Ok((state, guard.as_mut().map(|guard| guard.state(gpu.queue()))))
            }
            Backend::Cpu { optimizer, guard, tensors } => {
                let (mut all, mut given) = (zip(&self.params.list, tensors).enumerate(), Vec::new());
                for (tensor, id) in wanted {
                    if let Some((_, (param, [weights, _]))) = all.find(|(index, _)| *index == tensor) {
                        given.push((
                            id,
                            Weights::from_bytes(
                                param.weights,
                                bytes(weights, param.len * param.weights.size() as u64),
                            )?,
                        ));
                    }
                }
                Ok((optimizer.state_with_weights(given)?, guard.as_mut().map(cpu::Guard::state)))
            }
            Backend::Reference { .. } => {
                Err(Error::Setting("the reference has no `State` and no checkpoint".into()))
            }
        }
    }
}

fn widened(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}

fn repeated(period: &[f64], range: Range<u64>) -> Vec<f64> {
    let skip = range.start % period.len().max(1) as u64;
    period
        .iter()
        .copied()
        .cycle()
        .skip(skip as usize)
        .take(range.end.saturating_sub(range.start) as usize)
        .collect()
}

/// Measures `period` repeated to `len` elements.
fn measure_repeated(period: &[f64], len: u64) -> Measurement {
    let element = |(index, g): (u64, &f64)| {
        let times = (len - index).div_ceil(period.len() as u64);
        Measurement {
            sum_of_squares: g * g * times as f64,
            non_finite: if g.is_finite() { 0 } else { times },
        }
    };
    zip(0.., period).map(element).sum()
}
