//! Which rank owns which elements, and how shards are cut into messages of bounded size.

use std::ops::Range;

/// The elements of a tensor of `len` that `rank` owns. Shards differ in length by at most one,
/// and some are empty if the tensor is shorter than the number of ranks.
pub(crate) fn shard(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let bound = |rank: usize| (len as u128 * rank as u128 / ranks as u128) as usize;
    bound(rank)..bound(rank + 1)
}

/// One message from a rank to another: a window of each of some tensors' shards. Every rank's
/// message has the same layout, with padding where its shard is the shorter.
#[derive(Default)]
pub(crate) struct Round {
    pub slots: Vec<Slot>,
    /// A multiple of 4, like each slot's offset, so that every slot is aligned for f32.
    pub bytes: usize,
}

pub(crate) struct Slot {
    /// Its position in the list given to [`rounds`].
    pub tensor: usize,
    offset: usize,
    /// In elements from the start of a shard.
    window: Range<usize>,
    len: usize,
    element_size: usize,
}

/// Where the bytes of a slot lie, for one rank's shard. The three ranges are equally long.
pub(crate) struct Span {
    pub in_tensor: Range<usize>,
    pub in_shard: Range<usize>,
    pub in_message: Range<usize>,
}

impl Slot {
    pub fn span(&self, rank: usize, ranks: usize) -> Span {
        let shard = shard(self.len, rank, ranks);
        let [start, end] = [self.window.start, self.window.end].map(|at| at.min(shard.len()));
        let bytes = |first: usize| first..first + (end - start) * self.element_size;
        Span {
            in_tensor: bytes((shard.start + start) * self.element_size),
            in_shard: bytes(start * self.element_size),
            in_message: bytes(self.offset),
        }
    }
}

/// Packs tensors, each a length and an element size, into rounds of at most `capacity` bytes,
/// which is a multiple of 4. Small tensors share a round, and long ones span many.
pub(crate) fn rounds(
    tensors: impl IntoIterator<Item = (usize, usize)>,
    ranks: usize,
    capacity: usize,
) -> Vec<Round> {
    let (mut rounds, mut round) = (Vec::new(), Round::default());
    for (tensor, (len, element_size)) in tensors.into_iter().enumerate() {
        let (mut start, longest_shard) = (0, len.div_ceil(ranks));
        while start < longest_shard {
            let end = longest_shard.min(start + (capacity - round.bytes) / element_size);
            round.slots.push(Slot { tensor, offset: round.bytes, window: start..end, len, element_size });
            round.bytes += ((end - start) * element_size).next_multiple_of(4);
            if round.bytes == capacity {
                rounds.push(std::mem::take(&mut round));
            }
            start = end;
        }
    }
    rounds.extend((round.bytes > 0).then_some(round));
    rounds
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_every_byte_travels_once(tensors: &[(usize, usize)], ranks: usize, capacity: usize) {
        let rounds = rounds(tensors.iter().copied(), ranks, capacity);
        let mut covered = vec![0; tensors.len()];
        for rank in 0..ranks {
            let shard_starts = covered.clone();
            for round in &rounds {
                let mut filled = 0;
                for slot in &round.slots {
                    let Span { in_tensor, in_shard, in_message } = slot.span(rank, ranks);
                    assert_eq!(in_tensor.start, covered[slot.tensor]);
                    assert_eq!(in_shard.start, in_tensor.start - shard_starts[slot.tensor]);
                    assert!(in_message.start >= filled && in_message.start.is_multiple_of(4));
                    (covered[slot.tensor], filled) = (in_tensor.end, in_message.end);
                }
                assert!(filled <= round.bytes && round.bytes <= capacity);
            }
        }
        assert_eq!(covered, tensors.iter().map(|(len, size)| len * size).collect::<Vec<_>>());
    }

    #[test]
    fn short_tensors_travel_once_whatever_the_ranks_and_capacity() {
        let tensors: Vec<_> = (0..20).flat_map(|len| [(len, 2), (len, 4)]).collect();
        for ranks in 1..=9 {
            for capacity in [4, 8, 12, 64, 4096] {
                assert_every_byte_travels_once(&tensors, ranks, capacity);
            }
        }
    }

    #[test]
    fn tensors_past_32_bits_travel_in_bounded_messages() {
        for ranks in 1..=3 {
            assert_every_byte_travels_once(&[((1 << 33) + 1, 4), ((1 << 32) + 1, 2)], ranks, 1 << 20);
        }
    }
}
