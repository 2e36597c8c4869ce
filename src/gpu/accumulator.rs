use wgpu::CommandEncoder;

use super::device::Resources;
use super::dispatch::{Dispatch, begin_pass};
use super::engine::Engine;
use super::loss::check_alive;
use super::segments::Segments;
use super::source::Pass;
use super::{Tensor, passes};
use crate::plan::Plan;
use crate::{Config, Dtype, ParamId, Params, Result, Sgd};

/// Sums the gradients of micro-batches, of any type, into f32 buffers of yours. A sum that has met a
/// NaN or an infinity stays not finite, so that a guard sees it.
///
/// ```
/// use fusestep::{Accumulator, Dtype, Params, bf16};
/// # let gpu = fusestep::Gpu::new()?;
/// # let (sum, gradient) = (gpu.zeros(2, Dtype::F32)?, gpu.vector(&[bf16::ONE; 2])?);
///
/// let mut params = Params::new();
/// let w = params.add("w", 2, Dtype::Bf16);
/// let sums = Accumulator::new(gpu.device(), &params)?.bind([(w, &sum, &gradient)])?;
/// gpu.submit(|encoder| {
///     sums.start(encoder)?;
///     sums.add(encoder)
/// })?;
/// assert_eq!(sum.to_vec::<f32>()?, [2.0; 2]);
/// # Ok::<(), fusestep::Error>(())
/// ```
pub struct Accumulator {
    /// That of a rule with no state, whose weights are the sums.
    engine: Engine,
}

/// The sums and gradients of a micro-batch, checked and ready to dispatch; from [`Accumulator::bind`].
pub struct Sums {
    device: wgpu::Device,
    starts: Vec<Dispatch>,
    adds: Vec<Dispatch>,
}

impl Accumulator {
    /// An accumulator for gradients of the types that `params` declares. Make the optimizer that takes
    /// the sums from [`Params::with_f32_gradients`].
    pub async fn new_async(device: &wgpu::Device, params: &Params) -> Result<Self> {
        let (config, mut params) = (Config::new(Sgd::default()), params.clone());
        params.list.iter_mut().for_each(|param| param.weights = Dtype::F32);
        Ok(Self {
            engine: Engine::new(Resources::new(device)?, Plan::new(&config, &params)?, &config).await?,
        })
    }

    blocking! {
        fn new = new_async(device: &wgpu::Device, params: &Params) -> Self;
    }

    /// Checks tensors, each an id, its f32 sums and its gradient, as
    /// [`Optimizer::bind`](crate::Optimizer::bind) does. A gradient of `None` counts as zeros.
    pub fn bind<'a>(
        &self,
        tensors: impl IntoIterator<Item = (ParamId, impl Into<Tensor<'a>>, impl Into<Tensor<'a>>)>,
    ) -> Result<Sums> {
        let (engine, first) = (&self.engine, Pass::Accumulate { adds: false });
        let segments = Segments::new(engine, "sums", tensors)?;
        let own = |class, chunk, number| engine.buffer(class, chunk, number);
        let present = passes::bind(engine, first, &segments.buffers, segments.stepped(), own)?;
        let absent = passes::bind(engine, Pass::Zero, &segments.buffers, segments.frozen(), own)?;
        let starts = present.iter().chain(&absent).map(|bound| bound.compile(engine, bound.variant.pass));
        let adds = present.iter().map(|bound| bound.compile(engine, Pass::Accumulate { adds: true }));
        Ok(Sums {
            device: engine.resources.device.clone(),
            starts: starts.collect::<Result<_>>()?,
            adds: adds.collect::<Result<_>>()?,
        })
    }
}

impl Sums {
    /// Records that the sums become the gradients: for the first micro-batch of a step.
    pub fn start(&self, encoder: &mut CommandEncoder) -> Result<()> {
        self.record(encoder, &self.starts)
    }

    /// Records that the gradients are added to the sums.
    pub fn add(&self, encoder: &mut CommandEncoder) -> Result<()> {
        self.record(encoder, &self.adds)
    }

    fn record(&self, encoder: &mut CommandEncoder, dispatches: &[Dispatch]) -> Result<()> {
        check_alive(&self.device)?;
        let mut pass = begin_pass(encoder);
        dispatches.iter().for_each(|dispatch| dispatch.record(&mut pass));
        Ok(())
    }
}
