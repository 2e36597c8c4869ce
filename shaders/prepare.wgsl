// Once a tensor and step: counts the step and works out its numbers. Counts live here, not on the
// host, because only the GPU knows whether a step is skipped.
// The Rust twin is `Step::prepare` in src/step.rs.

// A tensor that takes part in the step.
struct Bound {
    tensor: u32,
    record: u32,
    group: u32,
    noise_key: u32,
    // Set for one tensor of a step, which enters the step in the report.
    reports: u32,
    // Set unless another shard counts the gradients of a skipped step.
    leads: u32,
}

struct Group {
    lr: f32,
    sign: f32,
    weight_decay: f32,
    average_rate: f32,
    seed_key: u32,
    hyper: Hyper,
}

@group(0) @binding(0) var<storage, read> bound: array<Bound>;
@group(0) @binding(2) var<storage, read_write> records: array<Record>;
@group(1) @binding(0) var<storage, read> groups: array<Group>;
@group(2) @binding(0) var<storage, read> guard: Guard;

fn incremented(count: vec2u) -> vec2u {
    return vec2u(count.x + 1u, count.y + u32(count.x == 0xffffffffu));
}

fn report_step(verdict: Verdict, leads: u32) {
    if verdict.non_finite == 0u {
        ledger.steps_taken = incremented(ledger.steps_taken);
    } else {
        ledger.steps_skipped = incremented(ledger.steps_skipped);
    }
    count_non_finite(verdict.non_finite * leads);
    ledger.last = verdict;
}

// A square overflows from 2^64 on.
fn gradient_limit(verdict: Verdict) -> u32 {
    if !SQUARES_GRADIENT || verdict.max_value < 0x1p64f || verdict.exponent != 0 || verdict.scale <= 0x1p-64f {
        return LARGEST_F32;
    }
    return bitcast<u32>(0x1p64f / verdict.scale) - 1u;
}

fn prepare_tensor(tensor: Bound, verdict: Verdict) {
    if tensor.reports != 0u {
        report_step(verdict, tensor.leads);
    }
    if verdict.non_finite != 0u {
        records[tensor.record].skipped = 1u;
        return;
    }
    let group = groups[tensor.group];
    let before = ledger.tensors[tensor.tensor];
    let steps = incremented(before.steps);
    let t = f32(steps.y) * 0x1p32f + f32(steps.x);
    var saved = before.saved;
    let k = prepare(group.hyper, group.lr, t, &saved);
    let limit = gradient_limit(verdict);
    ledger.tensors[tensor.tensor] = Counters(saved, steps, 1u, 0u);
    records[tensor.record] = Record(
        k,
        group.sign * verdict.scale,
        group.weight_decay,
        RISK_LIMIT / clamp(bitcast<f32>(limit), 1.0, select(RISK_LIMIT, 0x1p16f, F16_GRADIENT)),
        select(0u, bitcast<u32>(RISK_LIMIT), verdict.exponent == 0),
        step_noise(tensor.noise_key + group.seed_key, steps.x),
        0u,
        verdict.max_value,
        select(group.average_rate, 1.0, before.started == 0u),
        verdict.exponent,
        limit,
        group.hyper,
    );
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) workgroups: vec3u) {
    for (var index = id.x; index < arrayLength(&bound); index += workgroups.x * 64u) {
        prepare_tensor(bound[index], guard.verdict);
    }
}
