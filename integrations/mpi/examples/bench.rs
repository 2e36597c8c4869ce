//! Times the stages of a sharded step apart. `docs/mpi.md` has the command and the figures.

use std::error::Error;
use std::time::Duration;

use clap::Parser;
use fusestep::{AdamW, Element, GuardConfig, bf16};
use fusestep_mpi::mpi::collective::SystemOperation;
use fusestep_mpi::mpi::traits::CommunicatorCollectives;
use fusestep_mpi::{Job, Model, Optimizer, Place, Step};

const WARM_UP_STEPS: u32 = 3;

/// Times AdamW with clipping by norm. Start it with mpirun.
#[derive(Parser)]
struct Options {
    /// Parameters in each tensor.
    #[arg(long, default_value_t = 1 << 20)]
    len: usize,
    /// Tensors in the model.
    #[arg(long, default_value_t = 16)]
    tensors: usize,
    /// Timed steps.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Step on each rank's GPU.
    #[arg(long)]
    gpu: bool,
}

fn main() {
    let options = Options::parse();
    fusestep_mpi::run(|job| {
        let gpu = options.gpu.then(|| job.gpu()).transpose()?;
        let device = gpu.as_ref().map_or("the CPU".to_owned(), |gpu| {
            let kind = if gpu.is_software() { "software adapter" } else { "GPU" };
            format!("the {kind} {}", gpu.device().adapter_info().name)
        });
        if job.rank() == 0 {
            println!("{} × {} parameters on {device}; ranks: {}", options.tensors, options.len, job.ranks());
            println!("median ms of the slowest rank");
            println!("type  reduce-scatter    update  all-gather  agreement     whole");
        }
        let place = gpu.map_or(Place::Cpu, Place::from);
        time(job, &options, place.clone(), |value| value)?;
        time(job, &options, place, bf16::from_f32)
    });
}

fn time<T: Element>(
    job: &Job,
    options: &Options,
    place: Place,
    element: fn(f32) -> T,
) -> Result<(), Box<dyn Error>> {
    let mut model = Model::new(job);
    let add = |index: usize| {
        let tensor = model.add(index.to_string(), vec![element(1.0); options.len]);
        (tensor, vec![element(1.0 + job.rank() as f32); options.len])
    };
    let tensors: Vec<_> = (0..options.tensors).map(add).collect();
    let rule = AdamW { lr: 0.01, weight_decay: 0.0, ..Default::default() };
    let mut adam = Optimizer::new(model, rule, Some(GuardConfig::clip_norm(1.0)), place)?;
    let steps = (0..WARM_UP_STEPS + options.steps)
        .map(|_| adam.step(tensors.iter().map(|(tensor, gradient)| tensor.gradient(gradient))))
        .collect::<Result<Vec<_>, _>>()?;

    // Under a constant gradient, Adam moves each weight by its learning rate at each step.
    let expected = 1.0 - rule.lr as f32 * steps.len() as f32;
    for (tensor, _) in &tensors {
        let weights = T::DTYPE.decode(bytemuck::cast_slice(adam.weights(*tensor)?));
        if !weights.iter().all(|x| (x - expected).abs() < 0.01 * expected.abs().max(0.5)) {
            return Err(format!("some {} weights are not {expected}", T::DTYPE).into());
        }
    }

    let stages: [fn(&Step) -> Duration; 5] = [
        |step| step.reduce_scatter,
        |step| step.update,
        |step| step.all_gather,
        |step| step.agreement,
        |step| step.reduce_scatter + step.update + step.all_gather + step.agreement,
    ];
    let medians = stages.map(|stage| {
        let mut times: Vec<_> = steps[WARM_UP_STEPS as usize..].iter().map(stage).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e3
    });
    let mut slowest = [0.0; 5];
    job.world().all_reduce_into(&medians[..], &mut slowest[..], SystemOperation::max());
    let [scatter, update, gather, agreement, whole] = slowest;
    if job.rank() == 0 {
        println!("{:4}{scatter:16.3}{update:10.3}{gather:12.3}{agreement:11.3}{whole:10.3}", T::DTYPE);
    }
    Ok(())
}
