//! Reading and writing an optimizer's state, the same way in every place and format.

mod place;
mod settings;

use std::ops::{Bound, Range, RangeBounds};

pub(crate) use place::{Field, GRAIN, Place, Task, chunks, done};
pub(crate) use settings::{SavedSettings, Settings};

use crate::formats::noise::Noise;
use crate::formats::{Decoded, STATE_LIMIT};
use crate::plan::Plan;
use crate::rules::Kind;
use crate::step::Counters;
use crate::{Dtype, Error, ParamId, Result};

/// Access to an optimizer's state, as f32 whatever its format, and in bounded extra memory.
///
/// ```
/// # use fusestep::{Adam, Params, cpu};
/// # let params = Params::vector(2);
/// # let x = params.id("x").unwrap();
/// let mut adam = cpu::Optimizer::new(Adam::default(), &params)?;
/// let mut state = adam.state();
/// state.set_values(x, 0, &[("exp_avg", &[0.5, 0.25]), ("exp_avg_sq", &[1.0, 1.0])])?;
/// state.set_steps(x, 100)?;
/// assert_eq!(state.values(x, "exp_avg", 1..)?, [0.25]);
/// # Ok::<(), fusestep::Error>(())
/// ```
pub struct State<'a> {
    pub(crate) settings: &'a mut dyn Settings,
    pub(crate) plan: &'a Plan,
    pub(crate) place: Box<dyn Place + 'a>,
}

/// Where the elements of `wanted` that lie in `chunk` are: in the chunk, and in `wanted`.
fn overlap(chunk: &Range<u64>, wanted: &Range<u64>) -> (Range<usize>, Range<usize>) {
    let (start, end) = (chunk.start.max(wanted.start), chunk.end.min(wanted.end));
    let from = |origin: u64| (start - origin) as usize..(end - origin) as usize;
    (from(chunk.start), from(wanted.start))
}

impl<'a> State<'a> {
    pub(crate) fn new(settings: &'a mut dyn Settings, plan: &'a Plan, place: impl Place + 'a) -> Self {
        Self { settings, plan, place: Box::new(place) }
    }

    /// The steps that a tensor has taken.
    pub async fn steps_async(&mut self, id: ParamId) -> Result<u64> {
        Ok(self.counters(self.plan.params.index(id)?).await?.steps)
    }

    /// Sets a tensor's step count, which is below 2⁶³. A rule that carries scalars from step to step,
    /// as NAdam and ASGD do, must have taken a step or loaded a checkpoint first.
    pub async fn set_steps_async(&mut self, id: ParamId, steps: u64) -> Result<()> {
        let tensor = self.plan.params.index(id)?;
        if i64::try_from(steps).is_err() {
            return Err(self.error(tensor, format!("a step count must be below 2⁶³, but is {steps}")));
        }
        let counters = self.counters(tensor).await?;
        if let Some(scalar) =
            self.plan.class(tensor).structure.scalars.first().filter(|_| counters.steps == 0 && steps > 0)
        {
            return Err(self.error(
                tensor,
                format!("its `{scalar}` has no value before the first step; load a checkpoint instead"),
            ));
        }
        self.place.write_counters(tensor, vec![Counters { steps, ..counters }]).await
    }

    /// The elements `range` of the state value called `name`, such as `exp_avg`.
    pub async fn values_async(
        &mut self,
        id: ParamId,
        name: &str,
        range: impl RangeBounds<u64>,
    ) -> Result<Vec<f32>> {
        let (tensor, wanted) = self.resolve(id, range)?;
        let slot = self.plan.slot(tensor, name)?;
        let mut values = self.result(&wanted)?;
        for chunk in self.chunks(tensor, &wanted) {
            let (_, decoded) = self.decoded(tensor, &chunk).await?;
            values.extend_from_slice(&decoded.slots[slot][overlap(&chunk, &wanted).0]);
        }
        Ok(values)
    }

