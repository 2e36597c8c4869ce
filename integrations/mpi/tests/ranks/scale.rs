use fusestep::{Config, Sgd, StateFormat, bf16};
use fusestep_mpi::{Model, Optimizer, Place};

use crate::launch::Jobs;

#[test]
#[ignore = "needs 13 GiB of memory"]
fn a_tensor_is_longer_than_mpi_can_count() {
    const LEN: usize = (1 << 31) + 3;
    // Pages of zeros that are only read take no memory, so the gradient is mostly those.
    const STRIDE: usize = 10_000_019;
    let jobs = Jobs::new(|job, _, _| {
        let marks = || (0..LEN).step_by(STRIDE).chain([LEN / 2 - 1, LEN / 2, LEN - 1]);
        let mut model = Model::new(job);
        let x = model.add("x", vec![bf16::from_f32(8.0 + job.rank() as f32); LEN]);
        let config = Config::new(Sgd { lr: 1.0, ..Default::default() }).state(StateFormat::Minimal);
        let mut sgd = Optimizer::new(model, config, None, Place::Cpu)?;
        let mut gradient = bytemuck::zeroed_vec(LEN);
        marks().for_each(|index| gradient[index] = bf16::from_f32([1.0, 3.0][job.rank()]));
        sgd.step([x.gradient(&gradient)])?;

        let weights = sgd.weights(x)?;
        assert!(marks().all(|index| weights[index].to_f32() == 6.0));
        let unchanged = bf16::from_f32(8.0).to_bits();
        assert_eq!(weights.iter().filter(|x| x.to_bits() != unchanged).count(), marks().count());
        Ok(())
    });
    jobs.succeed(2, "cpu");
}
