use std::ops::ControlFlow;

use fusestep::minimize::{Buffers, Objective, Outcome, Stop, WgslObjective, check_gradient, random};
use fusestep::{Dtype, Error, Minimize, Sgd, wgpu};

use crate::common::*;

const BOWL: &str = "fn objective(i: u32) -> Term { return Term(0.5 * x[i] * x[i], x[i]); }";
const LEN: usize = 501;

fn descent(lr: f64) -> Minimize<'static, Sgd> {
    Minimize::new(Sgd { lr, ..Default::default() })
}

/// Runs the bowl from ones on a GPU with tiny limits and on the CPU, and gives each first element.
fn on_both(settings: impl Fn() -> Minimize<'static, Sgd>) -> [(Outcome, f32); 2] {
    let vector = tiny().vector(&[1.0f32; LEN]).unwrap();
    let on_gpu = settings().run(tiny(), &vector, &WgslObjective::new(tiny(), BOWL, &[]).unwrap()).unwrap();
    let mut x = [1.0f32; LEN];
    let on_cpu = settings().run_cpu(&mut x, |_, x, gradient| {
        gradient.copy_from_slice(x);
        x.iter().map(|x| 0.5 * f64::from(*x).powi(2)).sum()
    });
    [(on_gpu, vector.to_vec::<f32>().unwrap()[LEN - 1]), (on_cpu.unwrap(), x[LEN - 1])]
}

#[test]
fn the_history_has_the_start_and_every_step() {
    for (Outcome { stop, progress, .. }, x) in on_both(|| descent(0.1).steps(23).check_every(5)) {
        assert_eq!((stop, progress.steps), (Stop::StepLimit, 23));
        assert_close(
            &progress.losses,
            &(0..=23).map(|step| LEN as f64 / 2.0 * 0.81f64.powi(step)).collect::<Vec<_>>(),
            0.01,
        );
        assert_close(&[x.into(), progress.gradient_norm / (LEN as f64).sqrt()], &[0.9f64.powi(23); 2], 1e-6);
    }
}

#[test]
fn each_condition_stops_a_run() {
    type Settings = fn() -> Minimize<'static, Sgd>;
    let rows: [(Settings, Stop, u64); 5] = [
        (|| descent(0.1).steps(0), Stop::StepLimit, 0),
        (|| descent(0.1).gradient_norm(1.0).check_every(10), Stop::GradientNorm, 30),
        (|| descent(0.1).gradient_norm(100.0), Stop::GradientNorm, 0),
        (
            || descent(0.1).schedule(|step| f64::from(step < 20)).patience(30, 1e-3).check_every(10),
            Stop::NoImprovement,
            60,
        ),
        (
            || {
                descent(0.1).callback(|progress| {
                    if progress.steps < 100 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                })
            },
            Stop::Callback,
            100,
        ),
    ];
    for (settings, stop, steps) in rows {
        for (outcome, _) in on_both(settings) {
            assert_eq!((outcome.stop, outcome.progress.steps), (stop, steps));
        }
    }
}

#[test]
fn divergence_is_reported_whether_fast_or_slow() {
    for lr in [1e6, 2.5, 2.005, 2.001] {
        for (outcome, x) in on_both(|| descent(lr)) {
            assert!(outcome.stop == Stop::Diverged && x.is_finite(), "{lr}: {:?}", outcome.stop);
        }
    }
}

#[test]
fn an_objective_draws_the_same_mini_batches_as_the_cpu() {
    let wgsl = "@group(1) @binding(0) var<storage, read> rows: array<f32>;
        fn objective(i: u32) -> Term { return Term(f32(step_number), rows[random(i) % arrayLength(&rows)]); }";
    let (rows, x) = (noise(0, 100), gpu().zeros(3, Dtype::F32).unwrap());
    let objective = WgslObjective::seeded(gpu(), wgsl, &[buffer(gpu(), &rows).slice(..)], 9).unwrap();
    let outcome = descent(1.0).steps(4).run(gpu(), &x, &objective).unwrap();
    assert_eq!(outcome.progress.losses, [0.0, 3.0, 6.0, 9.0, 12.0]);
    let expected =
        [0, 1, 2].map(|i| (0..4).map(|step| -f64::from(rows[random(9, step, i) as usize % 100])).sum());
    assert_close(&x.to_vec::<f32>().unwrap(), &expected, 1e-6);
}

