// What the kernels hand each other, and keep from step to step. The host's twins are in
// src/gpu/layouts.rs, and a test holds their layouts together. 64-bit counts are two words, low first.

// A guard's decision for one step.
struct Verdict {
    // Gradients are multiplied by 2^exponent and then by scale, since the product may underflow.
    // The exponent is 0 unless it would.
    scale: f32,
    exponent: i32,
    max_value: f32,
    // The step is skipped unless this is 0.
    non_finite: u32,
    // The norm is norm × 2^norm_exponent; negative if there is none.
    norm: f32,
    norm_exponent: i32,
    loss_scale: f32,
    // The scale but for clipping.
    unscale: f32,
}

// Sums of squares, kept apart by size so that none overflows or underflows. The small gradients
// were multiplied by 2^NORM_SHIFT and the large ones divided by it.
struct Partial {
    small: f32,
    medium: f32,
    large: f32,
    non_finite: u32,
}

const NORM_SHIFT = 84;

alias Sum = Partial;

fn add_sums(a: Partial, b: Partial) -> Partial {
    // The count saturates: wrapping to 0 would let a bad step through.
    let non_finite = a.non_finite + min(b.non_finite, ~a.non_finite);
    return Partial(a.small + b.small, a.medium + b.medium, a.large + b.large, non_finite);
}

struct Guard {
    // First, where the caller's loss kernel reads it.
    loss_scale: f32,
    clean_steps: u32,
    padding: vec2u,
    total: Partial,
    verdict: Verdict,
}

struct Counters {
    saved: vec4f,
    steps: vec2u,
    started: u32,
    swapped: u32,
}

struct Ledger {
    non_finite: array<atomic<u32>, 2>,
    skipped_in_a_row: vec2u,
    steps_taken: vec2u,
    steps_skipped: vec2u,
    last: Verdict,
    tensors: array<Counters>,
}
