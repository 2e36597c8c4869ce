use std::ops::{Deref, DerefMut};

pub(super) const CACHE_LINE: usize = 64;

/// Zeroed bytes that start on a cache line. The system zeroes large ones lazily.
pub(super) struct Aligned {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Aligned {
    /// `None` if the memory cannot be had.
    pub fn zeroed(len: u64) -> Option<Self> {
        let len = usize::try_from(len).ok()?;
        let storage: Vec<u8> = bytemuck::try_zeroed_vec(len.checked_add(CACHE_LINE)?).ok()?;
        let start = storage.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Some(Self { storage, start, len })
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.len]
    }
}
