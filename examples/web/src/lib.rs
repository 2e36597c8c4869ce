//! The page's Rust half: everything that touches the GPU. The scripts in `page/` draw and listen.

mod conformance;
mod race;
mod trial;

use fusestep::{AnyRule, Gpu};
use wasm_bindgen::prelude::*;

#[wasm_bindgen(start)]
fn show_panics_in_the_console() {
    console_error_panic_hook::set_once();
}

/// The name of every method.
#[wasm_bindgen]
pub fn methods() -> Vec<String> {
    AnyRule::presets().into_iter().map(|(name, _)| name.to_owned()).collect()
}

/// The visitor's GPU.
#[wasm_bindgen]
pub struct Device(Gpu);

#[wasm_bindgen]
impl Device {
    /// Fails without WebGPU.
    pub async fn open() -> Result<Device, JsError> {
        Ok(Self(Gpu::new_async().await?))
    }

    /// Empty where the browser keeps it private.
    #[wasm_bindgen(getter)]
    pub fn name(&self) -> String {
        self.0.device().adapter_info().name
    }

    #[wasm_bindgen(getter, js_name = isSoftware)]
    pub fn is_software(&self) -> bool {
        self.0.is_software()
    }

    /// Frees all its memory now. A browser would otherwise wait for the garbage collector.
    pub fn close(self) {
        self.0.device().destroy();
    }
}
