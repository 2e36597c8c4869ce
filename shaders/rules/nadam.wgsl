// NAdam. The Rust twin, with the equations, is src/rules/nadam.rs.

fn mu(h: Hyper, t: f32) -> f32 {
    return h.beta1.value * (1.0 - 0.5 * exp(max(log(0.96) * t * h.momentum_decay, -80.0)));
}

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let mu_product = mu(h, t) * select(saved.x, 1.0, t == 1.0);
    saved.x = mu_product;
    let gradient_step = lr * (1.0 - mu(h, t)) / (1.0 - mu_product);
    let mean_step = lr * mu(h, t + 1.0) / (1.0 - mu_product * mu(h, t + 1.0));
    return vec4f(gradient_step, mean_step, inverseSqrt(bias_correction(h.beta2, t)), 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let gradient_step = k.x;
    let mean_step = k.y;
    let unbias = k.z;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_avg_sq = moving_average(s.exp_avg_sq, g * g, h.beta2);
    return x - (g * gradient_step + s.exp_avg * mean_step) / (sqrt(s.exp_avg_sq) * unbias + h.eps);
}
