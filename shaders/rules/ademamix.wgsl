// AdEMAMix. The Rust twin, with the equations, is src/rules/ademamix.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let unbias = inverseSqrt(bias_correction(h.beta2, t));
    return vec4f(lr / bias_correction(h.beta1, t), lr * h.alpha, unbias, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let fast_step = k.x;
    let slow_step = k.y;
    let unbias = k.z;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_avg_sq = moving_average(s.exp_avg_sq, g * g, h.beta2);
    s.exp_avg_slow = moving_average(s.exp_avg_slow, g, h.beta3);
    return x - (s.exp_avg * fast_step + s.exp_avg_slow * slow_step) / (sqrt(s.exp_avg_sq) * unbias + h.eps);
}
