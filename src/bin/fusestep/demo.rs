//! `fusestep` with no arguments: every method on one large, badly conditioned problem.

use std::iter::zip;

use anyhow::{Result, ensure};
use fusestep::minimize::{Outcome, Stop, WgslObjective};
use fusestep::{AnyRule, Gpu, Minimize, Params, reference, schedule, wgpu};

use crate::adapters;
use crate::bench::Workload;
use crate::output::{self, cell};
use crate::values::Method;

/// Curvatures and start values repeat after this many elements, so the reference needs no more.
const PERIOD: usize = 509;
const CONDITION: f32 = 1e4;
const STEPS: u64 = 40;

/// The most error that passes. Near the minimum, methods that step by the gradient's sign turn
/// a rounding error into a whole step, so this is far above f32's own.
const TOLERANCE: f64 = 1e-2;

/// f(x) = Σ cᵢxᵢ² / 2.
struct Bowl {
    curvatures: Vec<f32>,
    start: Vec<f32>,
}

fn lr_factor(step: u64) -> f64 {
    schedule::cosine(step, STEPS, 0.0)
}

impl Bowl {
    fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let curvatures =
            (0..PERIOD).map(|index| CONDITION.powf(-(index as f32) / (PERIOD - 1) as f32)).collect();
        Self { curvatures, start: (0..PERIOD).map(|_| random.f32() * 2.0 - 1.0).collect() }
    }

    fn solve_in_f64(&self, rule: AnyRule) -> Result<Vec<f64>> {
        let mut optimizer = reference::Optimizer::new(rule, &Params::vector(PERIOD as u64))?;
        let mut x: Vec<_> = self.start.iter().copied().map(f64::from).collect();
        for step in 0..STEPS {
            let gradient: Vec<_> = zip(&x, &self.curvatures).map(|(x, &c)| x * f64::from(c)).collect();
            optimizer.config_mut().lr_factor = lr_factor(step);
            optimizer.step_vector(&mut x, &gradient)?;
        }
        Ok(x)
    }

    /// `rule` at its best learning rate among powers of 4, with the reference's result.
    fn tune(&self, mut rule: AnyRule) -> Result<(AnyRule, Vec<f64>)> {
        let loss = |x: &[f64]| zip(x, &self.curvatures).map(|(x, &c)| x * x * f64::from(c)).sum::<f64>();
        let mut best = (rule, self.solve_in_f64(rule)?);
        for power in -4..=2 {
            *rule.lr_mut() = 4f64.powi(power);
            let x = self.solve_in_f64(rule)?;
            if loss(&x) < loss(&best.1) {
                best = (rule, x);
            }
        }
        Ok(best)
    }

    fn solve(&self, gpu: Option<&Gpu>, rule: AnyRule, x: &mut [f32]) -> Result<Outcome> {
        zip(&mut *x, self.start.iter().cycle()).for_each(|(x, start)| *x = *start);
        let run = Minimize::new(rule).steps(STEPS).check_every(STEPS as u32).schedule(lr_factor);
        let Some(gpu) = gpu else { return Ok(run.run_cpu(x, |_, x, gradient| self.evaluate(x, gradient))?) };
        let (vector, curvatures) = (gpu.vector(x)?, gpu.vector(&self.curvatures)?);
        let data = [curvatures.slice()?];
        let outcome = run.run(
            gpu,
            &vector,
            &WgslObjective::new(gpu, include_str!("../../../shaders/demo.wgsl"), &data)?,
        )?;
        vector.download(0, x)?;
        Ok(outcome)
    }

    fn evaluate(&self, x: &[f32], gradient: &mut [f32]) -> f64 {
        let period = |(x, gradient): (&[f32], &mut [f32])| {
            zip(&mut *gradient, zip(x, &self.curvatures)).for_each(|(g, (x, c))| *g = c * x);
            f64::from(zip(x, gradient).map(|(x, g)| 0.5 * x * *g).sum::<f32>())
        };
        zip(x.chunks(PERIOD), gradient.chunks_mut(PERIOD)).map(period).sum()
    }

    /// ‖x − reference‖ / ‖reference − start‖ over every element.
    fn error(&self, x: &[f32], reference: &[f64]) -> f64 {
        let pairs = x.chunks(PERIOD).flat_map(|x| zip(x, zip(reference, &self.start)));
        let (errors, changes) = pairs.fold((0.0, 0.0), |(errors, changes), (&x, (reference, &start))| {
            (errors + (f64::from(x) - reference).powi(2), changes + (reference - f64::from(start)).powi(2))
        });
        f64::sqrt(errors / changes)
    }
}

/// Large enough to leave the device's caches, and small enough for all methods in under a minute.
fn size(gpu: Option<&Gpu>) -> u64 {
    let Some(gpu) = gpu else { return 1 << 22 };
    let wanted = match gpu.device().adapter_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 1 << 24,
        wgpu::DeviceType::Cpu => 1 << 20,
        _ => 1 << 22,
    };
    (gpu.device().limits().max_storage_buffer_binding_size / 8).min(wanted)
}

pub async fn run(adapter: Option<&str>) -> Result<()> {
    let gpu = adapters::open_if_any(adapter)?;
    let (gpu, bowl, methods) = (gpu.as_ref(), Bowl::new(), Method::all());
    let (size, place) =
        (size(gpu), gpu.map_or("the CPU".to_owned(), |gpu| adapters::describe(&gpu.device().adapter_info())));
    output::line(format_args!(
        "Minimizing a quadratic of {size} parameters and condition number {CONDITION}, in {STEPS} steps, on {place}."
    ))?;
    if gpu.is_some_and(Gpu::is_software) {
        output::line(adapters::SOFTWARE_NOTE)?;
    }

    let (bar, mut rows, mut failed, mut x) =
        (output::progress(methods.len()), Vec::new(), Vec::new(), vec![0.0; size as usize]);
    for method in methods {
        bar.set_message(method.name);
        let (mut rule, reference) = bowl.tune(method.rule)?;
        let Outcome { stop, progress, .. } = bowl.solve(gpu, rule, &mut x)?;
        let error = bowl.error(&x, &reference);
        if !(stop == Stop::StepLimit && error <= TOLERANCE) {
            failed.push(method.name);
        }
        let workload = Workload::new(method, vec![size]);
        let on_gpu = if gpu.is_some() { Some(workload.measure(gpu).await?) } else { None };
        let on_cpu = workload.measure(None).await?;
        rows.push(vec![
            method.name.to_owned(),
            format!("{:.3}", rule.lr_mut()),
            format!("{:.3e}", progress.losses[0]),
            format!("{:.3e}", progress.losses[progress.losses.len() - 1]),
            format!("{error:.1e}"),
            cell(on_gpu.map(|figures| figures.ms), 3),
            cell(Some(on_cpu.ms), 3),
            cell(Some(on_gpu.unwrap_or(on_cpu).gb_per_s), 1),
            cell(on_gpu.map(|figures| on_cpu.ms / figures.ms), 2),
        ]);
        bar.inc(1);
    }
    drop(bar);
    output::table(
        &["method", "lr", "loss before", "loss after", "error", "GPU ms", "CPU ms", "GB/s", "speed-up"],
        1,
        rows,
    )?;
    output::line(
        "Error is the distance from the f64 reference over the distance travelled. Times are for one step.",
    )?;
    ensure!(failed.is_empty(), "these methods strayed from the reference: {}", failed.join(", "));
    Ok(())
}
