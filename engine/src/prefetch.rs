//! Asks the CPU for memory before it is needed, so that several cache misses overlap.

const CACHE_LINE: usize = 64;

/// Fetches the cache line of any address, valid or not.
#[inline(always)]
pub(crate) fn line(_address: *const u8) {
    // SAFETY: a prefetch changes no memory and never faults.
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
    // SAFETY: as above.
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

/// Fetches every line of an element, which need not exist.
#[inline(always)]
pub(crate) fn element<T>(all: &[T], index: u32) {
    let start = all.as_ptr().wrapping_add(index as usize).cast::<u8>();
    (0..size_of::<T>()).step_by(CACHE_LINE).for_each(|offset| line(start.wrapping_add(offset)));
    line(start.wrapping_add(size_of::<T>() - 1));
}
