use fearless_simd::Level;

use super::memory::CACHE_LINE;

/// Asks for the cache lines that lie `ahead` bytes after `values`. The hardware's own prefetcher
/// stops at every page, and while a decoded block is being worked on.
#[inline(always)]
pub(super) fn prefetch<T>(level: Level, values: &[T], ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = level.as_sse2() {
        fearless_simd::kernel!(
            #[inline(always)]
            fn line(sse2: Sse2, address: *const i8) {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
            }
        );
        for offset in 0..size_of_val(values).div_ceil(CACHE_LINE) {
            line(sse2, values.as_ptr().cast::<i8>().wrapping_add(ahead + offset * CACHE_LINE));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (level, values, ahead, CACHE_LINE);
}
