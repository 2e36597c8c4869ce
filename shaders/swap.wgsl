// Puts the moving average in the place of the weights, and back. The Rust twin is src/cpu/average.rs.
//
// f32 weights change places with it. 16-bit ones take it rounded, and wait in a stash meanwhile.

fn on_element(record: Record, i: u32, len: u32) {
    let bits = dtype_bits(WEIGHT_DTYPE);
    let weight = entry(WEIGHTS_AT, bits, i);
    let average = entry(AVERAGE_AT, 32u, i);
    // A weight that is not finite, such as a mask's, stays. So does one that has no average.
    let moves = is_finite(WEIGHT_DTYPE, weight) & is_finite(DTYPE_F32, average);
    var taken = select(weight, average, moves);
    if WEIGHT_DTYPE == DTYPE_F32 {
        put_entry(AVERAGE_AT, 32u, i, select(average, weight, moves));
    } else if record.action == SWAP_IN {
        let held = min(average & ~SIGN, WEIGHT_LIMIT) | (average & SIGN);
        taken = select(weight, split(WEIGHT_DTYPE, REMAINDER_WHOLE, bitcast<f32>(held), 0u).x, moves);
    } else {
        taken = entry(GRADIENTS_AT, 16u, i);
    }
    put_entry(WEIGHTS_AT, bits, i, select(weight, taken, i < len));
}

@group(0) @binding(3) var<storage, read_write> stash: array<vec4u>;

fn on_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    let own = job.own_at + unit;
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_state(own);
    if WEIGHT_DTYPE != DTYPE_F32 {
        // There are no gradients here, so their words are free.
        set_quad(GRADIENTS_AT, stash[own]);
        stash[own] = vec4u(words[WEIGHTS_AT], words[WEIGHTS_AT + 1u], words[WEIGHTS_AT + 2u], words[WEIGHTS_AT + 3u]);
    }
    each_element(record, len);
    store_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    if WEIGHT_DTYPE == DTYPE_F32 {
        store_state(own);
    }
}
