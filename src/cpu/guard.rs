use crate::checkpoint::GuardState;
use crate::guard::{Scaler, Verdict, Watched};
use crate::{GuardConfig, Measurement, Result};

/// Clips, unscales and skips for any number of CPU or reference optimizers, as one.
///
/// ```
/// use fusestep::{Dtype, GuardConfig, Params, Sgd, cpu};
///
/// let mut params = Params::new();
/// let w = params.add("w", 2, Dtype::F32);
/// let mut sgd = cpu::Optimizer::new(Sgd { lr: 1.0, ..Default::default() }, &params)?;
/// let mut guard = cpu::Guard::new(GuardConfig::clip_norm(1.0))?;
///
/// let (mut x, g) = ([0.0f32; 2], [3.0f32, 4.0]);
/// guard.step([sgd.on([(w, x.as_mut_slice().into(), g.as_slice().into())])?])?;
/// assert_eq!(sgd.report().gradient_norm, Some(5.0));
/// assert!((x[0] + 0.6).abs() < 1e-6);
/// # Ok::<(), fusestep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Guard {
    settings: Watched,
    scaler: Scaler,
}

/// An optimizer with the checked tensors of one step, from [`Optimizer::on`](super::Optimizer::on).
#[must_use = "nothing is stepped until a guard takes it"]
pub struct Part<'a>(Box<dyn Guarded + 'a>);

pub(crate) trait Guarded {
    fn measure(&self) -> Measurement;
    fn step(&mut self, verdict: &Verdict);
}

impl<'a> Part<'a> {
    pub(crate) fn new(part: impl Guarded + 'a) -> Self {
        Self(Box::new(part))
    }

    pub(crate) fn step_unguarded(mut self) {
        self.0.step(&Verdict::UNGUARDED);
    }

    /// The size of this part's gradients, for [`Guard::step_measured`].
    pub fn measure(&self) -> Measurement {
        self.0.measure()
    }
}

impl Guard {
    /// Makes a guard.
    pub fn new(config: GuardConfig) -> Result<Self> {
        Ok(Self { settings: Watched::new(config)?, scaler: Scaler::new(&config) })
    }

    /// The settings.
    pub fn config(&self) -> &GuardConfig {
        &self.settings.config
    }

    /// The settings, which may change between steps.
    pub fn config_mut(&mut self) -> &mut GuardConfig {
        self.settings.edit()
    }

    /// What to multiply the loss by for the next step.
    pub fn loss_scale(&self) -> f32 {
        self.settings.restart().unwrap_or(self.scaler).loss_scale
    }

    /// Steps all `parts`, or none if it measures a non-finite gradient in any.
    pub fn step<'a>(&mut self, parts: impl IntoIterator<Item = Part<'a>>) -> Result<()> {
        let parts: Vec<_> = parts.into_iter().collect();
        let total = self.config().measures().then(|| parts.iter().map(Part::measure).sum());
        self.step_with(total, parts)
    }

    /// Steps shards of a model whose gradients, wherever they lie, measure `total`.
    pub fn step_measured<'a>(
        &mut self,
        total: Measurement,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<()> {
        total.validate()?;
        self.step_with(Some(total), parts)
    }

    fn step_with<'a>(
        &mut self,
        total: Option<Measurement>,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) -> Result<()> {
        self.config().validate()?;
        self.settle();
        let verdict = self.scaler.decide(&self.settings.config, total);
        parts.into_iter().for_each(|mut part| part.0.step(&verdict));
        Ok(())
    }

    /// The guard's part of a [`Checkpoint`](crate::Checkpoint).
    pub fn state(&mut self) -> GuardState<'_> {
        self.settle();
        GuardState::new(&mut self.settings.config, &mut self.scaler)
    }

    /// Lets a valid change of the loss scale's setting take effect.
    fn settle(&mut self) {
        if self.config().validate().is_ok() {
            self.scaler = self.settings.restart().unwrap_or(self.scaler);
            self.settings.followed = None;
        }
    }
}
