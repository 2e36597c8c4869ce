use std::ops::Range;
use std::time::Duration;

use web_time::Instant;
use wgpu::{Buffer, CommandEncoder};

use super::objective::allocate;
use super::{Buffers, Objective, Observation, Problem};
use crate::gpu::{Access, Dispatch, begin_pass};
use crate::{Binding, Config, Dtype, Gpu, Guard, GuardConfig, Optimizer, Params, Result, Rule};

/// The work to put in one submit: far below the two seconds after which Windows resets a GPU.
const SUBMIT_TIME: Duration = Duration::from_millis(50);

/// A few submits to a check let the GPU run while the host records. Metal loses the device at some
/// 2,000 unsubmitted passes, and an objective may have any number, so there it gets them all.
fn most_steps_a_submit(backend: wgpu::Backend) -> u64 {
    if backend == wgpu::Backend::Metal { 1 } else { 16 }
}

pub(super) struct GpuProblem<'a, R> {
    gpu: &'a Gpu,
    optimizer: Optimizer<R>,
    binding: Binding,
    guard: Guard,
    gradient_pass: Box<dyn FnMut(&mut CommandEncoder) + 'a>,
    history: Dispatch,
    losses: Buffer,
    has_loss: bool,
    steps_a_submit: u64,
    most_steps_a_submit: u64,
}

impl<'a, R: Rule> GpuProblem<'a, R> {
    pub async fn new(
        gpu: &'a Gpu,
        config: Config<R>,
        buffers: Buffers<'a>,
        objective: &'a impl Objective,
        check_every: u32,
    ) -> Result<Self> {
        let (resources, mut params) = (&gpu.resources, Params::new());
        let id = params.add("x", buffers.x.len(), buffers.x.dtype());
        let optimizer = Optimizer::new_async(gpu.device(), config, &params).await?;
        let losses = allocate(gpu, 4 * u64::from(check_every)).await?;
        // A software driver pays for every lane at each barrier, however few terms there are.
        let lanes = (objective.loss_terms(buffers.x.len()) / 16).clamp(1, 256);
        let history = resources.caught(|| {
            let source = format!(
                "const WORKGROUP = {}u;\n{}",
                resources.workgroup_size(lanes),
                files!("minimize/sum", "reduce", "minimize/history")
            );
            let layout = resources.layout((0..).zip([Access::Read, Access::Write, Access::Write]));
            Ok(Dispatch {
                pipeline: resources.pipeline(
                    &resources.module("fusestep history", &source),
                    "main",
                    &[&layout],
                ),
                bind_group: resources.bind_group(
                    &layout,
                    (0..).zip([buffers.loss_terms, buffers.step, &losses].map(|buffer| buffer.slice(..))),
                ),
                grid: (1, 1),
            })
        })?;
        Ok(Self {
            gpu,
            binding: optimizer.bind([(id, buffers.x, buffers.gradient)])?,
            optimizer,
            guard: Guard::new(gpu.device(), GuardConfig::default())?,
            gradient_pass: Box::new(resources.caught(|| objective.bind(buffers))?),
            history,
            losses,
            has_loss: objective.loss_terms(buffers.x.len()) > 0,
            steps_a_submit: 1,
            most_steps_a_submit: most_steps_a_submit(gpu.device().adapter_info().backend),
        })
    }

    fn evaluate(&mut self, encoder: &mut CommandEncoder) {
        (self.gradient_pass)(encoder);
        self.history.record(&mut begin_pass(encoder));
    }
}

impl<R: Rule> Problem for GpuProblem<'_, R> {
    async fn advance(&mut self, steps: Range<u64>, lr_factor: &dyn Fn(u64) -> f64) -> Result<Observation> {
        let (gpu, started) = (self.gpu, Instant::now());
        for first in steps.clone().step_by(self.steps_a_submit as usize) {
            gpu.submit(|encoder| {
                for step in first..steps.end.min(first + self.steps_a_submit) {
                    self.optimizer.config_mut().lr_factor = lr_factor(step);
                    self.optimizer.step(encoder, &self.binding)?;
                    self.evaluate(encoder);
                }
                Ok(())
            })?;
        }
        let (gradient, report, ring) = gpu.submit(|encoder| {
            if steps.is_empty() {
                self.evaluate(encoder);
            }
            let gradient = self.guard.measure(encoder, [self.optimizer.on(&self.binding)?])?;
            Ok((gradient, self.optimizer.report(encoder)?, gpu.read_back(encoder, self.losses.slice(..))?))
        })?;
        let (gradient, report, ring) = (
            gradient.wait_async().await?,
            report.wait_async().await?,
            Dtype::F32.decode(&ring.wait_async().await?),
        );

        let step_time = started.elapsed().as_secs_f64() / (steps.end - steps.start) as f64;
        self.steps_a_submit =
            ((SUBMIT_TIME.as_secs_f64() / step_time) as u64).clamp(1, self.most_steps_a_submit);
        let evaluations = (steps.start + 1).min(steps.end)..=steps.end;
        let losses = evaluations
            .filter(|_| self.has_loss)
            .map(|number| ring[(number % ring.len() as u64) as usize].into())
            .collect();
        Ok(Observation { losses, gradient, refused: report.non_finite > 0 })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn on_metal_no_two_evaluations_share_a_submit() {
        assert_eq!(super::most_steps_a_submit(wgpu::Backend::Metal), 1);
    }
}
