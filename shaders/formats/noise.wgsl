// The noise of stochastic rounding. The Rust twin, with the reasons, is src/formats/noise.rs.

const WEIGHT_FIELD = 4u;
const STRIDES = array(0x9e3779b9u, 0x6a09e667u, 0x4d82b447u, 0xa54ff53bu, 0xbb67ae85u);

struct Noise {
    key: u32,
    step: u32,
    first: u32,
}

// 32 uniform bits for one field of element `first + index`.
fn draw(noise: Noise, index: u32, field: u32) -> u32 {
    // Multiplied out, so that a unit's elements share one product.
    let spread = noise.first * 0x2c1b3c6du + noise.key + index * 0x2c1b3c6du;
    let hash = (spread ^ (spread >> 15u)) * 0x297a2d39u;
    return (hash << (field * 7u % 25u)) + noise.step * STRIDES[field];
}
