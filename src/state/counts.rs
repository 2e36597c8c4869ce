//! The part of the state that is not by element: step counts, scalars and the report.

use super::{State, check_counters, check_report};
use crate::step::Counters;
use crate::{ParamId, Report, Result};

impl State<'_> {
    /// The number of the run's next step, from 0: where a loop and its schedule go on after a load.
    /// It counts the steps that a guard skipped, as the loop did.
    pub async fn next_step_async(&mut self) -> Result<u64> {
        let report = self.place.read_report().await?;
        Ok(report.steps_taken.wrapping_add(report.steps_skipped))
    }

    /// The steps that a tensor has taken, which leave out those that were skipped or taken without it.
    pub async fn steps_async(&mut self, id: ParamId) -> Result<u64> {
        Ok(self.counters(self.plan.params.index(id)?).await?.steps)
    }

    /// Sets a tensor's step count, which is below 2⁶³. Before its first step, a rule that carries
    /// scalars, as NAdam and ASGD do, needs [`set_steps_with`](Self::set_steps_with_async).
    pub async fn set_steps_async(&mut self, id: ParamId, steps: u64) -> Result<()> {
        self.set_steps_with_async(id, steps, &[]).await
    }

    /// Sets a tensor's step count together with the scalars, by name, that its rule has after so many steps.
    pub async fn set_steps_with_async(
        &mut self,
        id: ParamId,
        steps: u64,
        scalars: &[(&str, f64)],
    ) -> Result<()> {
        let tensor = self.plan.params.index(id)?;
        let (structure, before) = (&self.plan.class(tensor).structure, self.counters(tensor).await?);
        let mut counters = Counters { steps, ..before };
        for (name, value) in scalars {
            counters.saved[self.scalar_index(tensor, name)?] = *value;
        }
        let unset = structure.scalars.iter().find(|name| scalars.iter().all(|(given, _)| given != *name));
        if let Some(name) = unset.filter(|_| before.steps == 0 && steps > 0) {
            let problem = format!(
                "its `{name}` has no value before the first step; give it to `set_steps_with`, or load a checkpoint"
            );
            return Err(self.error(tensor, problem));
        }
        check_counters(structure, &counters).map_err(|problem| self.error(tensor, problem))?;
        self.place.write_counters(tensor, vec![counters]).await
    }

    /// A scalar that a tensor's rule carries from step to step, such as NAdam's `mu_product`.
    pub async fn scalar_async(&mut self, id: ParamId, name: &str) -> Result<f64> {
        let tensor = self.plan.params.index(id)?;
        let index = self.scalar_index(tensor, name)?;
        Ok(self.counters(tensor).await?.saved[index])
    }

    /// The optimizer's report.
    pub async fn report_async(&mut self) -> Result<Report> {
        self.place.read_report().await
    }

    /// Overwrites the report, and so [`next_step`](Self::next_step_async).
    pub async fn set_report_async(&mut self, report: Report) -> Result<()> {
        check_report(&report)?;
        self.place.write_report(report).await
    }

    blocking! {
        fn next_step = next_step_async(&mut self;) -> u64;
        fn steps = steps_async(&mut self; id: ParamId) -> u64;
        fn set_steps = set_steps_async(&mut self; id: ParamId, steps: u64) -> ();
        fn set_steps_with = set_steps_with_async(&mut self; id: ParamId, steps: u64, scalars: &[(&str, f64)]) -> ();
        fn scalar = scalar_async(&mut self; id: ParamId, name: &str) -> f64;
        fn report = report_async(&mut self;) -> Report;
        fn set_report = set_report_async(&mut self; report: Report) -> ();
    }

    fn scalar_index(&self, tensor: usize, name: &str) -> Result<usize> {
        let structure = &self.plan.class(tensor).structure;
        structure.scalars.iter().position(|scalar| *scalar == name).ok_or_else(|| {
            self.error(
                tensor,
                format!("{} keeps no scalar `{name}`, only {:?}", structure.name, structure.scalars),
            )
        })
    }
}
