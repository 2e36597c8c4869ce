// Converts one element between its stored bits and f32. The Rust twin is src/formats/codec.rs.
// The generated constants say which formats are in use and where their words are.

fn decode_weight(i: u32) -> f32 {
    if WEIGHT_DTYPE == DTYPE_F32 || REMAINDER == REMAINDER_NONE {
        return bitcast<f32>(value_bits(WEIGHT_DTYPE, WEIGHTS_AT, i));
    }
    var remainder = signed_field(REMAINDER_AT, i * 16u, 16u);
    if REMAINDER == REMAINDER_PACKED {
        remainder = signed_field(MOMENTS_AT, i * 16u + 11u, 5u) << 11u;
    }
    return join(WEIGHT_DTYPE, entry(WEIGHTS_AT, 16u, i), remainder);
}

fn decode_slot(slot: u32, i: u32) -> f32 {
    if SLOT_BITS[slot] == 0u {
        return 0.0;
    }
    return bitcast<f32>(entry(SLOTS_AT[slot], SLOT_BITS[slot], i));
}

// The ratio has a byte of its own where the remainder takes its place above the mean square.
const RATIO_BITS = select(6u, 8u, REMAINDER == REMAINDER_PACKED);
const SQUARES_BITS = select(10u, 11u, REMAINDER == REMAINDER_PACKED);

fn ratio_start(i: u32) -> u32 {
    return select(i * 16u + 10u, i * 8u, RATIO_BITS == 8u);
}

fn decode_state(i: u32, scale: f32) -> vec4f {
    var slots = vec4f(decode_slot(0u, i), decode_slot(1u, i), decode_slot(2u, i), decode_slot(3u, i));
    if PACKED_MOMENTS {
        let squares = field(MOMENTS_AT, i * 16u, SQUARES_BITS);
        let ratio = signed_field(RATIO_AT, ratio_start(i), RATIO_BITS);
        slots[MEAN_SLOT] = decode_mean(RATIO_BITS, ratio, mean_unit(SQUARES_BITS, squares, scale));
        slots[MEAN_SLOT + 1u] = decode_squares(SQUARES_BITS, squares);
    }
    return slots;
}

fn encode_slot(slot: u32, i: u32, value: f32) {
    if SLOT_BITS[slot] == 32u {
        words[SLOTS_AT[slot] + i] = bitcast<u32>(value);
    } else if SLOT_BITS[slot] == 16u {
        set_field(SLOTS_AT[slot], i * 16u, 16u, split(DTYPE_BF16, REMAINDER_NONE, value, draw(slot, i)).x >> 16u);
    }
}

fn encode_weight(i: u32, x: f32) {
    if WEIGHT_DTYPE == DTYPE_F32 {
        words[WEIGHTS_AT + i] = bitcast<u32>(x);
        return;
    }
    let parts = split(WEIGHT_DTYPE, REMAINDER, x, draw(WEIGHT_FIELD, i));
    set_field(WEIGHTS_AT, i * 16u, 16u, parts.x >> 16u);
    if REMAINDER == REMAINDER_WHOLE {
        set_field(REMAINDER_AT, i * 16u, 16u, parts.y);
    } else if REMAINDER == REMAINDER_PACKED {
        set_field(MOMENTS_AT, i * 16u + 11u, 5u, parts.y >> 11u);
    }
}

fn encode_state(i: u32, slots: vec4f, scale: f32) {
    encode_slot(0u, i, slots.x);
    encode_slot(1u, i, slots.y);
    encode_slot(2u, i, slots.z);
    encode_slot(3u, i, slots.w);
    if PACKED_MOMENTS {
        let squares = encode_squares(SQUARES_BITS, slots[MEAN_SLOT + 1u], draw(MEAN_SLOT + 1u, i));
        let unit = mean_unit(SQUARES_BITS, squares, scale);
        let ratio = encode_mean(RATIO_BITS, slots[MEAN_SLOT], unit, draw(MEAN_SLOT, i));
        set_field(MOMENTS_AT, i * 16u, SQUARES_BITS, squares);
        set_field(RATIO_AT, ratio_start(i), RATIO_BITS, ratio);
    }
}
