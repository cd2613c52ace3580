//! `weft info HOST`: the steps of a path, each tried only when those before it have passed.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Result, bail};
use serde::Serialize;
use weftline_verbs::{Gid, GidKind, Route};

use super::end::{End, Rdma, inquire};
use super::flags::{Flags, Page};
use super::machine::GidEntry;
use crate::plan::{Connection, Wire};
use crate::survey::trial::{self, Way};

const STEPS: [&str; 7] = ["TCP", "TCP link", "device", "GID", "MTU", "round trip", "full MTU"];
const ROCE_PORT: u16 = 4791;
const SMALLEST_MTU: u32 = 256;
/// More than the headers that RoCE v2 adds to a payload, over either IP.
const ROCE_HEADERS: u32 = 104;

#[derive(Serialize)]
pub struct Path {
    host: String,
    failed_step: Option<&'static str>,
    steps: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    remedy: Option<String>,
    /// What the test said, where `detail` is our reading of it.
    error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
    Skipped,
}

impl Finding {
    fn new(status: Status, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into(), remedy: None, error: None }
    }

    fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// A failure, from an error that ends with its remedy, as ours do.
    fn from_error(error: &str) -> Self {
        match error.rsplit_once("; ") {
            Some((cause, remedy)) => Self::new(Status::Failed, cause).remedy(remedy),
            None => Self::new(Status::Failed, error),
        }
    }
}

impl Path {
    /// An error that names the step that failed, if one did.
    pub fn verdict(&self) -> Result<()> {
        let Some(name) = self.failed_step else { return Ok(()) };
        bail!("the path to {} fails at the step \"{name}\"", self.host)
    }
}

/// Checks the path, and prints each step as it ends.
pub fn check(host: &str, flags: &Flags, wire: Wire, page: &Page) -> Result<Path> {
    page.line(format_args!("Path to {host}"))?;
    let mut walk = Walk { flags, page, steps: Vec::new() };
    let failure = walk.go(host, wire)?.err();
    let failed_step = failure.as_ref().map(|_| STEPS[walk.steps.len()]);
    failure.map_or(Ok(()), |finding| walk.note(finding))?;
    while walk.steps.len() < STEPS.len() {
        let why = if failed_step.is_some() { "" } else { "the flags ask for TCP alone" };
        walk.note(Finding::new(Status::Skipped, why))?;
    }
    Ok(Path { host: host.to_owned(), failed_step, steps: walk.steps })
}

struct Walk<'a> {
    flags: &'a Flags,
    page: &'a Page,
    steps: Vec<Step>,
}

impl Walk<'_> {
    fn note(&mut self, finding: Finding) -> Result<()> {
        let name = STEPS[self.steps.len()];
        let status = match finding.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
            Status::Skipped => "skipped",
        };
        self.page.line(format!("  {name:<11} {status:<8} {}", finding.detail).trim_end())?;
        for (label, text) in [("to fix:", &finding.remedy), ("error:", &finding.error)] {
            if let Some(text) = text {
                self.page.line(format_args!("  {:<11} {label:<8} {text}", ""))?;
            }
        }
        self.steps.push(Step { name, finding });
        Ok(())
    }

    /// Notes each of [`STEPS`] that passes. The inner error is the one that does not.
    fn go(&mut self, host: &str, wire: Wire) -> Result<Result<(), Finding>> {
        macro_rules! step {
            ($outcome:expr) => {
                match $outcome {
                    Ok((learned, finding)) => self.note(finding).map(|()| learned)?,
                    Err(finding) => return Ok(Err(finding)),
                }
            };
        }
        let ends = step!(reach(host, self.flags));
        step!(link_over_tcp(&ends[1], wire, self.flags));
        if wire != Wire::Tcp {
            let ports = step!(find_ports(&ends));
            let route = step!(find_route(&ends, ports));
            step!(Ok(((), compare_mtus(ports, route.mtu))));
            step!(round_trip(route.gid.kind, self.flags));
            step!(full_packets(ports, route.mtu, self.flags));
        }
        Ok(Ok(()))
    }
}

