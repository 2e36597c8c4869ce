//! The settings of a guard, and the Rust twin of `shaders/guard.wgsl`.

use serde::{Deserialize, Serialize};

use crate::error::in_range;
use crate::{Error, Report, Result};

/// The bounds of a loss scale, 2⁻²⁴ and 2⁶⁴.
pub(crate) const SCALES: std::ops::RangeInclusive<f64> = 1.0 / (1u64 << 24) as f64..=(1u128 << 64) as f64;

/// What a guard does to gradients before the rules see them, in this order: divide by the loss
/// scale, multiply, clip by norm, clip by value. The gradients in memory are not written.
///
/// With `max_norm` or a loss scale the guard measures the global norm, and skips a step whole if
/// any gradient is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GuardConfig {
    /// The factor that the caller multiplied the loss by. Default: none.
    pub loss_scale: LossScale,
    /// No step leaves a dynamic scale below this, unless `initial` is. Below 1 it would make sound f16 gradients
    /// vanish. Default: 1.
    pub min_loss_scale: f64,
    /// Multiplies every gradient, such as by 1/k after summing k batches. Default: 1.
    pub multiplier: f64,
    /// Multiplies every gradient by min(1, `max_norm` / (global L2 norm + 1e-6)). It may be 0. Default: none.
    pub max_norm: Option<f64>,
    /// Clamps each gradient to ±`max_value`. Default: none.
    pub max_value: Option<f64>,
}

/// How the loss is scaled to keep 16-bit gradients in range. Scales lie from 2⁻²⁴ to 2⁶⁴.
///
/// A new setting holds from the next step on, so change it before the forward pass. A dynamic scale starts again from `initial` only if
/// that has changed, or the scale was not dynamic.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum LossScale {
    /// No scaling.
    None,
    /// A constant. `Fixed(1.0)` only measures the norm and skips non-finite steps.
    Fixed(f64),
    /// A scale that follows overflows, as `torch.amp.GradScaler` does.
    Dynamic {
        /// The scale of the first step.
        initial: f64,
        /// Multiplies the scale after `interval` steps in a row without a skip.
        growth: f64,
        /// Multiplies the scale after a skipped step.
        backoff: f64,
        /// Steps between growths.
        interval: u32,
    },
}

impl LossScale {
    /// PyTorch's defaults: start at 65,536, halve on overflow, double after 2,000 clean steps.
    pub const DYNAMIC: Self = Self::Dynamic { initial: 65536.0, growth: 2.0, backoff: 0.5, interval: 2000 };

    pub(crate) fn initial(self) -> f64 {
        match self {
            Self::None => 1.0,
            Self::Fixed(initial) | Self::Dynamic { initial, .. } => initial,
        }
    }
}

impl Default for GuardConfig {
    fn default() -> Self {
        Self {
            loss_scale: LossScale::None,
            min_loss_scale: 1.0,
            multiplier: 1.0,
            max_norm: None,
            max_value: None,
        }
    }
}

impl GuardConfig {
    /// Clips by global L2 norm and does nothing else.
    pub fn clip_norm(max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..Self::default() }
    }

    /// Whether a step under this guard measures the global norm.
    pub fn measures(&self) -> bool {
        self.max_norm.is_some() || self.loss_scale != LossScale::None
    }

    pub(crate) fn least_scale(&self) -> f32 {
        self.min_loss_scale.min(self.loss_scale.initial()) as f32
    }

    /// The ranges keep every product in `guard.wgsl` within f32.
    pub(crate) fn validate(&self) -> Result<()> {
        in_range("multiplier", self.multiplier, 1e-9..=1e9)?;
        in_range("max_norm", self.max_norm.filter(|limit| *limit != 0.0).unwrap_or(1.0), 1e-20..=1e30)?;
        in_range("min_loss_scale", self.min_loss_scale, SCALES)?;
        in_range("max_value", self.max_value.unwrap_or(1.0), 1e-20..=1e30)?;
        in_range("loss_scale", self.loss_scale.initial(), SCALES)?;
        if let LossScale::Dynamic { growth, backoff, interval, .. } = self.loss_scale {
            in_range("growth", growth, 1.0..=1e6)?;
            in_range("backoff", backoff, 1e-6..=1.0)?;
            in_range("interval", interval.into(), 1.0..=u32::MAX.into())?;
        }
        Ok(())
    }
}

pub(crate) fn unmeasured() -> Error {
    Error::Setting("no guard has measured these tensors' last step; step them under one with `max_norm` or a loss scale, such as `LossScale::Fixed(1.0)`".into())
}

/// The size of some gradients as they lie in memory. Those of disjoint shards add up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measurement {
    /// The sum of their squares. It has no meaning unless `non_finite` is 0.
    pub sum_of_squares: f64,
    /// How many are NaN or infinite.
    pub non_finite: u64,
}

