//! The tests, in one binary with a file for each behaviour.

mod checkpoints;
mod clipping;
mod command;
mod common;
mod compact;
mod conformance;
mod custom_rule;
mod embedding;
mod endurance;
mod examples;
mod failures;
mod formulas;
mod half;
mod lectures;
mod minimize;
mod misuse;
mod non_finite;
mod properties;
mod quality;
mod recordings;
mod schedules;
mod shaders;
mod sizes;
mod state;
mod step_count;
mod vectors;
