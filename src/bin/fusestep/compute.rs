//! The command's own kernels, which run an invocation for each item of a buffer.

use fusestep::wgpu::{self, BindGroup, Buffer, ComputePass, ComputePipeline, Device};

/// As in the kernels' WGSL.
const WORKGROUP: u64 = 256;

/// The workgroups in a row of the grid, well within every device's limit.
const ROW: u32 = 1 << 15;

pub struct Kernel {
    device: Device,
    pipeline: ComputePipeline,
}

impl Kernel {
    pub fn new(device: &Device, wgsl: &str) -> Self {
        let source = wgpu::ShaderSource::Wgsl(wgsl.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        Self { device: device.clone(), pipeline }
    }

    pub fn bind(&self, buffers: &[&Buffer]) -> BindGroup {
        let entries: Vec<_> = (0..)
            .zip(buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
            .collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipeline.get_bind_group_layout(0),
            entries: &entries,
        })
    }

    pub fn dispatch(&self, pass: &mut ComputePass<'_>, group: &BindGroup, invocations: u64) {
        let workgroups = invocations.div_ceil(WORKGROUP) as u32;
        let rows = workgroups.div_ceil(ROW).max(1);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(workgroups.div_ceil(rows), rows, 1);
    }
}
