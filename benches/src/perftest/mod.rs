//! Speaks to a stock perftest on the other host.

/// Runs `plan` as the client of `host`, or else as the server.
pub fn run(
    _args: &crate::args::Args,
    _plan: &crate::plan::Plan,
    _host: Option<&str>,
) -> anyhow::Result<()> {
    anyhow::bail!("this weft cannot speak to perftest; upgrade it")
}
