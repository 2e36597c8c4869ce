// Adam. The Rust twin, with the equations, is src/rules/adam.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let step_size = lr / bias_correction(h.beta1, t);
    let unbias = inverseSqrt(bias_correction(h.beta2, t));
    return vec4f(step_size, unbias, 0.0, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let step_size = k.x;
    let unbias = k.y;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_avg_sq = moving_average(s.exp_avg_sq, g * g, h.beta2);
    var squares = s.exp_avg_sq;
    if AMSGRAD {
        s.max_exp_avg_sq = max(s.max_exp_avg_sq, squares);
        squares = s.max_exp_avg_sq;
    }
    return x - s.exp_avg / (sqrt(squares) * unbias + h.eps) * step_size;
}
