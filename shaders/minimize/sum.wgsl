// The loss is a plain sum, for reduce.wgsl.

alias Sum = f32;

fn add_sums(a: f32, b: f32) -> f32 {
    return a + b;
}