/// What a step that passed has learned and has to say, or its failure.
type Outcome<T> = Result<(T, Finding), Finding>;

fn passed<T>(learned: T, detail: String) -> Outcome<T> {
    Ok((learned, Finding::new(Status::Ok, detail)))
}

fn reach(host: &str, flags: &Flags) -> Outcome<[End; 2]> {
    let ends = inquire(host, flags).map_err(|error| {
        let (error, port) = (format!("{error:#}"), flags.port);
        match error.starts_with("cannot reach") {
            true => Finding::from_error(&error).remedy(format!(
                "run weft serve -p {port} there, and let TCP port {port} through any firewall"
            )),
            false => Finding::from_error(&error),
        }
    })?;
    let [here, there] = &ends;
    let detail = format!(
        "from {} to weft on {:.64}, at {} port {}",
        here.address, there.host, there.address, flags.port
    );
    passed(ends, detail)
}

/// A test's failure, which is put down to the network unless it names another cause.
fn blame(error: &str, what: &str, remedy: String) -> Finding {
    let has = |words: &[&str]| words.iter().any(|word| error.contains(word));
    if has(&["the server runs", "cannot reach a server", "went away"]) {
        let remedy = "run weft serve there, which takes any test, and stays";
        return Finding::from_error(error).remedy(remedy);
    }
    if has(&["ulimit", "the server requires", "CPU "]) {
        return Finding::from_error(error);
    }
    Finding { error: Some(error.into()), ..Finding::new(Status::Failed, what).remedy(remedy) }
}

/// Endpoints meet over TCP, on verbs too, and not on the server's port.
fn link_over_tcp(there: &End, wire: Wire, flags: &Flags) -> Outcome<()> {
    let is_wanted = wire == Wire::Tcp || there.transport == Wire::Tcp;
    if let Some(other) = there.transport.required().filter(|_| !is_wanted) {
        return Ok(((), Finding::new(Status::Skipped, format!("the server requires {other}"))));
    }
    let trip = trial::round_trip("tag_lat -s 8", Way::Tcp, flags).map_err(|error| {
        let remedy = "endpoints listen on ports that the kernel picks, on verbs too: let the range \
                      net.ipv4.ip_local_port_range through between the two hosts, without NAT";
        blame(&error, "the two endpoints did not connect", remedy.into())
    })?;
    passed((), format!("8 bytes there and back in {trip:.1} usec"))
}

fn find_ports(ends: &[End; 2]) -> Outcome<[&Rdma; 2]> {
    let fail = |side, error| Err(Finding::from_error(&format!("{side}: {error:.500}")));
    let ports = match ends.each_ref().map(|end| &end.rdma) {
        [Ok(here), Ok(there)] => [here, there],
        [Err(here), Err(there)] if here == there => return fail("on both hosts", here),
        [Err(here), _] => return fail("on this host", here),
        [_, Err(there)] => return fail("on the server", there),
    };
    if ends[1].transport.required().is_some() && ends[1].transport != Wire::Verbs {
        let finding = Finding::new(Status::Failed, "the server's flags rule verbs out");
        return Err(finding.remedy("start weft serve without --transport and --io"));
    }
    let [here, there] = ports.map(|port| {
        let layer = if port.ethernet { "RoCE" } else { "InfiniBand" };
        format!("{:.64} port {} ({layer})", port.device, port.port)
    });
    passed(ports, format!("{here} here, {there} there"))
}

fn describe(gid: &Gid) -> String {
    let GidEntry { index, address, kind } = gid.into();
    format!("{index} ({address}, {kind})")
}

