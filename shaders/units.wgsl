// Walks a job's units, so that neighbouring invocations touch neighbouring memory. The pass gives
// `on_unit`.

@group(0) @binding(2) var<storage, read> records: array<Record>;

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = jobs[workgroup.y];
    let first = workgroup.x * WORKGROUP * UNITS + lane;
    if first * UNIT >= job.len {
        return;
    }
    let record = records[job.record];
    if record.action == SKIP {
        return;
    }
    if UNITS == 1u {
        on_unit(job, record, first);
    } else {
        let end = min(first + UNITS * WORKGROUP, (job.len + UNIT - 1u) / UNIT);
        for (var unit = first; unit < end; unit += WORKGROUP) {
            on_unit(job, record, unit);
        }
    }
}

// Calls the pass's `on_element` for each element of a unit. A loop might not be unrolled, and then
// the words would leave the registers.
fn each_element(record: Record, len: u32) {
    results = array<u32, WORDS>();
    on_element(record, 0u, len);
    on_element(record, 1u, len);
    on_element(record, 2u, len);
    on_element(record, 3u, len);
    if UNIT == 8u {
        on_element(record, 4u, len);
        on_element(record, 5u, len);
        on_element(record, 6u, len);
        on_element(record, 7u, len);
    }
}
