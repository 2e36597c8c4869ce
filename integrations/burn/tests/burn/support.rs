use std::path::PathBuf;
use std::sync::LazyLock;

use burn::module::{ModuleVisitor, Param};
use burn::nn::Linear;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use fusestep_burn::fusestep::{AdamW, Sgd};
use fusestep_burn::{Gpu, Optimizer, OptimizerConfig};

pub static GPU: LazyLock<Gpu> = LazyLock::new(|| Gpu::new().unwrap());

pub fn device() -> Device {
    GPU.device().autodiff()
}

/// Repeatable numbers in [−1, 1].
pub fn wave(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|index| (1.7 * index as f64 + 0.9 * seed as f64).sin() as f32).collect()
}

pub fn tensor<const D: usize>(shape: [usize; D], seed: usize) -> Tensor<D> {
    Tensor::from_data(TensorData::new(wave(shape.iter().product(), seed), shape), &GPU.device())
}

pub fn param<const D: usize>(shape: [usize; D], seed: usize) -> Param<Tensor<D>> {
    Param::from_tensor(tensor(shape, seed).autodiff())
}

/// Its lengths are no multiples of 4, so no tensor ends on 16 bytes.
#[derive(Module, Debug)]
pub struct Net {
    pub hidden: Linear,
    pub output: Linear,
}

impl Net {
    pub fn new(seed: usize) -> Self {
        let linear = |inputs, outputs, seed| Linear {
            weight: param([inputs, outputs], seed),
            bias: Some(param([outputs], seed + 1)),
        };
        Self { hidden: linear(5, 7, seed), output: linear(7, 3, seed + 2) }
    }

    pub fn loss(&self, batch: usize) -> Tensor<1> {
        let outputs = self.output.forward(self.hidden.forward(tensor([6, 5], batch).autodiff()).tanh());
        (outputs - tensor([6, 3], batch + 50)).square().mean()
    }

    pub fn gradients(&self, batch: usize) -> GradientsParams {
        GradientsParams::from_grads(self.loss(batch).backward(), self)
    }

    pub fn train_on(&mut self, optimizer: &mut Optimizer, batches: std::ops::Range<usize>) {
        for batch in batches {
            let grads = self.gradients(batch);
            optimizer.step(RATE, self, grads).unwrap();
        }
    }
}

pub const RATE: f64 = 0.01;

/// The same settings as [`burn_adamw`].
pub fn adamw() -> AdamW {
    AdamW { eps: 1e-6, weight_decay: 0.1, ..Default::default() }
}

pub fn burn_adamw() -> AdamWConfig {
    AdamWConfig::new().with_epsilon(1e-6).with_weight_decay(0.1)
}

/// At a learning rate of 1 it subtracts the gradient exactly.
pub fn plain_sgd(model: &impl Module) -> Optimizer {
    OptimizerConfig::new(Sgd::default()).init(&GPU, model).unwrap()
}

pub fn gradient_of<const D: usize>(param: &Param<Tensor<D>>, gradient: Tensor<D>) -> GradientsParams {
    let mut grads = GradientsParams::new();
    grads.register(param.id, gradient);
    grads
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

/// Every float parameter, joined in order.
pub fn weights(model: &impl Module) -> Vec<f32> {
    struct Reader(Vec<f32>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(values(param.val()));
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}

pub fn minus(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(left, right)| left - right).collect()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "element {index} is {actual}, not {expected}");
    }
}

pub fn empty_folder(name: &str) -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    if folder.exists() {
        std::fs::remove_dir_all(&folder).unwrap();
    }
    std::fs::create_dir_all(&folder).unwrap();
    folder
}
