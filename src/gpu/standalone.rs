//! The crate opens the device and owns the buffers.
use std::sync::{Mutex, PoisonError};

use wgpu::{Adapter, BufferSlice, BufferUsages, CommandEncoder, Device, Instance, Queue};

use super::device::Resources;
use super::{Binding, Optimizer, Readback, Transfer, Vector, loss};
use crate::{Config, Dtype, Element, Error, ParamId, Params, Report, Result, Rule, State};

/// A device and its queue. Clones share them.
///
/// ```
/// use fusestep::{Adam, Gpu};
///
/// let gpu = Gpu::new()?;
/// let (x, g) = (gpu.vector(&[1.0f32; 1000])?, gpu.vector(&[2.0f32; 1000])?);
/// let mut adam = gpu.optimizer(Adam { lr: 0.1, ..Default::default() }, &x, &g)?;
/// adam.step()?;
/// assert!((x.to_vec::<f32>()?[0] - 0.9).abs() < 1e-6);
/// # Ok::<(), fusestep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) resources: Resources,
    queue: Queue,
}

/// The percentage of the system's budget for a GPU's memory at which an allocation is refused.
/// With none, Windows and integrated GPUs grant it and page. Metal takes no such setting.
const MEMORY_BUDGET: u8 = 95;

fn instance_descriptor() -> wgpu::InstanceDescriptor {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    descriptor.memory_budget_thresholds.for_resource_creation = Some(MEMORY_BUDGET);
    descriptor
}

fn instance() -> Result<Instance> {
    if Instance::enabled_backend_features().is_empty() {
        return Err(Error::Setting(
            "wgpu was built with no back end; turn on fusestep's feature `backends`".into(),
        ));
    }
    let new = || Instance::new(instance_descriptor());
    // wgpu can tell one device's buffers from another's only within one instance. Across two, it
    // takes a foreign buffer for whichever of its own has the same number.
    #[cfg(not(target_family = "wasm"))]
    let new = || {
        static SHARED: std::sync::OnceLock<Instance> = std::sync::OnceLock::new();
        SHARED.get_or_init(new).clone()
    };
    Ok(new())
}

/// All of GL's adapters share one context, and wgpu 30 panics if two threads make or drop them at once.
/// A search does both, and natively it is over by the time that it returns its future.
fn alone<T>(work: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    work()
}

impl Gpu {
    /// Opens the fastest adapter with all its limits. `WGPU_BACKEND` narrows the choice.
    pub async fn new_async() -> Result<Self> {
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let instance = instance()?;
        let adapter = alone(|| instance.request_adapter(&options))
            .await
            .map_err(|error| Error::NoAdapter(format!("was found ({error})")))?;
        Self::open_async(&adapter, adapter.limits()).await
    }

    /// Every adapter on this machine.
    pub async fn adapters_async() -> Result<Vec<Adapter>> {
        let instance = instance()?;
        let adapters = alone(|| instance.enumerate_adapters(wgpu::Backends::all())).await;
        // The latest stay alive here, so that the caller can drop them while another thread searches.
        #[cfg(not(target_family = "wasm"))]
        {
            static LATEST: Mutex<Vec<Adapter>> = Mutex::new(Vec::new());
            alone(|| LATEST.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&adapters));
        }
        Ok(adapters)
    }

    /// Opens `adapter` with `limits`, and with timestamp queries if it has them.
    pub async fn open_async(adapter: &Adapter, limits: wgpu::Limits) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("fusestep"),
            required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: limits,
            // Large buffers get allocations of their own either way; this keeps the rest small.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(Error::device)?;
        Self::from_device(&device, &queue)
    }

    /// Uses a device that is already open.
    pub fn from_device(device: &Device, queue: &Queue) -> Result<Self> {
        Ok(Self { resources: Resources::new(device)?, queue: queue.clone() })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.resources.device
    }

    /// The queue.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// Whether the adapter is a driver that runs on the CPU, whose times say little about a GPU's.
    pub fn is_software(&self) -> bool {
        self.resources.software
    }

    /// Allocates a vector of zeros.
    pub async fn zeros_async(&self, len: u64, dtype: Dtype) -> Result<Vector> {
        Vector::zeros(self, len, dtype).await
    }

    /// Allocates a vector and uploads `values`.
    pub async fn vector_async<T: Element>(&self, values: &[T]) -> Result<Vector> {
        let vector = self.zeros_async(values.len() as u64, T::DTYPE).await?;
        vector.upload_async(0, values).await?;
        Ok(vector)
    }

    /// Makes an optimizer for one vector of weights and its gradient.
    pub async fn optimizer_async<R: Rule>(
        &self,
        config: impl Into<Config<R>>,
        weights: &Vector,
        gradient: &Vector,
    ) -> Result<VectorOptimizer<R>> {
        let mut params = Params::new();
        let id = params.add_mixed("x", weights.len(), weights.dtype(), gradient.dtype());
        let optimizer = Optimizer::new_async(self.device(), config, &params).await?;
        let binding = optimizer.bind([(id, weights, gradient)])?;
        Ok(VectorOptimizer {
            gpu: self.clone(),
            optimizer,
            binding,
            id,
            weights: weights.clone(),
            submitted: Default::default(),
        })
    }

    blocking! {
        fn new = new_async() -> Self;
        fn adapters = adapters_async() -> Vec<Adapter>;
        fn open = open_async(adapter: &Adapter, limits: wgpu::Limits) -> Self;
    }

    blocking! {
        fn zeros = zeros_async(&self; len: u64, dtype: Dtype) -> Vector;
        fn vector = vector_async<T: Element>(&self; values: &[T]) -> Vector;
    }

    /// Blocking form of [`optimizer_async`](Self::optimizer_async).
    #[cfg(not(target_family = "wasm"))]
    pub fn optimizer<R: Rule>(
        &self,
        config: impl Into<Config<R>>,
        weights: &Vector,
        gradient: &Vector,
    ) -> Result<VectorOptimizer<R>> {
        pollster::block_on(self.optimizer_async(config, weights, gradient))
    }

    /// Submits what `record` puts in a new encoder, or nothing if it fails. It does not wait.
    pub fn submit<T>(&self, record: impl FnOnce(&mut CommandEncoder) -> Result<T>) -> Result<T> {
        Ok(self.submit_indexed(record)?.0)
    }

    /// Waits for everything submitted. A lost device is an error here, where `Device::poll` panics.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(&self) -> Result<()> {
        loss::poll(self.device(), wgpu::PollType::wait_indefinitely())
    }

    /// Records a copy of a small `slice`, whose buffer needs `COPY_SRC`, back to the host.
    pub fn read_back(
        &self,
        encoder: &mut CommandEncoder,
        slice: BufferSlice<'_>,
    ) -> Result<Readback<Vec<u8>>> {
        if !slice.buffer().usage().contains(BufferUsages::COPY_SRC)
            || !(slice.offset() | slice.size()).is_multiple_of(4)
            || slice.size() == 0
        {
            return Err(Error::Setting(
                "a read-back needs one or more whole 4-byte words of a buffer with `COPY_SRC`".into(),
            ));
        }
        Readback::record(&self.resources, encoder, slice, <[u8]>::to_vec)
    }

    pub(crate) fn transfer(&self) -> Transfer<'_> {
        Transfer::new(&self.resources, &self.queue)
    }

    fn submit_indexed<T>(
        &self,
        record: impl FnOnce(&mut CommandEncoder) -> Result<T>,
    ) -> Result<(T, wgpu::SubmissionIndex)> {
        self.resources.caught(|| {
            let mut encoder = self.device().create_command_encoder(&Default::default());
            let value = record(&mut encoder)?;
            Ok((value, self.queue.submit([encoder.finish()])))
        })
    }
}

