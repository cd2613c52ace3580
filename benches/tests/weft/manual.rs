//! Completions and the man page.
