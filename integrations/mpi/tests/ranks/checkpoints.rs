use fusestep::checkpoint::{Item, Matching};
use fusestep::{AdamW, Config, StateFormat};
use fusestep_mpi::Place;

use crate::fixture::{Plain, Sharded, assert_weights_match, guard, nadam, place};
use crate::launch::Jobs;

#[test]
fn a_run_moves_between_one_process_and_any_number_of_ranks() {
    let jobs = Jobs::new(|job, scene, path| {
        let scene = if scene == "mixed" { ["cpu", "gpu"][job.rank() % 2] } else { scene };
        let mut sharded = Sharded::new(job, nadam, guard(), place(job, scene)?)?;
        sharded.optimizer.load(path)?;
        let done = sharded.optimizer.next_step()? as usize;
        let mut unbroken = Plain::new(nadam, guard());
        assert_weights_match(&sharded.weights()?, &unbroken.train(0..done).weights);
        sharded.train(done..done + 2)?;
        assert_weights_match(&sharded.weights()?, &unbroken.train(done..done + 2).weights);
        Ok(sharded.optimizer.save(path)?)
    });
    Plain::new(nadam, guard()).train(0..1).save(&jobs.checkpoint());
    for (ranks, place) in [(3, "cpu"), (2, "gpu"), (3, "mixed"), (1, "cpu"), (2, "cpu"), (1, "gpu")] {
        jobs.succeed(ranks, place);
        assert_eq!(jobs.files(), ["run.safetensors"]);
    }
    let (mut resumed, mut unbroken) = (Plain::new(nadam, guard()), Plain::new(nadam, guard()));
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
        let mut unbroken = Sharded::new(job, config, guard(), place(job, scene)?)?;
        unbroken.train(0..4)?;
        unbroken.optimizer.save(path)?;
        unbroken.train(4..7)?;
        let mut resumed = Sharded::new(job, config, guard(), place(job, scene)?)?;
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

#[test]
fn damage_in_one_ranks_shard_changes_no_rank() {
    let jobs = Jobs::new(|job, _, path| {
        let mut sharded = Sharded::new(job, nadam, guard(), Place::Cpu)?;
        sharded.train(0..1)?;
        assert!(sharded.optimizer.load(path).unwrap_err().to_string().contains("checksum"));
        sharded.train(1..2)?;
        sharded.assert_matches(Plain::new(nadam, guard()).train(0..2))
    });
    Plain::new(nadam, guard()).train(0..4).save(&jobs.checkpoint());
    // This is early in the first array of `long`, which only rank 0 reads.
    let mut bytes = std::fs::read(jobs.checkpoint()).unwrap();
    bytes[100_000] ^= 1;
    std::fs::write(jobs.checkpoint(), bytes).unwrap();
    jobs.succeed(3, "cpu");
}

#[test]
fn a_run_that_has_dropped_its_guard_loads_what_matches() {
    let jobs = Jobs::new(|job, scene, path| {
        let mut sharded = Sharded::new(job, nadam, None, place(job, scene)?)?;
        assert!(sharded.optimizer.load(path).unwrap_err().to_string().contains("load_matching"));
        assert_eq!(sharded.optimizer.load_matching(path, &Matching::new())?.left_over, [Item::Guard]);
        assert_eq!(sharded.optimizer.next_step()?, 4);
        assert_weights_match(&sharded.weights()?, &Plain::new(nadam, guard()).train(0..4).weights);
        Ok(())
    });
    Plain::new(nadam, guard()).train(0..4).save(&jobs.checkpoint());
    jobs.succeed(3, "cpu");
    jobs.succeed(2, "gpu");
}
