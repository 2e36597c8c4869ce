use std::ops::Range;

use super::{Observation, Problem};
use crate::cpu::Optimizer;
use crate::{Config, Element, Error, ParamId, Params, Result, Rule};

pub(super) struct CpuProblem<'a, R, T, F> {
    optimizer: Optimizer<R>,
    id: ParamId,
    x: &'a mut [T],
    gradient: Vec<T>,
    objective: F,
}

impl<'a, R: Rule, T: Element, F> CpuProblem<'a, R, T, F> {
    pub fn new(config: Config<R>, x: &'a mut [T], objective: F) -> Result<Self> {
        let mut params = Params::new();
        let id = params.add("x", x.len() as u64, T::DTYPE);
        let out_of_memory = |()| Error::OutOfMemory {
            needed: size_of_val(x) as u64,
            advice: "a 16-bit vector needs less".into(),
        };
        let gradient = bytemuck::try_zeroed_vec(x.len()).map_err(out_of_memory)?;
        Ok(Self { optimizer: Optimizer::new(config, &params)?, id, x, gradient, objective })
    }
}

impl<R: Rule, T: Element, F: FnMut(u64, &[T], &mut [T]) -> f64> Problem for CpuProblem<'_, R, T, F> {
    async fn advance(&mut self, steps: Range<u64>, lr_factor: &dyn Fn(u64) -> f64) -> Result<Observation> {
        let mut losses = Vec::new();
        if steps.is_empty() {
            losses.push((self.objective)(0, self.x, &mut self.gradient));
        }
        for step in steps {
            self.optimizer.config_mut().lr_factor = lr_factor(step);
            self.optimizer.step_vector(self.x, &self.gradient)?;
            losses.push((self.objective)(step + 1, self.x, &mut self.gradient));
        }
        let gradient =
            self.optimizer.on([(self.id, (&mut *self.x).into(), self.gradient.as_slice().into())])?.measure();
        Ok(Observation { losses, gradient, refused: self.optimizer.report().non_finite > 0 })
    }
}
