//! Whole runs with real backward passes, beside Burn's own optimizers at equal settings.

use burn::grad_clipping::GradientClippingConfig;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::ParamGroup;
use burn::nn::conv::Conv2dConfig;
use burn::nn::{BatchNormConfig, LinearConfig, LinearLayout};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use fusestep_burn::OptimizerConfig;
use fusestep_burn::fusestep::{AdamW, Rule, Sgd};

use crate::support::*;

fn compare<M: Module>(
    make_model: impl Fn() -> M,
    loss: impl Fn(&M, usize) -> Tensor<1>,
    ours: OptimizerConfig<impl Rule>,
    mut theirs: ModuleOptimizer,
    rate: impl Fn(usize) -> ModuleLearningRate,
) {
    let (mut our_model, mut their_model) = (make_model(), make_model());
    let mut ours = ours.init(&GPU, &our_model).unwrap();
    let gradients = |model: &M, batch| GradientsParams::from_grads(loss(model, batch).backward(), model);
    for batch in 0..20 {
        let grads = gradients(&our_model, batch);
        ours.step(rate(batch), &mut our_model, grads).unwrap();
        let grads = gradients(&their_model, batch);
        their_model = theirs.step(rate(batch), their_model, grads);
    }
    assert_close(&weights(&our_model), &weights(&their_model), 2e-5);
    let moved = minus(&weights(&our_model), &weights(&make_model()));
    assert!(moved.iter().any(|change| change.abs() > 0.01));
}

fn compare_on_net(ours: OptimizerConfig<impl Rule>, theirs: ModuleOptimizer) {
    compare(|| Net::new(0), Net::loss, ours, theirs, |batch| (RATE * 0.95f64.powi(batch as i32)).into());
}

#[test]
fn adamw_matches_under_a_falling_rate() {
    compare_on_net(OptimizerConfig::new(adamw()), burn_adamw().init());
}

#[test]
fn sgd_matches_plain_and_with_momentum() {
    compare_on_net(OptimizerConfig::new(Sgd::default()), SgdConfig::new().init());
    for (dampening, nesterov) in [(0.1, false), (0.0, true)] {
        let ours = Sgd { momentum: 0.9, dampening, nesterov, weight_decay: 0.05, ..Default::default() };
        let theirs = SgdConfig::new()
            .with_momentum(Some(MomentumConfig { momentum: 0.9, dampening, nesterov }))
            .with_weight_decay(Some(WeightDecayConfig::new(0.05)));
        compare_on_net(OptimizerConfig::new(ours), theirs.init());
    }
}

#[test]
fn clipping_by_value_matches() {
    let theirs = SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Value(0.125)));
    compare_on_net(OptimizerConfig::new(Sgd::default()).clip_value(0.125), theirs.init());
}

#[test]
fn overlapping_groups_with_their_own_rates_match() {
    let (biases, output) = (ParamGroup::from_predicate("bias"), ParamGroup::from_predicate("output"));
    let ours = OptimizerConfig::new(adamw())
        .group(biases.clone(), AdamW { weight_decay: 0.0, ..adamw() })
        .group(output.clone(), AdamW { weight_decay: 0.5, ..adamw() });
    let theirs = burn_adamw()
        .init()
        .with_group(biases, burn_adamw().with_weight_decay(0.0).build(), None)
        .with_group(output.clone(), burn_adamw().with_weight_decay(0.5).build(), None);
    let rates = ModuleLrScheduler::new(RATE).with_group(output, RATE / 4.0).step();
    compare(|| Net::new(0), Net::loss, ours, theirs, |_| rates.clone());
}

#[test]
fn a_column_major_layer_matches() {
    let make_model = || {
        let mut layer =
            LinearConfig::new(5, 7).with_layout(LinearLayout::Col).with_bias(false).init(&device());
        layer.weight = layer.weight.map(|_| tensor([7, 5], 0).transpose().autodiff().require_grad());
        layer
    };
    compare(
        make_model,
        |layer, batch| (layer.forward(tensor([6, 5], batch).autodiff()) - tensor([6, 7], 9)).square().mean(),
        OptimizerConfig::new(adamw()),
        burn_adamw().init(),
        |_| RATE.into(),
    );
}

#[test]
fn a_convolution_with_running_statistics_matches() {
    let make_model = || {
        let mut convolution = Conv2dConfig::new([2, 3], [3, 3]).with_bias(false).init(&device());
        convolution.weight = param([3, 2, 3, 3], 0);
        (convolution, BatchNormConfig::new(3).init(&device()))
    };
    compare(
        make_model,
        |(convolution, norm), batch| {
            let outputs = norm.forward(convolution.forward(tensor([2, 2, 5, 5], batch).autodiff()));
            (outputs - tensor([2, 3, 3, 3], 9)).square().mean()
        },
        OptimizerConfig::new(Sgd::default()),
        SgdConfig::new().init(),
        |_| RATE.into(),
    );
}
