use fusestep::{AdamW, Config, GuardConfig, ParamId, Params, Rule, Sgd, StateFormat};
use fusestep_mpi::{Job, Model, Place};

use crate::fixture::{OVERFLOW_STEP, Plain, Sharded, guard, nadam, place};
use crate::launch::{Jobs, Outcome};

fn follow_one_process<R: Rule>(
    job: &Job,
    place: Place,
    config: impl Fn(&[ParamId]) -> Config<R>,
    guard: Option<GuardConfig>,
) -> Outcome {
    let (mut sharded, mut plain) = (Sharded::new(job, &config, guard, place)?, Plain::new(&config, guard));
    assert!(sharded.weights()? == plain.weights, "all ranks start from rank 0's weights");
    for step in 0..7 {
        let lr_factor = 1.0 - step as f64 / 10.0;
        sharded.optimizer.config_mut().lr_factor = lr_factor;
        plain.optimizer.config_mut().lr_factor = lr_factor;
        assert_eq!(sharded.step(step)?.skipped, guard.is_some() && step == OVERFLOW_STEP);
        sharded.assert_matches(plain.train(step..step + 1))?;
    }
    Ok(())
}

#[test]
fn ranks_follow_one_process_through_clipped_and_skipped_steps() {
    let jobs = Jobs::new(|job, scene, _| {
        // Unlike Adam's, SGD's steps show the scale of the gradient.
        let sgd = |_: &[_]| Config::new(Sgd { lr: 0.1, momentum: 0.9, ..Default::default() });
        follow_one_process(job, place(job, scene)?, sgd, guard())?;
        follow_one_process(job, place(job, scene)?, sgd, None)?;
        follow_one_process(job, place(job, scene)?, nadam, guard())
    });
    for ranks in 1..=3 {
        jobs.succeed(ranks, "cpu");
        jobs.succeed(ranks, "gpu");
    }
}

#[test]
fn stochastic_rounding_gives_the_bits_of_one_process() {
    let jobs = Jobs::new(|job, _, _| {
        for format in StateFormat::ALL {
            let config = |_: &[_]| Config::new(AdamW::default()).state(format).seed(7);
            let mut sharded = Sharded::new(job, config, None, Place::Cpu)?;
            sharded.train(0..6)?;
            assert!(sharded.weights()? == Plain::new(config, None).train(0..6).weights, "{format}");
        }
        Ok(())
    });
    // Thirds of the gradients would round, and halves do not.
    jobs.succeed(2, "cpu");
}

#[test]
fn each_rank_holds_its_share_of_the_state() {
    let jobs = Jobs::new(|job, _, _| {
        let (mut model, config) = (Model::new(job), Config::new(AdamW::default()));
        model.add("x", vec![0.0f32; 6000]);
        let whole = config.footprint(&Params::vector(6000))?.state;
        assert_eq!(config.footprint(model.shards())?.state, whole / job.ranks() as u64);
        Ok(())
    });
    jobs.succeed(3, "cpu");
}
