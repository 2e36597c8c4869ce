// Softmax regression on a mini-batch. Each class has 64 weights and then a bias.

const PIXELS = 64u;
const CLASSES = 10u;
const BATCH = 32u;

@group(1) @binding(0) var<storage, read> rows: array<array<f32, PIXELS + 1u>>;

fn score(row: u32, digit: u32) -> f32 {
    var sum = x[digit * (PIXELS + 1u) + PIXELS];
    for (var p = 0u; p < PIXELS; p++) {
        sum += x[digit * (PIXELS + 1u) + p] * rows[row][p];
    }
    return sum;
}

// Each element works out the whole batch again. That is the price of one function; a larger model
// would implement `Objective` with a pass for each stage.
fn objective(i: u32) -> Term {
    let digit = i / (PIXELS + 1u);
    let pixel = i % (PIXELS + 1u);
    var sum = vec2f();
    for (var n = 0u; n < BATCH; n++) {
        let row = random(n) % arrayLength(&rows);
        let own = score(row, digit);
        var odds_against = 0.0;
        for (var other = 0u; other < CLASSES; other++) {
            odds_against += exp(min(score(row, other) - own, 80.0));
        }
        let right = f32(rows[row][PIXELS] == f32(digit));
        // Only the right digit's bias carries the picture's loss.
        sum.x += right * f32(pixel == PIXELS) * log(odds_against);
        sum.y += (1.0 / odds_against - right) * select(rows[row][pixel], 1.0, pixel == PIXELS);
    }
    return Term(sum.x / f32(BATCH), sum.y / f32(BATCH));
}
