//! Repeats a pattern over any amount of GPU memory. Only the pattern is uploaded.

use std::ops::Range;

use wgpu::BufferUsages;

use super::{Gpu, Tensor};
use crate::Result;

/// A short pattern is repeated on the host to about so many bytes, so that copies are few.
const BLOCK_BYTES: u64 = 4 << 20;

/// The bytes in one submit: far below the two seconds after which Windows resets a GPU.
const SUBMIT_BYTES: u64 = 1 << 30;

/// Repeats `pattern`, which is not empty, over each range of whole words. It does not wait.
pub(crate) fn fill(gpu: &Gpu, pattern: &[u8], targets: &[(Tensor<'_>, Range<u64>)]) -> Result<()> {
    let longest = targets.iter().map(|(_, range)| range.end - range.start).max().unwrap_or(0);
    let (resources, piece) = (&gpu.resources, BLOCK_BYTES.min(gpu.resources.window));
    // A block ends on a word and on a pattern, unless no target reaches its end.
    let period = (pattern.len() as u64 * 4) >> pattern.len().trailing_zeros().min(2);
    let size = ((piece / period).max(1) * period).min(longest);
    let mut block = pattern.repeat((size as usize).div_ceil(pattern.len()));
    block.truncate(size as usize);
    let sources: Vec<_> = resources.caught(|| {
        let table = |bytes| resources.table("fusestep fill", bytes, BufferUsages::COPY_SRC);
        block.chunks(piece as usize).map(table).collect()
    })?;

    let mut copies = Vec::new();
    for (tensor, range) in targets {
        let mut at = range.start;
        while at < range.end {
            let phase = (at - range.start) % size;
            let (source, offset) = (&sources[(phase / piece) as usize], phase % piece);
            let target = tensor.run(at, range.end.min(at + source.size() - offset));
            at += target.size();
            copies.push((source, offset, target));
        }
    }
    let mut copies = copies.into_iter().peekable();
    while copies.peek().is_some() {
        gpu.submit(|encoder| {
            let mut bytes = 0;
            while let Some((source, offset, target)) = copies.next_if(|_| bytes < SUBMIT_BYTES) {
                encoder.copy_buffer_to_buffer(
                    source,
                    offset,
                    target.buffer(),
                    target.offset(),
                    target.size(),
                );
                bytes += target.size();
            }
            Ok(())
        })?;
    }
    Ok(())
}
