// The first stage of the global norm: each workgroup sums the squares of its gradients.

@group(0) @binding(2) var<storage, read_write> partials: array<Partial>;

// The f32 bits of the sizes of four gradients, and 0 beyond the unit's end.
fn sizes(i: u32, len: u32) -> vec4u {
    let bits = vec4u(
        value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i),
        value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i + 1u),
        value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i + 2u),
        value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i + 3u),
    );
    return select(vec4u(), bits & vec4u(~SIGN), vec4u(0u, 1u, 2u, 3u) + i < vec4u(len));
}

// A whole unit goes into the sum that suits its largest gradient.
fn unit_sum(len: u32) -> Partial {
    let low = sizes(0u, len);
    let high = sizes(4u, len);
    let pairs = max(low, high);
    let largest = max(max(pairs.x, pairs.y), max(pairs.z, pairs.w));
    if largest > LARGEST_F32 {
        return Partial(0.0, 0.0, 0.0, dot(vec4u(low > vec4u(LARGEST_F32)) + vec4u(high > vec4u(LARGEST_F32)), vec4u(1u)));
    }
    let small = largest < ((127u - 40u) << 23u);
    let large = largest >= ((127u + 40u) << 23u);
    let scale = bitcast<f32>(u32(127 + select(0, NORM_SHIFT, small) - select(0, NORM_SHIFT, large)) << 23u);
    let a = bitcast<vec4f>(low) * scale;
    let b = bitcast<vec4f>(high) * scale;
    let sum = dot(a, a) + dot(b, b);
    return Partial(select(0.0, sum, small), select(sum, 0.0, small | large), select(0.0, sum, large), 0u);
}

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) lane: u32) {
    let job = jobs[workgroup.y];
    let first = workgroup.x * WORKGROUP * UNITS;
    if first * UNIT >= job.len {
        return;
    }
    var sum = Partial();
    let end = min(first + UNITS * WORKGROUP, (job.len + UNIT - 1u) / UNIT);
    for (var unit = first + lane; unit < end; unit += WORKGROUP) {
        let len = unit_len(job, unit);
        load_unit(GRADIENTS_AT, GRADIENT_DTYPE, gradient_window(job), job.gradient_at, unit, len);
        sum = add_sums(sum, unit_sum(len));
    }
    sum = workgroup_sum(sum, lane);
    if lane == 0u {
        partials[job.own_at + workgroup.x] = sum;
    }
}
