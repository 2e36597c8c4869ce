use super::Layout;
use super::moments::SQUARES_TOP;
use super::noise::Noise;
use crate::rules::MAX_STATE;

/// A run of state in f32, on its way to the caller or to another format.
pub(crate) struct Decoded {
    pub slots: [Vec<f32>; MAX_STATE],
    pub remainders: Vec<i16>,
}

impl Decoded {
    pub fn new(layout: &Layout, planes: &[Vec<u8>], len: usize, ratio_scale: f32) -> Self {
        let mut decoded = Self { slots: std::array::from_fn(|_| vec![0.0; len]), remainders: vec![0; len] };
        layout.decode_state(planes, ratio_scale, &mut decoded.slots.each_mut().map(Vec::as_mut_slice));
        layout.decode_remainders(planes, &mut decoded.remainders);
        decoded
    }

    pub fn encode(mut self, layout: &Layout, ratio_scale: f32, noise: Noise, planes: &mut [Vec<u8>]) {
        let mut slots = self.slots.each_mut().map(Vec::as_mut_slice);
        if let Some(slot) = layout.moments() {
            // Where v will saturate, shrink m to match, so that the step keeps its size.
            let (means, squares) = slots.split_at_mut(slot + 1);
            for (mean, squares) in means[slot].iter_mut().zip(squares[0].iter()) {
                *mean *= (f32::from_bits(SQUARES_TOP) / squares.abs()).sqrt().min(1.0);
            }
        }
        layout.encode_state(&slots, ratio_scale, noise, planes);
        layout.encode_remainders(&self.remainders, planes);
    }
}
