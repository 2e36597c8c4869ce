use std::ops::Range;

use super::compare::{Difference, Run, Tolerance};
use super::data::{PERIOD, Peers};
use super::{Packing, Place, Rig};
use crate::formats::Remainder;
use crate::plan::Plan;
use crate::{Config, Dtype, Error, GuardConfig, ParamId, Params, Report, Result, Rule, StateFormat};

/// The elements compared at a time.
const STRETCH: u64 = 1 << 18;

/// About how many tensors are read back by a case that is not thorough.
const SAMPLED_TENSORS: usize = 64;

/// Some steps on seeded random data, whose result is held against the reference.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Case<R> {
    /// Starts each error message.
    pub name: String,
    /// The optimizer.
    pub config: Config<R>,
    /// Its tensors.
    pub params: Params,
    /// Their layout on a GPU. Default: separate.
    pub packing: Packing,
    /// Default: none.
    pub guard: Option<GuardConfig>,
    /// Default: 8.
    pub steps: u32,
    /// Whether some gradients are absent, zero or not finite. Default: true.
    pub awkward: bool,
    /// A gradient that every 13th element gets at every step, in tensors of up to 4,099 elements: one
    /// that is finite, say, but whose result overflows. Default: none.
    pub spike: Option<f32>,
    /// Multiplies the other gradients, which are otherwise about 1. Default: 1.
    pub scale: f32,
    /// Whether to check every element, and not just three stretches in each of some 64 tensors.
    /// Default: true.
    pub thorough: bool,
    /// Seeds the data. Default: 0.
    pub seed: u64,
}

#[derive(Clone, Copy)]
enum Array {
    Weights,
    Average,
    State(&'static str),
}

impl<R: Rule> Case<R> {
    /// A case with the defaults of the fields above.
    pub fn new(name: impl Into<String>, config: impl Into<Config<R>>, params: Params) -> Self {
        let (name, config) = (name.into(), config.into());
        Self {
            name,
            config,
            params,
            packing: Packing::Separate,
            guard: None,
            steps: 8,
            awkward: true,
            spike: None,
            scale: 1.0,
            thorough: true,
            seed: 0,
        }
    }

