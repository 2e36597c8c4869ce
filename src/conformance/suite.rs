//! The cases that `fusestep check` runs.

use super::{Case, Packing};
use crate::Dtype::{self, Bf16, F16, F32};
use crate::{
    Adagrad, AdamW, AnyRule, Config, Gpu, GuardConfig, Launch, LossScale, Params, Rule, Sgd, StateFormat,
};

fn params(tensors: impl IntoIterator<Item = (u64, Dtype, Dtype)>) -> Params {
    let mut params = Params::new();
    for (index, (len, weights, gradient)) in tensors.into_iter().enumerate() {
        params.add_mixed(format!("tensor{index}"), len, weights, gradient);
    }
    params
}

/// One rule in each format, on lengths with and without a tail.
pub(super) fn format_cases<R: Rule>(name: &str, rule: &R) -> Vec<Case<R>> {
    let formats =
        [F32, Bf16, F16].into_iter().flat_map(|dtype| StateFormat::ALL.map(|format| (dtype, format)));
    // With f32 weights, minimal is compact.
    let cases = formats.filter(|format| *format != (F32, StateFormat::Minimal)).map(|(dtype, format)| {
        let tensors = params([1, 0, 263, 9000].map(|len| (len, dtype, dtype)));
        Case {
            packing: Packing::Packed { gap: 16 },
            ..Case::new(
                format!("{name}, {dtype} weights, {format} state"),
                Config::new(rule.clone()).state(format),
                tensors,
            )
        }
    });
    // Settings that compact state refuses have nothing to check there.
    cases
        .filter(|case| case.config.state == StateFormat::Full || case.config.footprint(&case.params).is_ok())
        .collect()
}

/// Every built-in rule and set of options that selects a kernel, in every format.
pub fn rule_cases() -> Vec<Case<AnyRule>> {
    let decaying = |rule: AnyRule| {
        let mut options = serde_json::to_value(rule).expect("built-in rules serialize");
        options["weight_decay"] = 0.3.into();
        serde_json::from_value(options).expect("every built-in rule has weight decay")
    };
    AnyRule::presets().into_iter().flat_map(|(name, rule)| format_cases(name, &decaying(rule))).collect()
}

/// Whole steps: many tensors of mixed types in each layout, with groups, guards and a moving average.
pub fn step_cases() -> Vec<Case<AnyRule>> {
    let loss_scale = LossScale::Dynamic { initial: 4.0, growth: 2.0, backoff: 0.5, interval: 2 };
    let clip_and_scale = GuardConfig { loss_scale, multiplier: 0.5, ..GuardConfig::clip_norm(1.0) };
    let by_value = GuardConfig { max_value: Some(0.2), multiplier: 2.0, ..GuardConfig::default() };
    let mixed = [(F32, F32), (Bf16, F32), (F32, F16), (F16, Bf16)];
    let settings = [
        (Packing::Separate, Some(clip_and_scale), StateFormat::Full, &mixed[..1]),
        (Packing::Packed { gap: 0 }, Some(clip_and_scale), StateFormat::Full, &mixed[..]),
        (Packing::Packed { gap: 4 }, Some(by_value), StateFormat::Compact, &mixed[..]),
        (Packing::Shared { gap: 0 }, None, StateFormat::Full, &mixed[..1]),
        (Packing::Shared { gap: 12 }, Some(clip_and_scale), StateFormat::Minimal, &mixed[1..]),
    ];
    let case =
        |(packing, guard, format, dtypes): (Packing, Option<GuardConfig>, StateFormat, &[(Dtype, Dtype)])| {
            let tensors = params(
                (0..41)
                    .zip(dtypes.iter().cycle())
                    .map(|(index, dtypes)| (index * index * index / 3, dtypes.0, dtypes.1)),
            );
            let adam = |lr, maximize| AnyRule::from(AdamW { lr, maximize, ..Default::default() });
            let sgd = Sgd { lr: 0.05, momentum: 0.9, dampening: 0.5, ..Default::default() };
            let config = Config::new(adam(0.01, false))
                .group(adam(0.003, true), tensors.ids().skip(1).step_by(3))
                .group(sgd.into(), tensors.ids().step_by(12))
                .state(format)
                .average(0.8);
            let guarded = if guard.is_some() { "guarded" } else { "unguarded" };
            Case {
                packing,
                guard,
                ..Case::new(format!("41 tensors, {packing:?}, {guarded}, {format} state"), config, tensors)
            }
        };
    settings.into_iter().map(case).collect()
}

