use burn::tensor::Device;
use burn::tensor::wgpu::{WgpuOptions, WgpuSetup};

use crate::{Result, device_error};

/// A Burn device together with the wgpu device and queue under it.
///
/// Burn hands those out only when it opens a device, so make this before any tensor, and once.
#[derive(Clone, Debug)]
pub struct Gpu {
    device: Device,
    setup: WgpuSetup,
}

impl Gpu {
    /// Opens Burn's default wgpu device.
    pub fn new() -> Result<Self> {
        Self::with_options(Device::wgpu_options())
    }

    /// Opens the device that `options` choose.
    pub fn with_options(options: WgpuOptions) -> Result<Self> {
        let (device, setup) = options.init_with_setup().map_err(|cause| {
            device_error(format!(
                "{cause}. A `Gpu` needs an adapter, and must be made before Burn first uses that adapter"
            ))
        })?;
        Ok(Self { device, setup })
    }

    /// Makes a new Burn device on an application's own wgpu device.
    pub fn from_setup(setup: WgpuSetup) -> Result<Self> {
        let device = Device::wgpu_options().setup(setup.clone()).init().map_err(device_error)?;
        Ok(Self { device, setup })
    }

    /// The device for models and tensors. Call `autodiff()` on it to train.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// The wgpu objects under the device.
    pub fn setup(&self) -> &WgpuSetup {
        &self.setup
    }
}
