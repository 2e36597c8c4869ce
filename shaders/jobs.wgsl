// How a dispatch finds its tensors. Each row of the workgroup grid does one job, so a workgroup
// needs one look-up and no search, however many tensors there are.

// A run of one tensor's elements.
struct Job {
    len: u32,
    record: u32,
    // The low word of its first element's number in the whole tensor.
    first: u32,
    // Its first unit in the state; in the norm pass, its first partial sum.
    own_at: u32,
    // Which window holds each tensor, and from which index.
    weights_window: u32,
    weights_at: u32,
    gradient_window: u32,
    gradient_at: u32,
}

@group(0) @binding(0) var<storage, read> jobs: array<Job>;

const WEIGHTS_AT = 0u;
const GRADIENTS_AT = 8u;

// How many of a unit's elements belong to the job. Only narrow kernels see partial units.
fn unit_len(job: Job, unit: u32) -> u32 {
    return select(min(job.len - unit * UNIT, UNIT), UNIT, WIDE);
}

fn load_unit(into: u32, dtype: u32, window: u32, at: u32, unit: u32, len: u32) {
    let quads = (UNIT * dtype_bits(dtype)) >> 7u;
    let count = (len * dtype_bits(dtype) + 31u) >> 5u;
    set_quad(into, load_quad(window, quad_address(at, unit * quads, count)));
    if count > 4u {
        set_quad(into + 4u, load_quad(window, quad_address(at, unit * quads + 1u, count - 4u)));
    }
}

fn store_unit(source: u32, dtype: u32, window: u32, at: u32, unit: u32, len: u32) {
    let quads = (UNIT * dtype_bits(dtype)) >> 7u;
    let count = (len * dtype_bits(dtype) + 31u) >> 5u;
    store_quad(window, quad_address(at, unit * quads, count), quad(source));
    if count > 4u {
        store_quad(window, quad_address(at, unit * quads + 1u, count - 4u), quad(source + 4u));
    }
}
