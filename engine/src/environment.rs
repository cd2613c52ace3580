//! The `WEFTLINE_*` variables, which override a program's settings as an endpoint opens.
//!
//! A bad value is an error. An unknown name is only a warning, since the prefix is not ours alone.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};

use crate::{Builder, Error, Result, Transport, devices};

const PREFIX: &str = "WEFTLINE_";

/// Puts a value in the settings, or says what to give instead.
type Setter = fn(&mut Builder, &str) -> Result<(), String>;

/// The first two choose among devices.
const VARIABLES: [(&str, Setter); 6] = [
    ("WEFTLINE_DEVICE", set_device),
    ("WEFTLINE_GID_INDEX", set_gid_index),
    ("WEFTLINE_TRANSPORT", set_transports),
    ("WEFTLINE_CORES", set_cores),
    ("WEFTLINE_LISTEN", set_listen),
    ("WEFTLINE_ADVERTISE", set_advertise),
];

impl Builder {
    /// Runs `open` on these settings as the variables leave them. Its error names those that are set.
    pub(crate) fn open_overridden<T>(mut self, open: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        let is_ours = |(name, value): (OsString, OsString)| {
            let name = name.to_string_lossy();
            name.starts_with(PREFIX).then(|| (name.into(), value.to_string_lossy().trim().into()))
        };
        let variables = std::env::vars_os().filter_map(is_ours).filter(|_| self.reads_environment);
        let variables: Vec<_> = variables.collect();
        let applied = self.apply(&variables)?;
        open(self).map_err(|error| match applied.is_empty() {
            true => error,
            false => Error::new(error.kind(), format!("{error} (with {})", applied.join(", "))),
        })
    }

    /// Returns each override, as `NAME="value"`. An empty value is as good as none.
    fn apply(&mut self, variables: &[(String, String)]) -> Result<Vec<String>> {
        let known = VARIABLES.map(|(name, _)| name);
        for (name, value) in variables {
            if !known.contains(&name.as_str()) && !is_service_link(name, value) {
                let known = known.join(", ");
                tracing::warn!("the variable {name:?} is unknown and ignored; choose from {known}");
            }
        }
        let (mut applied, allowed_verbs) = (Vec::new(), self.allows(Transport::Verbs));
        for (name, set) in VARIABLES {
            let found = variables.iter().find(|it| it.0 == name && !it.1.is_empty());
            let Some((_, value)) = found else { continue };
            let shown = format!("{name}={:?}", value.chars().take(100).collect::<String>());
            set(self, value).map_err(|remedy| Error::invalid(format!("bad {shown}: {remedy}")))?;
            tracing::info!("{shown} overrides the program's setting");
            applied.push(shown);
        }
        // To name a device is to insist on verbs, but not where a variable meets a ban on verbs.
        let names_device = |it: &String| known[..2].iter().any(|name| it.starts_with(name));
        if !self.allows(Transport::Verbs) && (allowed_verbs || applied.iter().any(names_device)) {
            (self.verbs.device, self.verbs.port, self.verbs.gid_index) = (None, None, None);
        }
        Ok(applied)
    }
}

/// Whether Kubernetes may have set it, for a service whose name starts with `weftline`.
fn is_service_link(name: &str, value: &str) -> bool {
    ["_SERVICE_HOST", "_SERVICE_PORT", "_PORT_"].iter().any(|part| name.contains(part))
        || (name.ends_with("_PORT") && value.contains("://"))
}

fn set_transports(settings: &mut Builder, value: &str) -> Result<(), String> {
    let named = |word: &str| {
        let mut all = [Transport::Shm, Transport::Verbs, Transport::Tcp].into_iter();
        all.find(|transport| transport.to_string().eq_ignore_ascii_case(word.trim()))
    };
    let transports = value.split(',').map(named).collect::<Option<_>>();
    settings.transports = transports.ok_or("give shm, verbs or tcp, or several with commas")?;
    settings.transports.dedup();
    Ok(())
}

fn set_device(settings: &mut Builder, value: &str) -> Result<(), String> {
    devices::parse_list(value)?;
    (settings.verbs.device, settings.verbs.port) = (Some(value.to_owned()), None);
    Ok(())
}

fn set_gid_index(settings: &mut Builder, value: &str) -> Result<(), String> {
    settings.verbs.gid_index = Some(value.parse().or(Err("give a number from 0 to 255"))?);
    Ok(())
}

fn set_cores(settings: &mut Builder, value: &str) -> Result<(), String> {
    settings.cores = Some(weftline_topology::parse_cpu_list(value).map_err(|it| it.to_string())?);
    Ok(())
}

fn set_listen(settings: &mut Builder, value: &str) -> Result<(), String> {
    let old = settings.listen;
    let port = || value.parse().ok().map(|port| SocketAddr::new(old.ip(), port));
    settings.listen = socket_address(value, old.port())
        .or_else(port)
        .ok_or("give a port, an IP address or both, as in 7000, 192.0.2.7:7000 or [::]:7000")?;
    Ok(())
}

fn set_advertise(settings: &mut Builder, value: &str) -> Result<(), String> {
    let address = socket_address(value, settings.advertise.map_or(0, |old| old.port()));
    let remedy = "give an IP address and perhaps a port, as in 192.0.2.7 or [2001:db8::7]:7000";
    settings.advertise = Some(address.ok_or(remedy)?);
    Ok(())
}

/// An IP address, with `port` if it has none.
fn socket_address(value: &str, port: u16) -> Option<SocketAddr> {
    value.parse().ok().or_else(|| Some((value.parse::<IpAddr>().ok()?, port).into()))
}
