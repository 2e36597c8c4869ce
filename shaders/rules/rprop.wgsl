// Rprop. The Rust twin, with the equations, is src/rules/rprop.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    let agreement = sign(g) * s.prev;
    let size = select(lr, s.step_size, s.step_size > 0.0);
    let grown = select(size, size * h.eta_plus, agreement > 0.0);
    s.step_size = clamp(select(grown, size * h.eta_minus, agreement < 0.0), h.min_step_size, h.max_step_size);
    s.prev = select(g, 0.0, agreement < 0.0);
    return x - sign(s.prev) * s.step_size;
}
