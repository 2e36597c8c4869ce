//! The sum of squared gradients: in f32 over short runs, and in f64, where no sum of f32 squares can
//! overflow, over those sums and wherever f32 will not do.

use fearless_simd::{Level, Simd, dispatch};

use super::tensors::Gradient;
use super::threads;
use crate::Measurement;
use crate::formats::codec;
use crate::lanes::{Lanes, MAX_LANES, Words, starts};
use crate::rules::Number;

const TASK_BYTES: usize = 256 * 1024;

/// Each lane adds up at most 256 squares of a run, so a sum's error stays near 1e-7.
const RUN_BYTES: usize = 8192;

/// Measures each of `gradients`.
pub(super) fn measure<'a>(gradients: impl ExactSizeIterator<Item = Gradient<'a>>) -> Vec<Measurement> {
    let mut totals = vec![Measurement::default(); gradients.len()];
    let pieces = |(number, whole): (usize, Gradient<'a>)| {
        whole.chunks(TASK_BYTES).map(move |piece| (number, piece, Measurement::default()))
    };
    let mut tasks: Vec<_> = gradients.enumerate().flat_map(pieces).collect();
    // A norm reads a fraction of the bytes that a step moves.
    let work = tasks.iter().map(|(_, piece, _)| piece.bytes.len()).sum::<usize>() / 16;
    threads::for_each(tasks.iter_mut(), work, |(_, piece, result)| {
        let run = |run| dispatch!(Level::new(), simd => quickly(simd, run)).unwrap_or_else(|| exactly(run));
        *result = piece.chunks(RUN_BYTES).map(run).sum();
    });
    for (number, _, result) in tasks {
        totals[number] = [totals[number], result].into_iter().sum();
    }
    totals
}

/// `None` if something may have overflowed, been lost to underflow, or not been finite.
#[inline(always)]
fn quickly<S: Simd>(simd: S, run @ Gradient { dtype, bytes, .. }: Gradient<'_>) -> Option<Measurement> {
    let whole = bytes.len() / dtype.size() / MAX_LANES * MAX_LANES;
    let (mut sums, mut seen) = (Lanes::zero(simd), Words::splat(simd, 0));
    for at in starts(simd, whole) {
        let g = codec::load_values(simd, dtype, bytes, at);
        (sums, seen) = (g.mul_add(g, sums), seen | g.bits());
    }
    let sum = f64::from(sums.sum());
    let sound = sums.less(sums.constant(1e36)).all() && (sum > 1e-24 || (seen << 1).is_zero().all());
    let rest = exactly(Gradient { bytes: &bytes[whole * dtype.size()..], ..run });
    sound.then_some(Measurement { sum_of_squares: rest.sum_of_squares + sum, ..rest })
}

fn exactly(run: Gradient<'_>) -> Measurement {
    let element =
        |g: f32| Measurement { sum_of_squares: f64::from(g).powi(2), non_finite: (!g.is_finite()).into() };
    run.dtype.decode(run.bytes).into_iter().map(element).sum()
}
