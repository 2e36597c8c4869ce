//! Trains a small MLP on 8 × 8 handwritten digits.

use std::error::Error;

use burn::module::ParamGroup;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::activation::relu;
use fusestep_burn::fusestep::{AdamW, StateFormat};
use fusestep_burn::{Gpu, OptimizerConfig};

/// Each line has 64 pixels from 0 to 16, then the digit.
const DIGITS: &str = include_str!("../../../data/digits.csv");
const PIXELS: usize = 64;
const TRAINING_ROWS: usize = 1500;
const BATCH_ROWS: usize = 50;
const EPOCHS: usize = 10;

#[derive(Module, Debug)]
struct Mlp {
    hidden: Linear,
    output: Linear,
}

impl Mlp {
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(PIXELS, 64).init(device),
            output: LinearConfig::new(64, 10).init(device),
        }
    }

    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(images)))
    }
}

fn batch(rows: &[Vec<u8>], device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let pixels = rows.iter().flat_map(|row| &row[..PIXELS]).map(|&pixel| f32::from(pixel) / 16.0).collect();
    let labels = rows.iter().map(|row| i32::from(row[PIXELS])).collect();
    (
        Tensor::from_data(TensorData::new(pixels, [rows.len(), PIXELS]), device),
        Tensor::from_data(TensorData::new(labels, [rows.len()]), device),
    )
}

/// Returns the share of held-out digits that the trained model gets right.
fn train() -> Result<f32, Box<dyn Error>> {
    let rows = DIGITS.lines().map(|line| line.split(',').map(str::parse).collect());
    let rows: Vec<Vec<u8>> = rows.collect::<Result<_, _>>()?;
    let (training, held_out) = rows.split_at(TRAINING_ROWS);

    let gpu = Gpu::new()?;
    let device = gpu.device().autodiff();
    device.seed(1);
    let mut model = Mlp::new(&device);
    let mut optimizer = OptimizerConfig::new(AdamW::default())
        .group(ParamGroup::from_predicate("bias"), AdamW { weight_decay: 0.0, ..Default::default() })
        .clip_norm(1.0)
        .state(StateFormat::Compact)
        .init(&gpu, &model)?;

    let cross_entropy = CrossEntropyLossConfig::new().init(&device);
    let mut accuracy = 0.0;
    for epoch in 1..=EPOCHS {
        for rows in training.chunks(BATCH_ROWS) {
            let (images, labels) = batch(rows, &device);
            let loss = cross_entropy.forward(model.forward(images), labels);
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            optimizer.step(1e-2, &mut model, grads)?;
        }
        let (images, labels) = batch(held_out, &gpu.device());
        let guesses = model.valid().forward(images).argmax(1).squeeze_dim::<1>(1);
        accuracy = guesses.equal(labels).float().mean().into_scalar();
        println!("epoch {epoch:2}: {:.1}% of held-out digits right", 100.0 * accuracy);
    }
    Ok(accuracy)
}

fn main() -> Result<(), Box<dyn Error>> {
    train().map(drop)
}

#[test]
fn the_model_learns_the_digits() {
    let accuracy = train().unwrap();
    assert!(accuracy > 0.87, "only {accuracy} of the digits were right");
}
