//! Twin of `shaders/accumulate.wgsl`.

use std::iter::zip;

use bytemuck::cast_slice_mut;
use fearless_simd::{Level, dispatch};

use super::tensors::Gradient;
use super::threads;
use crate::formats::codec;
use crate::lanes::{MAX_LANES, starts};
use crate::{Error, Result};

const TASK: usize = 64 * 1024;

/// Adds a micro-batch's gradient, of any type, to f32 sums. A sum that has met a NaN or an infinity
/// stays not finite, so that a guard sees it.
///
/// ```
/// use fusestep::{bf16, cpu};
///
/// let mut sums = [0.0f32; 2];
/// for batch in [[bf16::ONE; 2]; 300] {
///     cpu::accumulate(&mut sums, batch.as_slice())?;
/// }
/// assert_eq!(sums, [300.0; 2]); // bf16 would stop at 256
/// # Ok::<(), fusestep::Error>(())
/// ```
pub fn accumulate<'a>(sums: &mut [f32], gradient: impl Into<Gradient<'a>>) -> Result<()> {
    let (gradient, len) = (gradient.into(), sums.len());
    if gradient.present && gradient.len() != len as u64 {
        return Err(Error::Setting(format!(
            "there are {len} sums, but the gradient has {} elements",
            gradient.len()
        )));
    }
    let dtype = gradient.dtype;
    threads::for_each(
        zip(sums.chunks_mut(TASK), gradient.chunks(TASK * dtype.size())),
        len / 2,
        |(sums, gradient)| {
            let whole = sums.len() / MAX_LANES * MAX_LANES;
            let (bytes, rest) = (cast_slice_mut(&mut *sums), &gradient.bytes[whole * dtype.size()..]);
            dispatch!(Level::new(), simd => for at in starts(simd, whole) {
                let g = codec::load_values(simd, dtype, gradient.bytes, at);
                let sum = codec::load(simd, 4, bytes, at).float() + g;
                codec::store(4, bytes, at, sum.bits());
            });
            zip(&mut sums[whole..], dtype.decode(rest)).for_each(|(sum, g)| *sum += g);
        },
    );
    Ok(())
}
