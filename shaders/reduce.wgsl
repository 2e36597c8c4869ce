// Adds up a `Sum` in a fixed order, so that a total has the same bits in every run.

var<workgroup> lane_sums: array<Sum, WORKGROUP>;

// The workgroup's sum, in lane 0. Two levels need only two barriers, which are slow in software.
fn workgroup_sum(own: Sum, lane: u32) -> Sum {
    let heads = min(WORKGROUP, 16u);
    var sum = own;
    lane_sums[lane] = sum;
    workgroupBarrier();
    if lane < heads {
        for (var other = lane + heads; other < WORKGROUP; other += heads) {
            sum = add_sums(sum, lane_sums[other]);
        }
        lane_sums[lane] = sum;
    }
    workgroupBarrier();
    if lane == 0u {
        for (var other = 1u; other < heads; other++) {
            sum = add_sums(sum, lane_sums[other]);
        }
    }
    return sum;
}
