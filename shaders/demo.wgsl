// The gradient of the ring of springs that `fusestep` minimizes with no arguments. The Rust twin is
// in src/bin/fusestep/demo/springs.rs, which defines BF16 and ANCHOR.

struct Bead {
    // Of the spring to the next bead.
    stiffness: f32,
    rest: f32,
}

@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read_write> gradient: array<u32>;
@group(0) @binding(2) var<storage, read> beads: array<Bead>;

fn bead(i: u32) -> Bead {
    return beads[i % arrayLength(&beads)];
}

fn displacement(i: u32) -> f32 {
    if BF16 {
        return bitcast<f32>((x[i / 2u] >> (16u * (i % 2u))) << 16u) - bead(i).rest;
    }
    return bitcast<f32>(x[i]) - bead(i).rest;
}

fn force(i: u32, len: u32) -> u32 {
    let before = select(i, len, i == 0u) - 1u;
    let after = select(i + 1u, 0u, i + 1u == len);
    let own = displacement(i);
    let behind = bead(before).stiffness * (own - displacement(before));
    return bitcast<u32>(behind + bead(i).stiffness * (own - displacement(after)) + ANCHOR * own);
}

fn to_bf16(bits: u32) -> u32 {
    return (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
}

// An invocation writes one word of the gradient.
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) workgroups: vec3u) {
    let word = id.y * workgroups.x * 256u + id.x;
    let words = arrayLength(&x);
    if word >= words {
        return;
    }
    if BF16 {
        gradient[word] = to_bf16(force(2u * word, 2u * words)) | (to_bf16(force(2u * word + 1u, 2u * words)) << 16u);
    } else {
        gradient[word] = force(word, words);
    }
}
