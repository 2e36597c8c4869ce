// AveragedMomentum. The Rust twin, with the equations, is src/rules/averaged_momentum.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    s.exp_avg = moving_average(s.exp_avg, g, h.momentum);
    return x - s.exp_avg * lr;
}