/// The steps that may be queued before [`VectorOptimizer::step`] waits, which bounds their memory.
const QUEUED_STEPS: usize = 64;

/// An optimizer for one [`Vector`], named `x`, that submits its own steps; from [`Gpu::optimizer`].
pub struct VectorOptimizer<R> {
    gpu: Gpu,
    optimizer: Optimizer<R>,
    binding: Binding,
    id: ParamId,
    weights: Vector,
    submitted: std::collections::VecDeque<wgpu::SubmissionIndex>,
}

impl<R: Rule> VectorOptimizer<R> {
    /// Submits one step with the gradient as it then stands. It waits only if the GPU has fallen
    /// 64 steps behind.
    pub fn step(&mut self) -> Result<()> {
        let ((), index) = self.gpu.submit_indexed(|encoder| self.optimizer.step(encoder, &self.binding))?;
        self.submitted.push_back(index);
        if self.submitted.len() > QUEUED_STEPS {
            let oldest = wgpu::PollType::Wait { submission_index: self.submitted.pop_front(), timeout: None };
            if cfg!(not(target_family = "wasm")) {
                loss::poll(self.gpu.device(), oldest)?;
            }
        }
        Ok(())
    }

    /// The settings, whose numbers may change between steps.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        self.optimizer.config_mut()
    }

    /// Submits [`Optimizer::swap_in_average`].
    pub fn swap_in_average(&mut self) -> Result<()> {
        self.gpu.submit(|encoder| self.optimizer.swap_in_average(encoder, &self.binding))
    }

    /// Submits [`Optimizer::swap_out_average`].
    pub fn swap_out_average(&mut self) -> Result<()> {
        self.gpu.submit(|encoder| self.optimizer.swap_out_average(encoder, &self.binding))
    }

    /// The vector's id, for the methods of [`State`].
    pub fn id(&self) -> ParamId {
        self.id
    }

    /// Asks for the report as it stands after the steps so far.
    pub fn report(&self) -> Result<Readback<Report>> {
        self.gpu.submit(|encoder| self.optimizer.report(encoder))
    }

    /// Access to the state and the weights, to read, write or put in a
    /// [`Checkpoint`](crate::Checkpoint).
    pub fn state(&mut self) -> Result<State<'_>> {
        self.optimizer.state_with_weights(self.gpu.queue(), [(self.id, &self.weights)])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn threads_open_gpus_at_once() {
        let open = || super::Gpu::new().unwrap().vector(&[1.0f32]).unwrap().to_vec::<f32>().unwrap();
        for thread in [(); 8].map(|()| std::thread::spawn(open)) {
            assert_eq!(thread.join().unwrap(), [1.0]);
        }
    }

    /// Only hardware has a budget to pass, so this checks what wgpu is told.
    #[test]
    fn memory_over_the_budget_is_refused_and_does_not_lose_the_device() {
        let thresholds = super::instance_descriptor().memory_budget_thresholds;
        assert!(thresholds.for_resource_creation.is_some_and(|percent| percent < 100));
        assert_eq!(thresholds.for_device_loss, None);
    }
}
