//! A rig's weights and gradients on the GPU, laid out as a host might lay them out.

use std::collections::HashMap;
use std::ops::Range;

use wgpu::Buffer;

use crate::gpu::{Tensor, fill};
use crate::{Error, Gpu, Params, Result, Vector};

/// The bytes between tensors. Read as any float type they are NaN, which a stray read would report.
const FILLER: u8 = 0xff;

/// How a [`Rig`](super::Rig) lays its tensors out on a GPU. A tensor that is too long for one buffer
/// is a [`Vector`] in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Each tensor is a vector of its own.
    Separate,
    /// The weights follow each other in one buffer and the gradients in another. Each starts
    /// `gap` bytes, a multiple of 4, after the next 16-byte boundary.
    Packed {
        /// 0 or 16 keeps every tensor aligned.
        gap: u64,
    },
    /// Like `Packed`, with each gradient after its weights in the same buffer.
    Shared {
        /// 0 or 16 keeps every tensor aligned.
        gap: u64,
    },
}

enum Stored {
    Vector(Box<Vector>),
    Slice(usize, Range<u64>),
}

pub(super) struct GpuTensors {
    buffers: Vec<Buffer>,
    /// Weights and gradient, by tensor.
    tensors: Vec<[Stored; 2]>,
    gaps: Vec<(usize, Range<u64>)>,
}

/// The word that holds the last of an odd number of 16-bit elements.
fn last_word([low, high]: [u8; 2]) -> [u8; 4] {
    [low, high, FILLER, FILLER]
}

impl GpuTensors {
    pub async fn new(gpu: &Gpu, params: &Params, packing: Packing) -> Result<Self> {
        if let Packing::Packed { gap } | Packing::Shared { gap } = packing
            && !gap.is_multiple_of(4)
        {
            return Err(Error::Setting(format!("a packing's `gap` must be a multiple of 4, but is {gap}")));
        }
        // Larger than a binding where the device allows, so that both kinds of cut occur.
        let most = gpu.resources.limits.max_buffer_size.min(gpu.resources.window * 3 / 2);
        let (mut sizes, mut open) = (Vec::<u64>::new(), [None; 2]);
        let (mut tensors, mut gaps) = (Vec::new(), Vec::new());
        for param in &params.list {
            let mut pair = Vec::new();
            for (role, dtype) in [param.weights, param.gradient].into_iter().enumerate() {
                let bytes = param.len * dtype.size() as u64;
                let (stream, gap) = match packing {
                    Packing::Packed { gap } => (role, gap),
                    Packing::Shared { gap } => (0, gap),
                    Packing::Separate => (0, most),
                };
                let room = bytes.saturating_add(gap).saturating_add(48);
                if room > most {
                    pair.push(Stored::Vector(Box::new(gpu.zeros_async(param.len, dtype).await?)));
                    continue;
                }
                let buffer = open[stream]
                    .filter(|&buffer: &usize| sizes[buffer] + room <= most)
                    .unwrap_or_else(|| {
                        sizes.push(0);
                        sizes.len() - 1
                    });
                let start = sizes[buffer].next_multiple_of(16) + gap;
                gaps.push((buffer, sizes[buffer]..start));
                pair.push(Stored::Slice(buffer, start..start + bytes));
                (sizes[buffer], open[stream]) = (start + bytes, Some(buffer));
            }
            tensors.extend(<[Stored; 2]>::try_from(pair));
        }

        let mut buffers = Vec::new();
        let needed = sizes.iter().sum();
        for (index, used) in sizes.into_iter().enumerate() {
            let size = used.next_multiple_of(16) + 16;
            gaps.push((index, used..size));
            let buffer = gpu.resources.allocate("fusestep rig", size).await?;
            buffers.push(
                buffer.ok_or_else(|| Error::OutOfMemory {
                    needed,
                    advice: "fewer parameters need less".into(),
                })?,
            );
        }
        gaps.retain(|(_, gap)| !gap.is_empty());
        let part = |range: fn(&Range<u64>) -> Range<u64>| -> Vec<_> {
            gaps.iter().map(|(buffer, gap)| ((&buffers[*buffer]).into(), range(gap))).collect()
        };
        fill(gpu, &[FILLER], &part(|gap| gap.start.next_multiple_of(4)..gap.end))?;
        fill(gpu, &last_word([0; 2]), &part(|gap| gap.start / 4 * 4..gap.start.next_multiple_of(4)))?;
        Ok(Self { buffers, tensors, gaps })
    }

    /// A tensor's weights, for role 0, or its gradient.
    pub fn get(&self, tensor: usize, role: usize) -> Tensor<'_> {
        match &self.tensors[tensor][role] {
            Stored::Vector(vector) => vector.as_ref().into(),
            Stored::Slice(buffer, range) => self.buffers[*buffer].slice(range.clone()).into(),
        }
    }

    /// Repeats `pattern` over tensors of one role, each given with its bytes. It does not wait.
    pub fn fill(&self, gpu: &Gpu, role: usize, tensors: &[(usize, u64)], pattern: &[u8]) -> Result<()> {
        let (mut words, mut ends) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for &(tensor, bytes) in tensors {
            let (tensor, whole) = (self.get(tensor, role), bytes / 4 * 4);
            words.push((tensor, 0..whole));
            if whole < bytes {
                let at = (whole % pattern.len() as u64) as usize;
                ends.entry([pattern[at], pattern[at + 1]]).or_default().push((tensor, whole..whole + 4));
            }
        }
        fill(gpu, pattern, &words)?;
        ends.into_iter().try_for_each(|(element, ends)| fill(gpu, &last_word(element), &ends))
    }

    pub async fn check_gaps(&self, gpu: &Gpu) -> Result<()> {
        let mut transfer = gpu.transfer();
        for (buffer, gap) in &self.gaps {
            let mut bytes = vec![0; (gap.end - gap.start) as usize];
            transfer.read_tensor((&self.buffers[*buffer]).into(), gap.start, &mut bytes).await?;
            if bytes.iter().any(|byte| *byte != FILLER) {
                return Err(Error::Mismatch(format!("the bytes {gap:?} between tensors were written")));
            }
        }
        Ok(())
    }
}
