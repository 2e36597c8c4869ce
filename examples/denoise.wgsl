// Total-variation denoising. Each colour is a plane of WIDTH × HEIGHT, and the loss is
// Σ (x − noisy)² / 2 + STRENGTH · √(|∇x|² + SMOOTHING²). The host prepends those constants.

@group(1) @binding(0) var<storage, read> noisy: array<f32>;

// The differences to the right and below, and their smoothed length.
fn edge(i: u32) -> vec3f {
    let right = select(i, i + 1u, i % WIDTH + 1u < WIDTH);
    let below = select(i, i + WIDTH, i / WIDTH % HEIGHT + 1u < HEIGHT);
    let slope = vec2f(x[right], x[below]) - x[i];
    return vec3f(slope, sqrt(dot(slope, slope) + SMOOTHING * SMOOTHING));
}

fn objective(i: u32) -> Term {
    let here = edge(i);
    var pull = -(here.x + here.y) / here.z;
    if i % WIDTH > 0u {
        let left = edge(i - 1u);
        pull += left.x / left.z;
    }
    if i / WIDTH % HEIGHT > 0u {
        let above = edge(i - WIDTH);
        pull += above.y / above.z;
    }
    let miss = x[i] - noisy[i];
    return Term(0.5 * miss * miss + STRENGTH * here.z, miss + STRENGTH * pull);
}
