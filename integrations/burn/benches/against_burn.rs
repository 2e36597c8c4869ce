//! Times Burn's AdamW and fusestep's in turns, from the call of `step` until the GPU is idle.
//!
//! An argument keeps only the workloads whose name contains it.

use std::time::Instant;

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Module, Param};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{Device, Distribution, Tensor};
use fusestep_burn::fusestep::AdamW;
use fusestep_burn::{Gpu, OptimizerConfig, Result};

const LEARNING_RATE: f64 = 1e-3;
const MAX_NORM: f32 = 1.0;
/// Burn compiles and tunes kernels over its first steps.
const WARM_UP_STEPS: usize = 4;
const TIMED_STEPS: usize = 21;

struct Workload {
    name: &'static str,
    kernels: Vec<[usize; 4]>,
    vectors: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    Clipped,
    /// A clone of the model lives through each step, as under a `Learner`.
    CloneKept,
}

#[derive(Module, Debug)]
struct Model {
    kernels: Vec<Param<Tensor<4>>>,
    vectors: Vec<Param<Tensor<1>>>,
}

impl Model {
    fn new(workload: &Workload, device: &Device) -> Self {
        let initializer = burn::module::Initializer::Uniform { min: -1.0, max: 1.0 };
        Self {
            kernels: workload.kernels.iter().map(|shape| initializer.init(*shape, device)).collect(),
            vectors: workload.vectors.iter().map(|len| initializer.init([*len], device)).collect(),
        }
    }

    /// New tensors at each step, as from a backward pass, and computed before the clock starts.
    fn gradients(&self, device: &Device) -> GradientsParams {
        fn fill<const D: usize>(grads: &mut GradientsParams, params: &[Param<Tensor<D>>], device: &Device) {
            for param in params {
                let gradient = Tensor::<D>::random(param.shape(), Distribution::Uniform(-1.0, 1.0), device);
                grads.register(param.id, gradient);
            }
        }
        let mut grads = GradientsParams::new();
        fill(&mut grads, &self.kernels, device);
        fill(&mut grads, &self.vectors, device);
        device.sync().expect("the gradients are computed");
        grads
    }
}

fn resnet50() -> Workload {
    let mut kernels = vec![[64, 3, 7, 7]];
    let mut inputs = 64;
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        kernels.push([4 * width, inputs, 1, 1]);
        for _ in 0..blocks {
            kernels.extend([[width, inputs, 1, 1], [width, width, 3, 3], [4 * width, width, 1, 1]]);
            inputs = 4 * width;
        }
    }
    // Each convolution's batch norm has a scale and a shift. The classifier comes last.
    let vectors = kernels.iter().flat_map(|kernel| [kernel[0]; 2]).chain([1000]).collect();
    kernels.push([1, 1, inputs, 1000]);
    Workload { name: "ResNet-50", kernels, vectors }
}

fn milliseconds(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    device.sync().expect("the step runs");
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn median(times: &mut [f64]) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn compare(gpu: &Gpu, workload: &Workload, mode: Mode) -> Result<()> {
    let device = gpu.device();
    let [mut their_model, mut our_model] = [(); 2].map(|()| Model::new(workload, &gpu.device().autodiff()));
    let mut their_config = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.01);
    let mut our_config = OptimizerConfig::new(AdamW { eps: 1e-8, weight_decay: 0.01, ..Default::default() });
    if mode == Mode::Clipped {
        their_config = their_config.with_grad_clipping(Some(GradientClippingConfig::Norm(MAX_NORM)));
        our_config = our_config.clip_norm(MAX_NORM.into());
    }
    let (mut theirs, mut ours) = (their_config.init(), None);

    let (mut their_times, mut our_times) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UP_STEPS + TIMED_STEPS {
        let grads = our_model.gradients(&device);
        let _kept = (mode == Mode::CloneKept).then(|| (their_model.clone(), our_model.clone()));
        our_times.push(milliseconds(&device, || {
            // The first step pays for making the optimizer too.
            let ours = match &mut ours {
                Some(ours) => ours,
                None => ours.insert(our_config.init(gpu, &our_model)?),
            };
            ours.step(LEARNING_RATE, &mut our_model, grads).map(drop)
        })?);

        let grads = their_model.gradients(&device);
        their_times.push(milliseconds(&device, || {
            let model =
                std::mem::replace(&mut their_model, Model { kernels: Vec::new(), vectors: Vec::new() });
            their_model = theirs.step(LEARNING_RATE, model, grads);
            Ok(())
        })?);
    }

    let [theirs, ours] = [&mut their_times, &mut our_times].map(|times| median(&mut times[WARM_UP_STEPS..]));
    let mode = match mode {
        Mode::Plain => "plain",
        Mode::Clipped => "clipped",
        Mode::CloneKept => "clone kept",
    };
    let (name, ratio, their_first, our_first) = (workload.name, theirs / ours, their_times[0], our_times[0]);
    println!(
        "| {name} | {mode} | {theirs:.1} | {ours:.1} | {ratio:.1}× | {their_first:.0} | {our_first:.0} |"
    );
    Ok(())
}

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let gpu = Gpu::new()?;
    let adapter = gpu.setup().adapter.get_info();
    println!("{} ({:?}, {})\n", adapter.name, adapter.device_type, adapter.driver_info);
    println!(
        "| Tensors | Step | Burn, ms | fusestep, ms | Ratio | Burn's first, ms | fusestep's first, ms |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");

    let workloads = [
        Workload { name: "200 × 4,096", kernels: Vec::new(), vectors: vec![4096; 200] },
        Workload { name: "1 × 16,777,216", kernels: Vec::new(), vectors: vec![1 << 24] },
        resnet50(),
    ];
    for workload in workloads.iter().filter(|workload| workload.name.contains(&filter)) {
        for mode in [Mode::Plain, Mode::Clipped, Mode::CloneKept] {
            compare(&gpu, workload, mode)?;
        }
    }
    Ok(())
}
