//! Everything that is printed passes through here, so that no control character gets out.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// The text on one line, with control characters replaced.
pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, "\u{fffd}")
}

/// Prints a line of results on standard output.
pub fn print(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{}", printable(line)).context("cannot write to standard output")
}

/// Prints a line of progress, or an error, on standard error.
pub fn say(line: impl Display) {
    // One write, because the two sides of `--local` share the stream.
    let _ = io::stderr().write_all(format!("weft: {}\n", printable(line)).as_bytes());
}

/// Prints the engine's warnings, and ours, on standard error under `label`.
pub fn show_warnings(label: &'static str) {
    let log = tracing_subscriber::fmt().with_max_level(Level::WARN).log_internal_errors(false);
    log.with_writer(io::stderr).event_format(Labelled(label)).init();
}

struct Labelled(&'static str);

impl<S, N> FormatEvent<S, N> for Labelled
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(out, "weft: {}: {}", self.0, printable(text))
    }
}