    /// Runs the case in `place`. Returns the weights' error, ‖result − reference‖ / ‖reference − start‖,
    /// and the rig as the last step left it; or [`Error::Mismatch`] if rounding does not explain a
    /// weight, a state value or the report.
    ///
    /// Formats that round stochastically can follow the reference only overall, so on a GPU they are
    /// also held, element by element, to the CPU, which draws the same noise.
    pub async fn run(&self, place: Place<'_>) -> Result<(f64, Rig<R>)> {
        let plan = Plan::new(&self.config, &self.params)?;
        let mut rig = self.take_steps(place, None).await?;
        let mut reference = self.take_steps(Place::PeriodicReference(self.period()), None).await?;
        let noisy = plan.format != StateFormat::Full;
        let mut twin = match place {
            Place::Gpu(_) if noisy && self.thorough => Some(self.take_steps(Place::Cpu, None).await?),
            _ => None,
        };
        let mismatch = |what: String| Error::Mismatch(format!("{}: {what}", self.name));

        let mut arrays = vec![Array::Weights];
        arrays.extend(plan.averaged.then_some(Array::Average));
        let mut names: Vec<_> =
            plan.classes.iter().flat_map(|class| class.structure.stored().map(|(_, name)| name)).collect();
        names.sort_unstable();
        names.dedup();
        arrays.extend(names.into_iter().map(Array::State));
        let mut weights_error = 0.0;
        for array in arrays {
            let close = Tolerance { of_change: 2e-4, of_value: 1e-7 * f64::from(self.steps + 8) };
            let overall = Tolerance {
                of_change: 0.3,
                of_value: coarsest_rounding(&plan) * f64::from(self.steps).sqrt(),
            };
            // A few stochastically rounded means can all lie near 0, so they are no sample.
            let too_few = |difference: &Difference| matches!(array, Array::State(_)) && difference.count < 32;
            let fails = |difference: &Difference| {
                difference.first_outlier.is_some()
                    && !(noisy && (too_few(difference) || difference.within_overall(overall)))
            };
            let mut difference = self.compare(&plan, array, &mut rig, &mut reference, &mut [], close).await?;
            if fails(&difference) {
                let mut nudged = self.nudged_references(if noisy { 0.02 } else { 1e-5 }).await?;
                difference = self.compare(&plan, array, &mut rig, &mut reference, &mut nudged, close).await?;
            }
            if let Some(outlier) = difference.first_outlier.as_ref().filter(|_| fails(&difference)) {
                return Err(mismatch(format!(
                    "{array}: {outlier} as in the reference; the error is {:.1e}",
                    difference.relative()
                )));
            }
            if let Some(twin) = &mut twin
                && let difference = self.compare(&plan, array, &mut rig, twin, &mut [], close).await?
                && !difference.mostly_within()
            {
                return Err(mismatch(format!(
                    "{array}: {} as on the CPU",
                    difference.first_outlier.unwrap_or_default()
                )));
            }
            if let Array::Weights = array {
                weights_error = difference.relative();
            }
        }

        let (actual, expected) = (rig.report().await?, reference.report().await?);
        if !reports_agree(actual, expected) {
            return Err(mismatch(format!("the report is {actual:?}, not {expected:?}")));
        }
        if self.thorough {
            rig.check_gaps().await.map_err(|error| mismatch(error.to_string()))?;
            for (id, param) in self.params.ids().zip(&self.params.list) {
                let ends = param.len.saturating_sub(STRETCH)..param.len;
                let (actual, expected) = (
                    rig.stored_gradient(id, ends.clone()).await?,
                    reference.stored_gradient(id, ends).await?,
                );
                if !std::iter::zip(actual, expected).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())) {
                    return Err(mismatch(format!("the gradient of `{}` was written", param.name)));
                }
            }
        }
        Ok((weights_error, rig))
    }

    /// References whose gradients are off by the share `size`. Where terms cancel before a sign or
    /// a quotient is taken, rounding alone can change a whole step, and these show where.
    async fn nudged_references(&self, size: f32) -> Result<Vec<Rig<R>>> {
        let mut references = Vec::new();
        for nudge in [[size, size], [-size, -size], [size, -size], [-size, size]] {
            references.push(self.take_steps(Place::PeriodicReference(self.period()), Some(nudge)).await?);
        }
        Ok(references)
    }

    /// `nudge` changes the gradients of even and of odd steps, after they are rounded to their type.
    async fn take_steps(&self, place: Place<'_>, nudge: Option<[f32; 2]>) -> Result<Rig<R>> {
        let mut params = self.params.clone();
        params.list.iter_mut().filter(|_| nudge.is_some()).for_each(|param| param.gradient = Dtype::F32);
        let mut rig = Rig::new(place, self.config.clone(), &params, self.guard, self.packing).await?;
        let peers = self.peers();
        for Peers { ids, longest } in &peers {
            rig.fill(ids, 0, &self.pattern(*longest, 0))?;
        }
        for step in 0..self.steps {
            for Peers { ids, longest } in &peers {
                let (mut gradient, dtype) =
                    (self.pattern(*longest, step + 1), self.params.list[*longest].gradient);
                if let Some(nudge) = nudge {
                    gradient = dtype
                        .decode(&dtype.encode(&gradient))
                        .iter()
                        .map(|g| g + g * nudge[step as usize % 2])
                        .collect();
                }
                rig.fill(ids, 1, &gradient)?;
            }
            let present =
                |(tensor, _): &(u32, ParamId)| !self.awkward || step >= 2 || (tensor + step) % 3 != 2;
            rig.set_present((0..).zip(self.params.ids()).filter(present).map(|(_, id)| id));
            rig.config_mut().lr_factor = self.config.lr_factor * (1.0 - 0.1 * f64::from(step % 4));
            rig.step()?;
        }
        Ok(rig)
    }

    fn stretches(&self, len: u64) -> Vec<Range<u64>> {
        if self.thorough {
            return (0..len).step_by(STRETCH as usize).map(|start| start..len.min(start + STRETCH)).collect();
        }
        let mut starts = vec![0, len.saturating_sub(PERIOD) / 2, len.saturating_sub(PERIOD)];
        starts.dedup();
        starts.into_iter().map(|start| start..len.min(start + PERIOD)).collect()
    }

    async fn compare(
        &self,
        plan: &Plan,
        array: Array,
        rig: &mut Rig<R>,
        standard: &mut Rig<R>,
        nudged: &mut [Rig<R>],
        tolerance: Tolerance,
    ) -> Result<Difference> {
        let mut tensors = Vec::new();
        for (tensor, (id, param)) in self.params.ids().zip(&self.params.list).enumerate() {
            let has = match array {
                Array::Weights => true,
                // One that no step has started is refused.
                Array::Average => standard.average(id, 0..0).await.is_ok(),
                Array::State(name) => plan.slot(tensor, name).is_ok(),
            };
            tensors.extend(has.then_some((tensor, (id, param))));
        }
        if !self.thorough {
            // An odd stride meets every place in a dispatch of two, four or 32 tensors.
            let stride = tensors.len().div_ceil(SAMPLED_TENSORS) | 1;
            tensors = tensors.iter().step_by(stride).chain(tensors.last()).copied().collect();
            tensors.dedup_by_key(|(tensor, _)| *tensor);
        }
        let start = |tensor: usize, range: &Range<u64>| -> Vec<f64> {
            let dtype = self.params.list[tensor].weights;
            let period = if let Array::State(_) = array {
                vec![0.0]
            } else {
                dtype.decode(&dtype.encode(&self.pattern(tensor, 0)))
            };
            period
                .into_iter()
                .map(f64::from)
                .cycle()
                .skip((range.start % self.period()) as usize)
                .take((range.end - range.start) as usize)
                .collect()
        };
        let mut largest_change = 0.0f64;
        for &(tensor, (id, param)) in &tensors {
            let period = 0..param.len.min(self.period());
            let changes = std::iter::zip(start(tensor, &period), array.read(standard, id, period).await?);
            largest_change =
                changes.fold(largest_change, |largest, (start, end)| largest.max((end - start).abs()));
        }
        let mut difference = Difference::default();
        for (tensor, (id, param)) in tensors {
            for range in self.stretches(param.len) {
                let (expected, actual) = (
                    array.read(standard, id, range.clone()).await?,
                    array.read(rig, id, range.clone()).await?,
                );
                let mut slack = vec![0.0f64; expected.len()];
                for reference in &mut *nudged {
                    let shifts = std::iter::zip(array.read(reference, id, range.clone()).await?, &expected);
                    slack
                        .iter_mut()
                        .zip(shifts)
                        .for_each(|(slack, (a, b))| *slack = slack.max(1.1 * (a - b).abs()));
                }
                let run = Run {
                    slack: &slack,
                    tensor: &param.name,
                    first: range.start,
                    start: &start(tensor, &range),
                    expected: &expected,
                    actual: &actual,
                };
                difference.add(&run, tolerance, largest_change);
            }
        }
        Ok(difference)
    }
}

