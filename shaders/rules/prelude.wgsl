// What every rule may use. The Rust twins are in src/rules/number.rs.

// A decay rate β. The host works out 1 − β and ln β in f64, since f32 is too coarse near 1.
struct Decay {
    value: f32,
    complement: f32,
    ln: f32,
}

// β·mean + (1 − β)·value, accurate for β near 0 and near 1.
fn moving_average(mean: f32, value: f32, beta: Decay) -> f32 {
    return fma(value, beta.complement, fma(mean, -beta.complement, mean));
}

// 1 − βᵗ, by a series where 1 − exp would cancel.
fn bias_correction(beta: Decay, t: f32) -> f32 {
    let x = max(beta.ln * t, -80.0);
    let series = 1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0 * (1.0 + x / 6.0))));
    return select(1.0 - exp(x), -x * series, x > -0.25);
}
