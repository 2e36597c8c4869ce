// RMSprop. The Rust twin, with the equations, is src/rules/rmsprop.rs.

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    let lr = k.x;
    var spread: f32;
    if CENTERED {
        let deviation = g - s.grad_avg;
        s.grad_avg = moving_average(s.grad_avg, g, h.alpha);
        s.variance = moving_average(s.variance, deviation * deviation * h.alpha.value, h.alpha);
        spread = s.variance;
    } else {
        s.square_avg = moving_average(s.square_avg, g * g, h.alpha);
        spread = s.square_avg;
    }
    let direction = g / (sqrt(spread) + h.eps);
    if MOMENTUM {
        s.momentum_buffer = s.momentum_buffer * h.momentum + direction;
        return x - s.momentum_buffer * lr;
    }
    return x - direction * lr;
}
