use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Runs `read`, and panics if it allocates more in all than a file of `len` bytes justifies.
/// JSON's one-byte values take about a hundred bytes each as a tree.
pub fn within_budget(len: usize, read: impl FnOnce()) {
    let region = Region::new(ALLOCATOR);
    read();
    let allocated = region.change().bytes_allocated;
    assert!(allocated <= 200_000 + 1000 * len, "{allocated} bytes allocated for a file of {len}");
}

/// The file with its first 8 bytes set to the length of the JSON that follows, so that a mutation
/// which changes that length still gets past the container.
pub fn with_header_length(file: &[u8]) -> Option<Vec<u8>> {
    let rest = file.get(8..)?;
    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok()?;
    let end = values.byte_offset();
    let padded = end + rest[end..].iter().take_while(|byte| **byte == b' ').count();
    Some([&(padded as u64).to_le_bytes(), rest].concat())
}
