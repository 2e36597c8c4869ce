//! Moves data of any size through two small staging buffers, one in use by each side.

use std::collections::VecDeque;
use std::ops::Range;

use wgpu::{Buffer, BufferSlice, CommandEncoder, MapMode};

use super::device::{Resources, lost};
use super::staging::{Mapping, Staging};
use super::tensor::Tensor;
use crate::Result;

const STAGING_BYTES: u64 = 2 << 20;
const IN_FLIGHT: usize = 2;

/// What goes through one staging buffer in one submit: runs of bytes, which follow each other there.
#[derive(Default)]
struct Parcel<'s> {
    runs: Vec<(&'s Buffer, Range<u64>)>,
    size: u64,
}

impl<'s> Parcel<'s> {
    /// Slices that touch become one run, since a device pays for each copy.
    fn add(&mut self, slice: BufferSlice<'s>) {
        let (start, end) = (slice.offset(), slice.offset() + slice.size());
        match self.runs.last_mut() {
            Some((buffer, run)) if run.end == start && *buffer == slice.buffer() => run.end = end,
            _ => self.runs.push((slice.buffer(), start..end)),
        }
        self.size += slice.size();
    }

    fn record(&self, encoder: &mut CommandEncoder, staging: &Buffer, mode: MapMode) {
        let mut at = 0;
        for (buffer, run) in &self.runs {
            let size = run.end - run.start;
            match mode {
                MapMode::Read => encoder.copy_buffer_to_buffer(buffer, run.start, staging, at, size),
                MapMode::Write => encoder.copy_buffer_to_buffer(staging, at, buffer, run.start, size),
            }
            at += size;
        }
    }
}

pub(crate) struct Transfer<'a> {
    resources: &'a Resources,
    queue: &'a wgpu::Queue,
    /// Idle staging buffers: unmapped ones to read through, and mapped ones to write through.
    readers: Vec<Staging>,
    writers: Vec<Staging>,
    /// Writes that have been submitted.
    writing: VecDeque<Mapping>,
}

impl<'a> Transfer<'a> {
    pub fn new(resources: &'a Resources, queue: &'a wgpu::Queue) -> Self {
        Self { resources, queue, readers: Vec::new(), writers: Vec::new(), writing: VecDeque::new() }
    }

