//! Sends what the engine and the provider say through `tracing` to libfabric's log.

use std::ffi::CString;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use super::PROVIDER;
use crate::sys::*;

static IS_LOADED: AtomicBool = AtomicBool::new(false);

struct Log(fi_log_level);

impl MakeWriter<'_> for Log {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata) -> Self {
        Self(if *event.level() <= Level::WARN { FI_LOG_WARN } else { FI_LOG_INFO })
    }
}

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (provider, text) = (&raw const PROVIDER, CString::new(line)?);
        // SAFETY: libfabric is loaded, and the text is an argument, not the format.
        unsafe {
            if IS_LOADED.load(Relaxed) && fi_log_enabled(provider, self.0, FI_LOG_DOMAIN) != 0 {
                fi_log(
                    provider,
                    self.0,
                    FI_LOG_DOMAIN,
                    c"".as_ptr(),
                    0,
                    c"%s".as_ptr(),
                    text.as_ptr(),
                );
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The library has its own copy of `tracing`, so this takes nothing from a Rust program that loads it.
pub fn start() {
    IS_LOADED.store(true, Relaxed);
    let logger = tracing_subscriber::fmt()
        .with_ansi(false)
        .without_time()
        .with_level(false)
        .with_target(false);
    let _ = logger.with_max_level(Level::INFO).with_writer(Log(FI_LOG_WARN)).try_init();
}

pub extern "C" fn stop() {
    IS_LOADED.store(false, Relaxed);
}
