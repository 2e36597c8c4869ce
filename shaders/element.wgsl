// One element's step: what all rules share, around the rule's own `update`.
// The Rust twins are in src/step.rs.

struct Stepped {
    x: f32,
    slots: vec4f,
}

fn stored_gradient(i: u32) -> u32 {
    return entry(GRADIENTS_AT, dtype_bits(GRADIENT_DTYPE), i);
}

// Applies the rule to element `i`, whose gradient is `scaled`, and puts the outcome in the results.
fn step_element(record: Record, i: u32, scaled: f32) -> Stepped {
    var g = scaled;
    if CLAMPS {
        g = clamp(g, -record.max_value, record.max_value);
    }
    var x = decode_weight(i);
    if DECOUPLED {
        x -= x * record.weight_decay;
    } else {
        g += x * record.weight_decay;
    }
    var state = fusestep_state(decode_state(i));
    x = update(record.hyper, record.k, x, g, &state);
    encode_weight(i, x);
    encode_state(i, fusestep_slots(state));
    skip_noise(1u);
    return Stepped(x, fusestep_slots(state));
}

var<private> risk: f32;

// Steps element `i` with no test, and adds its sizes to `risk`, each weighted by how near its
// limit is. The sum carries any NaN or infinity, so one test of it serves a whole unit.
fn on_element(record: Record, i: u32, len: u32) {
    let raw = from_wide(GRADIENT_DTYPE, stored_gradient(i));
    let stepped = step_element(record, i, raw * record.scale);
    if AVERAGED {
        follow(record.average_rate, i, stepped.x, true);
    }
    risk = fma(abs(raw), record.gradient_risk, risk);
    if WEIGHT_DTYPE == DTYPE_F16 {
        risk = fma(abs(decode_weight(i)) + abs(stepped.x), RISK_LIMIT / 0x1p15f, risk);
    } else {
        risk += abs(stepped.x);
    }
    if STORED.x { risk += abs(stepped.slots.x); }
    if STORED.y { risk += abs(stepped.slots.y); }
    if STORED.z { risk += abs(stepped.slots.z); }
    if STORED.w { risk += abs(stepped.slots.w); }
}

// Steps entry 0 if it is `present` and passes every test, and rotates the next one into its place.
// Returns whether it was refused.
fn step_carefully(record: Record, present: bool) -> bool {
    let raw = from_wide(GRADIENT_DTYPE, stored_gradient(0u));
    let stepped = step_element(record, 0u, ldexp(raw, record.exponent) * record.scale);
    let sizes = bitcast<vec4u>(stepped.slots) & vec4u(~SIGN);
    let finite = is_finite(WEIGHT_DTYPE, stored_weight(0u));
    let accepted = (record.action == STEP)
        & finite
        & is_finite(GRADIENT_DTYPE, stored_gradient(0u))
        & within(bitcast<u32>(raw), record.gradient_limit)
        & within(bitcast<u32>(stepped.x), WEIGHT_LIMIT)
        & all(!STORED | (sizes < vec4u(STATE_LIMIT)));
    if AVERAGED {
        follow(record.average_rate, 0u, select(decode_weight(0u), stepped.x, accepted), finite);
    }

    rotate_stored(present & accepted);
    rotate(GRADIENTS_AT, dtype_bits(GRADIENT_DTYPE), false);
    rotate(AVERAGE_AT, select(0u, 32u, AVERAGED), present);
    return present & !accepted & (record.action == STEP);
}
