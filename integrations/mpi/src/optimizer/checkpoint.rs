use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use fusestep::checkpoint::{self, Matching, Unmatched};
use fusestep::{Checkpoint, Rule};

use super::Optimizer;
use crate::job::Call;
use crate::{Error, Result};

impl<R: Rule> Optimizer<'_, R> {
    /// Saves weights, state, settings and guard as one ordinary [`Checkpoint`](fusestep::Checkpoint).
    /// An old file at `path` stays whole until the new one is on disk. *Collective.*
    ///
    /// Each rank writes its shard beside `path` and rank 0 merges them, so all ranks must see
    /// that folder.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (job, path) = (self.model.job, path.as_ref());
        self.begin(Call::Save, path, Ok(()))?;
        let shards: Vec<_> = (0..job.ranks()).map(|rank| shard_path(path, rank)).collect();
        let own = &shards[job.rank()];
        let written = self.checkpoint().and_then(|mut checkpoint| checkpoint.save(own));
        let merged = self.settle(Call::Save, written).and_then(|()| {
            self.settle(Call::Save, if job.rank() == 0 { checkpoint::merge(&shards, path) } else { Ok(()) })
        });
        // A shard that stays behind only takes room, until the next save replaces it.
        _ = fs::remove_file(own);
        self.model.job.agree(Call::Save, (), Ok(()))?;
        merged
    }

    /// Restores weights, state, settings and guard from a checkpoint that any number of ranks, or
    /// one plain optimizer, saved with its weights. Each rank reads only its shard. *Collective.*
    ///
    /// A file that is missing, damaged or made for another run is refused, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(path.as_ref(), None).map(drop)
    }

    /// Restores [what matches](Checkpoint::read_matching_async) in the checkpoint of a run that has
    /// changed since. *Collective.*
    pub fn load_matching(&mut self, path: impl AsRef<Path>, matching: &Matching<'_>) -> Result<Unmatched> {
        self.restore(path.as_ref(), Some(matching))
    }

    /// The number of the run's next step, from 0, counting those that were skipped.
    pub fn next_step(&mut self) -> Result<u64> {
        Ok(self.shard.state().next_step()?)
    }

    fn checkpoint(&mut self) -> fusestep::Result<Checkpoint<'_>> {
        self.shard.checkpoint(&mut self.model.replicas, self.guarded)
    }

    fn restore(&mut self, path: &Path, matching: Option<&Matching<'_>>) -> Result<Unmatched> {
        let job = self.model.job;
        // Only a whole load mends shards that do not fit together.
        let ready = if matching.is_some() { self.require_whole() } else { Ok(()) };
        let opened = ready.and_then(|()| open(path).map_err(Error::from));
        let file = job.agree(Call::Load, (path, matching.is_some()), opened)?;
        // Damage shows only on the rank whose shard has it, so all check before any changes.
        let checked = self.checkpoint().and_then(|mut checkpoint| checkpoint.check(&file, matching));
        self.settle(Call::Load, checked)?;

        self.torn = true;
        let loaded = self.checkpoint().and_then(|mut checkpoint| match matching {
            Some(matching) => checkpoint.read_matching(&file, matching),
            None => checkpoint.read(&file).map(|()| Unmatched::default()),
        });
        let unmatched = self.settle(Call::Load, loaded)?;
        let report = self.shard.publish(&mut self.model.replicas).and_then(|()| self.shard.report());
        let report = self.settle(Call::Load, report)?;
        // On several machines, one path may name different files.
        job.agree(
            Call::Load,
            (
                (report.steps_taken, report.steps_skipped, report.loss_scale.to_bits()),
                self.describe(),
                &unmatched,
            ),
            Ok(()),
        )?;

        let replicas = self.model.replicas.iter_mut();
        self.exchange
            .all_gather(&mut replicas.map(|it| (it.dtype, it.weights.bytes_mut())).collect::<Vec<_>>());
        self.torn = false;
        Ok(unmatched)
    }
}

fn shard_path(whole: &Path, rank: usize) -> PathBuf {
    let mut path = whole.as_os_str().to_owned();
    path.push(format!(".shard-{rank}"));
    path.into()
}

fn open(path: &Path) -> fusestep::Result<File> {
    let naming = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    Ok(File::open(path).map_err(naming)?)
}
