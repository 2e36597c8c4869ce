//! Takes AdamW steps on the GPU for `training.py`: `serve LEN DTYPE STATE WEIGHT_DECAY SEED`.
//!
//! All numbers are f32. It reads the start weights, and then for each learning rate and gradient
//! that it reads, it writes the weights as a model would see them.

use std::io::{self, Read, Write};

use anyhow::bail;
use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{AdamW, Config, Gpu, Params};

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [len, dtype, state, weight_decay, seed] = &arguments[..] else {
        bail!("usage: serve LEN DTYPE STATE WEIGHT_DECAY SEED")
    };
    let (len, mut params): (usize, _) = (len.parse()?, Params::new());
    let id = params.add("x", len as u64, serde_json::from_value(dtype.as_str().into())?);
    let rule = AdamW { lr: 1.0, weight_decay: weight_decay.parse()?, ..Default::default() };
    let config = Config::new(rule).state(serde_json::from_value(state.as_str().into())?).seed(seed.parse()?);

    pollster::block_on(async {
        let gpu = Gpu::new_async().await?;
        let mut rig = Rig::new(Place::Gpu(&gpu), config, &params, None, Packing::Separate).await?;
        let (mut input, mut output, mut message) =
            (io::stdin().lock(), io::stdout().lock(), vec![0.0f32; 1 + len]);
        input.read_exact(bytemuck::cast_slice_mut(&mut message[1..]))?;
        rig.set_weights(id, &message[1..]).await?;
        while input.read_exact(bytemuck::cast_slice_mut(&mut message)).is_ok() {
            rig.config_mut().lr_factor = message[0].into();
            rig.set_gradient(id, &message[1..]).await?;
            rig.step()?;
            output.write_all(bytemuck::cast_slice(&rig.stored_weights(id, 0..len as u64).await?))?;
            output.flush()?;
        }
        Ok(())
    })
}
