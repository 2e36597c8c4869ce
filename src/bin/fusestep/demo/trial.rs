//! Solves the demo's problem with one method, and holds the result against the f64 reference.

use std::iter::zip;

use anyhow::{Result, ensure};
use fusestep::minimize::Stop;
use fusestep::{AnyRule, Config, Element, Gpu, Minimize, Params, StateFormat, bf16, reference, schedule};

use super::springs::{PERIOD, Springs};

/// Too few to converge, so that a result still shows the path that its method took.
pub const STEPS: u64 = 40;

/// The share of weights that may pass the error. Methods that step by a sign turn a rounding error
/// into a whole step now and then, and the springs hand that on.
const STRAYS: f64 = 0.1;

/// The most that a result may differ from the reference.
#[derive(Clone, Copy)]
struct Tolerance {
    error: f64,
    /// As a share of the reference's. It covers every weight.
    loss: f64,
}

const FULL: Tolerance = Tolerance { error: 1e-4, loss: 0.01 };
const COMPACT: Tolerance = Tolerance { error: 0.1, loss: 0.25 };

fn lr_factor(step: u64) -> f64 {
    schedule::cosine(step, STEPS, 0.0)
}

/// A rule, and where the reference takes one period with it.
pub struct Trial<'a> {
    springs: &'a Springs,
    pub rule: AnyRule,
    reference: Vec<f64>,
}

pub struct Verdict {
    pub loss: f64,
    /// How near to the reference nine weights in ten are, over the mean distance travelled.
    pub error: f64,
    pub passed: bool,
}

impl<'a> Trial<'a> {
    /// `jitter` is the size of a random shift of the weights at each step.
    fn in_f64(springs: &'a Springs, rule: AnyRule, jitter: f64) -> Result<Self> {
        let mut optimizer = reference::Optimizer::new(rule, &Params::vector(PERIOD as u64))?;
        let mut x: Vec<_> = springs.start.iter().copied().map(f64::from).collect();
        let (mut gradient, mut random) = (vec![0.0; PERIOD], fastrand::Rng::with_seed(0));
        for step in 0..STEPS {
            springs.evaluate(&x, |index, g| gradient[index] = g);
            optimizer.config_mut().lr_factor = lr_factor(step);
            optimizer.step_vector(&mut x, &gradient)?;
            x.iter_mut().for_each(|x| *x += jitter * (2.0 * random.f64() - 1.0));
        }
        Ok(Self { springs, rule, reference: x })
    }

    /// `rule` at its best learning rate among powers of 2, short of those at which a run is so
    /// chaotic that some times f32's rounding would fail it.
    pub fn tuned(springs: &'a Springs, mut rule: AnyRule) -> Result<Self> {
        let mut best = Self::in_f64(springs, rule, 0.0)?;
        for power in -8..=6 {
            *rule.lr_mut() = 2f64.powi(power);
            let trial = Self::in_f64(springs, rule, 0.0)?;
            if springs.mean_loss(&trial.reference) < springs.mean_loss(&best.reference)
                && trial.judge(&Self::in_f64(springs, rule, 1e-6)?.reference, FULL).passed
            {
                best = trial;
            }
        }
        Ok(best)
    }

    /// Solves a ring of `size` on `gpu`, or else on the CPU: with full state in f32, or else in bf16.
    pub fn run(&self, gpu: Option<&Gpu>, size: usize, state: StateFormat) -> Result<Verdict> {
        Ok(if state == StateFormat::Full {
            self.judge(&self.solve(gpu, size, state, |x| x as f32)?, FULL)
        } else {
            self.judge(&self.solve(gpu, size, state, |x| bf16::from_f32(x as f32))?, COMPACT)
        })
    }

    fn solve<T: Element + Into<f64>>(
        &self,
        gpu: Option<&Gpu>,
        size: usize,
        state: StateFormat,
        round: impl Fn(f64) -> T,
    ) -> Result<Vec<T>> {
        let (springs, config) = (self.springs, Config::new(self.rule).state(state));
        let mut x = springs.start.iter().map(|&x| round(x.into())).collect::<Vec<_>>().repeat(size / PERIOD);
        let run = Minimize::new(config).steps(STEPS).check_every(STEPS as u32).schedule(lr_factor);
        let outcome = match gpu {
            Some(gpu) => {
                let vector = gpu.vector(&x)?;
                let outcome = run.run(gpu, &vector, &springs.on_gpu(gpu, T::DTYPE)?)?;
                vector.download(0, &mut x)?;
                outcome
            }
            None => run.run_cpu(&mut x, |_, x, gradient| {
                springs.evaluate(x, |index, g| gradient[index] = round(g))
            })?,
        };
        ensure!(outcome.stop == Stop::StepLimit, "{} ended as {:?}", self.rule.name(), outcome.stop);
        Ok(x)
    }

    fn judge<T: Copy + Into<f64>>(&self, x: &[T], tolerance: Tolerance) -> Verdict {
        let distances =
            zip(&self.reference, &self.springs.start).map(|(end, &start)| (end - f64::from(start)).abs());
        let travelled = distances.sum::<f64>() / PERIOD as f64;
        let mut misses: Vec<_> = zip(x, self.reference.iter().cycle())
            .map(|(&x, expected)| (x.into() - expected).abs() as f32)
            .collect();
        let rank = ((1.0 - STRAYS) * x.len() as f64) as usize;
        let error = f64::from(*misses.select_nth_unstable_by(rank, f32::total_cmp).1) / travelled;
        let (loss, expected) = (self.springs.mean_loss(x), self.springs.mean_loss(&self.reference));
        Verdict {
            loss,
            error,
            passed: error <= tolerance.error && (loss / expected - 1.0).abs() <= tolerance.loss,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_passes_but_not_with_a_rate_that_is_off_by_a_hundredth() {
        let springs = Springs::new();
        for (name, rule) in AnyRule::presets() {
            let mut trial = Trial::tuned(&springs, rule).unwrap();
            let passes = |trial: &Trial<'_>| trial.run(None, 2 * PERIOD, StateFormat::Full).unwrap().passed;
            assert!(passes(&trial), "{name}");
            *trial.rule.lr_mut() *= 1.01;
            assert!(!passes(&trial), "{name}");
        }
    }
}
