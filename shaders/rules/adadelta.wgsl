// Adadelta. The Rust twin, with the equations, is src/rules/adadelta.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    s.square_avg = moving_average(s.square_avg, g * g, h.rho);
    let delta = g * sqrt(s.acc_delta + h.eps) / sqrt(s.square_avg + h.eps);
    s.acc_delta = moving_average(s.acc_delta, delta * delta, h.rho);
    return x - delta * lr;
}
