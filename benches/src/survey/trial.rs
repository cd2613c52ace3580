//! Runs one test as a child process, so that it is exactly what a user would get by typing it.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::info::flags::Flags;
use crate::plan::{Connection, Wire};

/// Enough round trips to have a median.
const FEW: u64 = 20;

/// A transport, and on verbs its kind of queue pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Shm,
    Verbs(Connection),
    Tcp,
}

/// What a test that succeeded has to say.
pub struct Outcome {
    pub json: Value,
    pub warnings: Vec<String>,
}

impl Way {
    pub fn wire(self) -> Wire {
        match self {
            Self::Shm => Wire::Shm,
            Self::Verbs(_) => Wire::Verbs,
            Self::Tcp => Wire::Tcp,
        }
    }

    /// Its `transport` and `Connection_type`, as a test's JSON has them.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Shm => ["shm", "SHM"],
            Self::Verbs(Connection::Rc) => ["verbs", "RC"],
            Self::Verbs(Connection::Ud) => ["verbs", "UD"],
            Self::Tcp => ["tcp", "TCP"],
        }
    }
}

/// The arguments that run `test`, which is a name and its flags, on `way`.
pub fn arguments(test: &str, way: Way, flags: &Flags) -> Vec<String> {
    let [transport, connection] = way.names();
    let cores = |cores: &Vec<usize>| Vec::from_iter(cores.iter().map(usize::to_string)).join(",");
    let mut named = vec![("transport", Some(transport.to_owned()))];
    match way {
        Way::Shm => {}
        Way::Tcp => named.push(("io", flags.io.required().map(|io| io.to_string()))),
        Way::Verbs(_) => named.extend([
            ("connection", Some(connection.to_owned())),
            ("ib-dev", flags.ib_dev.clone()),
            ("ib-port", flags.ib_port.map(|port| port.to_string())),
            ("gid-index", flags.gid_index.map(|index| index.to_string())),
        ]),
    }
    named.extend([
        ("cores", flags.cores.as_ref().map(cores)),
        ("timeout", Some(flags.timeout.as_secs_f64().to_string())),
        ("port", flags.host.as_ref().map(|_| flags.port.to_string())),
    ]);
    let mut words = Vec::from_iter(test.split(' ').map(str::to_owned));
    words
        .extend(named.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))));
    match &flags.host {
        Some(host) => words.extend(["--".into(), host.clone()]),
        None => words.push("--local".into()),
    }
    words
}

/// Runs it, and gives its JSON or its complaint. The test bounds its own waits.
pub fn run(arguments: &[String]) -> Result<Outcome, String> {
    let (test, flags) = arguments.split_at(1);
    let output = std::env::current_exe().and_then(|weft| {
        let mut command = Command::new(weft);
        // A pipe, unlike a file, needs no writable directory and leaves nothing behind.
        command.args(test).arg("--out_json_file=/proc/self/fd/1").args(flags);
        command.stdin(Stdio::null()).output()
    });
    let output = output.map_err(|error| format!("cannot start weft {}: {error}", test[0]))?;
    let [printed, said] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    let mut said = said.lines().filter_map(|line| line.strip_prefix("weft: "));
    if !output.status.success() {
        let complaint = said.next_back().filter(|_| matches!(output.status.code(), Some(1 | 2)));
        let ended = || format!("weft {} ended with {}", test[0], output.status);
        return Err(complaint.map_or_else(ended, str::to_owned));
    }
    // No line of the table around it starts with a brace.
    let json = printed.find("\n{").and_then(|start| {
        serde_json::Deserializer::from_str(&printed[start..]).into_iter().next()?.ok()
    });
    let warnings = said.filter_map(|line| Some(line.split_once("warning: ")?.1.to_owned()));
    Ok(Outcome {
        json: json.ok_or_else(|| format!("weft {} wrote no results", test[0]))?,
        warnings: warnings.collect(),
    })
}

/// The median of a [`FEW`] round trips of a latency test that reports halves, in microseconds.
pub fn round_trip(test: &str, way: Way, flags: &Flags) -> Result<f64, String> {
    let outcome = run(&arguments(&format!("{test} -n {FEW}"), way, flags))?;
    let half = outcome.json["results"]["t_typical"].as_f64();
    Ok(2.0 * half.ok_or("the test reported no latency")?)
}
