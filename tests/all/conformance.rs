//! GPU and CPU against the reference, weights and state.

use fusestep::conformance::{Case, Packing, Place, boundary_cases, rule_cases, step_cases};
use fusestep::{AnyRule, Dtype, Params};

use crate::common::*;

fn run(cases: impl IntoIterator<Item = Case<AnyRule>>, place: Place<'_>) {
    let results: Vec<_> = cases.into_iter().map(|case| block_on(case.run(place)).map(drop)).collect();
    assert!(!results.is_empty());
    let failures: Vec<_> = results.into_iter().filter_map(|result| Some(result.err()?.to_string())).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_rule_and_format_on_the_gpu() {
    run(rule_cases(), Place::Gpu(gpu()));
}

#[test]
fn every_rule_and_format_on_the_cpu() {
    run(rule_cases(), Place::Cpu);
}

#[test]
fn every_rule_at_tiny_limits() {
    run(rule_cases().into_iter().filter(|case| case.name.contains("f32 weights, full")), Place::Gpu(tiny()));
}

#[test]
fn whole_steps() {
    for place in [Place::Gpu(gpu()), Place::Gpu(tiny()), Place::Cpu] {
        run(step_cases(), place);
    }
}

#[test]
fn one_element_past_each_limit() {
    for gpu in [tiny(), gpu()] {
        run(boundary_cases(gpu), Place::Gpu(gpu));
    }
}

/// So many short tensors get small tiles, which pad them less.
#[test]
fn hundreds_of_short_tensors() {
    for dtype in [Dtype::F32, Dtype::Bf16] {
        let mut params = Params::new();
        (0..400).for_each(|index| _ = params.add(index.to_string(), index * 7 % 300, dtype));
        let mut case = Case::new("short tensors", AnyRule::from(adam()), params);
        (case.packing, case.steps) = (Packing::Packed { gap: 0 }, 3);
        run([case], Place::Gpu(gpu()));
    }
}