impl Array {
    async fn read<R: Rule>(self, rig: &mut Rig<R>, id: ParamId, range: Range<u64>) -> Result<Vec<f64>> {
        match self {
            Self::Weights => rig.weights(id, range).await,
            Self::Average => rig.average(id, range).await,
            Self::State(name) => rig.values(id, name, range).await,
        }
    }
}

impl std::fmt::Display for Array {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Weights => f.write_str("weights"),
            Self::Average => f.write_str("moving average"),
            Self::State(name) => write!(f, "state `{name}`"),
        }
    }
}

/// The relative size of the last place that is kept of any weight.
fn coarsest_rounding(plan: &Plan) -> f64 {
    let bits = plan.classes.iter().map(|class| match (class.layout.weights, class.layout.remainder) {
        (Dtype::F32, _) | (_, Remainder::Whole) => 23,
        (_, Remainder::Packed) => 12,
        (Dtype::Bf16, Remainder::None) => 7,
        (Dtype::F16, Remainder::None) => 10,
    });
    0.5f64.powi(bits.min().unwrap_or(23))
}

fn reports_agree(actual: Report, expected: Report) -> bool {
    let norms_agree = match (actual.gradient_norm, expected.gradient_norm) {
        (Some(actual), Some(expected)) => (actual - expected).abs() <= 1e-4 * expected,
        (actual, expected) => actual == expected,
    };
    norms_agree && Report { gradient_norm: expected.gradient_norm, ..actual } == expected
}
