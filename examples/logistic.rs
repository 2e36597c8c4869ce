//! Compares the classic methods on mini-batch logistic regression over the digits data.
//!
//! ```sh
//! cargo run --release --example logistic
//! ```

#[path = "common/digits.rs"]
mod digits;
#[path = "common/plot.rs"]
mod plot;
#[path = "common/race.rs"]
mod race;

use std::path::PathBuf;

use clap::Parser;
use digits::{CLASSES, PIXELS, Row, neuron};
use fusestep::AnyRule;
use fusestep::minimize::{WgslObjective, check_gradient, random};
use race::Device;

const BATCH: u32 = 32;
const LEN: usize = CLASSES * (PIXELS + 1);

const METHODS: [(&str, f64); 8] = [
    ("SGD", 0.5),
    ("Momentum", 0.2),
    ("Nesterov", 0.2),
    ("Adagrad", 0.3),
    ("RMSprop", 0.02),
    ("Adadelta", 8.0),
    ("Adam", 0.05),
    ("AdamW", 0.05),
];

#[derive(Parser)]
struct Args {
    #[arg(long, value_enum, default_value = "both", ignore_case = true)]
    device: Device,
    #[arg(long, default_value_t = 200)]
    steps: u64,
    #[arg(long, default_value = "logistic.svg")]
    out: PathBuf,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let (train, held_out) = digits::load();
    let mut on_gpu = None;
    if let Some(gpu) = args.device.gpu()? {
        let rows = gpu.vector(train.as_flattened())?;
        let data = [rows.slice()?];
        let objective = WgslObjective::new(&gpu, include_str!("logistic.wgsl"), &data)?;
        check_gradient(&gpu, &gpu.vector(&[0.0f32; LEN])?, &objective)?;
        on_gpu = Some((gpu, objective));
    }

    let mut curves = Vec::new();
    for (name, lr) in METHODS {
        let mut rule: AnyRule = name.parse()?;
        *rule.lr_mut() = lr;
        let (mut x, mut losses, mut times) = ([0.0f32; LEN], Vec::new(), String::new());
        if args.device != Device::Gpu {
            let run = race::timed(name, rule, args.steps, |run| {
                run.run_cpu(&mut x, |step, x, gradient| evaluate(&train, step, x, gradient))
            })?;
            (losses, times) = (run.0, format!("  CPU {:>8.1?}", run.1));
        }
        if let Some((gpu, objective)) = &on_gpu {
            let vector = gpu.vector(&[0.0f32; LEN])?;
            let run = race::timed(name, rule, args.steps, |run| run.run(gpu, &vector, objective))?;
            (losses, times) = (run.0, format!("{times}  GPU {:>8.1?}", run.1));
            vector.download(0, &mut x)?;
        }
        println!(
            "{name:<9} held-out accuracy {:.1}%{times}",
            digits::accuracy(&held_out, |row| scores(&x, row))
        );
        // A mini-batch's loss is noisy, so each point is the mean of the last 20.
        let recent = |end: usize| &losses[end.saturating_sub(19)..=end];
        curves.push((
            format!("{name}, lr {lr}"),
            (0..losses.len()).map(|end| recent(end).iter().sum::<f64>() / recent(end).len() as f64).collect(),
        ));
    }
    plot::losses(&args.out, "Logistic regression on the digits, in mini-batches of 32", &curves)?;
    println!("Wrote {}.", args.out.display());
    Ok(())
}

fn scores(x: &[f32], row: &Row) -> [f32; CLASSES] {
    std::array::from_fn(|digit| {
        neuron(&x[digit * (PIXELS + 1)..], &row[..PIXELS], x[digit * (PIXELS + 1) + PIXELS])
    })
}

/// The twin of `logistic.wgsl`, on the same mini-batches.
fn evaluate(rows: &[Row], step: u64, x: &[f32], gradient: &mut [f32]) -> f64 {
    gradient.fill(0.0);
    let mut loss = 0.0;
    for row in (0..BATCH).map(|n| &rows[random(0, step, n) as usize % rows.len()]) {
        let scores = scores(x, row);
        for (digit, gradient) in gradient.chunks_mut(PIXELS + 1).enumerate() {
            let odds_against: f32 = scores.iter().map(|other| (other - scores[digit]).min(80.0).exp()).sum();
            let right = f32::from(row[PIXELS] as usize == digit);
            loss += right * odds_against.ln() / BATCH as f32;
            for (gradient, input) in gradient.iter_mut().zip(row[..PIXELS].iter().chain(&[1.0])) {
                *gradient += (1.0 / odds_against - right) * input / BATCH as f32;
            }
        }
    }
    loss.into()
}
