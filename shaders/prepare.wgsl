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
    frozen: u32,
}

struct Group {
    lr: f32,
    sign: f32,
    weight_decay: f32,
    average_rate: f32,
    seed_key: u32,
    // A step or a swap.
    action: u32,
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
        ledger.skipped_in_a_row = vec2u();
    } else {
        ledger.steps_skipped = incremented(ledger.steps_skipped);
        ledger.skipped_in_a_row = incremented(ledger.skipped_in_a_row);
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

// An average that has not started is not swapped in, and nothing is swapped the same way twice.
fn prepare_swap(tensor: Bound, action: u32) {
    let before = ledger.tensors[tensor.tensor];
    let swapped = before.started * u32(action == SWAP_IN);
    ledger.tensors[tensor.tensor].swapped = swapped;
    records[tensor.record].action = select(action, SKIP, swapped == before.swapped);
}

// Until an average starts it is kept equal to the weights, even by a step that is skipped: the host
// cannot know of that, and may hand the average out.
fn prepare_hold(tensor: Bound, group: Group, skipped: bool) {
    let before = ledger.tensors[tensor.tensor];
    let idle = !AVERAGED || before.swapped != 0u || (skipped && before.started != 0u);
    ledger.tensors[tensor.tensor].started = before.started | u32(!skipped && !idle);
    records[tensor.record].action = select(HOLD, SKIP, idle);
    records[tensor.record].risk_limit = 0u;
    records[tensor.record].average_rate = select(group.average_rate, 1.0, before.started == 0u);
}

fn prepare_tensor(tensor: Bound, verdict: Verdict) {
    let group = groups[tensor.group];
    if group.action != STEP {
        prepare_swap(tensor, group.action);
        return;
    }
    if tensor.reports != 0u {
        report_step(verdict, tensor.leads);
    }
    let before = ledger.tensors[tensor.tensor];
    if verdict.non_finite != 0u || tensor.frozen != 0u || before.swapped != 0u {
        prepare_hold(tensor, group, verdict.non_finite != 0u);
        return;
    }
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
        STEP,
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
