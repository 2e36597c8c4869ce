// Velocity. The Rust twin, with the equations, is src/rules/velocity.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    s.velocity = s.velocity * h.momentum - g * lr;
    return x + s.velocity;
}
