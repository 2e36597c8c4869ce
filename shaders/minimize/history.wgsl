// Adds up one evaluation's loss terms, notes the loss, and counts the evaluation.

@group(0) @binding(0) var<storage, read> terms: array<f32>;
@group(0) @binding(1) var<storage, read_write> step_number: u32;
// A ring, read back before it is overwritten.
@group(0) @binding(2) var<storage, read_write> losses: array<f32>;

@compute @workgroup_size(WORKGROUP)
fn main(@builtin(local_invocation_index) lane: u32) {
    var sum = 0.0;
    for (var index = lane; index < arrayLength(&terms); index += WORKGROUP) {
        sum += terms[index];
    }
    sum = workgroup_sum(sum, lane);
    if lane == 0u {
        losses[step_number % arrayLength(&losses)] = sum;
        step_number += 1u;
    }
}
