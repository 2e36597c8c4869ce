//! Packs runs of tensors into as few dispatches as the device's bindings allow. It is arithmetic
//! on ranges, with no GPU objects.

use super::layouts::Job;
use super::source::{Pass, Windows};

/// Bytes of one of the caller's buffers, which are numbered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub buffer: usize,
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.start < other.end && other.start < self.end
    }

    fn contains(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.start <= other.start && other.end <= self.end
    }

    fn hull(&self, other: &Self) -> Self {
        Self { buffer: self.buffer, start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// A run of one tensor that is contiguous in its weights, its gradients and its state, and short
/// enough to be bound alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Segment {
    pub tensor: usize,
    pub class: usize,
    pub record: u32,
    /// Whether it is whole units on 16-byte boundaries.
    pub wide: bool,
    pub frozen: bool,
    pub first: u32,
    pub len: u32,
    pub chunk: usize,
    /// Its first unit in the chunk; for the norm, its first partial sum.
    pub own_at: u32,
    pub weights: Span,
    pub gradient: Span,
}

/// What bounds the dispatches of one kernel.
pub(super) struct Packer {
    pub pass: Pass,
    pub wide: bool,
    pub window_bytes: u64,
    pub alignment: u64,
    pub max_windows: u32,
    /// The most workgroups across the grid, and the most jobs down it.
    pub max_grid: (u32, u32),
    pub unit: u32,
    pub workgroup_elements: u32,
    /// The bytes of a weight and of a gradient.
    pub sizes: (u32, u32),
}

/// One dispatch.
pub(super) struct Batch {
    pub chunk: usize,
    /// No two overlap, which browsers would reject.
    pub windows: Vec<Span>,
    pub kind: Windows,
    pub jobs: Vec<Job>,
    pub width: u32,
}

impl Packer {
    pub fn pack(&self, segments: &mut [Segment]) -> Vec<Batch> {
        // Segments that can share windows come together, in whatever order the tensors were given.
        let region = |span: Span, used: bool| used.then_some((span.buffer, span.start / self.window_bytes));
        let (has_weights, has_gradient) = (self.pass.has_weights(), self.pass.has_gradient());
        segments.sort_by_cached_key(|segment| {
            let regions = [region(segment.weights, has_weights), region(segment.gradient, has_gradient)];
            (
                has_weights.then_some(segment.chunk),
                regions,
                if has_weights { segment.weights } else { segment.gradient },
            )
        });
        let (mut segments, mut batches) = (&*segments, Vec::new());
        while let Some(first) = segments.first() {
            let (mut windows, mut trial) = (Vec::new(), Vec::new());
            let fitting = segments.iter().take_while(|segment| {
                trial.clone_from(&windows);
                let weights_fit =
                    |trial: &mut _| segment.chunk == first.chunk && self.cover(trial, segment.weights);
                let fits = (!has_weights || weights_fit(&mut trial))
                    && (!has_gradient || self.cover(&mut trial, segment.gradient));
                if fits {
                    std::mem::swap(&mut windows, &mut trial);
                }
                fits
            });
            let (members, rest) = segments.split_at(fitting.count());
            assert!(!members.is_empty(), "a segment fits a dispatch of its own");
            debug_assert!(
                windows.iter().enumerate().all(|(index, a)| windows[..index].iter().all(|b| !a.overlaps(b)))
            );
            segments = rest;

            let width = self.width(members);
            let jobs = self.jobs(members, &windows, width);
            let kind = self.kind(&windows, &jobs);
            let batch = |jobs: &[Job]| Batch {
                chunk: first.chunk,
                windows: windows.clone(),
                kind,
                jobs: jobs.to_vec(),
                width,
            };
            batches.extend(jobs.chunks(self.max_grid.1 as usize).map(batch));
        }
        batches
    }

    /// Widens a window, or adds one, to hold `span`. Returns whether that was possible.
    fn cover(&self, windows: &mut Vec<Span>, span: Span) -> bool {
        let span = Span { start: span.start / self.alignment * self.alignment, ..span };
        let widened =
            windows.iter().filter(|window| window.buffer == span.buffer).map(|window| window.hull(&span));
        // Windows are disjoint, so one pass takes in all that the candidate touches.
        let merged = |wanted: Span| {
            windows
                .iter()
                .filter(|window| window.overlaps(&wanted))
                .fold(wanted, |all, window| all.hull(window))
        };
        let Some(chosen) =
            widened.chain([span]).map(merged).find(|window| window.end - window.start <= self.window_bytes)
        else {
            return false;
        };
        let place = windows.iter().position(|window| chosen.contains(window)).unwrap_or(windows.len());
        windows.retain(|window| !chosen.contains(window));
        windows.insert(place, chosen);
        windows.len() <= self.max_windows as usize
    }

    /// The grid's width: the most workgroups for a job that leaves few of them idle.
    fn width(&self, segments: &[Segment]) -> u32 {
        let needs = || segments.iter().map(|segment| segment.len.div_ceil(self.workgroup_elements));
        let busy: u64 = needs().map(u64::from).sum();
        let most = needs().max().unwrap_or(1);
        let mut width = most.div_ceil(most.div_ceil(self.max_grid.0));
        while needs().map(|need| u64::from(need.next_multiple_of(width) - need)).sum::<u64>() > busy / 32 {
            width = width.div_ceil(2);
        }
        width
    }

    fn jobs(&self, segments: &[Segment], windows: &[Span], width: u32) -> Vec<Job> {
        let granule = if self.wide { 16 } else { 4 };
        let locate = |span: &Span, size: u32, done: u32| {
            let found = windows.iter().position(|window| window.contains(span));
            found.map_or((0, 0), |index| {
                (index as u32, ((span.start - windows[index].start) as u32 + done * size) / granule)
            })
        };
        let job_len = width * self.workgroup_elements;
        let mut jobs = Vec::with_capacity(segments.len());
        for segment in segments {
            for done in (0..segment.len).step_by(job_len as usize) {
                let len = job_len.min(segment.len - done);
                let (weights_window, weights_at) = locate(&segment.weights, self.sizes.0, done);
                let (gradient_window, gradient_at) = locate(&segment.gradient, self.sizes.1, done);
                let own_at = segment.own_at
                    + done / if self.pass == Pass::Norm { self.workgroup_elements } else { self.unit };
                let (record, first) = (segment.record, segment.first.wrapping_add(done));
                jobs.push(Job {
                    len,
                    record,
                    first,
                    own_at,
                    weights_window,
                    weights_at,
                    gradient_window,
                    gradient_at,
                });
            }
        }
        jobs
    }

    /// Counts are rounded up to a few sizes, so that few kernels are ever compiled.
    fn kind(&self, windows: &[Span], jobs: &[Job]) -> Windows {
        match windows.len() {
            1 => Windows::Any(1),
            2 if self.pass.has_weights()
                && self.pass.has_gradient()
                && jobs.iter().all(|job| (job.weights_window, job.gradient_window) == (0, 1)) =>
            {
                Windows::Apart
            }
            ..=8 => Windows::Any(self.max_windows.min(8)),
            _ => Windows::Any(self.max_windows),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tensors scattered over three buffers, packed for devices with few and with many bindings.
    #[test]
    fn windows_never_overlap_and_jobs_cover_every_element_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for max_windows in [2, 3, 4, 28, 64].repeat(40) {
            let mut ends = [0; 3];
            let mut span = |len: u32, random: &mut fastrand::Rng| {
                let buffer = random.usize(..3);
                let start = ends[buffer] + 4 * random.u64(..40);
                ends[buffer] = start + 4 * u64::from(len);
                Span { buffer, start, end: ends[buffer] }
            };
            let mut segment = |record| {
                let len = random.u32(1..900);
                Segment {
                    record,
                    len,
                    weights: span(len, &mut random),
                    gradient: span(len, &mut random),
                    ..Segment::default()
                }
            };
            let mut segments: Vec<_> = (0..50).map(&mut segment).collect();
            random.shuffle(&mut segments);
            let (window_bytes, max_grid) = (8192, (3, 7));
            let packer = Packer {
                pass: Pass::Step { clamps: false },
                wide: false,
                window_bytes,
                alignment: 256,
                max_windows,
                max_grid,
                unit: 4,
                workgroup_elements: 64,
                sizes: (4, 4),
            };

            let mut done = [0; 50];
            for batch in packer.pack(&mut segments) {
                assert!(
                    batch.windows.len() as u32 <= batch.kind.count() && batch.kind.count() <= max_windows
                );
                assert!(batch.width <= max_grid.0 && batch.jobs.len() as u32 <= max_grid.1);
                for (index, window) in batch.windows.iter().enumerate() {
                    assert!(window.start % 256 == 0 && window.end - window.start <= window_bytes);
                    assert!(batch.windows[..index].iter().all(|other| !other.overlaps(window)));
                }
                for job in batch.jobs {
                    let segment = segments.iter().find(|segment| segment.record == job.record).unwrap();
                    for (span, window, at) in [
                        (segment.weights, job.weights_window, job.weights_at),
                        (segment.gradient, job.gradient_window, job.gradient_at),
                    ] {
                        let window = batch.windows[window as usize];
                        assert_eq!(
                            (window.buffer, window.start + 4 * u64::from(at)),
                            (span.buffer, span.start + 4 * u64::from(job.first))
                        );
                    }
                    assert_eq!(job.first, done[job.record as usize]);
                    assert!(job.len <= batch.width * 64);
                    done[job.record as usize] += job.len;
                }
            }
            assert!(segments.iter().all(|segment| done[segment.record as usize] == segment.len));
        }
    }
}
