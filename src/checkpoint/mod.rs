//! Saving and resuming a run, in one safetensors file. `docs/checkpoints.md` gives the format.

mod container;
mod disk;
mod guard;
mod load;
mod manifest;
mod matching;
mod merge;
mod pairing;
mod save;
mod source;
mod strict;
mod version1;

use std::collections::HashSet;
use std::io::{Read, Seek, Write};

pub use guard::GuardState;
pub(crate) use guard::ScalerPlace;
pub use manifest::VERSION;
pub use matching::{Item, Matching, Unmatched};
#[cfg(not(target_family = "wasm"))]
pub use merge::merge;

use crate::{Error, Result, State};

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

    /// Writes the checkpoint into `sink`, such as a `Cursor<Vec<u8>>`. One that is not empty, or that
    /// only appends, is refused.
    pub async fn write_async(&mut self, sink: impl Write + Seek) -> Result<()> {
        save::write(self, sink).await
    }

    /// Restores all that `source` holds: state, step counts, settings, weights and guard.
    /// [`State::next_step`] then tells where the run goes on.
    ///
    /// State in another [format](crate::StateFormat) is converted. A file that is damaged or newer, or
    /// that differs from this checkpoint in anything else, is refused before anything changes.
    pub async fn read_async(&mut self, source: impl Read + Seek) -> Result<()> {
        load::check(self, source, None).await?.apply(self).await.map(drop)
    }

    /// Restores what `source` has for these tensors, by name and length, whatever their groups and
    /// number types. Returns what was missing and what was left over.
    ///
    /// A tensor that the file lacks stays as it is. In any other, the state that the file lacks starts
    /// afresh. A file that is damaged, or has none of the tensors, is refused before anything changes.
    pub async fn read_matching_async(
        &mut self,
        source: impl Read + Seek,
        matching: &Matching<'_>,
    ) -> Result<Unmatched> {
        load::check(self, source, Some(matching)).await?.apply(self).await
    }

    /// Refuses whatever a read would, with `matching` or without, and changes nothing.
    pub async fn check_async(
        &mut self,
        source: impl Read + Seek,
        matching: Option<&Matching<'_>>,
    ) -> Result<()> {
        load::check(self, source, matching).await.map(drop)
    }

    blocking! {
        fn write = write_async(&mut self; sink: impl Write + Seek) -> ();
        fn read = read_async(&mut self; source: impl Read + Seek) -> ();
        fn read_matching = read_matching_async(&mut self; source: impl Read + Seek, matching: &Matching<'_>) -> Unmatched;
        fn check = check_async(&mut self; source: impl Read + Seek, matching: Option<&Matching<'_>>) -> ();
    }

    fn require_distinct_names(&self) -> Result<()> {
        let (mut params, mut names) =
            (self.optimizers.iter().flat_map(|state| &state.plan.params.list), HashSet::new());
        params.find(|param| !names.insert(&param.name)).map_or(Ok(()), |param| {
            Err(Error::tensor(
                &param.name,
                "two optimizers in one checkpoint have this name; give each tensor its own",
            ))
        })
    }
}

#[cfg(not(target_family = "wasm"))]
impl Checkpoint<'_> {
    /// Writes the file at `path`, or the one that a link there leads to. An old file stays whole until
    /// the new one is on disk, and passes on its permissions.
    pub fn save(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        disk::replace(path.as_ref(), |file| self.write(file))
    }

    /// [Reads](Self::read_async) the file at `path`.
    pub fn load(&mut self, path: impl AsRef<std::path::Path>) -> Result<()> {
        self.read(disk::open(path.as_ref())?)
    }

    /// [Reads what matches](Self::read_matching_async) from the file at `path`.
    pub fn load_matching(
        &mut self,
        path: impl AsRef<std::path::Path>,
        matching: &Matching<'_>,
    ) -> Result<Unmatched> {
        self.read_matching(disk::open(path.as_ref())?, matching)
    }
}
