//! Creating wgpu objects so that failure is an [`Error`], never a panic or a call to the host's
//! error handler.

use std::task::{Context, Poll, Waker};

use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferSlice, BufferUsages, ComputePipeline, ErrorFilter};

use super::loss::check_alive;
use crate::{Error, Launch, Result};

/// Bindings near 2 and 4 GiB have failed silently on real drivers.
const LARGEST_WINDOW: u64 = 1 << 30;

/// No GPU has more memory. A request beyond it is refused before it can fill the device.
const LARGEST_DEVICE: u64 = 1 << 40;

/// The largest offset alignment that WebGPU allows. Tables and tiles are aligned to it.
pub(super) const ALIGNMENT: u64 = 256;

/// A software driver pays for each invocation's look-ups as for its data, so each takes more.
/// It runs 8 invocations to their end before the next, so only such a workgroup reads memory in order.
const SOFTWARE_LAUNCH: Launch = Launch { workgroup_size: 8, units: 64 };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A device with the facts about it that planning needs.
#[derive(Clone, Debug)]
pub(crate) struct Resources {
    pub device: wgpu::Device,
    pub limits: wgpu::Limits,
    /// The most bytes to put in one buffer or binding.
    pub window: u64,
    pub software: bool,
}

impl Resources {
    pub fn new(device: &wgpu::Device) -> Result<Self> {
        let mut limits = device.limits();
        let buffers = &mut limits.max_storage_buffers_per_shader_stage;
        *buffers = limits.max_buffers_and_acceleration_structures_per_shader_stage.min(*buffers);
        let window = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST_WINDOW)
            / ALIGNMENT
            * ALIGNMENT;
        let needs = [
            ("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage.into(), 7),
            ("max_storage_buffer_binding_size and max_buffer_size", window, 16 * 1024),
            (
                "max_compute_invocations_per_workgroup",
                limits.max_compute_invocations_per_workgroup.into(),
                64,
            ),
            ("max_compute_workgroup_size_x", limits.max_compute_workgroup_size_x.into(), 64),
            ("max_compute_workgroups_per_dimension", limits.max_compute_workgroups_per_dimension.into(), 1),
        ];
        if let Some((name, has, least)) = needs.into_iter().find(|(_, has, least)| has < least) {
            return Err(Error::Device(format!(
                "{name} must be at least {least}, but is {has}; request `Limits::default()` or more"
            )));
        }
        if u64::from(limits.min_storage_buffer_offset_alignment) > ALIGNMENT {
            return Err(Error::Device(format!(
                "min_storage_buffer_offset_alignment must be at most {ALIGNMENT}"
            )));
        }
        let software = device.adapter_info().device_type == wgpu::DeviceType::Cpu;
        #[cfg(test)]
        let software = software && !tests::AS_HARDWARE.get();
        Ok(Self { device: device.clone(), limits, window, software })
    }

    /// The largest power of two up to `wanted` that a workgroup may have.
    pub fn workgroup_size(&self, wanted: u32) -> u32 {
        1 << wanted
            .min(self.limits.max_compute_invocations_per_workgroup)
            .min(self.limits.max_compute_workgroup_size_x)
            .ilog2()
    }

    /// The launch shape for a kernel that a hardware GPU would run with `hardware`.
    pub fn launch(&self, hardware: Launch) -> Launch {
        let launch = if self.software { SOFTWARE_LAUNCH } else { hardware };
        Launch { workgroup_size: self.workgroup_size(launch.workgroup_size), ..launch }
    }

    /// Runs `create`, and gives its result with the error that it caused, if any.
    fn scoped<T, F: FnOnce() -> T>(
        &self,
        create: F,
    ) -> (T, impl Future<Output = Option<wgpu::Error>> + use<T, F>) {
        let [invalid, internal, memory] =
            [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
                .map(|filter| self.device.push_error_scope(filter));
        let value = create();
        let (memory, internal, invalid) = (memory.pop(), internal.pop(), invalid.pop());
        (value, async { memory.await.or(internal.await).or(invalid.await) })
    }

    /// Runs `create` without waiting. Native wgpu reports errors at once. The web reports them
    /// later, so a scope would only hide them from the console and the host's handler.
    pub fn caught<T>(&self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        if cfg!(target_family = "wasm") {
            return create();
        }
        let (value, error) = self.scoped(create);
        check_alive(&self.device)?;
        match now(error) {
            Poll::Ready(Some(error)) => Err(Error::device(error)),
            _ => value,
        }
    }

    /// Whether `bytes` are worth asking for. A software device's memory is the host's, which grants
    /// each buffer and fails only when they are touched.
    pub fn may_hold(&self, bytes: u64) -> bool {
        let on_the_host = self.software && cfg!(not(target_family = "wasm"));
        bytes <= LARGEST_DEVICE && (!on_the_host || crate::error::host_has_room(bytes))
    }

    /// A zeroed storage buffer, or `None` if memory has run out.
    pub async fn allocate(&self, label: &str, size: u64) -> Result<Option<Buffer>> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let (buffer, error) = self.scoped(|| self.buffer(label, size, usage));
        check_alive(&self.device)?;
        match error.await {
            None => Ok(Some(buffer)),
            Some(wgpu::Error::OutOfMemory { .. }) => Ok(None),
            Some(error) => Err(Error::device(error)),
        }
    }

