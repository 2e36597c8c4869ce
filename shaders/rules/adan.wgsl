// Adan. The Rust twin, with the equations, is src/rules/adan.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let mean_step = lr / bias_correction(h.beta1, t);
    let change_share = h.beta2.value * bias_correction(h.beta1, t) / bias_correction(h.beta2, t);
    let unbias = inverseSqrt(bias_correction(h.beta3, t));
    let shrink = lr * h.proximal_decay / (1.0 + lr * h.proximal_decay);
    // A negative share marks the first step, which has no change of gradient.
    return vec4f(mean_step, select(change_share, -1.0, t == 1.0), unbias, shrink);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let mean_step = k.x;
    let change_share = k.y;
    let unbias = k.z;
    let shrink = k.w;
    let change = select(g - s.prev, 0.0, change_share < 0.0);
    let ahead = g + change * h.beta2.value;
    s.exp_avg = moving_average(s.exp_avg, g, h.beta1);
    s.exp_avg_diff = moving_average(s.exp_avg_diff, change, h.beta2);
    s.exp_avg_sq = moving_average(s.exp_avg_sq, ahead * ahead, h.beta3);
    s.prev = g;
    let moved = x - (s.exp_avg + s.exp_avg_diff * change_share) / (sqrt(s.exp_avg_sq) * unbias + h.eps) * mean_step;
    return moved - moved * shrink;
}
