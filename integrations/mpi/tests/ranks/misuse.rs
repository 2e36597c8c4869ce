//! Bad input on one rank is an error on all of them, and changes nothing.

use fusestep::{Config, GuardConfig, Params, Sgd};
use fusestep_mpi::{Model, Optimizer, Place, Result};

use crate::fixture::place;
use crate::launch::Jobs;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, cause: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(cause), "`{message}` lacks `{cause}`");
}

#[test]
fn a_bad_call_is_refused_everywhere_and_changes_nothing() {
    let jobs = Jobs::new(|job, scene, path| {
        let (rank, mut model) = (job.rank(), Model::new(job));
        let (a, b) = (model.add("a", vec![1.0f32; 4]), model.add("b", vec![1.0f32; 4]));
        let foreign = Model::new(job).add("a", vec![1.0f32; 4]);
        let (rule, guard) = (Sgd { lr: 1.0, ..Default::default() }, Some(GuardConfig::clip_norm(10.0)));
        let mut sgd = Optimizer::new(model, rule, guard, place(job, scene)?)?;
        let g = [rank as f32; 4];

        assert_refused(sgd.step([a.gradient(&g[rank..])]), "`a`: it has 4 elements, but its gradient has 3");
        assert_refused(sgd.step([a.gradient(&g), [b, a][rank].gradient(&g)]), "`a`: it is listed twice");
        assert_refused(sgd.step([[a, foreign][rank].gradient(&g)]), "not from this optimizer's `Model`");
        assert_refused(sgd.step([[a, b][rank].gradient(&g)]), "rank 1 is taking a step with other tensors");
        for (factors, cause) in [([1.0, 0.5], "other tensors or settings"), ([-1.0; 2], "`lr_factor`")] {
            sgd.config_mut().lr_factor = factors[rank];
            assert_refused(sgd.step([a.gradient(&g)]), cause);
        }
        sgd.config_mut().lr_factor = 1.0;
        sgd.guard_mut().unwrap().max_norm = Some(-1.0);
        assert_refused(sgd.step([a.gradient(&g)]), "`max_norm`");
        sgd.guard_mut().unwrap().max_norm = Some(10.0);
        assert_refused(sgd.average(a), "average");
        assert_refused(sgd.save(path.with_extension(rank.to_string())), "saving with other files");
        assert_refused(sgd.save(path.with_file_name("absent/run")), "absent/run");
        assert_refused(sgd.load(path.with_file_name("absent")), "absent");
        assert_refused(sgd.load(path), "truncated");

        sgd.step([a.gradient(&g)])?;
        assert_eq!([sgd.weights(a)?, sgd.weights(b)?], [[0.5; 4], [1.0; 4]]);
        assert_eq!(sgd.report()?.steps_taken, 1);
        Ok(())
    });
    std::fs::write(jobs.checkpoint(), "short").unwrap();
    jobs.succeed(2, "cpu");
    jobs.succeed(2, "gpu");
}

#[test]
fn ranks_must_make_the_same_optimizer() {
    let jobs = Jobs::new(|job, _, _| {
        let rank = job.rank();
        // Ids made earlier on one rank alone are no disagreement.
        (0..rank).for_each(|_| drop(Params::vector(1)));
        let new = |len: usize, name: &str, grouped: usize| {
            let mut model = Model::new(job);
            let tensors = [model.add("a", vec![0.0f32; len]), model.add(name, vec![0.0f32; 3])];
            let config = Config::new(Sgd::default()).group(Sgd::default(), [tensors[grouped].id()]);
            Optimizer::new(model, config, None, Place::Cpu)
        };
        let differs = "rank 1 is making an optimizer with other tensors or settings";
        assert_refused(new(3 + rank, "b", 0), differs);
        assert_refused(new(3, ["b", "c"][rank], 0), differs);
        assert_refused(new(3, "b", rank), differs);
        assert_refused(new(3, "a", 0), "two tensors have this name");
        new(3, "b", 0)?;
        Ok(())
    });
    jobs.succeed(2, "cpu");
}
