use wgpu::{BindGroup, BindGroupLayout, BufferSlice, BufferUsages, CommandEncoder, ComputePipeline};

use super::{Buffers, Objective};
use crate::formats::noise::{scramble, seed_key};
use crate::gpu::{Access, Dispatch, begin_pass};
use crate::{Dtype, Error, Gpu, Result};

/// An [`Objective`] from one WGSL function, for an f32 vector that fits one binding.
///
/// ```wgsl
/// // Element i's share of the loss, and the whole loss's derivative by x[i].
/// fn objective(i: u32) -> Term { return Term(loss, gradient); }
/// ```
///
/// The function may use:
///
/// | Name | Is |
/// |---|---|
/// | `x: array<f32>` | The whole vector. |
/// | `step_number: u32` | The steps taken so far. |
/// | `random(draw: u32) -> u32` | Bits that depend only on the seed, the step and `draw`, and so are the same for every element. `random(k) % rows` is row k of a mini-batch. |
/// | `@group(1) @binding(n) var<storage, read> …` | Entry n of `data`, declared by you. |
pub struct WgslObjective {
    gpu: Gpu,
    pipeline: ComputePipeline,
    layout: BindGroupLayout,
    data: BindGroup,
    /// The elements that one workgroup evaluates.
    share: u64,
}

impl WgslObjective {
    /// Compiles `wgsl`, with `seed` for `random`. Each slice of `data` needs `STORAGE`.
    pub async fn seeded_async(gpu: &Gpu, wgsl: &str, data: &[BufferSlice<'_>], seed: u64) -> Result<Self> {
        let resources = &gpu.resources;
        let alignment = resources.limits.min_storage_buffer_offset_alignment.into();
        if let Some(index) = data.iter().position(|slice| {
            slice.size() == 0
                || !slice.offset().is_multiple_of(alignment)
                || !slice.buffer().usage().contains(BufferUsages::STORAGE)
        }) {
            return Err(Error::Setting(format!(
                "data buffer {index} must have `BufferUsages::STORAGE`, start on a multiple of {alignment} bytes, and not be empty"
            )));
        }
        // Mesa's software drivers silently end an invocation's loops after 65,535 turns in all, so
        // there each element gets an invocation, and the whole allowance, to itself.
        let (workgroup_size, units) = (resources.workgroup_size(256), if resources.software { 1 } else { 4 });
        let constants = format!(
            "const WORKGROUP = {workgroup_size}u;\nconst UNITS = {units}u;\nconst SEED_KEY = {}u;",
            seed_key(seed)
        );
        let own = wgsl.trim_start_matches('\u{feff}');
        let source = format!(
            "{own}\n{constants}\n{}",
            files!("scramble", "minimize/sum", "reduce", "minimize/objective")
        );
        let module = resources.checked_module("the objective", own, &source).await?;
        let objective = resources.caught(|| {
            let layout =
                resources.layout((0..).zip([Access::Read, Access::Read, Access::Write, Access::Write]));
            let data_layout = resources.layout((0..).zip(data.iter().map(|_| Access::Read)));
            Ok(Self {
                gpu: gpu.clone(),
                pipeline: resources.pipeline(&module, "main", &[&layout, &data_layout]),
                data: resources.bind_group(&data_layout, (0..).zip(data.iter().copied())),
                layout,
                share: (workgroup_size * units).into(),
            })
        });
        objective.map_err(|error| {
            let count = data.len();
            Error::Setting(format!("the objective must declare its {count} data buffers as `@group(1) @binding(n) var<storage, read>`, with n from 0. {error}"))
        })
    }

    blocking! {
        fn new = new_async(gpu: &Gpu, wgsl: &str, data: &[BufferSlice<'_>]) -> Self;
        fn seeded = seeded_async(gpu: &Gpu, wgsl: &str, data: &[BufferSlice<'_>], seed: u64) -> Self;
    }

    /// [`seeded_async`](Self::seeded_async) with the seed 0.
    pub async fn new_async(gpu: &Gpu, wgsl: &str, data: &[BufferSlice<'_>]) -> Result<Self> {
        Self::seeded_async(gpu, wgsl, data, 0).await
    }
}

impl Objective for WgslObjective {
    fn loss_terms(&self, len: u64) -> u32 {
        len.div_ceil(self.share) as u32
    }

    fn bind(&self, buffers: Buffers<'_>) -> Result<impl FnMut(&mut CommandEncoder)> {
        let resources = &self.gpu.resources;
        if buffers.x.dtype() != Dtype::F32 {
            return Err(Error::Setting(format!(
                "a `WgslObjective` takes f32, not {}; implement `Objective`",
                buffers.x.dtype()
            )));
        }
        let too_long = |error| {
            Error::Setting(format!(
                "the vector is too long for a `WgslObjective`: {error}, and implement `Objective`"
            ))
        };
        let (x, gradient) =
            (buffers.x.slice().map_err(too_long)?.buffer(), buffers.gradient.slice()?.buffer());
        let workgroups = self.loss_terms(buffers.x.len());
        let rows = workgroups.div_ceil(resources.limits.max_compute_workgroups_per_dimension);
        let bindings = [x, buffers.step, gradient, buffers.loss_terms].map(|buffer| buffer.slice(..));
        let bind_group = resources.bind_group(&self.layout, (0..).zip(bindings));
        let dispatch =
            Dispatch { pipeline: self.pipeline.clone(), bind_group, grid: (workgroups.div_ceil(rows), rows) };
        Ok(move |encoder: &mut CommandEncoder| {
            let mut pass = begin_pass(encoder);
            pass.set_bind_group(1, &self.data, &[]);
            dispatch.record(&mut pass);
        })
    }
}

/// What a [`WgslObjective`]'s `random(draw)` gives at `step`, so that a CPU objective can draw the
/// same mini-batches.
pub fn random(seed: u64, step: u64, draw: u32) -> u32 {
    scramble(
        scramble((step as u32).wrapping_add(seed_key(seed))).wrapping_add(draw.wrapping_mul(0x9e37_79b9)),
    )
}
