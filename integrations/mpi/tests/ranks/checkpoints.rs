use fusestep::{AdamW, Config, StateFormat};
use fusestep_mpi::Place;

use crate::fixture::{GUARD, Plain, Sharded, assert_weights_match, nadam, place};
use crate::launch::Jobs;

#[test]
fn a_run_moves_between_one_process_and_any_number_of_ranks() {
    let jobs = Jobs::new(|job, scene, path| {
        let scene = if scene == "mixed" { ["cpu", "gpu"][job.rank() % 2] } else { scene };
        let mut sharded = Sharded::new(job, nadam, GUARD, place(job, scene)?)?;
        sharded.optimizer.load(path)?;
        let report = sharded.optimizer.report()?;
        let done = (report.steps_taken + report.steps_skipped) as usize;
        let mut unbroken = Plain::new(nadam, GUARD);
        assert_weights_match(&sharded.weights()?, &unbroken.train(0..done).weights);
        sharded.train(done..done + 2)?;
        assert_weights_match(&sharded.weights()?, &unbroken.train(done..done + 2).weights);
        Ok(sharded.optimizer.save(path)?)
    });
    Plain::new(nadam, GUARD).train(0..1).save(&jobs.checkpoint());
    for (ranks, place) in [(3, "cpu"), (2, "gpu"), (3, "mixed"), (1, "cpu"), (2, "cpu"), (1, "gpu")] {
        jobs.succeed(ranks, place);
        assert_eq!(jobs.files(), ["run.safetensors"]);
    }
    let (mut resumed, mut unbroken) = (Plain::new(nadam, GUARD), Plain::new(nadam, GUARD));
    resumed.load(&jobs.checkpoint()).train(13..15);
    assert_weights_match(&resumed.weights, &unbroken.train(0..15).weights);
    let [ours, theirs] = [resumed, unbroken].map(|plain| plain.optimizer.report());
    assert_eq!(
        (ours.steps_taken, ours.steps_skipped, ours.non_finite, ours.loss_scale),
        (theirs.steps_taken, theirs.steps_skipped, theirs.non_finite, theirs.loss_scale)
    );
}

#[test]
fn resuming_gives_the_same_bits_as_not_stopping() {
    let jobs = Jobs::new(|job, scene, path| {
        let config = |_: &[_]| Config::new(AdamW::default()).state(StateFormat::Compact);
        let mut unbroken = Sharded::new(job, config, GUARD, place(job, scene)?)?;
        unbroken.train(0..4)?;
        unbroken.optimizer.save(path)?;
        unbroken.train(4..7)?;
        let mut resumed = Sharded::new(job, config, GUARD, place(job, scene)?)?;
        resumed.optimizer.load(path)?;
        resumed.train(4..7)?;
        assert!(resumed.weights()? == unbroken.weights()?);
        Ok(())
    });
    jobs.succeed(3, "cpu");
    jobs.succeed(3, "gpu");
}

#[test]
fn a_plain_checkpoint_without_a_guard_loads_with_its_counts() {
    let jobs = Jobs::new(|job, _, path| {
        let mut sharded = Sharded::new(job, nadam, None, Place::Cpu)?;
        sharded.optimizer.load(path)?;
        sharded.train(3..5)?;
        sharded.assert_matches(Plain::new(nadam, None).train(0..5))
    });
    Plain::new(nadam, None).train(0..3).save(&jobs.checkpoint());
    jobs.succeed(3, "cpu");
}
