use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep};
use fusestep_burn::OptimizerConfig;

use crate::support::*;

const BATCHES: usize = 3;

fn output(loss: Tensor<1>) -> RegressionOutput {
    let column = loss.clone().unsqueeze::<2>();
    RegressionOutput::new(loss, column.clone(), column)
}

impl TrainStep for Net {
    type Input = usize;
    type Output = RegressionOutput;

    fn step(&self, batch: usize) -> TrainOutput<RegressionOutput> {
        let loss = self.loss(batch);
        TrainOutput::new(self, loss.backward(), output(loss))
    }

    fn optimize(self, optim: &mut ModuleOptimizer, lr: ModuleLearningRate, grads: GradientsParams) -> Self {
        fusestep_burn::optimize(self, optim, lr, grads)
    }
}

impl InferenceStep for Net {
    type Input = usize;
    type Output = RegressionOutput;

    fn step(&self, batch: usize) -> RegressionOutput {
        output(self.loss(batch).inner())
    }
}

/// A batch is only its number, from which `Net::loss` makes the data.
struct Numbers;

impl Batcher<usize, usize> for Numbers {
    fn batch(&self, items: Vec<usize>, _: &Device) -> usize {
        items[0]
    }
}

fn training(folder: &Path, epochs: usize) -> SupervisedTraining<Net> {
    let loader =
        || DataLoaderBuilder::new(Numbers).batch_size(1).build(InMemDataset::new((0..BATCHES).collect()));
    SupervisedTraining::new(folder, loader(), loader())
        .with_application_logger(None)
        .metric_valid_numeric(LossMetric::new())
        .with_default_checkpointers()
        .num_epochs(epochs)
}

fn fused(model: &Net) -> ModuleOptimizer {
    OptimizerConfig::new(adamw()).init(&GPU, model).unwrap().into()
}

fn fit(
    training: SupervisedTraining<Net>,
    model: Net,
    optimizer: impl Fn(&Net) -> ModuleOptimizer,
) -> Vec<f32> {
    let optimizer = optimizer(&model);
    let result = training.launch(Learner::new(model, optimizer, RATE));
    assert!(result.error.is_none(), "{:?}", result.error);
    weights(&result.model)
}

#[test]
fn a_learner_matches_burns_adamw_and_a_hand_written_loop() {
    let ours = fit(training(&empty_folder("learner-fused"), 2), Net::new(0), fused);
    let theirs = fit(training(&empty_folder("learner-burn"), 2), Net::new(0), |_| burn_adamw().init());
    assert_close(&ours, &theirs, 2e-5);

    let mut model = Net::new(0);
    let mut optimizer = OptimizerConfig::new(adamw()).init(&GPU, &model).unwrap();
    (0..2).for_each(|_| model.train_on(&mut optimizer, 0..BATCHES));
    assert_close(&ours, &weights(&model), 1e-6);
}

#[test]
fn a_learner_resumes_from_its_own_checkpoints() {
    let folder = empty_folder("learner-resume");
    let unbroken = fit(training(&folder, 2), Net::new(0), fused);
    let resumed = fit(training(&folder, 2).checkpoint(1), Net::new(9), fused);
    assert_eq!(resumed, unbroken);
}

#[test]
#[should_panic(expected = "call `fusestep_burn::optimize` in `TrainStep::optimize`")]
fn forgetting_to_override_optimize_is_caught() {
    let model = Net::new(0);
    let grads = model.gradients(0);
    fused(&model).step(RATE, model, grads);
}

#[test]
#[should_panic(expected = "saved by another optimizer")]
fn a_record_of_burns_adamw_is_refused() {
    let (model, mut theirs) = (Net::new(0), burn_adamw().init());
    let grads = model.gradients(0);
    let model = theirs.step(RATE, model, grads);
    fused(&model).load_record(theirs.to_record());
}