    /// Fills `out` with the bytes of `slices`, joined, after the first `skip`.
    pub async fn read<'s>(
        &mut self,
        slices: impl IntoIterator<Item = BufferSlice<'s>>,
        mut skip: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        let (mut parcels, mut flying) = (self.parcels(slices), VecDeque::new());
        loop {
            while flying.len() < IN_FLIGHT
                && let Some(parcel) = parcels.next()
            {
                let staging = self.staging(MapMode::Read, parcel.size)?;
                flying.push_back((self.submit(staging, &parcel, MapMode::Read)?, parcel.size));
            }
            let Some((mut mapping, size)) = flying.pop_front() else { return Ok(()) };
            mapping.wait().await?;
            {
                let view = mapping.staging.buffer.get_mapped_range(..size).map_err(lost)?;
                let bytes = &view[std::mem::take(&mut skip)..];
                let front = out.split_off_mut(..bytes.len().min(out.len())).unwrap_or_default();
                front.copy_from_slice(&bytes[..front.len()]);
            }
            mapping.staging.buffer.unmap();
            self.readers.push(mapping.staging);
        }
    }

    /// Writes `data` over `slices`, which are as long. The last copies may still be running
    /// afterwards, but whatever is submitted later sees them. Only `finish` proves that they ran.
    pub async fn write<'s>(
        &mut self,
        slices: impl IntoIterator<Item = BufferSlice<'s>>,
        mut data: &[u8],
    ) -> Result<()> {
        for parcel in self.parcels(slices) {
            self.reclaim(IN_FLIGHT - 1).await?;
            let staging = self.staging(MapMode::Write, parcel.size)?;
            let front = data.split_off(..parcel.size as usize).expect("as many bytes as the slices hold");
            staging.buffer.get_mapped_range_mut(..parcel.size).map_err(lost)?.copy_from_slice(front);
            staging.buffer.unmap();
            let mapping = self.submit(staging, &parcel, MapMode::Write)?;
            self.writing.push_back(mapping);
        }
        Ok(())
    }

    /// Waits for every write, and so learns of any that did not run.
    pub async fn finish(&mut self) -> Result<()> {
        self.reclaim(0).await
    }

    /// Fills `out` from byte `start` of a tensor on.
    pub async fn read_tensor(&mut self, tensor: Tensor<'_>, start: u64, out: &mut [u8]) -> Result<()> {
        self.read(tensor.runs(start..start + out.len() as u64), (start % 4) as usize, out).await
    }

    /// Writes `data` from byte `start` of a tensor on. Copies move whole words, so a 16-bit
    /// element at either end is merged with its neighbour first.
    pub async fn write_tensor(&mut self, tensor: Tensor<'_>, start: u64, data: &[u8]) -> Result<()> {
        let end = start + data.len() as u64;
        let head_end = start.next_multiple_of(4).min(end);
        let tail_start = (end / 4 * 4).max(head_end);
        let part = |range: &Range<u64>| &data[(range.start - start) as usize..(range.end - start) as usize];
        for edge in [start..head_end, tail_start..end].into_iter().filter(|edge| !edge.is_empty()) {
            let mut word = [0; 4];
            self.read(tensor.runs(edge.clone()), 0, &mut word).await?;
            word[(edge.start % 4) as usize..][..part(&edge).len()].copy_from_slice(part(&edge));
            self.write(tensor.runs(edge), &word).await?;
        }
        self.write(tensor.runs(head_end..tail_start), part(&(head_end..tail_start))).await
    }

    fn parcels<'s, I: IntoIterator<Item = BufferSlice<'s>>>(
        &self,
        slices: I,
    ) -> impl Iterator<Item = Parcel<'s>> + use<'s, I> {
        let most = STAGING_BYTES.min(self.resources.window);
        let cut = move |slice: BufferSlice<'s>| {
            (0..slice.size())
                .step_by(most as usize)
                .map(move |at| slice.slice(at..slice.size().min(at + most)))
        };
        let mut pieces = slices.into_iter().flat_map(cut).peekable();
        std::iter::from_fn(move || {
            let mut parcel = Parcel::default();
            while let Some(piece) = pieces.next_if(|piece| parcel.size + piece.size() <= most) {
                parcel.add(piece);
            }
            (parcel.size > 0).then_some(parcel)
        })
    }

    fn staging(&mut self, mode: MapMode, size: u64) -> Result<Staging> {
        let idle = if mode == MapMode::Read { &mut self.readers } else { &mut self.writers };
        let reused = idle.pop().filter(|staging| staging.buffer.size() >= size);
        reused.map_or_else(|| Staging::new(self.resources, mode, size), Ok)
    }

    fn submit(&self, staging: Staging, parcel: &Parcel<'_>, mode: MapMode) -> Result<Mapping> {
        self.resources.caught(|| {
            let mut encoder = self.resources.device.create_command_encoder(&Default::default());
            parcel.record(&mut encoder, &staging.buffer, mode);
            let mut mapping = staging.map_on_submit(&self.resources.device, &mut encoder);
            mapping.submission = Some(self.queue.submit([encoder.finish()]));
            Ok(mapping)
        })
    }

    /// Waits until at most `keep` writes are in flight.
    async fn reclaim(&mut self, keep: usize) -> Result<()> {
        while self.writing.len() > keep
            && let Some(mut mapping) = self.writing.pop_front()
        {
            mapping.wait().await?;
            self.writers.push(mapping.staging);
        }
        Ok(())
    }
}
