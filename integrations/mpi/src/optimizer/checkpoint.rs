use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use fusestep::{Rule, checkpoint};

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
        let written = self.shard.save(&mut self.model.replicas, self.guarded, own);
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
    /// A file that is missing, truncated or made for other tensors is refused, and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (job, path) = (self.model.job, path.as_ref());
        let file = job.agree(Call::Load, path, open(path).map_err(Error::from))?;
        let loaded = self.shard.load(&mut self.model.replicas, self.guarded, file);
        let refused = matches!(loaded, Err(fusestep::Error::Checkpoint(_)));
        self.torn |= job.gather(u8::from(refused)).contains(&0);
        let report = self.settle(Call::Load, loaded.and_then(|()| self.shard.report()))?;
        // On several machines, one path may name different files.
        job.agree(
            Call::Load,
            ((report.steps_taken, report.steps_skipped, report.loss_scale.to_bits()), self.describe()),
            Ok(()),
        )?;

        let replicas = self.model.replicas.iter_mut();
        self.exchange
            .all_gather(&mut replicas.map(|it| (it.dtype, it.weights.bytes_mut())).collect::<Vec<_>>());
        self.torn = false;
        Ok(())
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