/// Finite gradients whose results overflow. A compiler that takes every float for finite may drop
/// the tests that refuse these, and yet pass those on gradients that are not finite in memory.
pub fn overflow_cases() -> Vec<Case<AnyRule>> {
    use StateFormat::{Compact, Full};
    let descent = |lr| AnyRule::from(Sgd { lr, ..Default::default() });
    let momentum = Sgd { lr: 1e-3, momentum: 0.9, ..Default::default() }.into();
    let unscaling = GuardConfig { multiplier: 1e9, ..GuardConfig::default() };
    let cases = [
        ("a weight", descent(1e10), F32, Full, None, 1e30),
        ("a weight", descent(1e10), Bf16, Full, None, 1e30),
        ("a weight", descent(1e10), Bf16, Compact, None, 1e30),
        ("a weight", descent(10.0), F16, Full, None, 6e4),
        ("a weight", descent(10.0), F16, Compact, None, 6e4),
        ("a momentum", momentum, F32, Full, None, 3e38),
        ("a sum of squares", Adagrad::default().into(), F32, Full, None, 1.5e19),
        ("a square", AdamW::default().into(), F32, Full, None, 1e20),
        ("a square", AdamW::default().into(), Bf16, Compact, None, 1e20),
        ("a square", AdamW::default().into(), F32, Compact, None, 1e20),
        ("a scaled square", AdamW::default().into(), F32, Full, Some(unscaling), 1e12),
        ("a scaled gradient", descent(1.0), F32, Full, Some(unscaling), 1e31),
        ("the norm's squares", descent(1.0), F32, Full, Some(GuardConfig::clip_norm(1.0)), 1e30),
    ];
    let case = |(what, rule, dtype, format, guard, spike)| {
        let name = format!("overflow of {what}, {dtype} weights, {format} state");
        // The last element of 27 is a spike in a tail.
        let tensors = params([27, 4096].map(|len| (len, dtype, dtype)));
        let case = Case::new(name, Config::new(rule).state(format), tensors);
        Case { guard, spike: Some(spike), awkward: false, steps: 4, ..case }
    };
    // Here a device's division and its flushing of small numbers would show.
    let extreme = |(dtype, scale): (Dtype, f32)| {
        let config = Config::new(AnyRule::from(AdamW { eps: 1e-18, ..Default::default() })).state(Compact);
        let name = format!("no overflow at gradients of {scale:e}, {dtype} weights, compact state");
        Case { scale, ..Case::new(name, config, params([(4096, dtype, dtype)])) }
    };
    let extremes = [F32, Bf16].into_iter().flat_map(|dtype| [(dtype, 1e-13), (dtype, 1e18)]);
    cases.into_iter().map(case).chain(extremes.map(extreme)).collect()
}

/// Tensors one element longer than a row of workgroups, a binding and a vector's buffer hold on `gpu`.
/// They take some GiB on a large device.
pub fn boundary_cases(gpu: &Gpu) -> Vec<Case<AnyRule>> {
    let launch = Launch { workgroup_size: 32, units: 1 };
    let row = u64::from(
        gpu.resources.limits.max_compute_workgroups_per_dimension.min(65_535) * launch.workgroup_size,
    ) * 4;
    let binding = gpu.resources.window / 4;
    let momentum = Config::new(AnyRule::from(Sgd { lr: 0.1, momentum: 0.9, ..Default::default() }));
    let adam = Config::new(AnyRule::from(AdamW::default()));
    let cases = [
        ("a row of workgroups", row, adam.clone().launch(launch), Packing::Separate),
        ("a binding of state", binding / 2, adam, Packing::Packed { gap: 16 }),
        (
            "a binding of weights",
            binding,
            Config::new(AnyRule::from(Sgd::default())),
            Packing::Packed { gap: 16 },
        ),
        ("a buffer", binding, momentum, Packing::Separate),
    ];
    let case = |(what, len, config, packing): (&str, u64, Config<AnyRule>, Packing)| {
        let name = format!("{} elements, one more than {what}", len + 1);
        Case {
            packing,
            guard: Some(GuardConfig::clip_norm(1e6)),
            steps: 2,
            ..Case::new(name, config, Params::vector(len + 1))
        }
    };
    cases.into_iter().map(case).collect()
}
