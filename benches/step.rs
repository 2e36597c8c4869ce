//! Criterion benchmarks of a step through each way in, and of binding: `cargo bench --bench step`.

#[allow(dead_code, reason = "the example's `main`")]
#[path = "../examples/custom_rule.rs"]
mod custom_rule;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use fusestep::conformance::{Case, Packing, Place};
use fusestep::{AdamW, AnyRule, Config, Dtype, Gpu, Params, Rule, StateFormat, wgpu};

fn tensors(count: u64, len: u64, dtype: Dtype) -> Params {
    let mut params = Params::new();
    (0..count).for_each(|index| _ = params.add(index.to_string(), len, dtype));
    params
}

/// Verifies the step in both places, and then times it there.
fn time<R: Rule>(
    criterion: &mut Criterion,
    gpu: &Gpu,
    name: &str,
    config: Config<R>,
    params: Params,
    rebind: bool,
) {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).throughput(Throughput::Bytes(config.footprint(&params).unwrap().moved));
    let mut case = Case::new(name, config, params);
    (case.packing, case.steps, case.awkward, case.thorough) = (Packing::Packed { gap: 0 }, 2, false, false);
    for (place_name, place) in [("gpu", Place::Gpu(gpu)), ("cpu", Place::Cpu)] {
        let mut rig = None;
        group.bench_function(BenchmarkId::from_parameter(place_name), |bencher| {
            let rig = rig.get_or_insert_with(|| pollster::block_on(case.run(place)).unwrap().1);
            bencher.iter(|| {
                if rebind {
                    rig.set_present(case.params.ids());
                }
                if rig.step().unwrap() > 0 {
                    gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
                }
            });
        });
    }
}

fn steps(criterion: &mut Criterion) {
    let (gpu, len) = (Gpu::new().unwrap(), 4_000_037);
    for (name, rule) in AnyRule::presets() {
        time(criterion, &gpu, &format!("rule/{name}"), rule.into(), Params::vector(len), false);
    }
    // It moves the same bytes as Adam.
    let custom = custom_rule::AdaBelief { lr: 1e-3, betas: (0.9, 0.999), eps: 1e-16 };
    time(criterion, &gpu, "rule/custom", custom.into(), Params::vector(len), false);
    for (dtype, format) in [Dtype::F32, Dtype::Bf16, Dtype::F16]
        .into_iter()
        .flat_map(|dtype| StateFormat::ALL.map(|format| (dtype, format)))
    {
        time(
            criterion,
            &gpu,
            &format!("format/{dtype}-{format}"),
            Config::new(AdamW::default()).state(format),
            tensors(1, len, dtype),
            false,
        );
    }
    for (name, rebind) in [("tensors/bound-once", false), ("tensors/bound-anew", true)] {
        time(criterion, &gpu, name, AdamW::default().into(), tensors(1000, 4096, Dtype::F32), rebind);
    }
}

criterion_group!(benches, steps);
criterion_main!(benches);
