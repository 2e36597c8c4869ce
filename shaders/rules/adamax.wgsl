// Adamax. The Rust twin, with the equations, is src/rules/adamax.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    return vec4f(lr / bias_correction(h.beta1, t), 0.0, 0.0, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let step_size = k.x;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_inf = max(s.exp_inf - s.exp_inf * h.beta2.complement, abs(g) + h.eps);
    return x - s.exp_avg / s.exp_inf * step_size;
}
