//! Checks and times one method on a large vector.

use std::time::Duration;

use fusestep::conformance::{Case, Place, Rig};
use fusestep::{AnyRule, Params};
use wasm_bindgen::prelude::*;
use web_time::Instant;

use crate::Device;

const CHECKED_STEPS: u32 = 4;

/// Long enough to hide the browser's coarse clock and the wait for a read-back.
const TIMED_FOR: Duration = Duration::from_millis(300);

#[wasm_bindgen]
pub struct Trial {
    /// The distance from the f64 reference, over the distance travelled.
    pub error: f64,
    /// For one step.
    pub milliseconds: f64,
    /// Read plus written by one step.
    pub bytes: f64,
}

#[wasm_bindgen]
impl Trial {
    /// Fails if any weight or state value strays from the reference.
    pub async fn run(device: &Device, method: &str, len: u32) -> Result<Trial, JsError> {
        let mut case = Case::<AnyRule>::new(method, method.parse::<AnyRule>()?, Params::vector(len.into()));
        (case.steps, case.awkward) = (CHECKED_STEPS, false);
        let (error, mut rig) = case.run(Place::Gpu(&device.0)).await?;
        Ok(Self {
            error,
            milliseconds: time_of_a_step(&mut rig).await?.as_secs_f64() * 1e3,
            bytes: case.config.footprint(&case.params)?.moved as f64,
        })
    }
}

async fn time_of_a_step(rig: &mut Rig<AnyRule>) -> fusestep::Result<Duration> {
    let mut steps = 1;
    loop {
        let started = Instant::now();
        for _ in 0..steps {
            rig.step()?;
        }
        // The report arrives only after every step before it.
        rig.report().await?;
        if started.elapsed() >= TIMED_FOR {
            return Ok(started.elapsed() / steps);
        }
        steps *= 2;
    }
}
