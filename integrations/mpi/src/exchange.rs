//! Reduce-scatter and all-gather over many tensors of any length.

use std::iter::zip;

use fusestep::{Dtype, Element, bf16, f16};
use mpi::traits::CommunicatorCollectives;

use crate::Job;
use crate::partition::{self, Round};

/// One round's messages to all ranks together. They stay in cache between packing and summing.
const ROUND_BYTES: usize = 512 * 1024;
/// With many ranks a round grows, so that latency does not take over.
const SHORTEST_MESSAGE: usize = 64 * 1024;

/// A rank's gradient of a whole tensor, and where the mean of its own shard goes.
pub(crate) struct Reduction<'a> {
    pub dtype: Dtype,
    pub whole: &'a [u8],
    pub mean: &'a mut [u8],
}

pub(crate) struct Exchange<'j> {
    job: &'j Job,
    /// The most bytes in a message.
    capacity: usize,
    /// A message for each rank. Words keep them aligned.
    outgoing: Vec<u32>,
    incoming: Vec<u32>,
    sums: Vec<f32>,
}

impl<'j> Exchange<'j> {
    pub fn new(job: &'j Job) -> Self {
        let capacity = (ROUND_BYTES / job.ranks()).max(SHORTEST_MESSAGE).next_multiple_of(4);
        let messages = || vec![0; capacity / 4 * job.ranks()];
        Self { job, capacity, outgoing: messages(), incoming: messages(), sums: Vec::new() }
    }

    /// Averages each gradient over the ranks, into this rank's shard.
    ///
    /// It is an all-to-all and a local sum. MPI's own reduction has no 16-bit floats, and may add
    /// in an order that depends on the network; this one adds in f32 and in rank order.
    pub fn reduce_scatter(&mut self, tensors: &mut [Reduction<'_>]) {
        let (own, ranks) = (self.job.rank(), self.job.ranks());
        for round in self.rounds(tensors.iter().map(|tensor| (tensor.dtype, tensor.whole.len()))) {
            let outgoing = first_bytes(&mut self.outgoing, round.bytes * ranks);
            let incoming = first_bytes(&mut self.incoming, round.bytes * ranks);
            for (rank, message) in outgoing.chunks_mut(round.bytes).enumerate() {
                for slot in &round.slots {
                    let span = slot.span(rank, ranks);
                    message[span.in_message].copy_from_slice(&tensors[slot.tensor].whole[span.in_tensor]);
                }
            }
            self.job.world().all_to_all_into(outgoing, incoming);
            for slot in &round.slots {
                let (span, tensor) = (slot.span(own, ranks), &mut tensors[slot.tensor]);
                if span.in_shard.is_empty() {
                    continue;
                }
                let parts = incoming.chunks(round.bytes).map(|message| &message[span.in_message.clone()]);
                let (sums, mean) = (&mut self.sums, &mut tensor.mean[span.in_shard]);
                match tensor.dtype {
                    Dtype::F32 => average(parts, sums, mean, |value: f32| value, |value| value),
                    Dtype::Bf16 => average(parts, sums, mean, bf16::to_f32, bf16::from_f32),
                    Dtype::F16 => average(parts, sums, mean, f16::to_f32, f16::from_f32),
                }
            }
        }
    }

    /// Fills in the other ranks' shards of each whole tensor.
    pub fn all_gather(&mut self, tensors: &mut [(Dtype, &mut [u8])]) {
        let (own, ranks) = (self.job.rank(), self.job.ranks());
        if ranks == 1 {
            return;
        }
        for round in self.rounds(tensors.iter().map(|(dtype, whole)| (*dtype, whole.len()))) {
            let outgoing = first_bytes(&mut self.outgoing, round.bytes);
            let incoming = first_bytes(&mut self.incoming, round.bytes * ranks);
            for slot in &round.slots {
                let span = slot.span(own, ranks);
                outgoing[span.in_message].copy_from_slice(&tensors[slot.tensor].1[span.in_tensor]);
            }
            self.job.world().all_gather_into(outgoing, incoming);
            for (rank, message) in incoming.chunks(round.bytes).enumerate().filter(|(rank, _)| *rank != own) {
                for slot in &round.slots {
                    let span = slot.span(rank, ranks);
                    tensors[slot.tensor].1[span.in_tensor].copy_from_slice(&message[span.in_message]);
                }
            }
        }
    }

    fn rounds(&self, tensors: impl Iterator<Item = (Dtype, usize)>) -> Vec<Round> {
        let shapes = tensors.map(|(dtype, bytes)| (bytes / dtype.size(), dtype.size()));
        partition::rounds(shapes, self.job.ranks(), self.capacity)
    }
}

fn first_bytes(words: &mut [u32], count: usize) -> &mut [u8] {
    &mut bytemuck::cast_slice_mut(words)[..count]
}

fn average<'a, T: Element>(
    parts: impl ExactSizeIterator<Item = &'a [u8]>,
    sums: &mut Vec<f32>,
    mean: &mut [u8],
    widen: impl Fn(T) -> f32,
    narrow: impl Fn(f32) -> T,
) {
    // Scaling each term keeps a sum of large gradients from overflowing.
    let (share, mean) = (1.0 / parts.len() as f32, bytemuck::cast_slice_mut::<u8, T>(mean));
    sums.clear();
    sums.resize(mean.len(), 0.0);
    for part in parts {
        zip(&mut *sums, bytemuck::cast_slice::<u8, T>(part)).for_each(|(sum, &g)| *sum += widen(g) * share);
    }
    zip(mean, sums).for_each(|(mean, sum)| *mean = narrow(*sum));
}
