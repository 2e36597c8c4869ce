// What prepare.wgsl leaves for step.wgsl.

// The numbers of one tensor's step. The Rust twin is `Step` in src/step.rs.
struct Record {
    k: vec4f,
    // The ratio scale to decode with, and the one to encode with.
    ratio_scales: vec2f,
    noise_steps: vec2u,
    scale: f32,
    exponent: i32,
    max_value: f32,
    // The f32 bits of the largest gradient, as stored, that is accepted.
    gradient_limit: u32,
    weight_decay: f32,
    average_rate: f32,
    skipped: u32,
    noise_key: u32,
    hyper: Hyper,
}

@group(0) @binding(1) var<storage, read_write> ledger: Ledger;

const REFUSED = 0u;
const CLAMPED = 2u;

fn count_faults(kind: u32, count: u32) {
    if count != 0u && atomicAdd(&ledger.faults[kind], count) + count < count {
        atomicAdd(&ledger.faults[kind + 1u], 1u);
    }
}
