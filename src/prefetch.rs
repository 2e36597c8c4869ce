use fearless_simd::Level;

pub(crate) const CACHE_LINE: usize = 64;

const AHEAD: usize = 1024;

/// Asks for the cache lines that lie some way after `bytes`. The hardware's own prefetcher stops at
/// every page.
#[inline(always)]
pub(crate) fn prefetch(level: Level, bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = level.as_sse2() {
        fearless_simd::kernel!(
            #[inline(always)]
            fn line(sse2: Sse2, address: *const i8) {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
            }
        );
        for offset in 0..bytes.len().div_ceil(CACHE_LINE) {
            line(sse2, bytes.as_ptr().cast::<i8>().wrapping_add(AHEAD + offset * CACHE_LINE));
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (level, bytes, AHEAD);
}
