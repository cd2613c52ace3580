//! Ctrl-C during a run cuts it short, so that it still reports. At any other time, or if
//! that takes too long, it ends the process as usual.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};

use signal_hook::consts::SIGINT;
use signal_hook::flag;

static CUT: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// While it lives, Ctrl-C is caught.
pub struct Armed(());

pub fn arm() -> Armed {
    static INSTALL: Once = Once::new();
    CUT.store(false, Ordering::Relaxed);
    FATAL.store(false, Ordering::Relaxed);
    INSTALL.call_once(|| {
        // They run in this order. Without them Ctrl-C just ends the process.
        if flag::register_conditional_default(SIGINT, Arc::clone(&FATAL)).is_ok() {
            for raised in [&PRESSED, &CUT] {
                let _ = flag::register(SIGINT, Arc::clone(raised));
            }
        }
    });
    Armed(())
}

impl Drop for Armed {
    fn drop(&mut self) {
        FATAL.store(true, Ordering::Relaxed);
    }
}

/// Whether either side has been interrupted, in a form that a hot loop can hold.
#[derive(Clone, Copy)]
pub struct Cut(&'static AtomicBool);

impl Cut {
    pub fn watch() -> Self {
        Self(&CUT)
    }

    #[inline]
    pub fn is_raised(self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn raise(self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Lets the next Ctrl-C end the process, if there has been one. That must not be at once, since
/// `timeout` sends its signal twice.
pub fn lose_patience() {
    FATAL.fetch_or(was_pressed(), Ordering::Relaxed);
}

/// Whether this process, rather than its peer, was interrupted.
pub fn was_pressed() -> bool {
    PRESSED.load(Ordering::Relaxed)
}
