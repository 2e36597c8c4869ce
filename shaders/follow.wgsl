// The pass over frozen tensors, whose moving average follows their weights.

fn on_element(record: Record, i: u32, len: u32) {
    let stored = entry(WEIGHTS_AT, dtype_bits(WEIGHT_DTYPE), i);
    follow(record.average_rate, i, from_wide(WEIGHT_DTYPE, stored), is_finite(WEIGHT_DTYPE, stored));
}

fn on_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_state(job.own_at + unit);
    each_element(record, len);
    store_state(job.own_at + unit);
}
