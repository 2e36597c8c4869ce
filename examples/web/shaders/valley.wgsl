// Rosenbrock's valley, with gentler walls than the usual 100. Its minimum is 0 at (1, 1).

// Padded to 16 bytes, where a tensor is stepped at full speed.
struct Racer {
    position: vec2f,
    loss: f32,
    padding: f32,
}

@group(0) @binding(0) var<storage, read_write> racers: array<Racer>;
@group(0) @binding(1) var<storage, read_write> gradients: array<vec4f>;

@compute @workgroup_size(64)
fn evaluate(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&racers) {
        return;
    }
    let p = racers[id.x].position;
    let along = p.x - 1.0;
    let across = p.y - p.x * p.x;
    racers[id.x].loss = 0.1 * along * along + across * across;
    gradients[id.x] = vec4f(0.2 * along - 4.0 * p.x * across, 2.0 * across, 0.0, 0.0);
}