    /// Overwrites state values, by name, from element `start` on. Compact moments are stored as
    /// one, so set both of them in one call.
    pub async fn set_values_async(
        &mut self,
        id: ParamId,
        start: u64,
        values: &[(&str, &[f32])],
    ) -> Result<()> {
        let len = values.first().map_or(0, |(_, values)| values.len());
        let (tensor, wanted) = self.resolve(id, start..start.saturating_add(len as u64))?;
        let class = self.plan.class(tensor);
        let slots =
            values.iter().map(|(name, _)| self.plan.slot(tensor, name)).collect::<Result<Vec<_>>>()?;
        for ((name, values), &slot) in values.iter().zip(&slots) {
            let squares = class.structure.slots[slot].1 == Some(Kind::Squares);
            if values.len() != len {
                return Err(self.error(
                    tensor,
                    format!("`{name}` has {} values, but the first has {len}", values.len()),
                ));
            }
            if let Some(bad) =
                values.iter().find(|value| !(value.abs() < STATE_LIMIT && (!squares || **value >= 0.0)))
            {
                return Err(self.error(tensor, format!("`{name}` cannot be {bad:?}")));
            }
        }
        if class.layout.moments().is_some_and(|mean| slots.contains(&mean) != slots.contains(&(mean + 1))) {
            return Err(self.error(tensor, "its two moments are stored as one; set both in one call".into()));
        }

        let counters = self.counters(tensor).await?;
        for chunk in self.chunks(tensor, &wanted) {
            let (mut planes, mut decoded) = self.decoded(tensor, &chunk).await?;
            let (inside, given) = overlap(&chunk, &wanted);
            for ((_, values), &slot) in values.iter().zip(&slots) {
                decoded.slots[slot][inside.clone()].copy_from_slice(&values[given.clone()]);
            }
            let mut encoded = planes.clone();
            decoded.encode(&class.layout, self.noise(tensor, counters.steps, chunk.start), &mut encoded);
            for ((plane, encoded), kind) in planes.iter_mut().zip(encoded).zip(&class.layout.planes) {
                let bytes = inside.start * kind.size()..inside.end * kind.size();
                plane[bytes.clone()].copy_from_slice(&encoded[bytes]);
            }
            self.place.write(tensor, Field::Planes, chunk, &planes).await?;
        }
        Ok(())
    }

    /// The elements `range` of a tensor's weights, with the extra bits that the optimizer keeps
    /// for 16-bit ones. The state must have been opened with these weights.
    pub async fn weights_async(&mut self, id: ParamId, range: impl RangeBounds<u64>) -> Result<Vec<f32>> {
        let (tensor, wanted) = self.resolve_weights(id, range)?;
        let mut values = self.result(&wanted)?;
        for chunk in self.chunks(tensor, &wanted) {
            let (_, Decoded { remainders, .. }) = self.decoded(tensor, &chunk).await?;
            let stored = self.read(tensor, Field::Weights, &chunk).await?;
            let weights = self.plan.class(tensor).layout.decode_weights(&stored[0], &remainders);
            values.extend_from_slice(&weights[overlap(&chunk, &wanted).0]);
        }
        Ok(values)
    }

    /// Overwrites a tensor's weights and their extra bits, from element `start` on.
    pub async fn set_weights_async(&mut self, id: ParamId, start: u64, values: &[f32]) -> Result<()> {
        let (tensor, wanted) = self.resolve_weights(id, start..start.saturating_add(values.len() as u64))?;
        let layout = &self.plan.class(tensor).layout;
        if let Some(bad) = values.iter().find(|value| !(..=layout.weight_limit()).contains(&value.abs())) {
            return Err(self.error(tensor, format!("{} weights cannot be {bad:?}", layout.weights)));
        }
        for chunk in self.chunks(tensor, &wanted) {
            let (mut planes, Decoded { mut remainders, .. }) = self.decoded(tensor, &chunk).await?;
            let mut weights = self.read(tensor, Field::Weights, &chunk).await?;
            let ((inside, given), size) = (overlap(&chunk, &wanted), layout.weights.size());
            let noise = self.noise(tensor, 0, chunk.start).skip(inside.start);
            layout.encode_weights(
                &values[given],
                noise,
                &mut weights[0][inside.start * size..inside.end * size],
                &mut remainders[inside],
            );
            layout.encode_remainders(&remainders, &mut planes);
            self.place.write(tensor, Field::Planes, chunk.clone(), &planes).await?;
            self.place.write(tensor, Field::Weights, chunk, &weights).await?;
        }
        Ok(())
    }

