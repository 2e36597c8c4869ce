// A perceptron with one hidden layer, on a mini-batch. All four tensors lie in one buffer, and so
// do their gradients.

const PIXELS = 64u;
const HIDDEN = 32u;
const CLASSES = 10u;
const BATCH = 64u;

const W1 = 0u;
const B1 = W1 + HIDDEN * PIXELS;
const W2 = B1 + HIDDEN;
const B2 = W2 + CLASSES * HIDDEN;

// What the gradient needs of one picture's pass through the network.
struct Sample {
    row: u32,
    hidden: array<f32, HIDDEN>,
    hidden_slope: array<f32, HIDDEN>,
    score_slope: array<f32, CLASSES>,
}

@group(0) @binding(0) var<storage, read> rows: array<array<f32, PIXELS + 1u>>;
@group(0) @binding(1) var<storage, read> batch: array<u32, BATCH>;
@group(0) @binding(2) var<storage, read> weights: array<f32>;
@group(0) @binding(3) var<storage, read_write> samples: array<Sample, BATCH>;
@group(0) @binding(4) var<storage, read_write> gradients: array<f32>;

// One invocation for each picture.
@compute @workgroup_size(BATCH)
fn propagate(@builtin(local_invocation_index) n: u32) {
    var own = Sample();
    own.row = batch[n];
    for (var h = 0u; h < HIDDEN; h++) {
        var sum = weights[B1 + h];
        for (var p = 0u; p < PIXELS; p++) {
            sum += weights[W1 + h * PIXELS + p] * rows[own.row][p];
        }
        own.hidden[h] = max(sum, 0.0);
    }
    var scores: array<f32, CLASSES>;
    var highest = -1e30;
    for (var c = 0u; c < CLASSES; c++) {
        scores[c] = weights[B2 + c];
        for (var h = 0u; h < HIDDEN; h++) {
            scores[c] += weights[W2 + c * HIDDEN + h] * own.hidden[h];
        }
        highest = max(highest, scores[c]);
    }
    var total = 0.0;
    for (var c = 0u; c < CLASSES; c++) {
        total += exp(scores[c] - highest);
    }
    for (var c = 0u; c < CLASSES; c++) {
        own.score_slope[c] = exp(scores[c] - highest) / total - f32(f32(c) == rows[own.row][PIXELS]);
        for (var h = 0u; h < HIDDEN; h++) {
            own.hidden_slope[h] += own.score_slope[c] * weights[W2 + c * HIDDEN + h] * f32(own.hidden[h] > 0.0);
        }
    }
    samples[n] = own;
}

// One invocation for each weight.
@compute @workgroup_size(64)
fn gather(@builtin(global_invocation_id) id: vec3u) {
    let i = id.x;
    if i >= B2 + CLASSES {
        return;
    }
    var sum = 0.0;
    for (var n = 0u; n < BATCH; n++) {
        if i < B1 {
            sum += samples[n].hidden_slope[i / PIXELS] * rows[samples[n].row][i % PIXELS];
        } else if i < W2 {
            sum += samples[n].hidden_slope[i - B1];
        } else if i < B2 {
            sum += samples[n].score_slope[(i - W2) / HIDDEN] * samples[n].hidden[(i - W2) % HIDDEN];
        } else {
            sum += samples[n].score_slope[i - B2];
        }
    }
    gradients[i] = sum / f32(BATCH);
}
