// Runs the user's `objective` for every element.

struct Term {
    loss: f32,
    gradient: f32,
}

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> step_number: u32;
@group(0) @binding(2) var<storage, read_write> fusestep_gradient: array<f32>;
@group(0) @binding(3) var<storage, read_write> fusestep_terms: array<f32>;

// The Rust twin is in src/minimize/wgsl.rs.
fn random(draw: u32) -> u32 {
    return scramble(scramble(step_number + SEED_KEY) + draw * 0x9e3779b9u);
}

@compute @workgroup_size(WORKGROUP)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) workgroups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    let number = workgroup.y * workgroups.x + workgroup.x;
    let first = number * WORKGROUP * UNITS;
    let end = min(first + WORKGROUP * UNITS, arrayLength(&x));
    var sum = 0.0;
    for (var i = first + lane; i < end; i += WORKGROUP) {
        let term = objective(i);
        fusestep_gradient[i] = term.gradient;
        sum += term.loss;
    }
    sum = workgroup_sum(sum, lane);
    if lane == 0u && first < end {
        fusestep_terms[number] = sum;
    }
}
