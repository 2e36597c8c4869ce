//! Metal and D3D cannot run here, so at least every kernel must translate to their languages.

use std::collections::HashSet;

use fusestep::conformance::{rule_cases, step_cases};
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

#[test]
fn every_kernel_translates_to_msl_and_hlsl() {
    let mut seen = HashSet::new();
    for case in rule_cases().into_iter().chain(step_cases()) {
        for shader in fusestep::gpu::shaders(&case.config, &case.params).unwrap() {
            if !seen.insert(shader.source.clone()) {
                continue;
            }
            let module = naga::front::wgsl::parse_str(&shader.source).expect(&shader.name);
            let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
                .validate(&module)
                .expect(&shader.name);

            let options =
                msl::Options { lang_version: (2, 1), fake_missing_bindings: true, ..Default::default() };
            let (_, translation) =
                msl::write_string(&module, &info, &options, &Default::default()).expect(&shader.name);
            assert!(translation.entry_point_names.iter().all(Result::is_ok), "{}", shader.name);

            let (mut text, options) =
                (String::new(), hlsl::Options { fake_missing_bindings: true, ..Default::default() });
            let reflection = hlsl::Writer::new(&mut text, &options, &Default::default())
                .write(&module, &info, None)
                .expect(&shader.name);
            assert!(reflection.entry_point_names.iter().all(Result::is_ok), "{}", shader.name);
        }
    }
    assert!(seen.len() > 1000);
}
