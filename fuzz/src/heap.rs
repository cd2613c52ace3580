//! Measures how far this thread's heap grows. A simulation runs wholly on its caller's thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// The bytes held now, and the most so far, both since the measurement began.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Measured;

#[global_allocator]
static ALLOCATOR: Measured = Measured;

fn count(change: isize) {
    let (now, most) = HELD.get();
    let now = now.saturating_add(change);
    HELD.set((now, most.max(now)));
}

// SAFETY: every call goes on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Measured {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work`, and asserts that the heap never grew by more than `limit` bytes meanwhile.
#[track_caller]
pub(crate) fn within<T>(limit: isize, work: impl FnOnce() -> T) -> T {
    HELD.set((0, 0));
    let result = work();
    let (_, most) = HELD.get();
    assert!(most <= limit, "the heap grew by {most} bytes, above {limit}");
    result
}

#[test]
#[should_panic = "the heap grew by 2048 bytes"]
fn memory_counts_even_if_it_is_freed_again() {
    within(2047, || drop(std::hint::black_box(vec![1_u8; 2048])));
}
