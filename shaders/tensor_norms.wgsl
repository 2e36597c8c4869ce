// Adds up the partial sums that the norm's pass has left, tensor by tensor.

struct Share {
    tensor: u32,
    // Its partial sums.
    start: u32,
    end: u32,
}

struct TensorSum {
    sum: Partial,
    // What the step multiplied gradients by before clipping; 0 for a tensor that took no part.
    unscale: f32,
}

@group(0) @binding(0) var<storage, read> shares: array<Share>;
@group(0) @binding(1) var<storage, read_write> ledger: Ledger;
@group(0) @binding(2) var<storage, read_write> sums: array<TensorSum>;
@group(1) @binding(0) var<storage, read> partials: array<Partial>;

@compute @workgroup_size(WORKGROUP)
fn main(
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(num_workgroups) workgroups: vec3u,
    @builtin(local_invocation_index) lane: u32,
) {
    for (var index = workgroup.x; index < arrayLength(&shares); index += workgroups.x) {
        let share = shares[index];
        var sum = Partial();
        for (var partial = share.start + lane; partial < share.end; partial += WORKGROUP) {
            sum = add_sums(sum, partials[partial]);
        }
        sum = workgroup_sum(sum, lane);
        if lane == 0u {
            sums[share.tensor] = TensorSum(sum, ledger.last.unscale);
        }
        workgroupBarrier();
    }
}
