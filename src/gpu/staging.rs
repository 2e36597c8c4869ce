//! Buffers between host and GPU, with proof that the copy through them ran.
//!
//! A buffer maps whatever became of its submission: Metal reports failed work as complete, and
//! wgpu maps after a submit that it has refused. So each submission also copies a token.

use std::hash::{BuildHasher, RandomState};
use std::task::Poll;
use std::time::Duration;

use futures_intrusive::channel::shared::{OneshotReceiver, oneshot_channel};
use web_time::Instant;
use wgpu::{Buffer, BufferAsyncError, BufferUsages, CommandEncoder, MapMode, PollType, SubmissionIndex};

use super::device::{Resources, lost, now};
use super::loss;
use crate::{Error, Result};

/// How long a wait holds its own thread, before it leaves the waiting to another.
const BRIEF: Duration = Duration::from_micros(500);

/// How often a wait finds the device idle before it gives up, after some 4 s: nothing was submitted.
const IDLE_TURNS: u32 = 2000;

const TOKEN_BYTES: u64 = 8;

pub(super) struct Staging {
    pub buffer: Buffer,
    mode: MapMode,
    /// Uses take turns with these, so that the last one's proof does not pass for the next.
    tokens: [u64; 2],
    turn: usize,
    token_source: Buffer,
    receipt: Buffer,
}

impl Staging {
    /// One to write through starts mapped.
    pub fn new(resources: &Resources, mode: MapMode, size: u64) -> Result<Self> {
        let create = |mode, size| {
            let usage = match mode {
                MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            };
            resources.device.create_buffer(&wgpu::BufferDescriptor {
                label: Some("fusestep staging"),
                size,
                usage,
                mapped_at_creation: mode == MapMode::Write,
            })
        };
        // Random, since new memory may hold an earlier request's receipt; and never 0.
        let token = RandomState::new().hash_one(()) | 2;
        let tokens = [token, token ^ 1];
        resources.caught(|| {
            let token_source = create(MapMode::Write, 2 * TOKEN_BYTES);
            token_source.get_mapped_range_mut(..).map_err(lost)?.copy_from_slice(bytemuck::bytes_of(&tokens));
            token_source.unmap();
            let (buffer, receipt) = (create(mode, size), create(MapMode::Read, TOKEN_BYTES));
            Ok(Self { buffer, mode, tokens, turn: 0, token_source, receipt })
        })
    }

    /// Follows the copy that `encoder` has just recorded with its proof, and asks for both to be
    /// mapped once they have run.
    pub fn map_on_submit(mut self, device: &wgpu::Device, encoder: &mut CommandEncoder) -> Mapping {
        self.turn ^= 1;
        let offset = self.turn as u64 * TOKEN_BYTES;
        encoder.copy_buffer_to_buffer(&self.token_source, offset, &self.receipt, 0, TOKEN_BYTES);
        #[cfg(test)]
        tests::maybe_drop_work(device, encoder);
        let pending = [(&self.receipt, MapMode::Read), (&self.buffer, self.mode)].map(|(buffer, mode)| {
            let (sender, receiver) = oneshot_channel();
            // Sending fails only if no one waits any more.
            encoder.map_buffer_on_submit(buffer, mode, .., move |result| _ = sender.send(result));
            receiver
        });
        Mapping {
            device: device.clone(),
            staging: self,
            pending: pending.into(),
            submission: None,
            ran: None,
        }
    }

    fn take_receipt(&self) -> Result<bool> {
        let token: u64 = bytemuck::pod_read_unaligned(&self.receipt.get_mapped_range(..).map_err(lost)?);
        self.receipt.unmap();
        Ok(token == self.tokens[self.turn])
    }
}

/// A request to map a staging buffer once an encoder's work is done.
pub(super) struct Mapping {
    pub device: wgpu::Device,
    pub staging: Staging,
    pending: Vec<OneshotReceiver<Result<(), BufferAsyncError>>>,
    /// What to wait for; `None` stands for the latest submission.
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "a browser cannot wait"))]
    pub submission: Option<SubmissionIndex>,
    /// What the receipt said, once it has arrived.
    ran: Option<bool>,
}

impl Mapping {
    fn received(&mut self, message: Option<Result<(), BufferAsyncError>>) -> Result<()> {
        message
            .ok_or_else(|| Error::device("the encoder of a read-back was dropped, not submitted"))?
            .map_err(lost)?;
        self.pending.pop();
        Ok(())
    }

