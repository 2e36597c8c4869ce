// Stands in for a rule that has no `prepare` of its own.
fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    return vec4f(lr, 0.0, 0.0, 0.0);
}
