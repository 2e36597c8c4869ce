//! `fusestep shader`.

use anyhow::{Context, Result};
use fusestep::{Config, Dtype, Params, StateFormat};

use crate::output;
use crate::values::{self, Method};

#[derive(clap::Args)]
pub struct Args {
    /// The method
    #[arg(long, default_value = "adamw", value_parser = values::method)]
    method: Method,

    /// The type of weights and gradients: f32, bf16 or f16
    #[arg(long, default_value = "f32", value_parser = values::dtype)]
    weights: Dtype,

    /// The format of the state: full, compact or minimal
    #[arg(long, default_value = "full", value_parser = values::state)]
    state: StateFormat,

    /// The end of the kernel's name, such as `prepare`, `norm/wide/1` or `guard`
    #[arg(long, default_value = "step/wide/2")]
    kernel: String,
}

pub fn run(args: &Args) -> Result<()> {
    let mut params = Params::new();
    params.add("x", 1, args.weights);
    let shaders = fusestep::gpu::shaders(&Config::new(args.method.rule).state(args.state), &params)?;
    let shader =
        shaders.iter().find(|shader| shader.name.to_lowercase().ends_with(&args.kernel.to_lowercase()));
    let names = || shaders.iter().map(|shader| shader.name.as_str()).collect::<Vec<_>>().join(", ");
    Ok(output::line(
        &shader
            .with_context(|| format!("no kernel's name ends in `{}`; there are {}", args.kernel, names()))?
            .source,
    )?)
}
