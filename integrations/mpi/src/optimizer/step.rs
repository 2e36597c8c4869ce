use std::iter::zip;
use std::time::{Duration, Instant};

use fusestep::{Measurement, Rule, cpu};

use super::Optimizer;
use crate::exchange::Reduction;
use crate::job::Call;
use crate::{Error, Gradient, Job, Result};

/// What one step did, and where its time went on this rank.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Step {
    /// Whether the guard skipped it for a non-finite gradient. The same on every rank.
    pub skipped: bool,
    /// Averaging the gradients into shards.
    pub reduce_scatter: Duration,
    /// The norm and the update of this rank's shard, with the copies to and from a GPU.
    pub update: Duration,
    /// Gathering the new weights.
    pub all_gather: Duration,
    /// Comparing arguments, norms and errors, which includes waiting for the slowest rank.
    pub agreement: Duration,
}

impl<R: Rule> Optimizer<'_, R> {
    /// Steps the tensors given, by the mean of the ranks' gradients. A tensor that every rank
    /// leaves out keeps its state and step count. *Collective.*
    pub fn step<'a>(&mut self, gradients: impl IntoIterator<Item = Gradient<'a>>) -> Result<Step> {
        let (job, mut step, mut clock) = (self.model.job, Step::default(), Instant::now());
        let mut lap = |stage: &mut Duration| {
            let start = std::mem::replace(&mut clock, Instant::now());
            *stage += clock - start;
        };

        // Making a guard checks its settings, which must fail before any rank has stepped.
        let guard = cpu::Guard::new(*self.shard.settings().1).map_err(Error::from);
        let gradients = guard.and(self.model.arrange(gradients));
        let given: Vec<_> = gradients.iter().flatten().map(Option::is_some).collect();
        let gradients = self.begin(Call::Step, given, gradients)?;
        let (mut replicas, gradients): (Vec<_>, Vec<_>) = zip(&mut self.model.replicas, gradients)
            .filter_map(|(replica, gradient)| Some((replica, gradient?)))
            .unzip();
        lap(&mut step.agreement);

        let mut reductions: Vec<_> = zip(&mut replicas, gradients)
            .map(|(it, whole)| Reduction { dtype: it.dtype, whole, mean: it.mean_gradient.bytes_mut() })
            .collect();
        self.exchange.reduce_scatter(&mut reductions);
        lap(&mut step.reduce_scatter);

        let measured = self.shard.prepare(&mut replicas);
        lap(&mut step.update);
        let total = job.agree(Call::Step, (), measured.map_err(Error::from))?.map(|own| sum(job, own));
        lap(&mut step.agreement);

        self.torn = true;
        let stepped = self.shard.step(&mut replicas, total);
        lap(&mut step.update);
        job.agree(Call::Step, (), stepped.map_err(Error::from))?;
        self.torn = false;
        lap(&mut step.agreement);

        step.skipped = total.is_some_and(|total| total.non_finite > 0);
        if !step.skipped {
            let mut weights: Vec<_> =
                replicas.iter_mut().map(|it| (it.dtype, it.weights.bytes_mut())).collect();
            self.exchange.all_gather(&mut weights);
        }
        lap(&mut step.all_gather);
        Ok(step)
    }
}

/// Adds in rank order, so that every rank gets the same bits and makes the same decision.
fn sum(job: &Job, own: Measurement) -> Measurement {
    let all = job.gather([own.sum_of_squares.to_bits(), own.non_finite]).into_iter();
    all.map(|[squares, non_finite]| Measurement { sum_of_squares: f64::from_bits(squares), non_finite }).sum()
}
