//! What a launcher's environment says of this process's rank, the group's size, and the root.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::wire::plain;
use crate::{Error, Result};

const JOIN_TIMEOUT: Duration = Duration::from_secs(300);

/// How to find the others.
#[derive(Debug, PartialEq)]
pub(super) enum Launch {
    Alone,
    /// Rank 0 listens at `root`.
    At {
        rank: usize,
        size: usize,
        root: String,
    },
    /// torchrun's own store listens at `store`. `attempt` counts its restarts.
    Store {
        rank: usize,
        size: usize,
        store: String,
        attempt: usize,
    },
    PmiFd {
        rank: usize,
        size: usize,
        fd: i32,
    },
    /// The launcher at `server` knows this process as `id`, and gives it its rank.
    PmiPort {
        server: String,
        id: usize,
    },
}

/// Looks a variable up. An empty one counts as not set.
pub(super) struct Environment<F>(pub(super) F);

pub(super) fn process() -> Environment<impl Fn(&str) -> Option<OsString>> {
    Environment(|name: &str| std::env::var_os(name))
}

impl<F: Fn(&str) -> Option<OsString>> Environment<F> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|it| !it.is_empty()).map(|it| plain(&it.to_string_lossy()))
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// A variable that must be set because `cause` is.
    fn needed(&self, name: &str, cause: &str) -> Result<String> {
        self.text(name).ok_or_else(|| {
            Error::invalid(format!("{cause} is set but {name} is not; set both, or neither"))
        })
    }

    fn number<T: TryFrom<u64>>(&self, name: &str, cause: &str) -> Result<T> {
        let text = self.needed(name, cause)?;
        text.trim().parse::<u64>().ok().and_then(|it| it.try_into().ok()).ok_or_else(|| {
            Error::invalid(format!("{name} is {text:?}, which is not a whole number in its range"))
        })
    }

    fn place(&self, rank_name: &str, size_name: &str, cause: &str) -> Result<(usize, usize)> {
        let (rank, size) = (self.number(rank_name, cause)?, self.number(size_name, cause)?);
        super::check_place(rank, size)
            .map_err(|error| Error::invalid(format!("by {rank_name} and {size_name}, {error}")))?;
        Ok((rank, size))
    }

    pub(super) fn key(&self) -> Option<Vec<u8>> {
        self.0("WEFT_KEY").map(OsString::into_vec)
    }

    pub(super) fn join_timeout(&self) -> Result<Duration> {
        let Some(text) = self.text("WEFT_JOIN_TIMEOUT") else { return Ok(JOIN_TIMEOUT) };
        let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=1e9).contains(seconds));
        seconds.map(Duration::from_secs_f64).ok_or_else(|| {
            Error::invalid(format!(
                "WEFT_JOIN_TIMEOUT is {text:?}; give seconds above zero, such as 60"
            ))
        })
    }

    /// Whether the launcher says that all `size` ranks are on this host.
    pub(super) fn is_one_host(&self, size: usize) -> bool {
        self.text("MPI_LOCALNRANKS") == Some(size.to_string())
            || self.text("SLURM_STEP_NUM_NODES").as_deref() == Some("1")
    }

    /// Launchers nest, so the one that is usually innermost comes first.
    pub(super) fn launch(&self) -> Result<Launch> {
        let root = self.text("WEFT_ROOT");
        if let Some(cause) = ["WEFT_RANK", "WEFT_SIZE"].into_iter().find(|name| self.has(name)) {
            let (rank, size) = self.place("WEFT_RANK", "WEFT_SIZE", cause)?;
            return Ok(Launch::At { rank, size, root: self.needed("WEFT_ROOT", cause)? });
        }
        if self.has("RANK") {
            return self.torchrun(root);
        }
        if root.is_none() && self.has("PMI_FD") {
            let (rank, size) = self.place("PMI_RANK", "PMI_SIZE", "PMI_FD")?;
            return Ok(Launch::PmiFd { rank, size, fd: self.number("PMI_FD", "PMI_FD")? });
        }
        if let (None, Some(server)) = (&root, self.text("PMI_PORT")) {
            let id =
                if self.has("PMI_ID") || !self.has("PMI_RANK") { "PMI_ID" } else { "PMI_RANK" };
            return Ok(Launch::PmiPort { server, id: self.number(id, "PMI_PORT")? });
        }
        // These give no root. Without one, each process would be a group of its own.
        for (rank, name) in [
            ("PMI_RANK", "PMI_SIZE"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ] {
            if !self.has(name) {
                continue;
            }
            return match (self.place(rank, name, name)?, root) {
                ((rank, size), Some(root)) => Ok(Launch::At { rank, size, root }),
                ((_, 1), None) => Ok(Launch::Alone),
                ((_, size), None) => Err(Error::invalid(format!(
                    "{name} is {size}, but the launcher offers no PMI-1; use srun --mpi=pmi2 or \
                     MPICH's mpiexec, or set WEFT_ROOT to rank 0's host:port"
                ))),
            };
        }
        for (cause, name) in
            [("WEFT_ROOT", "WEFT_RANK"), ("WORLD_SIZE", "RANK"), ("PMI_RANK", "PMI_SIZE")]
        {
            if self.has(cause) {
                self.needed(name, cause)?;
            }
        }
        Ok(Launch::Alone)
    }

    fn torchrun(&self, root: Option<String>) -> Result<Launch> {
        let (rank, size) = self.place("RANK", "WORLD_SIZE", "RANK")?;
        if let Some(root) = root {
            return Ok(Launch::At { rank, size, root });
        }
        let host = self.needed("MASTER_ADDR", "RANK")?;
        let port: u16 = self.number("MASTER_PORT", "RANK")?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let master =
            if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        if self.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() != Some("True") {
            return Ok(Launch::At { rank, size, root: master });
        }
        let attempt = self.number("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE")?;
        Ok(Launch::Store { rank, size, store: master, attempt })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(line: &str) -> Environment<impl Fn(&str) -> Option<OsString>> {
        Environment(move |name: &str| {
            let mut pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn the_innermost_launcher_is_believed() {
        let at = |root: &str| Launch::At { rank: 1, size: 2, root: root.to_owned() };
        for (line, launch) in [
            ("", Launch::Alone),
            ("WEFT_RANK= MASTER_ADDR=a SLURM_PROCID=0", Launch::Alone),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", Launch::Alone),
            ("WEFT_RANK=1 WEFT_SIZE=2 WEFT_ROOT=a:1 RANK=0 PMI_FD=3", at("a:1")),
            ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=5 PMI_FD=3", at("[::1]:5")),
            ("RANK=1 WORLD_SIZE=2 WEFT_ROOT=a:1", at("a:1")),
            ("PMI_FD=3 PMI_RANK=1 PMI_SIZE=2 WEFT_ROOT=a:1", at("a:1")),
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 WEFT_ROOT=a:1", at("a:1")),
            (
                "PMI_FD=3 PMI_RANK=1 PMI_SIZE=2 WORLD_SIZE=2",
                Launch::PmiFd { rank: 1, size: 2, fd: 3 },
            ),
            ("PMI_PORT=a:1 PMI_ID=4", Launch::PmiPort { server: "a:1".to_owned(), id: 4 }),
        ] {
            assert_eq!(environment(line).launch().unwrap(), launch, "{line}");
        }
    }

    #[test]
    fn a_missing_or_malformed_variable_is_named() {
        for (line, words) in [
            ("WEFT_SIZE=2", "WEFT_RANK is not"),
            ("WEFT_ROOT=a:1", "WEFT_RANK is not"),
            ("WEFT_RANK=0 WEFT_SIZE=2", "WEFT_ROOT is not"),
            ("WEFT_RANK=-1 WEFT_SIZE=2", "WEFT_RANK is \"-1\""),
            ("WEFT_RANK=\x1b WEFT_SIZE=2", "WEFT_RANK is \"\u{fffd}\""),
            ("WEFT_RANK=2 WEFT_SIZE=2", "no rank 2"),
            ("WEFT_RANK=0 WEFT_SIZE=0", "from 1 to 65536"),
            ("WORLD_SIZE=2", "RANK is not"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT is \"70000\""),
            ("PMI_FD=3 PMI_RANK=0", "PMI_SIZE is not"),
            ("PMI_PORT=a:1", "PMI_ID is not"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "--mpi=pmi2"),
        ] {
            let error = environment(line).launch().unwrap_err().to_string();
            assert!(error.contains(words), "{line}: {error}");
        }
        for line in ["WEFT_JOIN_TIMEOUT=0", "WEFT_JOIN_TIMEOUT=NaN", "WEFT_JOIN_TIMEOUT=1e300"] {
            assert!(environment(line).join_timeout().is_err(), "{line}");
        }
    }
}
