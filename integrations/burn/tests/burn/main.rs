//! One binary for all tests, since linking Burn is slow.

mod against_burn;
mod aliases;
mod checkpoints;
mod failures;
mod layouts;
mod learner;
mod refusals;
mod settings;
mod support;
