//! Devices, and a one-tensor optimizer that runs in any place.

use std::fmt::Debug;
use std::process::{Command, Output};
use std::sync::LazyLock;

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{Adam, Config, Dtype, Gpu, GuardConfig, ParamId, Params, Report, Rule, StateFormat, wgpu};
pub use pollster::block_on;

/// Opens a device with no features. With no adapter it panics, with the error that names the fix.
pub fn open(limits: wgpu::Limits) -> Gpu {
    static ADAPTER: LazyLock<wgpu::Adapter> = LazyLock::new(|| {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        block_on(instance.request_adapter(&options))
            .expect("no GPU adapter: run `scripts/test`, which installs Mesa's software Vulkan driver")
    });
    let (device, queue) = block_on(
        ADAPTER.request_device(&wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() }),
    )
    .unwrap();
    Gpu::from_device(&device, &queue).unwrap()
}

/// A device with WebGPU's default limits.
pub fn gpu() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| open(wgpu::Limits::default()));
    &GPU
}

/// A device whose limits split even small tensors: a binding holds 8,192 f32.
pub fn tiny() -> &'static Gpu {
    static GPU: LazyLock<Gpu> = LazyLock::new(|| {
        open(wgpu::Limits {
            max_storage_buffer_binding_size: 32 << 10,
            max_buffer_size: 96 << 10,
            max_compute_workgroups_per_dimension: 3,
            max_compute_invocations_per_workgroup: 64,
            ..wgpu::Limits::default()
        })
    });
    &GPU
}

/// The two places with formats, state and checkpoints.
pub fn fast_places() -> [Place<'static>; 2] {
    [Place::Gpu(gpu()), Place::Cpu]
}

pub fn places() -> [Place<'static>; 3] {
    [Place::Gpu(gpu()), Place::Cpu, Place::Reference]
}

/// Each type of weights with each format of state.
pub fn formats() -> impl Iterator<Item = (Dtype, StateFormat)> {
    [Dtype::F32, Dtype::Bf16, Dtype::F16]
        .into_iter()
        .flat_map(|dtype| StateFormat::ALL.map(|format| (dtype, format)))
}

/// Adam with a learning rate of 0.1, whose first step takes 1 to 0.9.
pub fn adam() -> Adam {
    Adam { lr: 0.1, ..Default::default() }
}

pub struct One<R> {
    pub rig: Rig<R>,
    pub id: ParamId,
    len: u64,
}

impl<R: Rule> One<R> {
    /// `len` f32 weights of 1.
    pub fn new(place: Place<'_>, config: impl Into<Config<R>>, len: u64) -> Self {
        Self::with(place, config, len, Dtype::F32, None)
    }

    pub fn with(
        place: Place<'_>,
        config: impl Into<Config<R>>,
        len: u64,
        dtype: Dtype,
        guard: Option<GuardConfig>,
    ) -> Self {
        let mut params = Params::new();
        let id = params.add("x", len, dtype);
        let mut one = Self {
            rig: block_on(Rig::new(place, config.into(), &params, guard, Packing::Separate)).unwrap(),
            id,
            len,
        };
        one.set(&[1.0]);
        one
    }

    /// Overwrites the weights, as a caller would, with `pattern` repeated.
    pub fn set(&mut self, pattern: &[f32]) -> &mut Self {
        block_on(self.rig.set_weights(self.id, pattern)).unwrap();
        self
    }

    pub fn step(&mut self, gradient: &[f32]) -> &mut Self {
        self.steps(1, gradient)
    }

    pub fn steps(&mut self, count: usize, gradient: &[f32]) -> &mut Self {
        block_on(self.rig.set_gradient(self.id, gradient)).unwrap();
        (0..count).for_each(|_| _ = self.rig.step().unwrap());
        self
    }

    /// The weights, with their extra bits.
    pub fn x(&mut self) -> Vec<f64> {
        block_on(self.rig.weights(self.id, 0..self.len)).unwrap()
    }

    /// The weights as the caller sees them.
    pub fn stored(&mut self) -> Vec<f64> {
        block_on(self.rig.stored_weights(self.id, 0..self.len)).unwrap().into_iter().map(f64::from).collect()
    }

    pub fn values(&mut self, name: &str) -> Vec<f64> {
        block_on(self.rig.values(self.id, name, 0..self.len)).unwrap()
    }

    pub fn report(&mut self) -> Report {
        block_on(self.rig.report()).unwrap()
    }
}

#[track_caller]
pub fn assert_close<T: Copy + Debug + Into<f64>>(actual: &[T], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    let wrong =
        actual.iter().zip(expected).position(|(&a, e)| !(..=tolerance).contains(&(a.into() - e).abs()));
    if let Some(index) = wrong {
        panic!("element {index} is {:?}, not {} ± {tolerance}", actual[index], expected[index]);
    }
}

/// Asserts an error whose message has each of `words`.
#[track_caller]
pub fn assert_refused<T>(result: fusestep::Result<T>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Uniform values from −1 to 1.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// A buffer that can be bound and copied, holding `values`.
pub fn buffer(gpu: &Gpu, values: &[f32]) -> wgpu::Buffer {
    gpu.vector(values).unwrap().slice().unwrap().buffer().clone()
}

pub fn contents(gpu: &Gpu, slice: wgpu::BufferSlice<'_>) -> Vec<f32> {
    Dtype::F32.decode(&gpu.submit(|encoder| gpu.read_back(encoder, slice)).unwrap().wait().unwrap())
}

pub fn fusestep(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_fusestep")).args(arguments).output().unwrap()
}

/// The standard output of a run that must succeed.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts a run that fails without a panic, and says `words`.
#[track_caller]
pub fn failed(output: Output, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && message.contains(words),
        "{:?}: `{message}` lacks `{words}`",
        output.status
    );
}
