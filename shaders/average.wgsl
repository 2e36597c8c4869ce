// The moving average of the weights. The Rust twin is `Step::follow` in src/step.rs.

const NOT_A_NUMBER = 0x7fc00000u;

// Moves entry `i` towards `x`. A weight that is not `finite` is passed over, and an average that has
// seen no other is NaN until it does.
fn follow(rate: f32, i: u32, x: f32, finite: bool) {
    let stored = select(entry(AVERAGE_AT, 32u, i), NOT_A_NUMBER, rate == 1.0);
    let moved = moving_average(bitcast<f32>(stored), x, Decay(0.0, rate, 0.0));
    let followed = select(bitcast<u32>(x), bitcast<u32>(moved), is_finite(DTYPE_F32, stored));
    put_entry(AVERAGE_AT, 32u, i, select(stored, followed, finite));
}