    pub fn buffer(&self, label: &str, size: u64, usage: BufferUsages) -> Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some(label),
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    /// A small buffer with `contents`. Unlike `Queue::write_buffer`, this lets each of several
    /// recorded steps see numbers of its own.
    pub fn table(&self, label: &str, contents: &[u8], usage: BufferUsages) -> Result<Buffer> {
        let (size, usage) = (contents.len() as u64, usage | BufferUsages::STORAGE);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: Some(label),
            size,
            usage,
            mapped_at_creation: true,
        });
        buffer.get_mapped_range_mut(..).map_err(lost)?.copy_from_slice(contents);
        buffer.unmap();
        Ok(buffer)
    }

    /// Refuses a table that does not fit in one binding.
    pub fn check_fits(&self, what: &str, bytes: u64) -> Result<()> {
        if bytes <= self.window {
            return Ok(());
        }
        Err(Error::Device(format!(
            "{what} take {bytes} bytes, but a binding holds {}; use several optimizers",
            self.window
        )))
    }

    /// A layout of storage buffers, by binding number.
    pub fn layout(&self, bindings: impl IntoIterator<Item = (u32, Access)>) -> BindGroupLayout {
        let entry = |(binding, access)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: access == Access::Read },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = bindings.into_iter().map(entry).collect();
        self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: Some("fusestep"),
            entries: &entries,
        })
    }

    pub fn bind_group<'a>(
        &self,
        layout: &BindGroupLayout,
        bindings: impl IntoIterator<Item = (u32, BufferSlice<'a>)>,
    ) -> BindGroup {
        let entry = |(binding, slice): (u32, BufferSlice<'a>)| {
            let (buffer, offset, size) =
                (slice.buffer(), slice.offset(), wgpu::BufferSize::new(slice.size()));
            wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
            }
        };
        let entries: Vec<_> = bindings.into_iter().map(entry).collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("fusestep"),
            layout,
            entries: &entries,
        })
    }

    pub fn module(&self, label: &str, source: &str) -> wgpu::ShaderModule {
        self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: Some(label),
            source: wgpu::ShaderSource::Wgsl(source.into()),
        })
    }

    /// Compiles `source`, which starts with `own`, the WGSL that the caller wrote for `name`.
    pub async fn checked_module(&self, name: &str, own: &str, source: &str) -> Result<wgpu::ShaderModule> {
        let (module, error) = self.scoped(|| self.module(name, source));
        let Some(error) = error.await else { return Ok(module) };
        let info = module.get_compilation_info().await;
        let fault = info
            .messages
            .into_iter()
            .find(|message| message.message_type == wgpu::CompilationMessageType::Error);
        let line = fault.as_ref().and_then(|fault| fault.location).map(|location| location.line_number);
        let line = line.filter(|line| *line as usize <= own.lines().count());
        let mut message = fault.map_or_else(|| error.to_string(), |fault| fault.message).trim().to_owned();
        if line.is_none() {
            message += "\nThis line is fusestep's. Check your functions' names and signatures against the docs of `Rule` or `WgslObjective`, and rename anything that clashes.";
        }
        Err(Error::Shader { name: name.to_owned(), line, message })
    }

    pub fn pipeline(
        &self,
        module: &wgpu::ShaderModule,
        entry_point: &str,
        layouts: &[&BindGroupLayout],
    ) -> ComputePipeline {
        let layouts: Vec<_> = layouts.iter().copied().map(Some).collect();
        let descriptor = wgpu::PipelineLayoutDescriptor {
            label: Some("fusestep"),
            bind_group_layouts: &layouts,
            immediate_size: 0,
        };
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("fusestep"),
            layout: Some(&self.device.create_pipeline_layout(&descriptor)),
            module,
            entry_point: Some(entry_point),
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }
}

/// What `future` gives without a wait.
pub(super) fn now<T>(future: impl Future<Output = T>) -> Poll<T> {
    std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

pub(super) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!(
        "a buffer could not be mapped, so the device is lost, destroyed or out of memory ({cause})"
    ))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use crate::Gpu;
    use crate::conformance::{Place, step_cases};

    thread_local! {
        pub static AS_HARDWARE: Cell<bool> = const { Cell::new(false) };
    }

    #[test]
    fn hardware_is_never_asked_for_terabytes() {
        AS_HARDWARE.set(true);
        let resources = Gpu::new().unwrap().resources;
        assert_eq!([512 << 30, 2 << 40].map(|bytes| resources.may_hold(bytes)), [true, false]);
    }

    /// A software adapter would otherwise never run a hardware GPU's launch shapes or its many windows.
    #[test]
    fn the_kernels_for_hardware_follow_the_reference() {
        AS_HARDWARE.set(true);
        let adapter =
            Gpu::adapters().unwrap().into_iter().next().expect("no GPU adapter: run `scripts/test`");
        let max_storage_buffers_per_shader_stage = adapter.limits().max_storage_buffers_per_shader_stage;
        let gpu =
            Gpu::open(&adapter, wgpu::Limits { max_storage_buffers_per_shader_stage, ..Default::default() })
                .unwrap();
        assert!(!gpu.is_software());
        for case in step_cases() {
            pollster::block_on(case.run(Place::Gpu(&gpu))).unwrap();
        }
    }
}
