use wgpu::{BufferSlice, CommandEncoder, MapMode, PollType};

use super::device::{Resources, lost};
use super::loss;
use super::staging::{Mapping, Staging};
use crate::Result;

/// A value on its way back from the GPU. It arrives after its encoder is submitted and has run. If
/// that submission is refused or fails, the result is an error, never stale bytes.
#[must_use]
pub struct Readback<T> {
    mapping: Mapping,
    parse: fn(&[u8]) -> T,
}

impl<T> Readback<T> {
    pub(crate) fn record(
        resources: &Resources,
        encoder: &mut CommandEncoder,
        source: BufferSlice<'_>,
        parse: fn(&[u8]) -> T,
    ) -> Result<Self> {
        let staging = Staging::new(resources, MapMode::Read, source.size())?;
        encoder.copy_buffer_to_buffer(source.buffer(), source.offset(), &staging.buffer, 0, source.size());
        Ok(Self { mapping: staging.map_on_submit(&resources.device, encoder), parse })
    }

    /// The value if it has arrived. It polls the device, but never waits.
    pub fn try_get(&mut self) -> Result<Option<T>> {
        loss::poll(&self.mapping.device, PollType::Poll)?;
        self.mapping.is_done()?.then(|| self.value()).transpose()
    }

    /// Waits for the value.
    pub async fn wait_async(mut self) -> Result<T> {
        self.mapping.wait().await?;
        self.value()
    }

    /// Blocking form of [`wait_async`](Self::wait_async).
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<T> {
        pollster::block_on(self.wait_async())
    }

    fn value(&self) -> Result<T> {
        Ok((self.parse)(&self.mapping.staging.buffer.get_mapped_range(..).map_err(lost)?))
    }
}
