//! GPU and CPU against the reference, weights and state.

use fusestep::conformance::{Case, Packing, Place, boundary_cases, overflow_cases, rule_cases, step_cases};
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
fn finite_gradients_whose_results_overflow() {
    for place in fast_places() {
        for case in overflow_cases() {
            let report = block_on(block_on(case.run(place)).unwrap().1.report()).unwrap();
            // The norm is measured without overflow, so clipping leaves nothing to refuse.
            assert_eq!(report.non_finite > 0, !case.name.contains("norm"), "{}", case.name);
        }
    }
}

/// Tensors that are only sampled share their patterns, which the GPU repeats for itself.
#[test]
fn a_sampled_case_fills_every_tensor_and_no_gap() {
    let mut params = Params::new();
    let lens: Vec<_> = (0..150).map(|index| index * 37 % 700).collect();
    for (index, &len) in lens.iter().enumerate() {
        params.add(index.to_string(), len, [Dtype::Bf16, Dtype::F32][index / 50 % 2]);
    }
    let mut case = Case::new("sampled", AnyRule::from(adam()), params);
    (case.packing, case.steps, case.awkward, case.thorough) = (Packing::Packed { gap: 4 }, 2, false, false);
    let [mut on_gpu, mut on_cpu] = fast_places().map(|place| block_on(case.run(place)).unwrap().1);
    block_on(on_gpu.check_gaps()).unwrap();
    for (id, len) in case.params.ids().zip(lens) {
        let gradient = block_on(on_gpu.stored_gradient(id, 0..len)).unwrap();
        assert!(gradient.iter().all(|g| *g != 0.0));
        assert_eq!(gradient, block_on(on_cpu.stored_gradient(id, 0..len)).unwrap());
    }
    case.packing = Packing::Packed { gap: 2 };
    assert_refused(block_on(case.run(Place::Gpu(gpu()))), &["multiple of 4"]);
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
