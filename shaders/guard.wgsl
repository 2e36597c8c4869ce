// The rest of the global norm, and the decision that follows from it.
// The Rust twin is `Scaler::decide` in src/guard.rs, which has f64's range to lean on.

struct Settings {
    // Added to the total, for gradients that were measured elsewhere.
    given: Partial,
    measured: u32,
    multiplier: f32,
    // Negative where there is no limit.
    max_norm: f32,
    max_value: f32,
    // The next loss scale, or 0 where it is dynamic.
    fixed_scale: f32,
    growth: f32,
    backoff: f32,
    interval: u32,
    min_scale: f32,
}

@group(0) @binding(0) var<storage, read_write> guard: Guard;
@group(0) @binding(1) var<storage, read> settings: Settings;
@group(1) @binding(0) var<storage, read> partials: array<Partial>;

// Adds one binding's partial sums to the total.
@compute @workgroup_size(WORKGROUP)
fn gather(@builtin(local_invocation_index) lane: u32) {
    var sum = Partial();
    for (var index = lane; index < arrayLength(&partials); index += WORKGROUP) {
        sum = add_sums(sum, partials[index]);
    }
    sum = workgroup_sum(sum, lane);
    if lane == 0u {
        guard.total = add_sums(guard.total, sum);
    }
}

// fraction × 2^exponent: a number that may lie beyond f32's range.
struct Scaled {
    fraction: f32,
    exponent: i32,
}

// The fraction is from 1 to 2, or 0.
fn scaled(value: f32, exponent: i32) -> Scaled {
    if value == 0.0 {
        return Scaled();
    }
    let bits = bitcast<u32>(value);
    return Scaled(bitcast<f32>((bits & 0x7fffffu) | 0x3f800000u), exponent + i32(bits >> 23u) - 127);
}

// Beyond 2^-120 the result no longer matters, and `ldexp` is not dependable.
fn shrunk(value: f32, exponent: i32) -> f32 {
    return ldexp(value, max(exponent, -120));
}

// Only the largest sum that is not 0, and the one below it, can matter.
fn root(total: Partial) -> Scaled {
    var sums = vec2f(total.small, 0.0);
    var exponent = -NORM_SHIFT;
    if total.large > 0.0 {
        sums = vec2f(total.large, total.medium);
        exponent = NORM_SHIFT;
    } else if total.medium > 0.0 {
        sums = vec2f(total.medium, total.small);
        exponent = 0;
    }
    let lesser = ldexp(sqrt(sums.y), -NORM_SHIFT);
    return scaled(sqrt(sums.x + lesser * lesser), exponent);
}

fn advance(skipped: bool) {
    if settings.fixed_scale != 0.0 {
        guard.loss_scale = settings.fixed_scale;
        return;
    }
    guard.clean_steps = min(guard.clean_steps, 0xfffffffeu) + 1u;
    if skipped || guard.clean_steps >= settings.interval {
        guard.loss_scale *= select(settings.growth, settings.backoff, skipped);
        guard.clean_steps = 0u;
    }
    guard.loss_scale = clamp(guard.loss_scale, settings.min_scale, 0x1p64f);
}

@compute @workgroup_size(1)
fn decide() {
    let total = add_sums(guard.total, settings.given);
    guard.total = Partial();
    let unscale = settings.multiplier / guard.loss_scale;
    var verdict = Verdict(unscale, 0, settings.max_value, total.non_finite, -1.0, 0, 0.0, unscale);

    if settings.measured != 0u && total.non_finite == 0u {
        let raw = root(total);
        let norm = scaled(raw.fraction * unscale, raw.exponent);
        verdict.norm = norm.fraction;
        verdict.norm_exponent = norm.exponent;
        // max_norm / (norm + 1e-6), with the norm's exponent held out.
        let held = max(norm.exponent, 0);
        let divisor = shrunk(norm.fraction, norm.exponent - held) + shrunk(1e-6, -held);
        let clip = scaled(max(settings.max_norm, 0.0) / divisor, -held);
        if settings.max_norm == 0.0 {
            verdict.scale = 0.0;
        } else if clip.exponent < 0 {
            let scale = scaled(clip.fraction * unscale, clip.exponent);
            verdict.exponent = select(0, -100, scale.exponent < -100);
            verdict.scale = shrunk(scale.fraction, scale.exponent - verdict.exponent);
        }
    }
    advance(total.non_finite != 0u);
    verdict.loss_scale = guard.loss_scale;
    guard.verdict = verdict;
}
