//! `weft info` as text: a box for each NUMA node, then the ports, limits, obstacles and choice.

use anyhow::Result;

use super::decision::Decision;
use super::flags::Page;
use super::list;
use super::machine::{Machine, Node};

/// How wide a line of cores may be, so that a box fits in 80 columns.
const CORES_WIDTH: usize = 66;

pub fn print(page: &Page, machine: &Machine, choice: &Decision) -> Result<()> {
    page.line(format_args!("Machine {}", machine.host))?;
    draw(machine, choice).iter().try_for_each(|line| page.line(format_args!("  {line}")))?;

    page.line("RDMA ports")?;
    machine.no_rdma_reason.iter().try_for_each(|reason| page.field("none", reason))?;
    for port in &machine.rdma_ports {
        let state = if port.active { "active" } else { "down" };
        let lid = port.lid.map(|lid| format!(", LID {lid}")).unwrap_or_default();
        let text = format!("{state}, {}{lid}, MTU {}", port.link_layer, port.mtu);
        page.field(&format!("{} port {}", port.device, port.port), text)?;
        for gid in &port.gids {
            page.field(&format!("  GID {}", gid.index), format!("{} ({})", gid.address, gid.kind))?;
        }
    }

    let limits = &machine.limits;
    let available = |is| if is { "available" } else { "unavailable" };
    let locked = limits.locked_memory_bytes.map(|bytes| format!("{} KiB", bytes >> 10));
    page.line("Limits")?;
    page.field("allowed CPUs", list(&limits.allowed_cpus))?;
    page.field("CPU quota", limits.cpu_quota.map_or("none".into(), |cpus| format!("{cpus:.2}")))?;
    page.field("locked memory", locked.as_deref().unwrap_or("unlimited"))?;
    page.field("descriptors", limits.descriptors.map_or("unknown".into(), |it| it.to_string()))?;
    page.field("io_uring", available(limits.io_uring))?;
    page.field("shared memory", available(limits.shared_memory))?;

    page.line(if machine.obstacles.is_empty() { "No obstacles" } else { "Obstacles" })?;
    machine.obstacles.iter().try_for_each(|it| page.field(it.name, &it.text))?;
    print_choice(page, choice)
}

fn print_choice(page: &Page, choice: &Decision) -> Result<()> {
    let nearby = match choice.not_shm {
        None => "shm, with this user's processes in this PID namespace".to_owned(),
        Some(reason) => format!("not shm, which {reason}"),
    };
    let transport = match (choice.transport, &choice.io) {
        (_, Some(io)) => format!("tcp, on {io}"),
        (Some("verbs"), _) => "verbs, with any peer that a probe reaches".into(),
        (Some(_), _) => "shm, which reaches no other host".into(),
        (None, _) => "none".into(),
    };
    let port = choice.device.as_ref().zip(choice.port);
    let fields = [
        ("on this host", Some(nearby)),
        ("transport", Some(transport)),
        ("port", port.map(|(device, port)| format!("{device} port {port}"))),
        ("because", choice.port_reason.map(str::to_owned)),
        ("not verbs", choice.not_verbs.clone()),
        ("cores", Some(format!("{} ({})", list(&choice.cores), choice.cores_reason))),
    ];
    page.line("Choice")?;
    for (name, value) in fields {
        value.map_or(Ok(()), |value| page.field(name, value))?;
    }
    choice.warnings.iter().try_for_each(|warning| page.field("warning", warning))
}

