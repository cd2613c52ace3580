//! `weft survey`: one table for every transport.

pub fn main() -> std::process::ExitCode {
    crate::test()
}
