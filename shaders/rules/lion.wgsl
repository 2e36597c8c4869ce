// Lion. The Rust twin, with the equations, is src/rules/lion.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    let direction = sign(moving_average(s.exp_avg, g, h.beta1));
    s.exp_avg = moving_average(s.exp_avg, g, h.beta2);
    return x - direction * lr;
}
