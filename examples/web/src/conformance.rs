//! Runs every shader of the library through this browser's compiler, and checks the results.

use fusestep::conformance::{Case, Place, rule_cases, step_cases};
use fusestep::minimize::{Stop, WgslObjective, check_gradient_async};
use fusestep::{Adam, AnyRule, Launch, Minimize};
use wasm_bindgen::prelude::*;

use crate::Device;

const BOWL: &str = "fn objective(i: u32) -> Term { return Term(x[i] * x[i], 2.0 * x[i]); }";

/// A software adapter would otherwise never run the kernels in this shape.
fn launched_as_on_hardware(mut case: Case<AnyRule>) -> Case<AnyRule> {
    case.name += ", launched as on hardware";
    case.config = case.config.launch(Launch { workgroup_size: 256, units: 1 });
    case
}

#[wasm_bindgen]
pub struct Conformance(Vec<Case<AnyRule>>);

#[wasm_bindgen]
impl Conformance {
    /// Every rule in every format, and whole steps with groups and guards.
    pub fn all() -> Conformance {
        let rules = rule_cases();
        let adam = rules.iter().filter(|case| case.name.starts_with("AdamW,"));
        let hardware: Vec<_> = adam.cloned().map(launched_as_on_hardware).collect();
        Self([rules, step_cases(), hardware].concat())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|case| case.name.clone()).collect()
    }

    /// Fails with the first value that differs from the reference.
    pub async fn check(&self, device: &Device, index: usize) -> Result<(), JsError> {
        let case = self.0.get(index).ok_or_else(|| JsError::new("there is no such case"))?;
        case.run(Place::Gpu(&device.0)).await?;
        Ok(())
    }

    /// `Minimize` has shaders that no case uses.
    #[wasm_bindgen(js_name = checkMinimize)]
    pub async fn check_minimize(device: &Device) -> Result<(), JsError> {
        let gpu = &device.0;
        let x = gpu.vector_async(&[1.0f32; 1000]).await?;
        let bowl = WgslObjective::new_async(gpu, BOWL, &[]).await?;
        check_gradient_async(gpu, &x, &bowl).await?;
        let run = Minimize::new(Adam { lr: 0.1, ..Default::default() }).gradient_norm(1e-2);
        let outcome = run.run_async(gpu, &x, &bowl).await?;
        let arrived = x.to_vec_async::<f32>().await?.iter().all(|x| x.abs() < 1e-3);
        if outcome.stop == Stop::GradientNorm && arrived && outcome.progress.losses[0] == 1000.0 {
            return Ok(());
        }
        Err(JsError::new(&format!("`Minimize` did not go down a bowl: {outcome:?}")))
    }
}
