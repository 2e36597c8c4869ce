mod checkpoint;
mod step;

use std::hash::Hash;

use fusestep::{Config, Dtype, Element, GuardConfig, Report, Rule};

pub use step::Step;

use crate::exchange::Exchange;
use crate::job::Call;
use crate::shard::{self, Shard};
use crate::{Error, Model, Place, Result, Tensor};

/// An optimizer whose state is split evenly over the ranks. The [crate's guide](crate) has an
/// example.
///
/// Methods marked *collective* must be called by all ranks, in the same order and with the same
/// settings. They check that, and succeed on every rank or on none.
pub struct Optimizer<'j, R> {
    model: Model<'j>,
    shard: Box<dyn Shard<R>>,
    exchange: Exchange<'j>,
    /// Without a guard the shard has one that does nothing, and checkpoints hold none.
    guarded: bool,
    /// Set while some ranks may have changed and others not.
    torn: bool,
}

impl<'j, R: Rule> Optimizer<'j, R> {
    /// Gives every rank the weights of rank 0, and allocates this rank's share of the state in
    /// `place`: [`Place::Cpu`] or a [`Gpu`](fusestep::Gpu). `guard` acts on the mean gradient of
    /// the whole model. *Collective.*
    pub fn new(
        mut model: Model<'j>,
        config: impl Into<Config<R>>,
        guard: Option<GuardConfig>,
        place: impl Into<Place>,
    ) -> Result<Self> {
        let (job, config, place) = (model.job, config.into(), place.into());
        let tensors: Vec<_> = model.replicas.iter().map(|it| (&it.name, it.len, it.dtype)).collect();
        let (guarded, guard) = (guard.is_some(), guard.unwrap_or_default());
        job.agree(Call::New, (tensors, describe(&config, &guard), guarded), Ok(()))?;

        model.replicas.iter_mut().for_each(|replica| job.broadcast(0, replica.weights.bytes_mut()));
        let shard = shard::new(place, config, guard, &model.params, &mut model.replicas);
        let shard = job.agree(Call::New, (), shard.map_err(Error::from))?;
        let exchange = Exchange::new(job);
        Ok(Self { model, shard, exchange, guarded, torn: false })
    }

    /// All of a tensor's weights, which are the same on every rank.
    pub fn weights<T: Element>(&self, tensor: Tensor<T>) -> Result<&[T]> {
        self.require_whole()?;
        Ok(bytemuck::cast_slice(self.model.replicas[self.model.position(tensor.id())?].weights.bytes()))
    }

    /// The settings.
    pub fn config(&self) -> &Config<R> {
        self.shard.settings().0
    }

    /// The settings, whose numbers may change between steps, alike on every rank.
    pub fn config_mut(&mut self) -> &mut Config<R> {
        self.shard.settings_mut().0
    }

    /// The guard's settings, if there is one. They may change between steps, alike on every rank.
    pub fn guard_mut(&mut self) -> Option<&mut GuardConfig> {
        self.guarded.then(|| self.shard.settings_mut().1)
    }

    /// What to multiply the loss by for the next step.
    pub fn loss_scale(&self) -> Result<f32> {
        Ok(self.shard.loss_scale()?)
    }

    /// What the optimizer has done so far, over all ranks. *Collective.*
    pub fn report(&self) -> Result<Report> {
        self.begin(Call::Report, (), Ok(()))?;
        let mut report = self.settle(Call::Report, self.shard.report())?;
        let all = self.model.job.gather([report.non_finite]);
        report.non_finite = all.iter().map(|[own]| *own).fold(0, u64::wrapping_add);
        Ok(report)
    }

    /// All of a tensor's [moving average](Config::average), gathered on every rank. *Collective.*
    pub fn average<T: Element>(&mut self, tensor: Tensor<T>) -> Result<Vec<f32>> {
        let position = self.model.position(tensor.id());
        let position = self.begin(Call::Average, position.as_ref().ok().copied(), position)?;
        let own = self.shard.state().average(tensor.id(), ..);
        let (own, replica) = (self.settle(Call::Average, own)?, &self.model.replicas[position]);
        let mut whole = vec![0.0; replica.len];
        whole[replica.shard.clone()].copy_from_slice(&own);
        self.exchange.all_gather(&mut [(Dtype::F32, bytemuck::cast_slice_mut(&mut whole))]);
        Ok(whole)
    }

    /// Opens a collective call, whose `arguments` and settings must be the same on every rank.
    fn begin<T>(&self, call: Call, arguments: impl Hash, checked: Result<T>) -> Result<T> {
        self.model.job.agree(call, (arguments, self.describe()), self.require_whole().and(checked))
    }

    /// Closes a stage that each rank did alone.
    fn settle<T>(&self, call: Call, outcome: fusestep::Result<T>) -> Result<T> {
        self.model.job.agree(call, (), outcome.map_err(Error::from))
    }

    fn require_whole(&self) -> Result<()> {
        if self.torn { Err(Error::Torn) } else { Ok(()) }
    }

    fn describe(&self) -> String {
        let (config, guard) = self.shard.settings();
        describe(config, guard)
    }
}

/// Text that is equal on two ranks if their settings are. Only `Debug` shows a group's members and
/// the state format. It also shows each id's serial number, which differs between processes.
fn describe<R: Rule>(config: &Config<R>, guard: &GuardConfig) -> String {
    let text = format!("{config:?} {guard:?}");
    text.split("serial: ").map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit())).collect()
}
