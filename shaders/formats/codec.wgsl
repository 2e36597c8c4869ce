// Converts one element between its stored bits and f32. The Rust twin is src/formats/codec.rs.
// The generated constants say which formats are in use and where their words are.

fn decode_weight(i: u32) -> f32 {
    if WEIGHT_DTYPE == DTYPE_F32 || REMAINDER == REMAINDER_NONE {
        return bitcast<f32>(value_bits(WEIGHT_DTYPE, WEIGHTS_AT, i));
    }
    var remainder = bitcast<i32>(entry(REMAINDER_AT, 16u, i)) >> 16u;
    if REMAINDER == REMAINDER_PACKED {
        remainder = low_bits(i) << 10u;
    }
    return join(WEIGHT_DTYPE, entry(WEIGHTS_AT, 16u, i), remainder);
}

// The signed 6 bits under the mean square.
fn low_bits(i: u32) -> i32 {
    return extractBits(bitcast<i32>(words[MOMENTS_AT + (i >> 1u)]), (i & 1u) * 16u, 6u);
}

fn decode_slot(slot: u32, i: u32) -> f32 {
    if SLOT_BITS[slot] == 0u {
        return 0.0;
    }
    return bitcast<f32>(entry(SLOTS_AT[slot], SLOT_BITS[slot], i));
}

fn decode_state(i: u32, scale: f32) -> vec4f {
    var slots = vec4f(decode_slot(0u, i), decode_slot(1u, i), decode_slot(2u, i), decode_slot(3u, i));
    if PACKED_MOMENTS {
        let squares = decode_squares(extractBits(words[MOMENTS_AT + (i >> 1u)], (i & 1u) * 16u + 6u, 10u));
        var code = low_bits(i);
        if RATIO_BITS == 8u {
            code = extractBits(bitcast<i32>(words[RATIO_AT + (i >> 2u)]), (i & 3u) * 8u, 8u);
        }
        slots[MEAN_SLOT] = decode_mean(RATIO_BITS, code, scale * sqrt(squares));
        slots[MEAN_SLOT + 1u] = squares;
    }
    return slots;
}

fn encode_slot(slot: u32, i: u32, value: f32, noise: Noise) {
    if SLOT_BITS[slot] == 32u {
        set_entry(SLOTS_AT[slot], 32u, i, bitcast<u32>(value));
    } else if SLOT_BITS[slot] == 16u {
        set_entry(SLOTS_AT[slot], 16u, i, split(DTYPE_BF16, REMAINDER_NONE, value, draw(noise, i, slot)).x);
    }
}

fn encode_element(i: u32, x: f32, slots: vec4f, scale: f32, noise: Noise) {
    var stored = vec2u(bitcast<u32>(x), 0u);
    if WEIGHT_DTYPE != DTYPE_F32 {
        stored = split(WEIGHT_DTYPE, REMAINDER, x, draw(noise, i, WEIGHT_FIELD));
    }
    set_entry(WEIGHTS_AT, dtype_bits(WEIGHT_DTYPE), i, stored.x);
    if REMAINDER == REMAINDER_WHOLE {
        set_entry(REMAINDER_AT, 16u, i, stored.y);
    }
    encode_slot(0u, i, slots.x, noise);
    encode_slot(1u, i, slots.y, noise);
    encode_slot(2u, i, slots.z, noise);
    encode_slot(3u, i, slots.w, noise);
    if PACKED_MOMENTS {
        let squares = encode_squares(slots[MEAN_SLOT + 1u], draw(noise, i, MEAN_SLOT + 1u));
        let unit = scale * sqrt(decode_squares(squares));
        var low = encode_mean(RATIO_BITS, slots[MEAN_SLOT], unit, draw(noise, i, MEAN_SLOT));
        if REMAINDER == REMAINDER_PACKED {
            set_entry(RATIO_AT, 8u, i, low);
            low = stored.y >> 10u;
        }
        set_entry(MOMENTS_AT, 16u, i, (squares << 6u) | (low & 63u));
    }
}
