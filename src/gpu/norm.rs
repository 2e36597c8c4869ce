//! A binding's pass that sums its squared gradients, and each tensor's norm from those sums.

use std::sync::OnceLock;

use wgpu::{BindGroup, Buffer, BufferUsages, CommandEncoder};

use super::batch::Segment;
use super::binding::kept;
use super::dispatch::{Dispatch, begin_pass};
use super::engine::Engine;
use super::layouts::{Partial, Share, TensorSum};
use super::segments::Segments;
use super::source::{self, HARDWARE_NORM, Pass};
use super::{Readback, passes};
use crate::{Measurement, Result};

pub(super) struct Norm {
    pub dispatches: Vec<Dispatch>,
    /// A sum for each workgroup, tensor after tensor.
    pub partials: BindGroup,
    shares: Vec<Share>,
    /// The dispatch over `shares`, and its results.
    by_tensor: OnceLock<(Dispatch, Buffer)>,
}

impl Norm {
    pub fn new(engine: &Engine, segments: &Segments) -> Result<Self> {
        let (mut shares, mut placed, mut count) = (Vec::new(), Vec::new(), 0);
        let mut rest = segments.stepped().peekable();
        for &(tensor, _) in segments.tensors.iter().filter(|(_, frozen)| !frozen) {
            let start = count;
            while let Some(segment) = rest.next_if(|segment| segment.tensor == tensor) {
                placed.push(Segment { own_at: count, ..segment });
                count += segment
                    .len
                    .div_ceil(engine.classes[segment.class].kernels.workgroup_elements(Pass::Norm));
            }
            shares.push(Share { tensor: tensor as u32, start, end: count });
        }
        // A binding cannot be empty, and a sum that nothing writes is 0.
        let (resources, bytes) = (&engine.resources, u64::from(count.max(1)) * size_of::<Partial>() as u64);
        resources.check_fits("the partial sums of the norm", bytes)?;
        resources.caught(|| {
            let partials = resources.buffer("fusestep partial sums", bytes, BufferUsages::STORAGE);
            let bound =
                passes::bind(engine, Pass::Norm, &segments.buffers, placed.into_iter(), |_, _, _| &partials)?;
            Ok(Self {
                dispatches: bound
                    .iter()
                    .map(|bound| bound.compile(engine, Pass::Norm))
                    .collect::<Result<_>>()?,
                partials: resources.bind_group(&engine.single_layout, [(0, partials.slice(..))]),
                shares,
                by_tensor: OnceLock::new(),
            })
        })
    }

    /// Records the norm of each of the optimizer's tensors, from the sums as they stand.
    pub fn by_tensor(
        &self,
        engine: &Engine,
        encoder: &mut CommandEncoder,
    ) -> Result<Readback<Vec<Option<f64>>>> {
        let resources = &engine.resources;
        let (dispatch, sums) = kept(&self.by_tensor, || resources.caught(|| self.bind_shares(engine)))?;
        if !self.shares.is_empty() {
            let mut pass = begin_pass(encoder);
            pass.set_bind_group(1, &self.partials, &[]);
            dispatch.record(&mut pass);
        }
        // The last entry is a spare one, since a buffer cannot be empty.
        Readback::record(resources, encoder, sums.slice(..), |bytes| {
            let norm = |TensorSum { sum, unscale }| {
                (unscale != 0.0).then(|| Measurement::from(sum).norm(unscale.into()))
            };
            let entries = bytes.chunks(size_of::<TensorSum>());
            entries.clone().take(entries.len() - 1).map(bytemuck::pod_read_unaligned).map(norm).collect()
        })
    }

    fn bind_shares(&self, engine: &Engine) -> Result<(Dispatch, Buffer)> {
        let resources = &engine.resources;
        let pipeline = engine.tensor_norms.get_or_init(|| {
            let source = source::tensor_norms(resources.launch(HARDWARE_NORM).workgroup_size);
            let module = resources.module("fusestep tensor norms", &source);
            resources.pipeline(&module, "main", &[&engine.prepare_layout, &engine.single_layout])
        });
        let shares = if self.shares.is_empty() { &[Share::default()] } else { &self.shares[..] };
        let table =
            resources.table("fusestep shares", bytemuck::cast_slice(shares), BufferUsages::empty())?;
        let bytes = ((engine.tensors.len() + 1) * size_of::<TensorSum>()) as u64;
        let sums =
            resources.buffer("fusestep tensor norms", bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let bindings = [&table, &engine.ledger, &sums].map(|buffer| buffer.slice(..));
        let bind_group = resources.bind_group(&engine.prepare_layout, (0..).zip(bindings));
        let width = (shares.len() as u32).min(resources.limits.max_compute_workgroups_per_dimension);
        Ok((Dispatch { pipeline: pipeline.clone(), bind_group, grid: (width, 1) }, sums))
    }
}
