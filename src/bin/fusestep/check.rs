//! `fusestep check`.

use anyhow::{Result, ensure};
use fusestep::conformance::{self, Case, Place};
use fusestep::{AnyRule, Config, Dtype, Error, Gpu, Params, Sgd, StateFormat};

use crate::{adapters, output, values};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain this, such as `adamw` or `bf16`; it may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,

    /// Instead, verify every element of one bf16 vector of this length, such as 4294967297, after
    /// a step of gradient descent; it takes 4 bytes an element
    #[arg(long, value_name = "SIZE", value_parser = values::count, conflicts_with = "only")]
    scale: Option<u64>,
}

type Suite = fn(&Gpu) -> Vec<Case<AnyRule>>;

const SUITES: [(&str, Suite); 4] = [
    ("rules × formats", |_| conformance::rule_cases()),
    ("whole steps", |_| conformance::step_cases()),
    ("overflows", |_| conformance::overflow_cases()),
    ("boundaries", conformance::boundary_cases),
];

/// A device that has no room for cases of such bindings has no room for any work.
const SMALLEST_BINDING: u64 = 1 << 20;

pub async fn run(args: &Args, adapter: Option<&str>) -> Result<()> {
    let mut gpu = adapters::open(adapter)?;
    output::line(format_args!(
        "Checking {} and the CPU against the f64 reference.",
        adapters::describe(&gpu.device().adapter_info())
    ))?;
    if let Some(len) = args.scale {
        for (name, place) in [("GPU", Place::Gpu(&gpu)), ("CPU", Place::Cpu)] {
            check_scale(name, place, len).await?;
        }
        return Ok(());
    }

    let wanted = |case: &Case<_>| {
        args.only.is_empty()
            || args.only.iter().any(|text| case.name.to_lowercase().contains(&text.to_lowercase()))
    };
    let chosen =
        SUITES.map(|(_, suite)| suite(&gpu).into_iter().enumerate().filter(|(_, case)| wanted(case)));
    let chosen = chosen.map(Vec::from_iter);
    let total = chosen.iter().map(Vec::len).sum();
    ensure!(total > 0, "no case has `{}` in its name", args.only.join("` or `"));

    let (bar, mut rows, mut failures) = (output::progress(total), Vec::new(), 0);
    for ((title, suite), cases) in SUITES.iter().zip(&chosen).filter(|(_, cases)| !cases.is_empty()) {
        let mut failed = [0, 0];
        for (index, case) in cases {
            bar.set_message(case.name.clone());
            for ((name, on_gpu), failed) in [("GPU", true), ("CPU", false)].into_iter().zip(&mut failed) {
                match run_where_it_fits(&gpu, on_gpu, case, |smaller| suite(smaller).swap_remove(*index))
                    .await
                {
                    Ok(None) => {}
                    Ok(Some(smaller)) => bar.suspend(|| {
                        let wanted = &case.name;
                        output::line(format_args!(
                            "The {name} has no room for {wanted}; with lower limits, {smaller} passed."
                        ))
                    })?,
                    Err(error) => {
                        let cause = format!("{error:#}");
                        let cause = cause.trim_start_matches(&format!("{}: ", case.name));
                        bar.suspend(|| eprintln!("FAILED on the {name}: {}: {cause}", case.name));
                        *failed += 1;
                        adapters::recover(&mut gpu)?;
                    }
                }
            }
            bar.inc(1);
        }
        failures += failed[0] + failed[1];
        rows.push(
            [(*title).to_owned()]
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

/// A boundary lies where the device's limits put it, which a small card's memory may not reach. Then
/// this lowers the limits until the case, as `resized` for them, fits, and gives that one's name.
async fn run_where_it_fits(
    gpu: &Gpu,
    on_gpu: bool,
    case: &Case<AnyRule>,
    resized: impl Fn(&Gpu) -> Case<AnyRule>,
) -> Result<Option<String>> {
    let (mut gpu, mut tried) = (gpu.clone(), case.clone());
    loop {
        let mut limits = gpu.device().limits();
        match tried.run(if on_gpu { Place::Gpu(&gpu) } else { Place::Cpu }).await.map(drop) {
            Err(Error::OutOfMemory { .. }) if limits.max_storage_buffer_binding_size > SMALLEST_BINDING => {
                // The wait frees what the attempt had been granted.
                gpu.wait()?;
                limits.max_storage_buffer_binding_size /= 4;
                limits.max_compute_workgroups_per_dimension =
                    limits.max_compute_workgroups_per_dimension.div_ceil(4);
                gpu = adapters::reopen(&gpu, limits)?;
                tried = resized(&gpu);
            }
            result => return Ok(result.map(|()| (tried.name != case.name).then_some(tried.name))?),
        }
    }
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
