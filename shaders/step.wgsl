// The pass that steps the elements. Each byte is read once and written once.

fn start_noise(record: Record, first: u32) {
    noise = record.noise;
    skip_noise(first);
}

// Returns whether the results can stand.
fn step_whole_unit(record: Record, first: u32, len: u32) -> bool {
    start_noise(record, first);
    risk = 0.0;
    each_element(record, len);
    return bitcast<u32>(risk) < record.risk_limit && len == UNIT;
}

fn step_one_by_one(record: Record, first: u32, len: u32) {
    var refused = 0u;
    for (var i = 0u; i < UNIT; i++) {
        results = array<u32, WORDS>();
        start_noise(record, first + i);
        refused += u32(step_carefully(record, i < len));
    }
    results = words;
    count_non_finite(refused);
}

fn on_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    load_state(job.own_at + unit);
    let first = job.first + unit * UNIT;
    if !(WRITTEN_OUT && step_whole_unit(record, first, len)) {
        step_one_by_one(record, first, len);
    }
    store_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    store_state(job.own_at + unit);
}
