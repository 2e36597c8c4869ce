// The first stage of the global norm: each workgroup sums the squares of its gradients.

@group(0) @binding(2) var<storage, read_write> partials: array<Partial>;

// Four of a unit's gradients as stored, and 0 beyond its end.
fn stored(i: u32, len: u32) -> vec4u {
    let bits = dtype_bits(GRADIENT_DTYPE);
    let entries = vec4u(
        entry(GRADIENTS_AT, bits, i),
        entry(GRADIENTS_AT, bits, i + 1u),
        entry(GRADIENTS_AT, bits, i + 2u),
        entry(GRADIENTS_AT, bits, i + 3u),
    );
    return select(vec4u(), entries, vec4u(0u, 1u, 2u, 3u) + i < vec4u(len));
}

fn values(entries: vec4u) -> vec4f {
    let dtype = GRADIENT_DTYPE;
    return vec4f(from_wide(dtype, entries.x), from_wide(dtype, entries.y), from_wide(dtype, entries.z), from_wide(dtype, entries.w));
}

fn non_finite(entries: vec4u) -> u32 {
    let dtype = GRADIENT_DTYPE;
    let finite = vec4(is_finite(dtype, entries.x), is_finite(dtype, entries.y), is_finite(dtype, entries.z), is_finite(dtype, entries.w));
    return dot(vec4u(!finite), vec4u(1u));
}

// A whole unit goes into the sum that suits its largest gradient.
fn careful_sum(len: u32) -> Partial {
    let count = non_finite(stored(0u, len)) + non_finite(stored(4u, len));
    if count != 0u {
        return Partial(0.0, 0.0, 0.0, count);
    }
    let low = abs(values(stored(0u, len)));
    let high = abs(values(stored(4u, len)));
    let pairs = max(low, high);
    let largest = max(max(pairs.x, pairs.y), max(pairs.z, pairs.w));
    let small = largest < 0x1p-40f;
    let large = largest >= 0x1p40f;
    let scale = bitcast<f32>(u32(127 + select(0, NORM_SHIFT, small) - select(0, NORM_SHIFT, large)) << 23u);
    let a = low * scale;
    let b = high * scale;
    let sum = dot(a, a) + dot(b, b);
    return Partial(select(0.0, sum, small), select(sum, 0.0, small | large), select(0.0, sum, large), 0u);
}

fn load_gradients(job: Job, unit: u32) -> u32 {
    let len = unit_len(job, unit);
    load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
    return len;
}

// The f32 bits of the plain sums that can be trusted: nothing in them has overflowed, was lost to
// underflow, or is an f16's stand-in for infinity.
const PLAIN_FROM = (127u - 72u) << 23u;
const PLAIN_BELOW = select(127u + 84u, 127u + 32u, GRADIENT_DTYPE == DTYPE_F16) << 23u;
const SIZE_BITS = select(0x7fff7fffu, ~SIGN, GRADIENT_DTYPE == DTYPE_F32);

// One invocation's units. They are read again, with care, only if a plain sum will not do.
fn own_sum(job: Job, first: u32, end: u32) -> Partial {
    var plain = 0.0;
    var seen = 0u;
    for (var unit = first; unit < end; unit += WORKGROUP) {
        let len = load_gradients(job, unit);
        let low = values(stored(0u, len));
        let high = values(stored(4u, len));
        plain += dot(low, low) + dot(high, high);
        let at = GRADIENTS_AT;
        seen |= words[at] | words[at + 1u] | words[at + 2u] | words[at + 3u];
        seen |= words[at + 4u] | words[at + 5u] | words[at + 6u] | words[at + 7u];
    }
    if bitcast<u32>(plain) - PLAIN_FROM < PLAIN_BELOW - PLAIN_FROM || (seen & SIZE_BITS) == 0u {
        return Partial(0.0, plain, 0.0, 0u);
    }
    var sum = Partial();
    for (var unit = first; unit < end; unit += WORKGROUP) {
        sum = add_sums(sum, careful_sum(load_gradients(job, unit)));
    }
    return sum;
}

// Workgroups beyond the job's end take part too: FXC rejects a barrier after a return that
// depends on a load.
@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = jobs[workgroup.y];
    let first = workgroup.x * WORKGROUP * UNITS;
    let end = min(first + UNITS * WORKGROUP, (job.len + UNIT - 1u) / UNIT);
    let sum = workgroup_sum(own_sum(job, first + lane, end), lane);
    if lane == 0u && first < end {
        partials[job.own_at + workgroup.x] = sum;
    }
}
