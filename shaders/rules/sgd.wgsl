// SGD. The Rust twin, with the equations, is src/rules/sgd.rs.

fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    let gain = select(1.0 - h.dampening, 1.0, t == 1.0);
    return vec4f(lr, gain, 0.0, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    let gain = k.y;
    if !MOMENTUM {
        return x - g * lr;
    }
    s.momentum_buffer = s.momentum_buffer * h.momentum + g * gain;
    if NESTEROV {
        return x - (g + s.momentum_buffer * h.momentum) * lr;
    }
    return x - s.momentum_buffer * lr;
}
