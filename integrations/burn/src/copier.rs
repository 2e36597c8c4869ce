//! Copies between ranges of Burn's pool. A kernel for each tensor would cost more than the step.

use fusestep::wgpu::{Buffer, BufferDescriptor, BufferSlice, BufferUsages, CommandEncoder, Device};

const SCRATCH_BYTES: u64 = 4 << 20;

/// WebGPU cannot copy within one buffer, so such copies pass through a scratch buffer.
#[derive(Default)]
pub(crate) struct Copier {
    scratch: Option<Buffer>,
}

impl Copier {
    /// Records a copy from the first slice of each pair to the second.
    pub fn record<'a>(
        &mut self,
        device: &Device,
        encoder: &mut CommandEncoder,
        pairs: impl Iterator<Item = (BufferSlice<'a>, BufferSlice<'a>)>,
    ) {
        let (within, across): (Vec<_>, Vec<_>) = pairs.partition(|(from, to)| from.buffer() == to.buffer());
        across.into_iter().for_each(|(from, to)| copy(encoder, from, to));
        if within.is_empty() {
            return;
        }
        let scratch = self.scratch.get_or_insert_with(|| {
            device.create_buffer(&BufferDescriptor {
                label: Some("fusestep-burn scratch"),
                size: SCRATCH_BYTES,
                usage: BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            })
        });

        // Filling the scratch buffer before emptying it keeps barriers few.
        let (mut waiting, mut used) = (Vec::new(), 0);
        for (from, to) in within {
            for start in (0..from.size()).step_by(SCRATCH_BYTES as usize) {
                let len = SCRATCH_BYTES.min(from.size() - start);
                if used + len > SCRATCH_BYTES {
                    waiting.drain(..).for_each(|(parked, to)| copy(encoder, parked, to));
                    used = 0;
                }
                let parked = scratch.slice(used..used + len);
                copy(encoder, from.slice(start..start + len), parked);
                waiting.push((parked, to.slice(start..start + len)));
                used += len;
            }
        }
        waiting.into_iter().for_each(|(parked, to)| copy(encoder, parked, to));
    }
}

fn copy(encoder: &mut CommandEncoder, from: BufferSlice<'_>, to: BufferSlice<'_>) {
    encoder.copy_buffer_to_buffer(from.buffer(), from.offset(), to.buffer(), to.offset(), from.size());
}
