// Adam's two moments in 2 or 3 bytes. The Rust twin, with the reasons, is src/formats/moments.rs.

// The f32 bits of the mean square, rounded to `bits` bits after the sign.
fn round_squares(bits: u32, squares: f32, noise: u32) -> u32 {
    return moved_bits(bitcast<u32>(squares) + (noise >> (bits + 1u)), bits, 31u - bits, 31u - bits);
}

// A mean's size in 7 bits, which lie from this bit on.
const LOG_CODE_AT = 19u;

fn log_unit(squares: u32) -> u32 {
    return (squares >> 1u) + 0x1e500000u;
}

fn decode_size(code: u32, squares: u32) -> f32 {
    return bitcast<f32>(log_unit(squares) + code) - bitcast<f32>(log_unit(squares));
}

fn encode_size(mean: f32, squares: u32, noise: u32) -> u32 {
    let code = bitcast<u32>(abs(mean) + bitcast<f32>(log_unit(squares))) - log_unit(squares);
    return min(code + (noise >> (32u - LOG_CODE_AT)), 127u << LOG_CODE_AT);
}

// A mean in 6 bits with its sign, which lie from this bit on.
const RATIO_CODE_AT = 14u;
const LARGEST_RATIO = 31.0;
const RATIO_SPAN = 2.0 - 1.0 / 28.0;

fn ratio_unit(squares: u32) -> f32 {
    return bitcast<f32>((squares >> 1u) + 0x1fe00000u);
}

fn decode_ratio(code: i32, squares: u32) -> f32 {
    return f32(code) * ratio_unit(squares) / fma(abs(f32(code)), -RATIO_SPAN, 2.0 * LARGEST_RATIO);
}

fn encode_ratio(mean: f32, squares: u32, noise: u32) -> u32 {
    let share = clamp(mean / fma(abs(mean), RATIO_SPAN, ratio_unit(squares)) + 0.5, 0.0, 1.0);
    let code = fma(share, 2.0 * LARGEST_RATIO, -LARGEST_RATIO);
    let pole = bitcast<f32>(bitcast<u32>(2.0f * LARGEST_RATIO / RATIO_SPAN) | (bitcast<u32>(code) & SIGN));
    let fraction = fract(code);
    let fair = code + fma(fraction, fraction, -fraction) / (pole - code);
    return bitcast<u32>(fair + 768.0) + (noise >> (32u - RATIO_CODE_AT));
}
