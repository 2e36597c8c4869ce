//! An optimizer's state in host memory.

use std::ops::Range;

use crate::Report;
use crate::formats::Layout;
use crate::plan::Plan;
use crate::step::Counters;
use crate::x86::CACHE_LINE;

/// A tensor's planes, and then its moving average.
const ARRAYS: usize = Layout::MAX_PLANES + 1;

/// Like arrays of all tensors follow each other, so that a step over many small tensors reads as few
/// streams as one over a large tensor.
pub(super) struct Memory {
    streams: [Stream; ARRAYS],
    /// By tensor: its bytes in each stream.
    places: Vec<[Range<usize>; ARRAYS]>,
    pub counters: Vec<Counters>,
    pub report: Report,
}

/// One tensor's state.
pub(super) struct Tensor<'a> {
    pub counters: &'a mut Counters,
    /// Those beyond the layout's are empty.
    pub planes: [&'a mut [u8]; Layout::MAX_PLANES],
    pub average: &'a mut [u8],
}

impl Memory {
    /// Zeroed state, which the system maps lazily; `None` if the memory cannot be had.
    pub fn new(plan: &Plan) -> Option<Self> {
        let (mut ends, mut places) = ([0usize; ARRAYS], Vec::with_capacity(plan.params.list.len()));
        for (tensor, param) in plan.params.list.iter().enumerate() {
            let mut sizes = [0; ARRAYS];
            std::iter::zip(&mut sizes, &plan.class(tensor).layout.planes)
                .for_each(|(size, plane)| *size = plane.size());
            sizes[ARRAYS - 1] = if plan.averaged { 4 } else { 0 };
            let mut place = [const { 0..0 }; ARRAYS];
            for (array, size) in sizes.into_iter().enumerate() {
                let start = ends[array].checked_next_multiple_of(CACHE_LINE)?;
                ends[array] = start.checked_add(usize::try_from(param.len * size as u64).ok()?)?;
                place[array] = start..ends[array];
            }
            places.push(place);
        }
        let streams: Vec<_> =
            (0..ARRAYS).map(|array| Stream::zeroed(array, ends[array])).collect::<Option<_>>()?;
        let counters = vec![Counters::default(); places.len()];
        Some(Self { streams: streams.try_into().ok()?, places, counters, report: Report::default() })
    }

    pub fn average(&self, tensor: usize) -> &[f32] {
        let Stream { storage, start } = &self.streams[ARRAYS - 1];
        bytemuck::cast_slice(&storage[*start..][self.places[tensor][ARRAYS - 1].clone()])
    }

    /// The state of each of `tensors`, which rise.
    pub fn tensors(&mut self, tensors: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Tensor<'_>> {
        let mut rests = self.streams.each_mut().map(|stream| (0, &mut stream.storage[stream.start..]));
        let (mut counters, places) = (self.counters.iter_mut(), &self.places);
        tensors.into_iter().map(move |tensor| {
            let [planes @ .., average] = std::array::from_fn::<_, ARRAYS, _>(|array| {
                let ((done, rest), place) = (&mut rests[array], &places[tensor][array]);
                let from = std::mem::replace(done, place.end);
                &mut rest.split_off_mut(..place.end - from).expect("places lie in their streams")
                    [place.start - from..]
            });
            let counters = counters.nth(tensor + counters.len() - places.len()).expect("tensors rise");
            Tensor { counters, planes, average }
        })
    }
}

struct Stream {
    storage: Vec<u8>,
    start: usize,
}

impl Stream {
    /// Large allocations all start at one place in a page, and streams that keep in step there
    /// compete for the same cache sets. So each stream starts at another.
    fn zeroed(number: usize, len: usize) -> Option<Self> {
        const PAGE: usize = 4096;
        let period = if len < 16 * PAGE { CACHE_LINE } else { PAGE };
        let storage: Vec<u8> = bytemuck::try_zeroed_vec(len.checked_add(period)?).ok()?;
        let start = ((number + 1) * 21 * CACHE_LINE).wrapping_sub(storage.as_ptr().addr()) % period;
        Some(Self { storage, start })
    }
}
