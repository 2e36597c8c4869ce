// Adagrad. The Rust twin, with the equations, is src/rules/adagrad.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    return vec4f(lr / (1.0 + (t - 1.0) * h.lr_decay), 0.0, 0.0, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let step_size = k.x;
    s.sum = max(s.sum, h.initial_accumulator_value) + g * g;
    return x - g / (sqrt(s.sum) + h.eps) * step_size;
}
