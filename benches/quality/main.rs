//! Prints the accuracy tables of `docs/figures.md`, from the GPU kernels: `cargo bench --bench quality`.

mod update_error;

use fusestep::conformance::Place;
use fusestep::{Adam, AnyRule, Gpu};
use update_error::{DENSE, FORMATS, Gradients, measure};

const LEN: usize = 4096;

fn main() -> fusestep::Result<()> {
    let gpu = Gpu::new()?;
    let cell = |rule: AnyRule, format, gradients, steps| {
        let quality = measure(Place::Gpu(&gpu), rule, format, gradients, LEN, steps);
        format!("{:.1}% ({:+.1}%)", 100.0 * quality.error, 100.0 * quality.bias)
    };
    let adam = |beta1, beta2, eps| Adam { betas: (beta1, beta2), eps, ..Default::default() };
    let usual = Adam::default();
    let mut rows: Vec<_> = [0.0, 1.0, 2.0, 3.0]
        .map(|spread| (format!("σ = {spread}"), usual, Gradients { spread, ..DENSE }, 3000))
        .into();
    for (beta2, steps) in
        [(0.9, 3000), (0.95, 3000), (0.9999, 20_000), (0.9, 100), (0.999, 100), (0.9999, 100)]
    {
        rows.push((format!("β₂ {beta2}, {steps} steps"), adam(0.9, beta2, 1e-8), DENSE, steps));
    }
    let cases = [
        ("mean equal to the noise", usual, Gradients { drift: 1.0, ..DENSE }),
        ("gradients of 1e-15, ε 1e-18", adam(0.9, 0.999, 1e-18), Gradients { scale: 1e-15, ..DENSE }),
        ("gradients of 1e15", usual, Gradients { scale: 1e15, ..DENSE }),
        ("a tenfold drop at step 1,000", usual, Gradients { later: 0.1, ..DENSE }),
        ("one gradient in 1,000 steps", usual, Gradients { rarity: 1000, ..DENSE }),
        ("β₁ 0.99", adam(0.99, 0.999, 1e-8), DENSE),
    ];
    rows.extend(cases.map(|(name, rule, gradients)| (name.to_owned(), rule, gradients, 3000)));

    println!("| Adam | f32 compact | bf16 compact | bf16 minimal |\n|---|--:|--:|--:|");
    for (name, rule, gradients, steps) in rows {
        println!(
            "| {name} | {} |",
            FORMATS.map(|format| cell(rule.into(), format, gradients, steps)).join(" | ")
        );
    }
    println!("\n| Method | f32 compact |\n|---|--:|");
    for (name, rule) in AnyRule::presets() {
        println!("| {name} | {} |", cell(rule, FORMATS[0], Gradients { drift: 0.2, ..DENSE }, 3000));
    }

    // A step of 1e-5 of the weight is a twentieth of what five extra bits resolve.
    println!("\n| Steps of 1e-5 on weights near 1 | Error of the sum of 3,000 |\n|---|--:|");
    for (dtype, format) in FORMATS {
        println!("| {dtype} {format} | {:.0}% |", 100.0 * drift_error(&gpu, dtype, format)?);
    }
    Ok(())
}

/// The weights' own rounding, which a single step from 0 does not show.
fn drift_error(gpu: &Gpu, dtype: fusestep::Dtype, format: fusestep::StateFormat) -> fusestep::Result<f64> {
    let mut params = fusestep::Params::new();
    let id = params.add("x", LEN as u64, dtype);
    let [actual, full] = [format, fusestep::StateFormat::Full].map(|format| {
        pollster::block_on(async {
            let config = fusestep::Config::new(Adam { lr: 1e-5, ..Default::default() }).state(format);
            let mut rig = fusestep::conformance::Rig::new(
                Place::Gpu(gpu),
                config,
                &params,
                None,
                fusestep::conformance::Packing::Separate,
            )
            .await?;
            let mut random = fastrand::Rng::with_seed(0);
            rig.set_weights(id, &[1.5]).await?;
            for _ in 0..3000 {
                rig.set_gradient(id, &[(); LEN].map(|()| random.f32() - 0.5)).await?;
                rig.step()?;
            }
            rig.weights(id, 0..LEN as u64).await
        })
    });
    let (errors, changes) =
        actual?.into_iter().zip(full?).fold((0.0, 0.0), |(errors, changes), (actual, full)| {
            (errors + (actual - full).powi(2), changes + (full - 1.5).powi(2))
        });
    Ok(f64::sqrt(errors / changes))
}
