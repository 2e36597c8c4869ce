//! Learning that a device is lost. wgpu tells only the device's one callback, which is the host's.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::Poll;

use wgpu::{BufferUsages, Device, ErrorFilter, PollType};

use super::device::now;
use crate::{Error, Result};

/// A lost device reports no errors, so a request that is sure to be refused finds it out, and
/// never reaches the driver. A browser answers later, so there only a read-back learns of a loss.
pub(super) fn check_alive(device: &Device) -> Result<()> {
    if cfg!(target_family = "wasm") {
        return Ok(());
    }
    let scope = device.push_error_scope(ErrorFilter::Validation);
    drop(device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 0,
        usage: BufferUsages::empty(),
        mapped_at_creation: false,
    }));
    match now(scope.pop()) {
        Poll::Ready(None) => {
            Err(Error::device("it is lost or destroyed; open another, and load a checkpoint"))
        }
        _ => Ok(()),
    }
}

/// `Device::poll`, which panics if the driver reports a loss to it.
pub(super) fn poll(device: &Device, how: PollType) -> Result<()> {
    check_alive(device)?;
    let outcome = catch_unwind(AssertUnwindSafe(|| device.poll(how)));
    check_alive(device)?;
    // The device is sound, so any panic is another's, such as that of a host's map callback.
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).map(drop).map_err(Error::device)
}
