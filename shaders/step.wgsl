// The pass over the elements. Each byte is read once and written once, and neighbouring
// invocations touch neighbouring memory.

@group(0) @binding(2) var<storage, read> records: array<Record>;

fn start_results(record: Record, first: u32) {
    results = array<u32, WORDS>();
    noise = record.noise;
    skip_noise(first);
}

// Returns whether the results can stand.
fn step_whole_unit(record: Record, first: u32) -> bool {
    start_results(record, first);
    var risk = 0.0;
    // Written out: a loop might not be unrolled, and then the words would leave the registers.
    step_ordinarily(record, 0u, &risk);
    step_ordinarily(record, 1u, &risk);
    step_ordinarily(record, 2u, &risk);
    step_ordinarily(record, 3u, &risk);
    if UNIT == 8u {
        step_ordinarily(record, 4u, &risk);
        step_ordinarily(record, 5u, &risk);
        step_ordinarily(record, 6u, &risk);
        step_ordinarily(record, 7u, &risk);
    }
    return bitcast<u32>(risk) < record.risk_limit;
}

fn step_one_by_one(record: Record, first: u32, len: u32) {
    var refused = 0u;
    for (var i = 0u; i < UNIT; i++) {
        start_results(record, first + i);
        refused += u32(step_carefully(record, i < len));
    }
    results = words;
    count_non_finite(refused);
}

fn step_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    load_state(job.own_at + unit);
    let first = job.first + unit * UNIT;
    if !(WRITTEN_OUT && step_whole_unit(record, first) && len == UNIT) {
        step_one_by_one(record, first, len);
    }
    store_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    store_state(job.own_at + unit);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = jobs[workgroup.y];
    let first = workgroup.x * WORKGROUP * UNITS + lane;
    if first * UNIT >= job.len {
        return;
    }
    let record = records[job.record];
    if record.skipped != 0u {
        return;
    }
    if UNITS == 1u {
        step_unit(job, record, first);
    } else {
        let end = min(first + UNITS * WORKGROUP, (job.len + UNIT - 1u) / UNIT);
        for (var unit = first; unit < end; unit += WORKGROUP) {
            step_unit(job, record, unit);
        }
    }
}
