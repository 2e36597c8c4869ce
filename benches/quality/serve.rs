//! Takes AdamW steps on the GPU for `training.py`: `serve LEN DTYPE STATE WEIGHT_DECAY SEED`.
//!
//! It reads the start weights. Then for each learning rate, an f64, and gradient that it reads, it
//! writes the new weights. Weights and gradients are of `DTYPE`: f32 or bf16.

use std::io::{self, Read, Write};

use anyhow::{Result, bail};
use bytemuck::{bytes_of_mut, cast_slice, cast_slice_mut};
use fusestep::{AdamW, Config, Element, Gpu, bf16};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [len, dtype, state, weight_decay, seed] = &arguments[..] else {
        bail!("usage: serve LEN DTYPE STATE WEIGHT_DECAY SEED")
    };
    let rule = AdamW { lr: 1.0, weight_decay: weight_decay.parse()?, ..Default::default() };
    let config = Config::new(rule).state(serde_json::from_value(state.as_str().into())?).seed(seed.parse()?);
    match dtype.as_str() {
        "f32" => serve::<f32>(config, len.parse()?),
        "bf16" => serve::<bf16>(config, len.parse()?),
        other => bail!("DTYPE is f32 or bf16, not {other}"),
    }
}

fn serve<T: Element>(config: Config<AdamW>, len: usize) -> Result<()> {
    let (mut input, mut output, mut values) =
        (io::stdin().lock(), io::stdout().lock(), vec![T::zeroed(); len]);
    input.read_exact(cast_slice_mut(&mut values))?;
    let gpu = Gpu::new()?;
    let (weights, gradient) = (gpu.vector(&values)?, gpu.zeros(len as u64, T::DTYPE)?);
    let mut adam = gpu.optimizer(config, &weights, &gradient)?;
    while input.read_exact(bytes_of_mut(&mut adam.config_mut().lr_factor)).is_ok() {
        input.read_exact(cast_slice_mut(&mut values))?;
        gradient.upload(0, &values)?;
        adam.step()?;
        weights.download(0, &mut values)?;
        output.write_all(cast_slice(&values))?;
        output.flush()?;
    }
    Ok(())
}
