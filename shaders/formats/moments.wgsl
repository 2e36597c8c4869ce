// Adam's two moments in 2 or 3 bytes. The Rust twin, with the reasons, is src/formats/moments.rs.

const MOMENTS_GRADIENT_LIMIT = 15000.0;
const SQUARES_FLOOR = 27u << 23u;
const SQUARES_TOP = SQUARES_FLOOR + (1023u << 20u);
const RATIO_RANGE = 20.0;

fn ratio_scale(unit: f32, beta2: Decay, t: f32) -> f32 {
    return unit * inverseSqrt(bias_correction(beta2, t));
}

fn decode_squares(bits: u32, code: u32) -> f32 {
    return bitcast<f32>((code << (30u - bits)) + SQUARES_FLOOR);
}

fn encode_squares(bits: u32, squares: f32, noise: u32) -> u32 {
    let above_floor = clamp(bitcast<u32>(squares), SQUARES_FLOOR, SQUARES_TOP) - SQUARES_FLOOR;
    return (above_floor + (noise >> (bits + 2u))) >> (30u - bits);
}

fn mean_unit(bits: u32, squares_code: u32, scale: f32) -> f32 {
    return bitcast<f32>((squares_code << (29u - bits)) + (bitcast<u32>(scale) - (50u << 23u)));
}

fn ratio_codes(bits: u32) -> vec2f {
    let largest = f32((1u << (bits - 1u)) - 1u);
    return vec2f(largest, largest * (1.0 + 1.0 / RATIO_RANGE));
}

fn decode_mean(bits: u32, code: i32, unit: f32) -> f32 {
    let pole = ratio_codes(bits).y;
    return f32(code) * unit / (pole - abs(f32(code)));
}

fn encode_mean(bits: u32, mean: f32, unit: f32, noise: u32) -> u32 {
    let largest = ratio_codes(bits).x;
    let pole = ratio_codes(bits).y;
    var code = clamp(mean / (unit + abs(mean)), -largest / pole, largest / pole) * pole;
    if bits < 8u {
        let fraction = fract(code);
        let reciprocal = (0x7ef30000u - bitcast<u32>(pole - abs(code))) | (bitcast<u32>(code) & SIGN);
        code -= (fraction - fraction * fraction) * bitcast<f32>(reciprocal);
    }
    return (bitcast<u32>(code + 768.0) + (noise >> 18u)) >> 14u;
}
