//! The bodies of the fuzz targets. `scripts/fuzz` runs them under libFuzzer, and `cargo test` on
//! seeded inputs.
//!
//! A body reads its bytes as choices in a grammar, so most inputs are nearly right and none needs a
//! stored seed. Some choices damage the result, or pass raw bytes through. A body panics if a
//! promise is broken, and returns whether the parser accepted what it was given.

#![cfg(any(test, feature = "libfuzzer"))]

mod control;
mod ends;
mod frames;
mod handshake;
mod heap;
mod host_files;
mod input;
mod messages;
mod names;
mod packets;
mod rings;
mod scene;
#[cfg(test)]
mod seeded;
mod stream;

pub use control::control;
pub use frames::frames;
pub use handshake::handshake;
pub use host_files::host_files;
pub use names::names;
pub use packets::packets;
pub use rings::rings;

/// Asserts that a message can be shown on a terminal.
#[track_caller]
fn assert_plain(message: &impl ToString) {
    let text = message.to_string();
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?} is not plain text");
}
