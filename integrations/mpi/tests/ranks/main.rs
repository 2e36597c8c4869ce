//! Jobs of 1, 2 and 3 ranks on this machine, against one plain optimizer.

mod checkpoints;
mod failures;
mod fixture;
mod launch;
mod misuse;
mod scale;
mod steps;
