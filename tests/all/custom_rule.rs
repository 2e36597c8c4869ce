//! A rule from outside the crate.

use fusestep::conformance::{Place, check_rule};
use fusestep::rules::{Declaration, Kind, MAX_STATE, Number};
use fusestep::{Error, Optimizer, Params, Rule};
use serde::{Deserialize, Serialize};

use crate::common::*;

/// Steps by the sum of all gradients so far. Its WGSL is one of `SOURCES`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Summing {
    source: usize,
}

const SOURCES: [&str; 7] = [
    "// fn prepare is not needed.
    fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 { s.sum += g; return x - k.x * s.sum; }",
    "fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 { s.sum += g; return x - k.x * s.sum * 1.001; }",
    "fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
        s.sum += g;
        return x - k.x * s.total;
    }",
    "fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
        return x - k.x * g
    }",
    "fn apply() {}",
    "fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 { s.sum += g; return x - 0.1 * s.sum; }",
    "const STEP = 1.0; var<private> noise: f32; struct Record { field: f32 }
    fn split(value: f32) -> f32 { return Record(value).field * STEP + noise; }
    fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 { s.sum += split(g); return x - k.x * s.sum; }",
];

impl Rule for Summing {
    fn declare(&self) -> Declaration {
        Declaration::new("Summing", SOURCES[self.source], 0.1).state("sum", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, [lr, ..]: [f64; 4], x: N, g: N, [sum, ..]: &mut [N; MAX_STATE]) -> N {
        *sum = *sum + g;
        x - *sum * if self.source == 5 { 0.1 } else { lr }
    }
}

#[test]
fn one_wgsl_function_gets_every_format_and_checkpoints() {
    check_rule(gpu(), Summing { source: 0 }).unwrap();
    let (mut saved, mut loaded) = (
        One::new(Place::Gpu(gpu()), Summing { source: 0 }, 1),
        One::new(Place::Cpu, Summing { source: 0 }, 1),
    );
    let mut file = std::io::Cursor::new(Vec::new());
    saved.step(&[1.0]).rig.checkpoint().unwrap().write(&mut file).unwrap();
    loaded.rig.checkpoint().unwrap().read(file).unwrap();
    assert_close(&loaded.step(&[1.0]).x(), &[0.7], 1e-6);
}

#[test]
fn a_rule_may_use_the_names_that_the_kernels_use() {
    let config = fusestep::Config::new(Summing { source: 6 }).state(fusestep::StateFormat::Compact);
    let mut one = One::with(Place::Gpu(gpu()), config, 9, fusestep::Dtype::Bf16, None);
    assert_close(&one.steps(2, &[1.0]).x(), &[0.7; 9], 1e-6);
}

#[test]
fn twins_that_differ_by_a_thousandth_are_caught() {
    assert_refused(check_rule(gpu(), Summing { source: 1 }), &["Summing", "weights", "element"]);
}

#[test]
fn wgsl_that_does_not_compile_names_the_users_line() {
    for (source, expected_line, word) in [(2, Some(3), "total"), (3, Some(3), ";"), (4, None, "update")] {
        let Err(Error::Shader { name, line, message }) =
            Optimizer::new(gpu().device(), Summing { source }, &Params::vector(1))
        else {
            panic!("source {source} compiled");
        };
        assert_eq!((name.as_str(), line), ("Summing", expected_line));
        assert!(message.contains(word), "{message}");
    }
}

#[test]
fn twins_that_both_ignore_the_schedule_are_caught() {
    assert_refused(check_rule(gpu(), Summing { source: 5 }), &["Summing", "lr_factor"]);
}
