//! The warnings that one thread logs, apart from those of other tests.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::Log;

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

/// Runs `body`, and returns what it logged as warnings on this thread.
pub fn warnings_during(body: impl FnOnce()) -> Vec<String> {
    // Without it, a thread that has no subscriber can turn a line off for every thread.
    Log::capture();
    let warnings = Warnings::default();
    tracing::subscriber::with_default(warnings.clone(), body);
    std::mem::take(&mut warnings.0.lock().unwrap())
}

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| write!(line, "{value:?} ").unwrap());
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
