//! `fusestep check`.

use anyhow::{Result, ensure};
use fusestep::conformance::{self, Case, Place};
use fusestep::{Config, Dtype, Params, Sgd, StateFormat};

use crate::{adapters, output, values};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain this, such as `adamw` or `bf16`
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,

    /// Instead, verify every element of one bf16 vector of this length, such as 4294967297, after
    /// a step of gradient descent; it takes 4 bytes an element
    #[arg(long, value_name = "SIZE", value_parser = values::count, conflicts_with = "only")]
    scale: Option<u64>,
}

pub async fn run(args: &Args, adapter: Option<&str>) -> Result<()> {
    let gpu = adapters::open(adapter)?;
    output::line(format_args!(
        "Checking {} and the CPU against the f64 reference.",
        adapters::describe(&gpu.device().adapter_info())
    ))?;
    let places = [("GPU", Place::Gpu(&gpu)), ("CPU", Place::Cpu)];
    if let Some(len) = args.scale {
        for (name, place) in places {
            check_scale(name, place, len).await?;
        }
        return Ok(());
    }

    let mut suites = [
        ("rules × formats", conformance::rule_cases()),
        ("whole steps", conformance::step_cases()),
        ("boundaries", conformance::boundary_cases(&gpu)),
    ];
    let only = args.only.as_deref().unwrap_or("").to_lowercase();
    suites
        .iter_mut()
        .for_each(|(_, cases)| cases.retain(|case: &Case<_>| case.name.to_lowercase().contains(&only)));
    let total = suites.iter().map(|(_, cases)| cases.len()).sum();
    ensure!(total > 0, "no case has `{only}` in its name");

    let (bar, mut rows, mut failures) = (output::progress(total), Vec::new(), 0);
    for (suite, cases) in suites.iter().filter(|(_, cases)| !cases.is_empty()) {
        let mut failed = [0, 0];
        for case in cases {
            bar.set_message(case.name.clone());
            for ((name, place), failed) in places.iter().zip(&mut failed) {
                if let Err(error) = case.run(*place).await {
                    bar.suspend(|| {
                        eprintln!(
                            "FAILED on the {name}: {}: {}",
                            case.name,
                            error.to_string().trim_start_matches(&format!("{}: ", case.name))
                        )
                    });
                    *failed += 1;
                }
            }
            bar.inc(1);
        }
        failures += failed[0] + failed[1];
        rows.push(
            [(*suite).to_owned()]
                .into_iter()
                .chain(failed.map(|failed| format!("{} of {}", cases.len() - failed, cases.len())))
                .collect(),
        );
    }
    drop(bar);
    output::table(&["cases", "passed on the GPU", "passed on the CPU"], 1, rows)?;
    ensure!(failures == 0, "{failures} checks failed");
    Ok(())
}

/// Whole numbers below 256 are exact in bf16, so stochastic rounding leaves nothing to chance.
async fn check_scale(name: &str, place: Place<'_>, len: u64) -> Result<()> {
    const STRETCH: u64 = 1 << 22;
    let weights: Vec<f32> = (0..251u8).map(f32::from).collect();
    let gradient: Vec<f32> = (1..=241u8).map(f32::from).collect();
    let period = weights.len() * gradient.len();
    let expected: Vec<_> = weights
        .iter()
        .cycle()
        .zip(gradient.iter().cycle())
        .map(|(x, g)| x - g)
        .take(period + STRETCH as usize)
        .collect();

    let mut params = Params::new();
    let id = params.add("x", len, Dtype::Bf16);
    let config = Config::new(Sgd { lr: 1.0, ..Default::default() }).state(StateFormat::Minimal);
    let bar = output::progress(len.div_ceil(STRETCH) as usize).with_message(name.to_owned());
    let mut rig = conformance::Rig::new(place, config, &params, None, conformance::Packing::Separate).await?;
    rig.set_weights(id, &weights).await?;
    rig.set_gradient(id, &gradient).await?;
    rig.report().await?;
    let started = std::time::Instant::now();
    rig.step()?;
    rig.report().await?;
    let time = started.elapsed();
    for start in (0..len).step_by(STRETCH as usize) {
        let actual = rig.stored_weights(id, start..len.min(start + STRETCH)).await?;
        let wrong = actual
            .iter()
            .zip(&expected[(start % period as u64) as usize..])
            .position(|(actual, expected)| actual != expected);
        ensure!(wrong.is_none(), "{name}: element {} is wrong", start + wrong.unwrap_or(0) as u64);
        bar.inc(1);
    }
    drop(bar);
    Ok(output::line(format_args!("{name}: all {len} elements are right; the step took {time:.2?}."))?)
}
