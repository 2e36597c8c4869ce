use serde::{Deserialize, Serialize};

/// What an optimizer has done so far. Counts run from its creation and survive a checkpoint.
///
/// Over the shards of one model, `non_finite` adds up to the whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Steps that updated the weights.
    pub steps_taken: u64,
    /// Steps that a guard skipped whole for a non-finite gradient.
    pub steps_skipped: u64,
    /// Those skipped since the last step that was taken. More than a few, and the run has diverged.
    #[serde(default)]
    pub skipped_in_a_row: u64,
    /// Elements left as they were because their gradient, its square or their result was not
    /// finite. A skipped step adds the non-finite gradients of all optimizers under its guard.
    pub non_finite: u64,
    /// The last step's global L2 norm, unscaled and before clipping. `None` if that step
    /// measured no norm or was skipped.
    pub gradient_norm: Option<f64>,
    /// The loss scale for the next step; 1 without loss scaling.
    pub loss_scale: f64,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            steps_taken: 0,
            steps_skipped: 0,
            skipped_in_a_row: 0,
            non_finite: 0,
            gradient_norm: None,
            loss_scale: 1.0,
        }
    }
}
