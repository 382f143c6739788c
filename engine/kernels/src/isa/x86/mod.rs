//! x86-64's instruction sets.

mod amx;
mod avx2;
mod avx512;

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

pub(crate) use amx::Amx;
use avx2::Avx2;
use avx512::Avx512Vnni;

pub(crate) type Fastest = Avx512Vnni;
pub(crate) type Baseline = Avx2;

/// Asks for the cache line at any address.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, wherever it points.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
