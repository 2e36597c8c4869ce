// The noise of stochastic rounding. The Rust twin, with the reasons, is src/formats/noise.rs.

const WEIGHT_FIELD = 4u;
const STRIDES = array(0x9e3779b9u, 0x6a09e667u, 0x4d82b447u, 0xa54ff53bu, 0xbb67ae85u);

fn jumping(key: u32, steps: u32) -> u32 {
    return steps + scramble(key + (steps >> 3u));
}

// A field's draw for a unit's first element, and the stride to the next.
fn draws(key: u32, steps: u32, first: u32, stride: u32) -> vec2u {
    let origin = key * stride;
    let across = (origin << 16u) | (origin >> 16u) | 1u;
    return vec2u(origin + steps * stride + first * across, across);
}

// The draws of every field, worked out once a unit. Those that no format uses are optimized away.
var<private> noise: array<vec2u, 5>;

// `steps` is the position of the state's draws, and that of the weight's.
fn start_noise(key: u32, steps: vec2u, first: u32) {
    noise = array(
        draws(key, steps.x, first, STRIDES[0]),
        draws(key, steps.x, first, STRIDES[1]),
        draws(key, steps.x, first, STRIDES[2]),
        draws(key, steps.x, first, STRIDES[3]),
        draws(key, steps.y, first, STRIDES[4]),
    );
}

// 32 uniform bits for one field of the unit's element `i`.
fn draw(field: u32, i: u32) -> u32 {
    return noise[field].x + i * noise[field].y;
}
