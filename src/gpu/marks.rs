//! What the host knows of each tensor's moving average, so that it can refuse misuse with no read-back.
//!
//! It goes by what has been recorded, less what was in an encoder that has been dropped.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::layouts::Action;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Mark {
    pub started: bool,
    pub swapped: bool,
}

impl Mark {
    fn after(self, action: Action) -> Self {
        match action {
            Action::Step => Self { started: true, ..self },
            Action::SwapIn => Self { swapped: self.started, ..self },
            Action::SwapOut => Self { swapped: false, ..self },
        }
    }
}

pub(super) struct Marks(Mutex<Known>);

pub(super) struct Known {
    /// By tensor, before `changes`.
    settled: Vec<Mark>,
    changes: VecDeque<Change>,
}

struct Change {
    action: Action,
    /// In rising order.
    tensors: Vec<usize>,
    /// The encoder has the other handle, until it has run or is dropped.
    ran: Arc<AtomicBool>,
}

impl Change {
    /// Whether it has run; `None` while it still may.
    fn fate(&self) -> Option<bool> {
        (Arc::strong_count(&self.ran) == 1).then(|| {
            std::sync::atomic::fence(Ordering::Acquire);
            self.ran.load(Ordering::Relaxed)
        })
    }
}

impl Marks {
    pub fn new(tensors: usize) -> Self {
        Self(Mutex::new(Known { settled: vec![Mark::default(); tensors], changes: VecDeque::new() }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Known> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Known { settled, changes } = &mut *known;
        while let Some(ran) = changes.front().and_then(Change::fate)
            && let Some(Change { action, tensors, .. }) = changes.pop_front()
        {
            tensors
                .into_iter()
                .filter(|_| ran)
                .for_each(|tensor| settled[tensor] = settled[tensor].after(action));
        }
        known
    }
}

impl Known {
    pub fn get(&self, tensor: usize) -> Mark {
        let applies =
            |change: &&Change| change.fate() != Some(false) && change.tensors.binary_search(&tensor).is_ok();
        self.changes
            .iter()
            .filter(applies)
            .fold(self.settled[tensor], |mark, change| mark.after(change.action))
    }

    /// Notes what has been written to the ledger for the tensors from `first` on.
    pub fn set(&mut self, first: usize, marks: impl ExactSizeIterator<Item = Mark>) {
        let written = first..first + marks.len();
        self.changes.iter_mut().for_each(|change| change.tensors.retain(|tensor| !written.contains(tensor)));
        std::iter::zip(&mut self.settled[written], marks).for_each(|(settled, mark)| *settled = mark);
    }

    /// Notes that `pass` takes `action` on `tensors`, which rise.
    pub fn record(
        &mut self,
        pass: &wgpu::ComputePass<'_>,
        action: Action,
        tensors: impl Iterator<Item = usize>,
    ) {
        let changes = |tensor: &usize| self.get(*tensor).after(action) != self.get(*tensor);
        let (tensors, ran): (Vec<_>, _) =
            (tensors.filter(changes).collect(), Arc::new(AtomicBool::new(false)));
        if !tensors.is_empty() {
            self.changes.push_back(Change { action, tensors, ran: ran.clone() });
            pass.on_submitted_work_done(move || ran.store(true, Ordering::Relaxed));
        }
    }
}