fn find_route([here, there]: &[End; 2], ports: [&Rdma; 2]) -> Outcome<Route> {
    let out = ports[0].paths.route(&ports[1].paths, Some(here.address));
    let back = ports[1].paths.route(&ports[0].paths, Some(there.address));
    let (Ok(out), Ok(back)) = (out, back) else {
        let [ours, theirs] =
            ports.map(|port| Vec::from_iter(port.gids.iter().take(8).map(describe)).join(", "));
        let detail = format!("no kind of GID is on both: {ours} here, and {theirs} there");
        return Err(Finding::new(Status::Failed, detail).remedy(
            "drop -x, or put both ports on InfiniBand, or on RoCE with addresses of one IP version",
        ));
    };
    let (from, to) = (out.gid.address(), back.gid.address());
    if let Some(error) = no_route(from, to).filter(|_| out.gid.kind == GidKind::RoceV2) {
        let detail = format!("this host has no route from {from} to {to}: {error}");
        return Err(Finding::new(Status::Failed, detail)
            .remedy("add one with ip route, or name ports on one network with -d and -x"));
    }
    passed(out, format!("{} here, {} there", describe(&out.gid), describe(&back.gid)))
}

/// Asks the kernel for a route, which sends nothing. A link-local address needs none, and one that
/// cannot be bound belongs to another network namespace, whose routes are not ours to see.
fn no_route(from: IpAddr, to: IpAddr) -> Option<std::io::Error> {
    UdpSocket::bind((from, 0)).ok()?.connect((to, ROCE_PORT)).err()
}

/// How to give a port this RDMA MTU.
fn set_mtu(port: &Rdma, mtu: u32) -> String {
    match port.interface.as_ref().filter(|_| port.ethernet) {
        Some(name) => format!("ip link set {name:.16} mtu {}", mtu.saturating_add(ROCE_HEADERS)),
        None => format!("set the MTU of {:.64} to {mtu}", port.device),
    }
}

fn compare_mtus([here, there]: [&Rdma; 2], mtu: u32) -> Finding {
    if here.mtu == there.mtu {
        return Finding::new(Status::Ok, format!("{mtu} on both"));
    }
    let (side, lower) = if here.mtu < there.mtu { ("here", here) } else { ("there", there) };
    let detail = format!("{} here and {} there, so links use {mtu}", here.mtu, there.mtu);
    let command = set_mtu(lower, here.mtu.max(there.mtu));
    Finding::new(Status::Warning, detail)
        .remedy(format!("if the switches allow it, raise it {side}: {command}"))
}

/// Each side writes `size` bytes to the other in turn, which up to the MTU is one packet.
fn write_both_ways(size: u32, flags: &Flags) -> Result<f64, String> {
    trial::round_trip(&format!("write_lat -s {size} --verify"), Way::Verbs(Connection::Rc), flags)
}

fn round_trip(kind: GidKind, flags: &Flags) -> Outcome<()> {
    let trip = write_both_ways(8, flags).map_err(|error| {
        let remedy = match kind {
            GidKind::RoceV2 => format!(
                "let UDP port {ROCE_PORT} through both ways, in each firewall and switch, and \
                 check that each GID's address can ping the other"
            ),
            GidKind::RoceV1 => "RoCE v1 crosses no router: put both on one VLAN, or use v2".into(),
            GidKind::InfiniBand => "put both ports in one subnet and one partition".into(),
        };
        blame(&error, "TCP passes, but RDMA packets do not", remedy)
    })?;
    passed((), format!("8 bytes written each way on RC in {trip:.1} usec"))
}

fn full_packets([here, _]: [&Rdma; 2], mtu: u32, flags: &Flags) -> Outcome<()> {
    let trip = write_both_ways(mtu, flags).map_err(|error| {
        // Upwards, because each size that fails costs a timeout.
        let smaller = (0..).map(|power| SMALLEST_MTU << power).take_while(|&size| size < mtu);
        let largest = smaller.take_while(|&size| write_both_ways(size, flags).is_ok()).last();
        let needed = if here.ethernet { mtu + ROCE_HEADERS } else { mtu };
        let raise = format!("raise the MTU of each switch and router on the way to {needed}");
        let (what, remedy) = match largest {
            Some(size) => (
                format!("packets of {size} bytes pass, but those of {mtu} do not"),
                format!("{raise}, or lower a port's, as here with {}", set_mtu(here, size)),
            ),
            None => (format!("packets of 8 bytes pass, but those of {mtu} do not"), raise),
        };
        blame(&error, &what, remedy)
    })?;
    passed((), format!("{mtu} bytes written each way in {trip:.1} usec, and verified"))
}
