// One element's step: what all rules share, around the rule's own `update`.
// The Rust twin is `Step::element` in src/step.rs.

// Just below the largest bf16, so that no format rounds a state value up to infinity.
const STATE_LIMIT = 0x7f7effffu;

fn slot_fits(slots: vec4f, slot: u32) -> bool {
    return SLOT_BITS[slot] == 0u || within(bitcast<u32>(slots[slot]), STATE_LIMIT);
}

// The elements that this invocation has left as they were, and those whose gradients it has clamped.
var<private> refused: u32;
var<private> clamped: u32;

fn step_element(record: Record, i: u32, len: u32) {
    if i >= len {
        return;
    }
    let raw = value_bits(GRADIENT_DTYPE, GRADIENTS_AT, i);
    var g = bitcast<f32>(raw) * record.scale;
    if GUARDED {
        g = clamp(ldexp(bitcast<f32>(raw), record.exponent) * record.scale, -record.max_value, record.max_value);
    }
    let before = decode_weight(i);
    var x = before;
    if DECOUPLED {
        x -= x * record.weight_decay;
    } else {
        g += x * record.weight_decay;
    }
    let too_large = PACKED_MOMENTS && abs(g) > MOMENTS_GRADIENT_LIMIT;
    if PACKED_MOMENTS {
        g = clamp(g, -MOMENTS_GRADIENT_LIMIT, MOMENTS_GRADIENT_LIMIT);
    }

    var state = to_state(decode_state(i, record.ratio_scales.x));
    x = update(record.hyper, record.k, x, g, &state);
    let slots = from_state(state);
    let fits = slot_fits(slots, 0u) & slot_fits(slots, 1u) & slot_fits(slots, 2u) & slot_fits(slots, 3u);
    let accepted = within(raw, record.gradient_limit) & within(bitcast<u32>(x), WEIGHT_LIMIT) & fits;
    refused += u32(!accepted);
    clamped += u32(accepted & too_large);

    if AVERAGED {
        let rate = Decay(0.0, record.average_rate, 0.0);
        let average = moving_average(bitcast<f32>(words[AVERAGE_AT + i]), select(before, x, accepted), rate);
        words[AVERAGE_AT + i] = bitcast<u32>(average);
    }
    if accepted {
        encode_weight(i, x);
        encode_state(i, slots, record.ratio_scales.y);
    }
}
