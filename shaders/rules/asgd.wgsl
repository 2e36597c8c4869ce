// ASGD. The Rust twin, with the equations, is src/rules/asgd.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let eta = select(saved.x, lr, t == 1.0);
    saved.x = lr / pow(1.0 + h.lambd * lr * t, h.alpha);
    return vec4f(eta, h.lambd * eta, 1.0 / max(t - 1.0 - h.t0, 1.0), 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let eta = k.x;
    let shrink = k.y;
    let mu = k.z;
    let moved = x - (x * shrink + g * eta);
    s.ax = select(s.ax + (moved - s.ax) * mu, moved, mu == 1.0);
    return moved;
}
