// What prepare.wgsl leaves for the passes over the elements.

// What a pass is to do with a tensor. To hold it is to keep its weights and state, and move its average.
const STEP = 0u;
const SWAP_IN = 1u;
const SWAP_OUT = 2u;
const HOLD = 3u;
const SKIP = 4u;

// A unit is ordinary while its weighted sizes add up to less than this.
const RISK_LIMIT = 0x1p125f;

// The numbers of one tensor's step. The Rust twin is `Step` in src/step.rs.
struct Record {
    k: vec4f,
    scale: f32,
    weight_decay: f32,
    // The weight of a gradient's size in a unit's risk, and the f32 bits of the least risk that
    // needs care. They are 0 where all units do.
    gradient_risk: f32,
    risk_limit: u32,
    noise: array<vec2u, 5>,
    action: u32,
    max_value: f32,
    average_rate: f32,
    exponent: i32,
    // The f32 bits of the largest gradient, as stored, that is accepted.
    gradient_limit: u32,
    hyper: Hyper,
}

@group(0) @binding(1) var<storage, read_write> ledger: Ledger;

fn count_non_finite(count: u32) {
    if count != 0u && atomicAdd(&ledger.non_finite[0], count) + count < count {
        atomicAdd(&ledger.non_finite[1], 1u);
    }
}
