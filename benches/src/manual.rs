//! Shell completions and the man page.

pub fn main() -> std::process::ExitCode {
    crate::test()
}
