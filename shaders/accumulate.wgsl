// Adds gradients to f32 sums, which are bound as weights. The Rust twin is src/cpu/accumulate.rs.

// What is not finite is passed on by its bits, since WGSL's arithmetic need not keep it.
fn on_element(record: Record, i: u32, len: u32) {
    let sum = select(0u, entry(WEIGHTS_AT, 32u, i), ADDS);
    let stored = entry(GRADIENTS_AT, dtype_bits(GRADIENT_DTYPE), i);
    let g = from_wide(GRADIENT_DTYPE, stored);
    let added = select(sum, bitcast<u32>(bitcast<f32>(sum) + g), is_finite(DTYPE_F32, sum));
    put_entry(WEIGHTS_AT, 32u, i, select(bitcast<u32>(g) | 0x7f800000u, added, is_finite(GRADIENT_DTYPE, stored)));
}

fn on_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    if ADDS {
        load_unit(WEIGHTS_AT, DTYPE_F32, weights_window(job), job.weights_at, unit, len);
    }
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    each_element(record, len);
    store_unit(WEIGHTS_AT, DTYPE_F32, weights_window(job), job.weights_at, unit, len);
}
