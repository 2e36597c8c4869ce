//! The `fusestep` command. It uses the library's public API alone.

mod adapters;
mod bench;
mod check;
mod compute;
mod demo;
mod output;
mod recording;
mod replay;
mod shader;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Fused optimizer kernels for wgpu.
///
/// With no command, minimizes a large, badly conditioned problem with each method, verifies the
/// result, and times the GPU beside the CPU.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The adapter to use: its number in `fusestep adapters`, or part of its name or back end
    /// [default: the fastest]
    #[arg(long, global = true, value_name = "NUMBER|NAME")]
    adapter: Option<String>,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// List this machine's adapters
    Adapters(adapters::Args),
    /// Hold every kernel on this adapter against the f64 reference
    Check(check::Args),
    /// Run a recording of torch.optim and compare the result
    Replay(replay::Args),
    /// Time a step, after verifying it
    Bench(bench::Args),
    /// Time creation, binding, transfers, checkpoints and `Minimize`
    Overheads(bench::overheads::Args),
    /// Print a kernel's WGSL
    Shader(shader::Args),
}

fn main() -> ExitCode {
    let Cli { adapter, command } = Cli::parse();
    let adapter = adapter.as_deref();
    let result = pollster::block_on(async {
        match command {
            None => demo::run(adapter).await,
            Some(Command::Adapters(args)) => adapters::list(&args),
            Some(Command::Check(args)) => check::run(&args, adapter).await,
            Some(Command::Replay(args)) => replay::run(&args, adapter).await,
            Some(Command::Bench(args)) => bench::run(&args, adapter).await,
            Some(Command::Overheads(args)) => bench::overheads::run(&args, adapter).await,
            Some(Command::Shader(args)) => shader::run(&args),
        }
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