fn draw(machine: &Machine, choice: &Decision) -> Vec<String> {
    let mut boxes = Vec::from_iter(machine.nodes.iter().map(|node| {
        let (cores, gib) = (node.cores.len(), node.memory_bytes as f64 / f64::from(1 << 30));
        let plural = if cores == 1 { "" } else { "s" };
        let title = format!("node {}: {cores} core{plural}, {gib:.1} GiB", node.id);
        let cores = draw_cores(node, &machine.limits.allowed_cpus, &choice.cores);
        (title, [cores, draw_nics(machine, choice, Some(node.id))].concat())
    }));
    let homeless = draw_nics(machine, choice, None);
    match &mut boxes[..] {
        _ if homeless.is_empty() => {}
        [(_, only)] => only.extend(homeless),
        _ => boxes.push(("on no particular node".into(), homeless)),
    }

    let widths = boxes.iter().flat_map(|(title, lines)| lines.iter().chain([title]));
    let width = widths.map(|line| line.chars().count()).max().unwrap_or(0) + 2;
    let mut drawn = Vec::new();
    for (title, lines) in &boxes {
        drawn.push(format!("+-{:-<width$}-+", format!(" {title} ")));
        drawn.extend(lines.iter().map(|line| format!("| {line:width$} |")));
    }
    drawn.push(format!("+-{:-<width$}-+", ""));
    let cpus = machine.nodes.iter().flat_map(|node| node.cores.iter().flatten());
    let barred = cpus.count() > machine.limits.allowed_cpus.len();
    let barred = if barred { "   ( ) not allowed" } else { "" };
    drawn.push(format!("[ ] a core's CPUs   * where a run would go{barred}"));
    drawn
}

fn draw_cores(node: &Node, allowed: &[usize], chosen: &[usize]) -> Vec<String> {
    let draw_cpu = |cpu: &usize| match (chosen.contains(cpu), allowed.contains(cpu)) {
        (true, _) => format!("{cpu}*"),
        (false, true) => cpu.to_string(),
        (false, false) => format!("({cpu})"),
    };
    let draw_core = |cpus: &Vec<usize>| Vec::from_iter(cpus.iter().map(draw_cpu)).join(" ");
    let cores = Vec::from_iter(node.cores.iter().map(|cpus| format!("[{}]", draw_core(cpus))));
    let width = cores.iter().map(String::len).max().unwrap_or(0) + 1;
    let rows = cores.chunks((CORES_WIDTH / width).max(1)).enumerate().map(|(row, cores)| {
        let cores: String = cores.iter().map(|core| format!("{core:width$}")).collect();
        format!("{:6} {}", if row == 0 { "cores" } else { "" }, cores.trim_end())
    });
    rows.collect()
}

fn draw_nics(machine: &Machine, choice: &Decision, node: Option<usize>) -> Vec<String> {
    let speed = |mbps: Option<u32>| mbps.map(|mbps| format!(", {} Gb/s", f64::from(mbps) / 1e3));
    let ports = machine.rdma_ports.iter().filter(|port| port.node == node).map(|port| {
        let is_chosen =
            choice.device.as_ref() == Some(&port.device) && choice.port == Some(port.port);
        format!(
            "RDMA   {} port {}{}: {}, {}{}{}",
            port.device,
            port.port,
            if is_chosen { "*" } else { "" },
            if port.active { "active" } else { "down" },
            port.link_layer,
            port.interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default(),
            speed(port.speed_mbps).unwrap_or_default(),
        )
    });
    let interfaces = machine.interfaces.iter().filter(|it| it.node == node).map(|it| {
        format!(
            "net    {}: {}{}{}",
            it.name,
            if it.up { "up" } else { "down" },
            it.mtu.map(|mtu| format!(", MTU {mtu}")).unwrap_or_default(),
            speed(it.speed_mbps).unwrap_or_default(),
        )
    });
    ports.chain(interfaces).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_node_wraps_and_marks_chosen_and_barred_cpus() {
        let cores = (0..64).map(|core| vec![core, core + 64]).collect();
        let node = Node { id: 0, memory_bytes: 0, cores };
        let lines = draw_cores(&node, &Vec::from_iter(0..64), &[1]);
        assert!(lines[0].starts_with("cores  [0 (64)]   [1* (65)]  [2 (66)] "), "{lines:?}");
        assert_eq!(lines.concat().matches('[').count(), 64);
        assert!(lines.iter().all(|line| line.len() <= 72), "{lines:?}");
    }
}
