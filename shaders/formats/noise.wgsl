// The noise of stochastic rounding. The Rust twin, with the reasons, is src/formats/noise.rs.

const WEIGHT_FIELD = 4u;

// A field's draw for a tensor's first element, and the stride to the next.
fn draws(key: u32, steps: u32, stride: u32) -> vec2u {
    let origin = key * stride;
    return vec2u(origin + steps * stride, (origin << 16u) | (origin >> 16u) | 1u);
}

// The draws of every field at one step.
fn step_noise(key: u32, steps: u32) -> array<vec2u, 5> {
    let jumping = scramble(key + (steps >> 3u));
    return array(
        draws(jumping, steps, 0x9e3779b9u),
        draws(jumping, steps, 0x6a09e667u),
        draws(jumping, steps, 0x4d82b447u),
        draws(jumping, steps, 0xa54ff53bu),
        draws(key, steps, 0xbb67ae85u),
    );
}

// The draws for the next element. Those that no format uses are optimized away.
var<private> noise: array<vec2u, 5>;

fn skip_noise(elements: u32) {
    noise[0].x += elements * noise[0].y;
    noise[1].x += elements * noise[1].y;
    noise[2].x += elements * noise[2].y;
    noise[3].x += elements * noise[3].y;
    noise[4].x += elements * noise[4].y;
}
