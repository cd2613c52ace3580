//! Stored results: `weft plot` and `weft compare`.

pub fn main() -> std::process::ExitCode {
    crate::test()
}
