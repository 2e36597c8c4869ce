//! The life of an MPI job, and how its ranks stay in step when one fails.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;
use fusestep::Gpu;
use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::{Error, Result, adapter};

/// Far below the 2³¹ that MPI can count.
const BROADCAST_BYTES: usize = 1 << 24;

/// Starts MPI, runs `body` on this rank, and ends MPI once every rank's `body` has succeeded.
///
/// If `body` returns an error or panics, the cause is printed and the whole job is aborted with
/// exit status 1. Unwinding instead would wait in `MPI_Finalize` for ranks that wait for this one.
///
/// # Panics
///
/// If MPI was already started in this process, or does not allow other threads beside it.
pub fn run<T>(body: impl FnOnce(&Job) -> Result<T, Box<dyn std::error::Error>>) -> T {
    let (universe, threading) = mpi::initialize_with_threading(Threading::Funneled)
        .expect("`fusestep_mpi::run` starts MPI itself, and can do so once in a process");
    let job = Job::new(universe.world());
    let outcome = catch_unwind(AssertUnwindSafe(|| -> Result<T, Box<dyn std::error::Error>> {
        assert!(threading >= Threading::Funneled, "this MPI lacks MPI_THREAD_FUNNELED");
        let value = body(&job)?;
        job.agree(Call::Finish, (), Ok(()))?;
        Ok(value)
    }));
    let cause = match outcome {
        Ok(Ok(value)) => return value,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it panicked".to_owned(),
    };
    // One write keeps the lines of several ranks apart.
    let line = format!("rank {} ends the job: {cause}\n", job.rank);
    _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    job.world.abort(1)
}

/// This process's part in the job, from [`run`].
pub struct Job {
    world: SimpleCommunicator,
    rank: usize,
    ranks: usize,
    rank_on_machine: usize,
}

/// What a rank is doing when it meets the others.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    New,
    Step,
    Report,
    Average,
    Save,
    Load,
    Finish,
}

/// By [`Call`].
const ACTIVITIES: [&str; 7] = [
    "making an optimizer",
    "taking a step",
    "reading the report",
    "reading a moving average",
    "saving",
    "loading",
    "finishing",
];

impl Job {
    fn new(world: SimpleCommunicator) -> Self {
        let rank_on_machine = world.split_shared(world.rank()).rank() as usize;
        Self { rank: world.rank() as usize, ranks: world.size() as usize, rank_on_machine, world }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The communicator, for messages of your own.
    pub fn world(&self) -> &SimpleCommunicator {
        &self.world
    }

    /// Opens this rank's GPU. The ranks on one machine take its best kind of adapter in turn.
    pub fn gpu(&self) -> Result<Gpu> {
        Ok(adapter::open(self.rank_on_machine)?)
    }

    /// Gives `outcome` if every rank is in `call`, has succeeded and has the same `terms`, and an
    /// error on every rank if not. Each collective call starts here, so none can wait for ever.
    pub(crate) fn agree<T>(&self, call: Call, terms: impl Hash, outcome: Result<T>) -> Result<T> {
        let mut hasher = DefaultHasher::new();
        terms.hash(&mut hasher);
        let message = outcome.as_ref().err().map(Error::to_string);
        let failure = message.as_ref().map_or(0, |message| message.len() as u64 + 1);
        let all = self.gather([call as u64, hasher.finish(), failure]);

        if let Some((rank, [.., failure])) = all.iter().enumerate().find(|(_, [.., failure])| *failure != 0) {
            let mut bytes = message.unwrap_or_default().into_bytes();
            bytes.resize(*failure as usize - 1, 0);
            self.broadcast(rank, &mut bytes);
            return outcome.and(Err(Error::Peer { rank, message: String::from_utf8_lossy(&bytes).into() }));
        }
        let Some(odd) = all.iter().position(|entry| *entry != all[0]) else { return outcome };
        let [first, other] = [0, odd].map(|rank| ACTIVITIES[all[rank][0] as usize]);
        Err(Error::Disagreement(if first == other {
            format!("rank {odd} is {first} with other {} than rank 0", call.terms())
        } else {
            format!("rank {odd} is {other} while rank 0 is {first}")
        }))
    }

    /// Every rank's `value`, in rank order.
    pub(crate) fn gather<T: Pod>(&self, value: T) -> Vec<T> {
        let mut all = vec![T::zeroed(); self.ranks];
        self.world.all_gather_into(bytemuck::bytes_of(&value), bytemuck::cast_slice_mut::<T, u8>(&mut all));
        all
    }

    /// Overwrites `bytes` with those of rank `root`.
    pub(crate) fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        for chunk in bytes.chunks_mut(BROADCAST_BYTES) {
            self.world.process_at_rank(root as i32).broadcast_into(chunk);
        }
    }
}

impl Call {
    /// What must be the same on every rank.
    fn terms(self) -> &'static str {
        match self {
            Self::New => "tensors or settings",
            Self::Step | Self::Average => "tensors or settings",
            Self::Save | Self::Load => "files or settings",
            Self::Report | Self::Finish => "settings",
        }
    }
}