impl Measurement {
    pub(crate) fn validate(&self) -> Result<()> {
        // Above the squares of 2⁴⁸ of the largest f32, and within what `Partial` holds.
        if self.non_finite == 0 {
            in_range("sum_of_squares", self.sum_of_squares, 0.0..=1e92)
        } else {
            Ok(())
        }
    }

    /// The L2 norm of the gradients times `factor`; infinite if any is not finite.
    pub(crate) fn norm(&self, factor: f64) -> f64 {
        if self.non_finite == 0 { self.sum_of_squares.sqrt() * factor } else { f64::INFINITY }
    }
}

impl std::iter::Sum for Measurement {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            sum_of_squares: total.sum_of_squares + part.sum_of_squares,
            non_finite: total.non_finite.saturating_add(part.non_finite),
        })
    }
}

/// A guard's settings, which notice when the loss scale's has changed.
#[derive(Clone, Debug)]
pub(crate) struct Watched {
    pub config: GuardConfig,
    /// The setting that the scale follows, once `config` may have another.
    pub followed: Option<LossScale>,
}

impl Watched {
    pub fn new(config: GuardConfig) -> Result<Self> {
        config.validate().map(|()| Self { config, followed: None })
    }

    pub fn edit(&mut self) -> &mut GuardConfig {
        self.followed.get_or_insert(self.config.loss_scale);
        &mut self.config
    }

    /// What the scale is to start again from, if its setting has changed.
    pub fn restart(&self) -> Option<Scaler> {
        let start = |setting: LossScale| (matches!(setting, LossScale::Dynamic { .. }), setting.initial());
        let changed = self.followed.is_some_and(|followed| start(followed) != start(self.config.loss_scale));
        changed.then(|| Scaler::new(&self.config))
    }
}

/// What a guard remembers between steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scaler {
    pub loss_scale: f32,
    pub clean_steps: u32,
}

/// A guard's decision for one step.
#[derive(Clone, Copy)]
pub(crate) struct Verdict {
    pub scale: f64,
    pub max_value: f64,
    /// The step is skipped unless this is 0.
    pub non_finite: u64,
    pub norm: Option<f64>,
    /// The scale but for clipping.
    pub unscale: f64,
    pub loss_scale: f64,
}

impl Verdict {
    pub const UNGUARDED: Self = Self {
        scale: 1.0,
        max_value: f32::MAX as f64,
        non_finite: 0,
        norm: None,
        unscale: 1.0,
        loss_scale: 1.0,
    };

    /// Enters the step in `report` and returns whether it is taken.
    pub fn tally(&self, report: &mut Report, leads: bool) -> bool {
        let taken = self.non_finite == 0;
        let steps = if taken { &mut report.steps_taken } else { &mut report.steps_skipped };
        *steps = steps.wrapping_add(1);
        report.skipped_in_a_row = if taken { 0 } else { report.skipped_in_a_row.wrapping_add(1) };
        report.non_finite = report.non_finite.wrapping_add(if leads { self.non_finite } else { 0 });
        (report.gradient_norm, report.loss_scale) = (self.norm, self.loss_scale);
        taken
    }
}

impl Scaler {
    pub fn new(config: &GuardConfig) -> Self {
        Self { loss_scale: config.loss_scale.initial() as f32, clean_steps: 0 }
    }

    pub fn decide(&mut self, config: &GuardConfig, total: Option<Measurement>) -> Verdict {
        let unscale = config.multiplier / f64::from(self.loss_scale);
        let non_finite = total.map_or(0, |total| total.non_finite);
        let norm = total.filter(|_| non_finite == 0).map(|total| total.norm(unscale));
        let clip = norm.zip(config.max_norm).map_or(1.0, |(norm, limit)| (limit / (norm + 1e-6)).min(1.0));
        self.advance(config, non_finite != 0);
        Verdict {
            scale: unscale * clip,
            max_value: config.max_value.unwrap_or(Verdict::UNGUARDED.max_value),
            non_finite,
            norm,
            unscale,
            loss_scale: self.loss_scale.into(),
        }
    }

    fn advance(&mut self, config: &GuardConfig, skipped: bool) {
        let setting = config.loss_scale;
        let LossScale::Dynamic { growth, backoff, interval, .. } = setting else {
            self.loss_scale = setting.initial() as f32;
            return;
        };
        self.clean_steps = self.clean_steps.saturating_add(1);
        if skipped || self.clean_steps >= interval {
            self.loss_scale *= if skipped { backoff } else { growth } as f32;
            self.clean_steps = 0;
        }
        self.loss_scale = self.loss_scale.clamp(config.least_scale(), *SCALES.end() as f32);
    }
}
