//! Seeded random cases over rules, options, formats, sizes, offsets, limits and absent gradients,
//! against the reference and with a save and load at a random step. `PROPTEST_CASES` sets how many.

use std::io::Cursor;

use fusestep::conformance::{Case, Packing, Place, Rig};
use fusestep::{AnyRule, Config, Dtype, GuardConfig, LossScale, Params, StateFormat};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::common::*;

fn rule() -> impl Strategy<Value = AnyRule> {
    (select(AnyRule::presets()), select(vec![0.0, 0.3]), any::<[bool; 2]>()).prop_map(
        |((_, rule), weight_decay, [decoupled, maximize])| {
            let mut options = serde_json::to_value(rule).unwrap();
            (options["weight_decay"], options["decoupled_weight_decay"], options["maximize"]) =
                (weight_decay.into(), decoupled.into(), maximize.into());
            serde_json::from_value(options).unwrap()
        },
    )
}

fn guard() -> impl Strategy<Value = Option<GuardConfig>> {
    let scale = select(vec![
        LossScale::None,
        LossScale::Fixed(8.0),
        LossScale::Dynamic { initial: 2.0, growth: 2.0, backoff: 0.5, interval: 2 },
    ]);
    let config = (scale, 0.5..2.0, prop::option::of(0.1..30.0), prop::option::of(0.01..1.0));
    prop::option::of(config.prop_map(|(loss_scale, multiplier, max_norm, max_value)| GuardConfig {
        loss_scale,
        multiplier,
        max_norm,
        max_value,
        ..GuardConfig::default()
    }))
}

/// What selects kernels.
#[derive(Clone, Debug)]
struct Kernels {
    rule: AnyRule,
    format: StateFormat,
    dtypes: (Dtype, Dtype),
    averaged: bool,
}

fn kernels() -> impl Strategy<Value = Kernels> {
    let dtype = || select(vec![Dtype::F32, Dtype::Bf16, Dtype::F16]);
    (rule(), select(StateFormat::ALL.to_vec()), (dtype(), dtype()), any::<bool>())
        .prop_map(|(rule, format, dtypes, averaged)| Kernels { rule, format, dtypes, averaged })
}

fn case() -> impl Strategy<Value = (Case<AnyRule>, u32)> {
    let lens =
        prop::collection::vec(prop_oneof![4 => 0..40u64, 2 => 250..270u64, 1 => 2000..20_000u64], 1..6);
    let packing = (0..3, 0..9u64).prop_map(|(kind, words)| {
        [Packing::Separate, Packing::Packed { gap: 4 * words }, Packing::Shared { gap: 4 * words }]
            [kind as usize]
    });
    (kernels(), lens, packing, guard(), 1..7u32, any::<u64>(), 0..4u32).prop_map(
        |(kernels, lens, packing, guard, steps, seed, more_steps)| {
            let mut params = Params::new();
            lens.iter().enumerate().for_each(|(index, &len)| {
                _ = params.add_mixed(index.to_string(), len, kernels.dtypes.0, kernels.dtypes.1)
            });
            let mut config = Config::new(kernels.rule).state(kernels.format).seed(seed);
            config.average_decay = kernels.averaged.then_some(0.7);
            let mut case = Case::new("a random case", config, params);
            (case.packing, case.guard, case.steps, case.seed) = (packing, guard, steps, seed);
            (case, more_steps)
        },
    )
}

fn saved(rig: &mut Rig<AnyRule>) -> fusestep::Result<Vec<u8>> {
    let mut file = Cursor::new(Vec::new());
    rig.checkpoint()?.write(&mut file)?;
    Ok(file.into_inner())
}

/// Runs the case, and then `more_steps` both straight on and from a checkpoint.
async fn check(case: &Case<AnyRule>, more_steps: u32, place: Place<'_>) -> fusestep::Result<bool> {
    let (_, mut straight) = case.run(place).await?;
    let mut resumed = Rig::new(place, case.config.clone(), &case.params, case.guard, case.packing).await?;
    resumed.checkpoint()?.read(Cursor::new(saved(&mut straight)?))?;
    for rig in [&mut straight, &mut resumed] {
        rig.set_present(case.params.ids());
        for id in case.params.ids() {
            rig.set_gradient(id, &noise(case.seed, 97)).await?;
        }
        (0..more_steps).try_for_each(|_| rig.step().map(drop))?;
        rig.check_gaps().await?;
    }
    Ok(saved(&mut straight)? == saved(&mut resumed)?)
}

fn run(place: Place<'_>, seed: u64, default_cases: u32) {
    let cases = std::env::var("PROPTEST_CASES").map_or(default_cases, |cases| cases.parse().unwrap());
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 30,
        ..Default::default()
    };
    let result = TestRunner::new(config).run(&case(), |(case, more_steps)| {
        prop_assert!(block_on(check(&case, more_steps, place))?, "resuming changed the bits");
        Ok(())
    });
    result.unwrap();
}

#[test]
fn on_the_cpu() {
    run(Place::Cpu, 1, 500);
}

#[test]
fn at_default_limits() {
    run(Place::Gpu(gpu()), 2, 15);
}

#[test]
fn at_tiny_limits() {
    run(Place::Gpu(tiny()), 3, 25);
}
