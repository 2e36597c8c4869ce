// The problem that `fusestep` minimizes with no arguments: a bowl whose curvatures repeat.

@group(1) @binding(0) var<storage, read> curvatures: array<f32>;

fn objective(i: u32) -> Term {
    let gradient = curvatures[i % arrayLength(&curvatures)] * x[i];
    return Term(0.5 * gradient * x[i], gradient);
}
