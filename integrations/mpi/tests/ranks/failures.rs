//! One rank fails. The job must end with the cause, and the last checkpoint must stay as it was.

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use fusestep::rules::{Declaration, MAX_STATE, Number};
use fusestep::{Config, Rule, Sgd};
use fusestep_mpi::{Error, Place};
use serde::{Deserialize, Serialize};

use crate::fixture::{Plain, Sharded, guard, nadam};
use crate::launch::Jobs;

/// What happens to this process when its rule is next stepped or saved.
static FAULT: OnceLock<fn()> = OnceLock::new();

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Faulty(Sgd);

impl Rule for Faulty {
    fn declare(&self) -> Declaration {
        FAULT.get().inspect(|fault| fault());
        self.0.declare()
    }

    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        self.0.update(k, x, g, state)
    }
}

fn kill_this_process() {
    Command::new("sh").args(["-c", &format!("kill -KILL {}", std::process::id())]).status().unwrap();
}

#[track_caller]
fn assert_ends_and_keeps_the_checkpoint(jobs: &Jobs, ranks: usize, scene: &str, cause: &str) {
    let before = fs::read(jobs.checkpoint()).unwrap();
    jobs.fail(ranks, scene, cause);
    assert!(fs::read(jobs.checkpoint()).unwrap() == before, "{scene} changed the checkpoint");
}

#[test]
fn a_rank_that_stops_in_any_way_ends_the_job() {
    let config = |_: &[_]| Config::new(Faulty(Sgd::default()));
    let jobs = Jobs::new(|job, scene, path| {
        let mut sharded = Sharded::new(job, config, guard(), Place::Cpu)?;
        sharded.optimizer.load(path)?;
        sharded.train(1..2)?;
        let (fault, call) = scene.split_once(" in ").unwrap();
        match fault {
            _ if job.rank() + 1 < job.ranks() => {}
            "error" => return Err("the data ran out".into()),
            "return" => return Ok(()),
            "panic" => FAULT.set(|| panic!("the rule broke")).unwrap(),
            "kill" => FAULT.set(kill_this_process).unwrap(),
            _ => assert_eq!(fault, "nothing"),
        }
        if call == "step" {
            sharded.step(3)?;
        }
        Ok(sharded.optimizer.save(path)?)
    });
    Plain::new(config, guard()).train(0..1).save(&jobs.checkpoint());
    for (ranks, scene, cause) in [
        (3, "error in step", "rank 2 ends the job: the data ran out"),
        (2, "return in step", "rank 1 is finishing while rank 0 is taking a step"),
        (1, "panic in step", "the rule broke"),
        (3, "panic in step", "rank 2 ends the job: it panicked"),
        (2, "panic in save", "the rule broke"),
        (2, "kill in step", "signal 9"),
        (3, "kill in save", "signal 9"),
    ] {
        assert_ends_and_keeps_the_checkpoint(&jobs, ranks, scene, cause);
    }
    // Shards that the killed job left do not get in the way.
    jobs.succeed(2, "nothing in save");
    assert_eq!(Plain::new(config, guard()).load(&jobs.checkpoint()).optimizer.report().steps_taken, 2);
}

#[test]
fn a_shard_that_cannot_be_written_ends_the_job() {
    let jobs = Jobs::new(|job, _, path| {
        let mut sharded = Sharded::new(job, nadam, guard(), Place::Cpu)?;
        Ok(sharded.optimizer.save(path)?)
    });
    Plain::new(nadam, guard()).train(0..1).save(&jobs.checkpoint());
    fs::create_dir(jobs.checkpoint().with_extension("safetensors.shard-1")).unwrap();
    assert_ends_and_keeps_the_checkpoint(&jobs, 3, "cpu", "run.safetensors.shard-1");
}

#[test]
fn a_lost_device_ends_the_job() {
    let jobs = Jobs::new(|job, scene, path| {
        let gpu = job.gpu()?;
        let mut sharded = Sharded::new(job, nadam, guard(), gpu.clone().into())?;
        sharded.train(0..2)?;
        if job.rank() == 1 {
            gpu.device().destroy();
        }
        if scene == "step" {
            sharded.step(3)?;
        }
        Ok(sharded.optimizer.save(path)?)
    });
    Plain::new(nadam, guard()).train(0..1).save(&jobs.checkpoint());
    assert_ends_and_keeps_the_checkpoint(&jobs, 2, "step", "GPU device");
    assert_ends_and_keeps_the_checkpoint(&jobs, 2, "save", "GPU device");
}

#[test]
fn shards_that_no_longer_fit_together_are_not_saved() {
    let jobs = Jobs::new(|job, _, path| {
        // The same relative path names another file on each rank, as on a machine's own disk.
        let folder = tempfile::tempdir()?;
        Plain::new(nadam, guard()).train(0..1 + job.rank()).save(&folder.path().join("copy"));
        std::env::set_current_dir(folder.path())?;

        let mut sharded = Sharded::new(job, nadam, guard(), Place::Cpu)?;
        assert!(matches!(sharded.optimizer.load("copy"), Err(Error::Disagreement(_))));
        assert!(matches!(sharded.optimizer.save(path), Err(Error::Torn)));
        assert!(matches!(sharded.step(1), Err(Error::Torn)));
        sharded.optimizer.load(path)?;
        sharded.train(1..2)?;
        sharded.assert_matches(Plain::new(nadam, guard()).train(0..2))
    });
    Plain::new(nadam, guard()).train(0..1).save(&jobs.checkpoint());
    jobs.succeed(2, "cpu");
}
