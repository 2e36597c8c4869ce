//! Instructions that the portable SIMD types lack. Elsewhere each of these does nothing.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_cvtph_ps, _mm512_cvtph_ps};

use fearless_simd::{Level, Simd};

pub(crate) const CACHE_LINE: usize = 64;

/// Asks for the cache lines that lie some way after `bytes`. The hardware's own prefetcher stops at
/// every page.
#[inline(always)]
pub(crate) fn prefetch(level: Level, bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(sse2) = level.as_sse2() {
        const AHEAD: usize = 1024;
        fearless_simd::kernel!(
            #[inline(always)]
            fn line(sse2: Sse2, address: *const i8) {
                _mm_prefetch::<_MM_HINT_T0>(address);
            }
        );
        for offset in 0..bytes.len().div_ceil(CACHE_LINE) {
            line(sse2, bytes.as_ptr().cast::<i8>().wrapping_add(AHEAD + offset * CACHE_LINE));
        }
    }
}

/// One vector of f32 from the f16 in `bytes`, if the level has an instruction for that.
#[inline(always)]
pub(crate) fn widen_f16<S: Simd>(simd: S, bytes: &[u8]) -> Option<S::f32s> {
    #[cfg(target_arch = "x86_64")]
    {
        use fearless_simd::{Avx2, Avx512, SimdBase, SimdInto, f32x8, f32x16, u8x16, u8x32};

        fearless_simd::kernel!(
            #[inline(always)]
            fn sixteen(avx512: Avx512, halves: &[u8]) -> f32x16<Avx512> {
                _mm512_cvtph_ps(u8x32::from_slice(avx512, halves).into()).simd_into(avx512)
            }
        );
        fearless_simd::kernel!(
            #[inline(always)]
            fn eight(avx2: Avx2, halves: &[u8]) -> f32x8<Avx2> {
                _mm256_cvtph_ps(u8x16::from_slice(avx2, halves).into()).simd_into(avx2)
            }
        );
        if let Some(avx512) = simd.level().as_avx512() {
            return Some(S::f32s::from_slice(simd, sixteen(avx512, bytes).as_slice()));
        }
        if let Some(avx2) = simd.level().as_avx2() {
            return Some(S::f32s::from_slice(simd, eight(avx2, bytes).as_slice()));
        }
    }
    None
}