/// The gradient of x²/2 is x itself, so copies make a pass over any number of pieces.
struct Copying;

impl Objective for Copying {
    fn loss_terms(&self, _: u64) -> u32 {
        0
    }

    fn bind(&self, buffers: Buffers<'_>) -> fusestep::Result<impl FnMut(&mut wgpu::CommandEncoder)> {
        Ok(move |encoder: &mut wgpu::CommandEncoder| {
            for (x, gradient) in buffers.x.pieces().zip(buffers.gradient.pieces()) {
                encoder.copy_buffer_to_buffer(x.buffer, 0, gradient.buffer, 0, None);
            }
        })
    }
}

#[test]
fn the_users_own_passes_serve_a_vector_of_many_pieces() {
    let x = tiny().vector(&[1.0f32; 30_001]).unwrap();
    assert_refused(
        descent(0.5).run(tiny(), &x, &WgslObjective::new(tiny(), BOWL, &[]).unwrap()),
        &["8192", "implement `Objective`"],
    );
    assert_refused(descent(0.5).patience(10, 0.0).run(tiny(), &x, &Copying), &["loss terms"]);
    assert!(descent(0.5).steps(3).run(tiny(), &x, &Copying).unwrap().progress.losses.is_empty());
    assert_eq!(x.to_vec::<f32>().unwrap(), [0.125; 30_001]);
}

#[test]
fn the_gradient_check_tells_right_from_wrong() {
    let chain = |gradient: &str| {
        let wgsl = format!(
            "fn objective(i: u32) -> Term {{
                let n = arrayLength(&x);
                let ahead = x[min(i + 1u, n - 1u)] - x[i];
                let behind = x[i] - x[max(i, 1u) - 1u];
                return Term(ahead * ahead + sin(x[i]), {gradient});
            }}"
        );
        WgslObjective::new(gpu(), &wgsl, &[]).unwrap()
    };
    let values = noise(0, 200_003);
    let x = gpu().vector(&values).unwrap();
    check_gradient(gpu(), &x, &chain("2.0 * (behind - ahead) + cos(x[i])")).unwrap();
    for wrong in [
        "-2.0 * ahead + cos(x[i])",
        "2.1 * (behind - ahead) + cos(x[i])",
        "2.0 * (behind - ahead) + select(cos(x[i]), 0.0, i == n - 1u)",
    ] {
        assert!(matches!(check_gradient(gpu(), &x, &chain(wrong)), Err(Error::Mismatch(_))), "{wrong}");
    }
    assert_eq!(x.to_vec::<f32>().unwrap(), values);
}

#[test]
fn an_objective_that_does_not_compile_names_its_line() {
    assert_refused(
        WgslObjective::new(gpu(), "fn objective(i: u32) -> Term {\n  return Term(y, 0.0);\n}", &[]),
        &["line 2", "`y`"],
    );
}

#[test]
fn a_run_that_overshoots_and_recovers_has_not_diverged() {
    for (outcome, x) in
        on_both(|| descent(0.5).schedule(|step| if step == 0 { 200.0 } else { 1.0 }).steps(40))
    {
        assert!(outcome.stop == Stop::StepLimit && x.abs() < 1e-6, "{:?}", outcome.stop);
    }
}

/// An objective that waits for the evaluation 16 before, which fails unless that has been submitted.
struct Impatient;

impl Objective for Impatient {
    fn loss_terms(&self, _: u64) -> u32 {
        0
    }

    fn bind(&self, buffers: Buffers<'_>) -> fusestep::Result<impl FnMut(&mut wgpu::CommandEncoder)> {
        let mut recorded = std::collections::VecDeque::new();
        Ok(move |encoder: &mut wgpu::CommandEncoder| {
            recorded.push_back(gpu().read_back(encoder, buffers.step.slice(..)).unwrap());
            if recorded.len() > 16 {
                recorded.pop_front().unwrap().wait().unwrap();
            }
        })
    }
}

/// Metal loses the device at some 2,000 unsubmitted passes.
#[test]
fn few_steps_are_ever_unsubmitted_however_rare_the_checks() {
    let x = gpu().vector(&[1.0f32]).unwrap();
    let outcome = descent(0.1).steps(2200).check_every(1100).run(gpu(), &x, &Impatient).unwrap();
    assert_eq!(outcome.progress.steps, 2200);
}
