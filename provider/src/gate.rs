//! Who may touch what.
//!
//! libfabric's threading levels have the application keep its own calls apart, so an owner needs no lock against
//! those. But the janitor, and calls such as `fi_mr_reg`, reach a lane from any thread. A [`Gate`] lets those rare
//! visitors pay for both sides: its owner only stores and loads, and a visitor has the kernel fence every thread.

use std::cell::{RefCell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence, fence};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

/// No invariant that spans a panic is about memory, so poisoning is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What only calls that the application or the domain's lock keeps apart may use.
#[derive(Default)]
pub struct Serial<T>(RefCell<T>);

// SAFETY: libfabric's contract with the application, which every entry point has, keeps its users apart.
unsafe impl<T: Send> Sync for Serial<T> {}

impl<T> Deref for Serial<T> {
    type Target = RefCell<T>;

    #[inline]
    fn deref(&self) -> &RefCell<T> {
        &self.0
    }
}

static HAS_MEMBARRIER: LazyLock<bool> =
    LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());

pub struct Gate<T> {
    inside: AtomicBool,
    wanted: AtomicBool,
    /// Otherwise the owner fences for itself.
    is_lopsided: bool,
    visitors: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: a `Pass` is the only way to the value, and there is one at a time.
unsafe impl<T: Send> Sync for Gate<T> {}

pub struct Pass<'g, T> {
    gate: &'g Gate<T>,
    visitor: Option<MutexGuard<'g, ()>>,
}

impl<T: Default> Default for Gate<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Gate<T> {
    pub fn new(value: T) -> Self {
        let (inside, wanted, visitors) = Default::default();
        Self { inside, wanted, is_lopsided: *HAS_MEMBARRIER, visitors, value: value.into() }
    }

    /// For the calls that could use a [`Serial`]. They must not sleep inside.
    #[inline(always)]
    pub fn enter(&self) -> Pass<'_, T> {
        assert!(!self.inside.load(Relaxed), "two calls at once, which the threading level forbids");
        self.inside.store(true, Relaxed);
        // With `visit`'s fence, one of the two sees the other's flag.
        if self.is_lopsided {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        if self.wanted.load(Acquire) {
            self.give_way();
        }
        Pass { gate: self, visitor: None }
    }

    #[cold]
    fn give_way(&self) {
        self.inside.store(false, Release);
        let _after_the_visitor = lock(&self.visitors);
        self.inside.store(true, Relaxed);
    }

    /// For any thread that is not inside.
    pub fn visit(&self) -> Pass<'_, T> {
        let visitor = Some(lock(&self.visitors));
        self.wanted.store(true, Relaxed);
        fence(SeqCst);
        if self.is_lopsided {
            membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
        }
        while self.inside.load(Acquire) {
            std::thread::yield_now();
        }
        Pass { gate: self, visitor }
    }
}

impl<T> Drop for Pass<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let flag = if self.visitor.is_some() { &self.gate.wanted } else { &self.gate.inside };
        flag.store(false, Release);
    }
}

impl<T> Deref for Pass<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only pass.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Pass<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.gate.value.get() }
    }
}

#[test]
fn an_owner_and_its_visitors_lose_no_update() {
    let (gate, mut own) = (Gate::new(0_u64), 0);
    let add = |mut pass: Pass<u64>| *pass = std::hint::black_box(*pass) + 1;
    std::thread::scope(|scope| {
        let visitors = [(); 2].map(|()| scope.spawn(|| (0..2000).for_each(|_| add(gate.visit()))));
        while !visitors.iter().all(|visitor| visitor.is_finished()) {
            add(gate.enter());
            own += 1;
        }
    });
    assert_eq!(*gate.enter(), own + 4000);
}
