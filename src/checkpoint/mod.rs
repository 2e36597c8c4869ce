//! Saving and resuming a run, in one safetensors file. `docs/checkpoints.md` gives the format.

mod file;
mod load;
mod manifest;
mod merge;
mod save;
mod version1;

use std::io::{Read, Seek, Write};

pub use manifest::VERSION;
#[cfg(not(target_family = "wasm"))]
pub use merge::merge;

use crate::guard::Scaler;
use crate::state::{Task, done};
use crate::{GuardConfig, Result, State};

/// The optimizers and the guard that one file holds.
///
/// The file does not depend on where or how tensors were placed, and is streamed in a few MiB.
/// On the same device and layout, resuming gives the same bits as not stopping.
///
/// ```
/// # use fusestep::{Adam, Checkpoint, GuardConfig, Params, cpu};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// # let (params, mut weights) = (Params::vector(2), [1.0f32; 2]);
/// # let x = params.id("x").unwrap();
/// # let mut adam = cpu::Optimizer::new(Adam::default(), &params)?;
/// # let mut guard = cpu::Guard::new(GuardConfig::clip_norm(1.0))?;
/// let state = adam.state_with_weights([(x, weights.as_mut_slice().into())])?;
/// let mut checkpoint = Checkpoint::new(state).guard(guard.state());
/// checkpoint.save(&path)?;
/// checkpoint.load(&path)?;
/// # Ok::<(), fusestep::Error>(())
/// ```
#[must_use]
pub struct Checkpoint<'a> {
    optimizers: Vec<State<'a>>,
    guard: Option<GuardState<'a>>,
}

/// A guard's settings, loss scale and growth counter, for [`Checkpoint::guard`].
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

impl<'a> GuardState<'a> {
    pub(crate) fn new(config: &'a mut GuardConfig, place: impl ScalerPlace + 'a) -> Self {
        Self { config, place: Box::new(place) }
    }
}

impl<'a> Checkpoint<'a> {
    /// One optimizer's state and settings, and the weights that `state` was opened with.
    pub fn new(state: State<'a>) -> Self {
        Self { optimizers: vec![state], guard: None }
    }

    /// Adds another optimizer, whose tensors have other names. Load in the order saved.
    pub fn and(mut self, state: State<'a>) -> Self {
        self.optimizers.push(state);
        self
    }

    /// Adds a guard.
    pub fn guard(self, guard: GuardState<'a>) -> Self {
        Self { guard: Some(guard), ..self }
    }

    /// Writes the checkpoint from the start of `sink`, such as a `Cursor<Vec<u8>>`.
    pub async fn write_async(&mut self, sink: impl Write + Seek) -> Result<()> {
        save::write(self, sink).await
    }

    /// Restores state, step counts, settings and the weights that were given from `source`.
    ///
    /// State in another [format](crate::StateFormat) is converted. A file that is truncated, newer,
    /// or made for other tensors, groups or rules is refused before anything changes.
    pub async fn read_async(&mut self, source: impl Read + Seek) -> Result<()> {
        load::read(self, source).await
    }

    blocking! {
        fn write = write_async(&mut self; sink: impl Write + Seek) -> ();
        fn read = read_async(&mut self; source: impl Read + Seek) -> ();
    }

    /// Writes the file at `path`. An old file there stays whole until the new one is on disk.
    #[cfg(not(target_family = "wasm"))]
    pub fn save(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        file::replace(path.as_ref(), |file| self.write(file))
    }

    /// [Reads](Self::read_async) the file at `path`.
    #[cfg(not(target_family = "wasm"))]
    pub fn load(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        self.read(file::open(path.as_ref())?)
    }
}
