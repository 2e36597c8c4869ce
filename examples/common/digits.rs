//! The digits data: 1,797 pictures of 8 × 8 pixels. `data/README.md` has its credit.

pub const PIXELS: usize = 64;
pub const CLASSES: usize = 10;

/// Each row is the pixels, from 0 to 1, and then the digit.
pub type Row = [f32; PIXELS + 1];

/// The rows to train on, and every fifth row, which is held out.
pub fn load() -> (Vec<Row>, Vec<Row>) {
    let (mut train, mut held_out) = (Vec::new(), Vec::new());
    for (number, line) in include_str!("../../data/digits.csv").lines().enumerate() {
        let mut fields = line.split(',').map(|field| field.parse::<f32>().expect("a number"));
        let row = std::array::from_fn(|index| {
            fields.next().expect("65 fields") / if index < PIXELS { 16.0 } else { 1.0 }
        });
        if number % 5 == 0 { &mut held_out } else { &mut train }.push(row);
    }
    (train, held_out)
}

/// The percentage of `rows` whose digit gets the highest of `scores`.
pub fn accuracy(rows: &[Row], scores: impl Fn(&Row) -> [f32; CLASSES]) -> f64 {
    let right = |row: &&Row| {
        let scores = scores(row);
        scores.iter().filter(|score| **score >= scores[row[PIXELS] as usize]).count() == 1
    };
    100.0 * rows.iter().filter(right).count() as f64 / rows.len() as f64
}

/// `bias` plus the dot product of `weights` and `inputs`.
pub fn neuron(weights: &[f32], inputs: &[f32], bias: f32) -> f32 {
    bias + weights.iter().zip(inputs).map(|(weight, input)| weight * input).sum::<f32>()
}
