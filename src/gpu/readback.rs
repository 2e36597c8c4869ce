use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_intrusive::channel::shared::{OneshotReceiver, oneshot_channel};
use web_time::Instant;
use wgpu::{
    Buffer, BufferAsyncError, BufferSlice, BufferUsages, CommandEncoder, MapMode, PollType, SubmissionIndex,
};

use super::device::{Resources, lost};
use crate::{Error, Result};

/// How long a wait holds its own thread, before it leaves the waiting to another.
const BRIEF: Duration = Duration::from_micros(500);

/// How often a wait finds the device idle before it gives up, after some 4 s: nothing was submitted.
const IDLE_TURNS: u32 = 2000;

/// A request to map a buffer once an encoder's work is done.
pub(super) struct Mapping {
    device: wgpu::Device,
    pub buffer: Buffer,
    receiver: OneshotReceiver<Result<(), BufferAsyncError>>,
    /// What to wait for; `None` stands for the latest submission.
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "a browser cannot wait"))]
    pub submission: Option<SubmissionIndex>,
    mapped: bool,
}

impl Mapping {
    pub fn on_submit(device: &wgpu::Device, encoder: &CommandEncoder, buffer: Buffer, mode: MapMode) -> Self {
        let (sender, receiver) = oneshot_channel();
        // Sending fails only if no one waits any more.
        encoder.map_buffer_on_submit(&buffer, mode, .., move |result| _ = sender.send(result));
        Self { device: device.clone(), buffer, receiver, submission: None, mapped: false }
    }

    fn received(&mut self, message: Option<Result<(), BufferAsyncError>>) -> Result<()> {
        message
            .ok_or_else(|| Error::device("the encoder of a read-back was dropped, not submitted"))?
            .map_err(lost)?;
        self.mapped = true;
        Ok(())
    }

    fn is_mapped(&mut self) -> Result<bool> {
        if !self.mapped
            && let Poll::Ready(message) =
                std::pin::pin!(self.receiver.receive()).poll(&mut Context::from_waker(Waker::noop()))
        {
            self.received(message)?;
        }
        Ok(self.mapped)
    }

    pub async fn wait(&mut self) -> Result<()> {
        // A browser runs the callback by itself. Native wgpu runs it only when polled.
        if cfg!(target_family = "wasm") && !self.mapped {
            let message = self.receiver.receive().await;
            return self.received(message);
        }
        let (started, mut idle) = (Instant::now(), 0);
        while !self.is_mapped()? {
            // Not a wait with a timeout: wgpu 30 can panic if one expires while another thread polls.
            if started.elapsed() < BRIEF {
                self.device.poll(PollType::Poll).map_err(Error::device)?;
                std::thread::yield_now();
                continue;
            }
            #[cfg(not(target_family = "wasm"))]
            self.wait_on_a_thread().await?;
            if self.is_mapped()? {
                break;
            }
            if idle == IDLE_TURNS {
                return Err(Error::device("a read-back is awaited, but its encoder was never submitted"));
            }
            // Another thread's poll may be about to run the callback.
            idle += 1;
            std::thread::sleep(Duration::from_micros(10) * idle.min(200));
            yield_now().await;
        }
        Ok(())
    }

    #[cfg(not(target_family = "wasm"))]
    async fn wait_on_a_thread(&self) -> Result<()> {
        let ((sender, receiver), device) = (oneshot_channel(), self.device.clone());
        let done = PollType::Wait { submission_index: self.submission.clone(), timeout: None };
        std::thread::Builder::new().spawn(move || sender.send(device.poll(done)))?;
        let result = receiver.receive().await.ok_or_else(|| lost("the driver failed during a wait"))?;
        result.map(drop).map_err(Error::device)
    }
}

async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// A value on its way back from the GPU. It arrives after its encoder is submitted and has run.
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
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = resources.caught(|| Ok(resources.buffer("fusestep read-back", source.size(), usage)))?;
        encoder.copy_buffer_to_buffer(source.buffer(), source.offset(), &buffer, 0, source.size());
        Ok(Self { mapping: Mapping::on_submit(&resources.device, encoder, buffer, MapMode::Read), parse })
    }

    /// The value if it has arrived. It polls the device, but never waits.
    pub fn try_get(&mut self) -> Result<Option<T>> {
        self.mapping.device.poll(PollType::Poll).map_err(Error::device)?;
        self.mapping.is_mapped()?.then(|| self.value()).transpose()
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
        Ok((self.parse)(&self.mapping.buffer.get_mapped_range(..).map_err(lost)?))
    }
}
