//! A guard's part of a checkpoint.

use super::manifest::SavedGuard;
use crate::error::in_range;
use crate::guard::{SCALES, Scaler};
use crate::state::{Task, done};
use crate::{Error, GuardConfig, LossScale, Result};

/// A guard's settings, loss scale and growth counter, for [`Checkpoint::guard`](crate::Checkpoint::guard)
/// or to read and set.
pub struct GuardState<'a> {
    config: &'a mut GuardConfig,
    place: Box<dyn ScalerPlace + 'a>,
}

pub(crate) trait ScalerPlace {
    fn read(&mut self) -> Task<'_, Scaler>;
    fn write(&mut self, scaler: Scaler) -> Task<'_, ()>;
}

impl ScalerPlace for &mut Scaler {
    fn read(&mut self) -> Task<'_, Scaler> {
        done(**self)
    }

    fn write(&mut self, scaler: Scaler) -> Task<'_, ()> {
        **self = scaler;
        done(())
    }
}

fn is_dynamic(config: &GuardConfig) -> bool {
    matches!(config.loss_scale, LossScale::Dynamic { .. })
}

impl<'a> GuardState<'a> {
    pub(crate) fn new(config: &'a mut GuardConfig, place: impl ScalerPlace + 'a) -> Self {
        Self { config, place: Box::new(place) }
    }

    /// The loss scale, and the steps without a skip that count towards its next growth.
    pub async fn scaler_async(&mut self) -> Result<(f32, u32)> {
        let scaler = self.place.read().await?;
        Ok((scaler.loss_scale, scaler.clean_steps))
    }

    /// Sets what [`scaler`](Self::scaler_async) gives. The loss scale must be dynamic.
    pub async fn set_scaler_async(&mut self, loss_scale: f32, clean_steps: u32) -> Result<()> {
        if !is_dynamic(self.config) {
            return Err(Error::Setting(
                "this guard's loss scale is not dynamic; set it through `config_mut`".into(),
            ));
        }
        in_range("loss_scale", loss_scale.into(), SCALES)?;
        self.place.write(Scaler { loss_scale, clean_steps }).await
    }

    blocking! {
        fn scaler = scaler_async(&mut self;) -> (f32, u32);
        fn set_scaler = set_scaler_async(&mut self; loss_scale: f32, clean_steps: u32) -> ();
    }

    pub(super) async fn save(&mut self) -> Result<SavedGuard> {
        self.config.validate()?;
        Ok(SavedGuard { config: *self.config, scaler: self.place.read().await? })
    }

    /// Takes `saved`, but its scaler only if that goes with the settings as they then stand.
    pub(super) async fn load(&mut self, saved: SavedGuard, keep_settings: bool) -> Result<()> {
        if keep_settings {
            let both_dynamic = is_dynamic(self.config) && is_dynamic(&saved.config);
            return if both_dynamic { self.place.write(saved.scaler).await } else { Ok(()) };
        }
        let fresh = Scaler::new(&saved.config);
        let fits = is_dynamic(&saved.config) || saved.scaler.loss_scale == fresh.loss_scale;
        self.place.write(if fits { saved.scaler } else { fresh }).await?;
        *self.config = saved.config;
        Ok(())
    }
}

impl SavedGuard {
    pub(super) fn validate(&self) -> Result<()> {
        let valid = self
            .config
            .validate()
            .and_then(|()| in_range("loss_scale", self.scaler.loss_scale.into(), SCALES));
        valid.map_err(|error| Error::Checkpoint(format!("its guard: {error}")))
    }
}
