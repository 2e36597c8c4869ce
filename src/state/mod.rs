//! Reading and writing an optimizer's state, the same way in every place and format.

mod counts;
mod place;
mod settings;
mod validity;

use std::ops::{Bound, Range, RangeBounds};

pub(crate) use place::{Field, GRAIN, Piece, Place, Task, batches, chunks, done};
pub(crate) use settings::{SavedGroup, SavedSettings, Settings, TakenSettings};
pub(crate) use validity::{check_counters, check_planes, check_report, check_values, check_weights};

use crate::formats::Decoded;
use crate::formats::noise::Noise;
use crate::plan::Plan;
use crate::step::Counters;
use crate::{Dtype, Error, ParamId, Result};

/// Access to an optimizer's state, as f32 whatever its format, and in bounded extra memory.
/// Whatever a [`Checkpoint`](crate::Checkpoint) holds of it can be read and set.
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
            if values.len() != len {
                return Err(self.error(
                    tensor,
                    format!("`{name}` has {} values, but the first has {len}", values.len()),
                ));
            }
            check_values(&class.structure, slot, values.iter().copied())
                .map_err(|problem| self.error(tensor, problem))?;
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
            self.place.write(&[Piece { tensor, field: Field::Planes, range: chunk, arrays: planes }]).await?;
        }
        Ok(())
    }

    /// The elements `range` of a tensor's weights, with the extra bits that the optimizer keeps
    /// for 16-bit ones. The state must have been opened with these weights.
    pub async fn weights_async(&mut self, id: ParamId, range: impl RangeBounds<u64>) -> Result<Vec<f32>> {
        let (tensor, wanted) = self.resolve_weights(id, range).await?;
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
        let (tensor, wanted) =
            self.resolve_weights(id, start..start.saturating_add(values.len() as u64)).await?;
        let layout = &self.plan.class(tensor).layout;
        check_weights(layout, values).map_err(|problem| self.error(tensor, problem))?;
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
            let piece = |field, arrays| Piece { tensor, field, range: chunk.clone(), arrays };
            self.place.write(&[piece(Field::Planes, planes), piece(Field::Weights, weights)]).await?;
        }
        Ok(())
    }

    /// The elements `range` of a tensor's moving average. One that has not started is refused.
    pub async fn average_async(&mut self, id: ParamId, range: impl RangeBounds<u64>) -> Result<Vec<f32>> {
        let (tensor, wanted) = self.resolve(id, range)?;
        let Counters { started, swapped, .. } = self.counters(tensor).await?;
        self.plan.check_average(tensor, started, swapped)?;
        let mut values = self.result(&wanted)?;
        for chunk in self.chunks(tensor, &wanted) {
            values.extend_from_slice(
                &Dtype::F32.decode(&self.read(tensor, Field::Average, &chunk).await?[0])
                    [overlap(&chunk, &wanted).0],
            );
        }
        Ok(values)
    }

    /// Overwrites a tensor's moving average from element `start` on. One that has not started must
    /// be set whole, which starts it.
    pub async fn set_average_async(&mut self, id: ParamId, start: u64, values: &[f32]) -> Result<()> {
        self.plan.require_average()?;
        let (tensor, wanted) = self.resolve(id, start..start.saturating_add(values.len() as u64))?;
        if let Some(bad) = values.iter().find(|value| !value.is_finite()) {
            return Err(self.error(tensor, format!("its moving average cannot be {bad:?}")));
        }
        let (counters, len) = (self.unswapped(tensor).await?, self.plan.params.list[tensor].len);
        if !counters.started && wanted != (0..len) {
            let problem = format!("its moving average has not started; set all {len} elements in one call");
            return Err(self.error(tensor, problem));
        }
        for chunk in self.chunks(tensor, &wanted) {
            let (mut arrays, (inside, given)) =
                (self.read(tensor, Field::Average, &chunk).await?, overlap(&chunk, &wanted));
            arrays[0][4 * inside.start..4 * inside.end].copy_from_slice(bytemuck::cast_slice(&values[given]));
            self.place.write(&[Piece { tensor, field: Field::Average, range: chunk, arrays }]).await?;
        }
        self.place.write_counters(tensor, vec![Counters { started: true, ..counters }]).await
    }

    blocking! {
        fn values = values_async(&mut self; id: ParamId, name: &str, range: impl RangeBounds<u64>) -> Vec<f32>;
        fn set_values = set_values_async(&mut self; id: ParamId, start: u64, values: &[(&str, &[f32])]) -> ();
        fn weights = weights_async(&mut self; id: ParamId, range: impl RangeBounds<u64>) -> Vec<f32>;
        fn set_weights = set_weights_async(&mut self; id: ParamId, start: u64, values: &[f32]) -> ();
        fn average = average_async(&mut self; id: ParamId, range: impl RangeBounds<u64>) -> Vec<f32>;
        fn set_average = set_average_async(&mut self; id: ParamId, start: u64, values: &[f32]) -> ();
    }

    /// Noise for rounding outside a step. It is keyed apart from the steps' own.
    pub(crate) fn noise(&self, tensor: usize, steps: u64, start: u64) -> Noise {
        let param = &self.plan.params.list[tensor];
        Noise::new(u64::MAX, param.key, steps, param.offset + start)
    }

    pub(crate) fn error(&self, tensor: usize, problem: String) -> Error {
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

    async fn resolve_weights(
        &mut self,
        id: ParamId,
        range: impl RangeBounds<u64>,
    ) -> Result<(usize, Range<u64>)> {
        let (tensor, range) = self.resolve(id, range)?;
        if !self.place.has_weights(tensor) {
            return Err(
                self.error(tensor, "its weights were not given; pass them to `state_with_weights`".into())
            );
        }
        self.unswapped(tensor).await?;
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

    /// The counters of a tensor whose weights and average are each in their own place.
    async fn unswapped(&mut self, tensor: usize) -> Result<Counters> {
        let counters = self.counters(tensor).await?;
        self.plan.check_not_swapped(tensor, counters.swapped).map(|()| counters)
    }

    async fn read(&mut self, tensor: usize, field: Field, chunk: &Range<u64>) -> Result<Vec<Vec<u8>>> {
        let mut piece = Piece::zeroed(self.plan, tensor, field, chunk.clone());
        self.place.read(std::slice::from_mut(&mut piece)).await?;
        Ok(piece.arrays)
    }

    async fn decoded(&mut self, tensor: usize, chunk: &Range<u64>) -> Result<(Vec<Vec<u8>>, Decoded)> {
        let planes = self.read(tensor, Field::Planes, chunk).await?;
        let decoded =
            Decoded::new(&self.plan.class(tensor).layout, &planes, (chunk.end - chunk.start) as usize);
        Ok((planes, decoded))
    }
}