    /// The elements `range` of a tensor's moving average, which is 0 until its first step.
    pub async fn average_async(&mut self, id: ParamId, range: impl RangeBounds<u64>) -> Result<Vec<f32>> {
        self.plan.require_average()?;
        let (tensor, wanted) = self.resolve(id, range)?;
        let mut values = self.result(&wanted)?;
        for chunk in self.chunks(tensor, &wanted) {
            values.extend_from_slice(
                &Dtype::F32.decode(&self.read(tensor, Field::Average, &chunk).await?[0])
                    [overlap(&chunk, &wanted).0],
            );
        }
        Ok(values)
    }

    blocking! {
        fn steps = steps_async(&mut self; id: ParamId) -> u64;
        fn set_steps = set_steps_async(&mut self; id: ParamId, steps: u64) -> ();
        fn values = values_async(&mut self; id: ParamId, name: &str, range: impl RangeBounds<u64>) -> Vec<f32>;
        fn set_values = set_values_async(&mut self; id: ParamId, start: u64, values: &[(&str, &[f32])]) -> ();
        fn weights = weights_async(&mut self; id: ParamId, range: impl RangeBounds<u64>) -> Vec<f32>;
        fn set_weights = set_weights_async(&mut self; id: ParamId, start: u64, values: &[f32]) -> ();
        fn average = average_async(&mut self; id: ParamId, range: impl RangeBounds<u64>) -> Vec<f32>;
    }

    /// Noise for rounding outside a step. It is keyed apart from the steps' own.
    pub(crate) fn noise(&self, tensor: usize, steps: u64, start: u64) -> Noise {
        let param = &self.plan.params.list[tensor];
        Noise::new(u64::MAX, param.key, steps, param.offset + start)
    }

    fn error(&self, tensor: usize, problem: String) -> Error {
        Error::tensor(&self.plan.params.list[tensor].name, problem)
    }

    fn resolve(&self, id: ParamId, range: impl RangeBounds<u64>) -> Result<(usize, Range<u64>)> {
        let tensor = self.plan.params.index(id)?;
        let len = self.plan.params.list[tensor].len;
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => len,
        };
        self.plan.params.list[tensor].check_range(&(start..end))?;
        Ok((tensor, start..end))
    }

    fn resolve_weights(&self, id: ParamId, range: impl RangeBounds<u64>) -> Result<(usize, Range<u64>)> {
        let (tensor, range) = self.resolve(id, range)?;
        if !self.place.has_weights(tensor) {
            return Err(
                self.error(tensor, "its weights were not given; pass them to `state_with_weights`".into())
            );
        }
        Ok((tensor, range))
    }

    fn result(&self, range: &Range<u64>) -> Result<Vec<f32>> {
        let (len, mut values) = (range.end - range.start, Vec::new());
        if usize::try_from(len).is_ok_and(|len| values.try_reserve_exact(len).is_ok()) {
            return Ok(values);
        }
        Err(Error::OutOfMemory { needed: len * 4, advice: "ask for a shorter range".into() })
    }

    fn chunks(&self, tensor: usize, wanted: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        chunks(wanted.clone(), self.plan.params.list[tensor].len)
    }

    async fn counters(&mut self, tensor: usize) -> Result<Counters> {
        Ok(self.place.read_counters(tensor..tensor + 1).await?[0])
    }

    async fn read(&mut self, tensor: usize, field: Field, chunk: &Range<u64>) -> Result<Vec<Vec<u8>>> {
        let mut arrays = Vec::new();
        field.size(&self.plan.class(tensor).layout, chunk.end - chunk.start, &mut arrays);
        self.place.read(tensor, field, chunk.clone(), &mut arrays).await?;
        Ok(arrays)
    }

    async fn decoded(&mut self, tensor: usize, chunk: &Range<u64>) -> Result<(Vec<Vec<u8>>, Decoded)> {
        let planes = self.read(tensor, Field::Planes, chunk).await?;
        let decoded =
            Decoded::new(&self.plan.class(tensor).layout, &planes, (chunk.end - chunk.start) as usize);
        Ok((planes, decoded))
    }
}
