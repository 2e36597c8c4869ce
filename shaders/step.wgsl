// The pass over the elements. Each byte is read once and written once, and neighbouring
// invocations touch neighbouring memory.

@group(0) @binding(2) var<storage, read> records: array<Record>;

fn step_unit(job: Job, record: Record, unit: u32) -> u32 {
    let len = unit_len(job, unit);
    load_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    load_state(job.own_at + unit);

    // Written out: a loop might not be unrolled, and then `words` would leave the registers.
    let noise = Noise(record.noise_key, record.noise_step, job.first + unit * UNIT);
    var faults = step_element(record, noise, 0u, len) + step_element(record, noise, 1u, len);
    faults += step_element(record, noise, 2u, len) + step_element(record, noise, 3u, len);
    if UNIT == 8u {
        faults += step_element(record, noise, 4u, len) + step_element(record, noise, 5u, len);
        faults += step_element(record, noise, 6u, len) + step_element(record, noise, 7u, len);
    }

    store_unit(WEIGHTS_AT, WEIGHT_DTYPE, weights_window(job), job.weights_at, unit, len);
    store_state(job.own_at + unit);
    return faults;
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
    var faults = 0u;
    if UNITS == 1u {
        faults = step_unit(job, record, first);
    } else {
        let end = min(first + UNITS * WORKGROUP, (job.len + UNIT - 1u) / UNIT);
        for (var unit = first; unit < end; unit += WORKGROUP) {
            faults += step_unit(job, record, unit);
        }
    }
    if faults != 0u {
        count_faults(REFUSED, faults & 0xffffu);
        count_faults(CLAMPED, faults >> 16u);
    }
}