    /// Whether the buffer is mapped. It is an error if its copy did not run.
    pub fn is_done(&mut self) -> Result<bool> {
        while let Some(receiver) = self.pending.last() {
            let Poll::Ready(message) = now(receiver.receive()) else { return Ok(false) };
            self.received(message)?;
        }
        let ran = self.ran.map_or_else(|| self.staging.take_receipt(), Ok)?;
        self.ran = Some(ran);
        let failed =
            "a copy between host and GPU did not run: its submission was refused, or failed on the GPU";
        ran.then_some(true).ok_or_else(|| Error::device(failed))
    }

    pub async fn wait(&mut self) -> Result<()> {
        // A browser runs the callbacks by itself. Native wgpu runs them only when polled.
        while cfg!(target_family = "wasm")
            && let Some(receiver) = self.pending.last()
        {
            let message = receiver.receive().await;
            self.received(message)?;
        }
        let (started, mut idle) = (Instant::now(), 0);
        while !self.is_done()? {
            // Not a wait with a timeout: wgpu 30 can panic if one expires while another thread polls.
            if started.elapsed() < BRIEF {
                loss::poll(&self.device, PollType::Poll)?;
                std::thread::yield_now();
                continue;
            }
            #[cfg(not(target_family = "wasm"))]
            self.wait_on_a_thread().await?;
            if self.is_done()? {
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
        std::thread::Builder::new().spawn(move || sender.send(loss::poll(&device, done)).is_ok())?;
        receiver.receive().await.ok_or_else(|| Error::device("a wait for it panicked"))?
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use crate::{Adam, Checkpoint, Dtype, Gpu, Result};

    thread_local! {
        /// The copies until the one that fails.
        static COUNTDOWN: Cell<Option<u32>> = const { Cell::new(None) };
    }

    /// Fails as Metal does: the work does not run, nothing says so, and the buffers map.
    pub fn maybe_drop_work(device: &wgpu::Device, encoder: &mut wgpu::CommandEncoder) {
        if COUNTDOWN.replace(COUNTDOWN.get().and_then(|left| left.checked_sub(1))) == Some(0) {
            *encoder = device.create_command_encoder(&Default::default());
        }
    }

    /// Runs `work` with each of its copies failing in turn, and returns how many it has.
    fn fail_each_copy<T>(mut work: impl FnMut() -> Result<T>, after_a_failure: impl Fn()) -> u32 {
        let mut copy = 0;
        loop {
            COUNTDOWN.set(Some(copy));
            let result = work();
            if COUNTDOWN.take().is_some() {
                result.unwrap();
                return copy;
            }
            let error = result.err().unwrap_or_else(|| panic!("copy {copy} failed unnoticed"));
            assert!(error.to_string().contains("did not run"), "{error}");
            after_a_failure();
            copy += 1;
        }
    }

    /// Five pieces use each staging buffer more than once, when it holds an earlier piece's bytes.
    #[test]
    fn a_transfer_notices_any_copy_that_does_not_run() {
        let values = vec![1.0f32; 5 << 19];
        let vector = Gpu::new().unwrap().zeros(values.len() as u64, Dtype::F32).unwrap();
        assert_eq!(fail_each_copy(|| vector.upload(0, &values), || ()), 5);
        assert_eq!(fail_each_copy(|| vector.to_vec::<f32>(), || ()), 5);
    }

    #[test]
    fn a_save_keeps_the_old_file_and_a_load_fails_if_any_copy_does_not_run() {
        let gpu = Gpu::new().unwrap();
        let [x, g] = [(); 2].map(|()| gpu.vector(&[1.0f32; 100]).unwrap());
        let mut adam = gpu.optimizer(Adam::default(), &x, &g).unwrap();
        assert_eq!(fail_each_copy(|| adam.report()?.wait(), || ()), 1);

        let path = std::env::temp_dir().join(format!("fusestep-staging-{}", std::process::id()));
        std::fs::write(&path, "old").unwrap();
        let is_old = || assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert!(fail_each_copy(|| Checkpoint::new(adam.state()?).save(&path), is_old) >= 3);
        assert!(fail_each_copy(|| Checkpoint::new(adam.state()?).load(&path), || ()) >= 3);
        std::fs::remove_file(path).unwrap();
    }
}
