// RAdam. The Rust twin, with the equations, is src/rules/radam.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let step_size = lr / bias_correction(h.beta1, t);
    let correction = bias_correction(h.beta2, t);
    // Early on the closed form is a small difference of large numbers, so take its series.
    let y = min(-h.beta2.ln * t, 1.0);
    let series = h.rho_start + t * (1.0 - y / 6.0 * (1.0 - y * y / 60.0 * (1.0 - y * y / 42.0 * (1.0 - y * y / 40.0))));
    let rho = select(h.rho_inf - 2.0 * t * (1.0 - correction) / correction, series, y < 1.0);
    // ρ < t always, so the first test only keeps rounding from deciding step 5.
    if t <= 5.0 || rho <= 5.0 {
        return vec4f(step_size, 0.0, 1.0, 0.0);
    }
    let rectifier = (rho - 4.0) / (h.rho_inf - 4.0) * ((rho - 2.0) / (h.rho_inf - 2.0)) * (h.rho_inf / rho);
    return vec4f(step_size * sqrt(rectifier * correction), 1.0, h.eps, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let step_size = k.x;
    let adaptive = k.y;
    let offset = k.z;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_avg_sq = moving_average(s.exp_avg_sq, g * g, h.beta2);
    return x - s.exp_avg / (sqrt(s.exp_avg_sq) * adaptive + offset) * step_size;
}
