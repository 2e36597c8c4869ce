// One element's step: what all rules share, around the rule's own `update`.
// The Rust twin is `Step::element` in src/step.rs.

// Just below the largest bf16, so that no format rounds a state value up to infinity.
const STATE_LIMIT = 0x7f7effffu;

fn slot_fits(slots: vec4f, slot: u32) -> bool {
    return SLOT_BITS[slot] == 0u || within(bitcast<u32>(slots[slot]), STATE_LIMIT);
}

// Returns 1 if the element is left as it was, plus 0x10000 if its gradient is clamped.
fn step_element(record: Record, noise: Noise, i: u32, len: u32) -> u32 {
    if i >= len {
        return 0u;
    }
    let raw = value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i);
    let before = decode_weight(i);
    var g = clamp(ldexp(bitcast<f32>(raw), record.exponent) * record.scale, -record.max_value, record.max_value);
    var x = before;
    if DECOUPLED {
        x -= x * record.weight_decay;
    } else {
        g += x * record.weight_decay;
    }
    var accepted = within(raw, LARGEST_F32) & (!SQUARES_GRADIENT || abs(g) < 0x1p64f);
    let clamped = PACKED_MOMENTS && abs(g) > MOMENTS_GRADIENT_LIMIT;
    if PACKED_MOMENTS {
        g = clamp(g, -MOMENTS_GRADIENT_LIMIT, MOMENTS_GRADIENT_LIMIT);
    }

    var state = to_state(decode_state(i, record.ratio_scales.x));
    x = update(record.hyper, record.k, x, g, &state);
    let slots = from_state(state);
    accepted &= within(bitcast<u32>(x), WEIGHT_LIMIT);
    accepted &= slot_fits(slots, 0u) & slot_fits(slots, 1u) & slot_fits(slots, 2u) & slot_fits(slots, 3u);

    if AVERAGED {
        let rate = Decay(0.0, record.average_rate, 0.0);
        let average = moving_average(bitcast<f32>(words[AVERAGE_AT + i]), select(before, x, accepted), rate);
        words[AVERAGE_AT + i] = bitcast<u32>(average);
    }
    if !accepted {
        return 1u;
    }
    encode_element(i, x, slots, record.ratio_scales.y, noise);
    return select(0u, 0x10000u, clamped);
}
