//! The sum of squared gradients. It is taken in f64, where no sum of f32 squares can overflow.

use std::iter::zip;

use fearless_simd::{Level, dispatch};

use super::tensors::Gradient;
use super::threads;
use crate::formats::codec;
use crate::{Dtype, Measurement};

const TASK_BYTES: usize = 256 * 1024;
/// Independent sums, the same at every SIMD level so that the result is too.
const SUMS: usize = 32;

pub(super) fn measure<'a>(gradients: impl Iterator<Item = Gradient<'a>>) -> Measurement {
    let pieces = gradients
        .flat_map(|whole| whole.bytes.chunks(TASK_BYTES).map(move |bytes| Gradient { bytes, ..whole }));
    let mut tasks: Vec<_> = pieces.map(|piece| (piece, Measurement::default())).collect();
    // A norm reads a fraction of the bytes that a step moves.
    let work = tasks.iter().map(|(piece, _)| piece.bytes.len()).sum::<usize>() / 16;
    threads::for_each(tasks.iter_mut(), work, |(piece, result)| {
        result.sum_of_squares = dispatch!(Level::new(), _ => sum_of_squares(*piece));
        if !result.sum_of_squares.is_finite() {
            result.non_finite =
                piece.dtype.decode(piece.bytes).iter().filter(|g| !g.is_finite()).count() as u64;
        }
    });
    tasks.into_iter().map(|(_, result)| result).sum()
}

#[inline(always)]
fn sum_of_squares(piece: Gradient<'_>) -> f64 {
    let mut sums = [0.0; SUMS];
    if piece.dtype == Dtype::F32 {
        accumulate(&mut sums, bytemuck::cast_slice(piece.bytes));
    } else {
        let mut decoded = [0.0; 256];
        for bytes in piece.bytes.chunks(2 * decoded.len()) {
            let values = &mut decoded[..bytes.len() / 2];
            codec::decode_values(piece.dtype, bytes, values);
            accumulate(&mut sums, values);
        }
    }
    sums.iter().sum()
}

#[inline(always)]
fn accumulate(sums: &mut [f64; SUMS], values: &[f32]) {
    let (rows, rest) = values.as_chunks::<SUMS>();
    let mut local = *sums;
    for row in rows {
        for lane in 0..SUMS {
            local[lane] += f64::from(row[lane]) * f64::from(row[lane]);
        }
    }
    *sums = local;
    for (sum, &value) in zip(sums, rest) {
        *sum += f64::from(value) * f64::from(value);
    }
}
