// Converts one element between its stored bits and f32. The Rust twin is src/formats/codec.rs.
// The generated constants say which formats are in use and where their words are.

// The mean has a byte of its own where the remainder takes its place above the mean square.
const MEAN_BYTE = REMAINDER == REMAINDER_PACKED;
const SQUARES_BITS = select(10u, 11u, MEAN_BYTE);

fn stored_weight(i: u32) -> u32 {
    return entry(WEIGHTS_AT, dtype_bits(WEIGHT_DTYPE), i);
}

fn decode_weight(i: u32) -> f32 {
    if REMAINDER == REMAINDER_NONE {
        return from_wide(WEIGHT_DTYPE, stored_weight(i));
    }
    var pair = words[REMAINDER_AT + (i >> 1u)];
    if REMAINDER == REMAINDER_PACKED {
        pair = words[MOMENTS_AT + (i >> 1u)] & 0xf800f800u;
    }
    return join(WEIGHT_DTYPE, stored_weight(i), extractBits(bitcast<i32>(pair), (i & 1u) * 16u, 16u));
}

fn decode_slot(slot: u32, i: u32) -> f32 {
    if SLOT_BITS[slot] == 0u {
        return 0.0;
    }
    return bitcast<f32>(entry(SLOTS_AT[slot], SLOT_BITS[slot], i));
}

fn decode_state(i: u32) -> vec4f {
    var slots = vec4f(decode_slot(0u, i), decode_slot(1u, i), decode_slot(2u, i), decode_slot(3u, i));
    if PACKED_MOMENTS {
        let squares = field(MOMENTS_AT, i * 16u, SQUARES_BITS, 31u - SQUARES_BITS);
        if MEAN_BYTE {
            let size = decode_size(field(RATIO_AT, i * 8u, 7u, LOG_CODE_AT), squares);
            slots[MEAN_SLOT] = bitcast<f32>(bitcast<u32>(size) | field(RATIO_AT, i * 8u + 7u, 1u, 31u));
        } else {
            slots[MEAN_SLOT] = decode_ratio(signed_field(MOMENTS_AT, i * 16u + 10u, 6u), squares);
        }
        slots[MEAN_SLOT + 1u] = bitcast<f32>(squares);
    }
    return slots;
}

fn encode_weight(i: u32, x: f32) {
    if WEIGHT_DTYPE == DTYPE_F32 {
        put_entry(WEIGHTS_AT, 32u, i, bitcast<u32>(x));
        return;
    }
    let parts = split(WEIGHT_DTYPE, REMAINDER, x, noise[WEIGHT_FIELD].x);
    put_entry(WEIGHTS_AT, 16u, i, parts.x);
    if REMAINDER == REMAINDER_WHOLE {
        put_field(REMAINDER_AT, i * 16u, 16u, parts.y, 0u);
    } else if REMAINDER == REMAINDER_PACKED {
        put_field(MOMENTS_AT, i * 16u + 11u, 5u, parts.y, 11u);
    }
}

// Some devices flush subnormals by themselves, and others would keep a decaying one for good.
fn flushed(value: f32) -> f32 {
    return select(value, 0.0, abs(value) < 0x1p-126f);
}

fn encode_slot(slot: u32, i: u32, value: f32) {
    if SLOT_BITS[slot] != 0u {
        let rounding = select(0u, noise[slot].x >> 16u, SLOT_BITS[slot] == 16u);
        put_entry(SLOTS_AT[slot], SLOT_BITS[slot], i, bitcast<u32>(flushed(value)) + rounding);
    }
}

fn encode_state(i: u32, slots: vec4f) {
    encode_slot(0u, i, slots.x);
    encode_slot(1u, i, slots.y);
    encode_slot(2u, i, slots.z);
    encode_slot(3u, i, slots.w);
    if PACKED_MOMENTS {
        let squares = round_squares(SQUARES_BITS, flushed(slots[MEAN_SLOT + 1u]), noise[MEAN_SLOT + 1u].x);
        put_field(MOMENTS_AT, i * 16u, SQUARES_BITS, squares, 31u - SQUARES_BITS);
        let mean = slots[MEAN_SLOT];
        if MEAN_BYTE {
            put_field(RATIO_AT, i * 8u, 7u, encode_size(mean, squares, noise[MEAN_SLOT].x), LOG_CODE_AT);
            put_field(RATIO_AT, i * 8u + 7u, 1u, bitcast<u32>(mean), 31u);
        } else {
            put_field(MOMENTS_AT, i * 16u + 10u, 6u, encode_ratio(mean, squares, noise[MEAN_SLOT].x), RATIO_CODE_AT);
        }
    }
}

// Takes the next element to entry 0 of the weights and of every plane; see `rotate`.
fn rotate_stored(changed: bool) {
    rotate(WEIGHTS_AT, dtype_bits(WEIGHT_DTYPE), changed);
    rotate(SLOTS_AT.x, SLOT_BITS.x, changed);
    rotate(SLOTS_AT.y, SLOT_BITS.y, changed);
    rotate(SLOTS_AT.z, SLOT_BITS.z, changed);
    rotate(SLOTS_AT.w, SLOT_BITS.w, changed);
    rotate(MOMENTS_AT, select(0u, 16u, PACKED_MOMENTS), changed);
    rotate(RATIO_AT, select(0u, 8u, MEAN_BYTE), changed);
    rotate(REMAINDER_AT, select(0u, 16u, REMAINDER == REMAINDER_WHOLE), changed);
}
