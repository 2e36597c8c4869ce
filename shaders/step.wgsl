// The pass over the elements. Each byte is read once and written once, and neighbouring
// invocations touch neighbouring memory.

@group(0) @binding(2) var<storage, read> records: array<Record>;

fn step_unit(job: Job, record: Record, unit: u32) {
    let len = unit_len(job, unit);
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    load_state(job.own_at + unit);
    start_noise(record.noise_key, record.noise_steps, job.first + unit * UNIT);

    if LOOPED {
        for (var i = 0u; i < UNIT; i++) {
            step_element(record, i, len);
        }
    } else {
        // Written out: a loop might not be unrolled, and then `words` would leave the registers.
        step_element(record, 0u, len);
        step_element(record, 1u, len);
        step_element(record, 2u, len);
        step_element(record, 3u, len);
        if UNIT == 8u {
            step_element(record, 4u, len);
            step_element(record, 5u, len);
            step_element(record, 6u, len);
            step_element(record, 7u, len);
        }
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
    count_faults(REFUSED, refused);
    count_faults(CLAMPED, clamped);
}
