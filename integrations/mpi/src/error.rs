/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. A collective call that fails on one rank returns an error on all of them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This rank failed.
    #[error(transparent)]
    Local(#[from] fusestep::Error),

    /// Another rank failed.
    #[error("rank {rank} failed: {message}")]
    Peer {
        /// The lowest rank that failed.
        rank: usize,
        /// Its error.
        message: String,
    },

    /// The ranks made different calls, or one call with different arguments or settings.
    #[error("the ranks disagree: {0}")]
    Disagreement(String),

    /// An earlier step or load failed after it had changed some ranks.
    #[error("a step or load failed part-way, so the shards do not fit together; load a checkpoint")]
    Torn,
}
