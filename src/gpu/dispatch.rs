//! What a step records.

use wgpu::{BindGroup, Buffer, BufferUsages, ComputePipeline};

use super::device::Resources;
use crate::Result;

/// What a pass dispatches once.
pub(crate) struct Dispatch {
    pub pipeline: ComputePipeline,
    pub bind_group: BindGroup,
    pub grid: (u32, u32),
}

impl Dispatch {
    pub fn record(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(self.grid.0, self.grid.1, 1);
    }
}

pub(crate) fn begin_pass(encoder: &mut wgpu::CommandEncoder) -> wgpu::ComputePass<'_> {
    encoder
        .begin_compute_pass(&wgpu::ComputePassDescriptor { label: Some("fusestep"), timestamp_writes: None })
}

/// A bind group that is made anew only when the numbers in it change.
#[derive(Default)]
pub(super) struct Cached(Option<(Vec<u8>, BindGroup)>);

impl Cached {
    pub fn get(
        &mut self,
        resources: &Resources,
        numbers: &[u8],
        bind: impl FnOnce(&Buffer) -> BindGroup,
    ) -> Result<BindGroup> {
        if let Some((_, group)) = self.0.as_ref().filter(|(known, _)| known == numbers) {
            return Ok(group.clone());
        }
        let group = resources
            .caught(|| Ok(bind(&resources.table("fusestep numbers", numbers, BufferUsages::empty())?)))?;
        self.0 = Some((numbers.to_vec(), group.clone()));
        Ok(group)
    }
}
