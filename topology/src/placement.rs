//! Chooses a CPU for each polling thread, and says when the choice is a poor one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::cpu_list::format_cpu_list;
use crate::lease::{Lease, Registry};
use crate::{Cpu, Error, Topology, affinity};

const MAX_THREADS: usize = 1 << 16;

/// A CPU for each of some threads. While it lives, other placements on the host avoid those CPUs.
///
/// Placements see each other within one network namespace. Containers that have their own need
/// cpusets that do not overlap, or named CPUs.
#[derive(Debug)]
pub struct Placement {
    cpus: Vec<usize>,
    spare: Vec<usize>,
    warnings: Vec<String>,
    registry: Option<Registry>,
    leases: Vec<Lease>,
    /// Its own threads outnumber its CPUs or its quota, whatever other placements do.
    oversubscribed: bool,
    crowded: AtomicBool,
}

impl Topology {
    /// Chooses CPUs for `count` polling threads.
    ///
    /// Among the allowed CPUs, it takes idle physical cores on the node `near`, then those of other
    /// nodes, nearest first, then sibling threads. After that it shares CPUs evenly, and warns.
    /// A CPU that another placement holds is not idle.
    ///
    /// With `named`, thread i gets the ith CPU of that list, which repeats if it is short. These
    /// may be any that the cgroup permits, such as isolated ones, whoever else holds them.
    pub fn place(
        &self,
        count: usize,
        near: Option<usize>,
        named: Option<&[usize]>,
    ) -> Result<Placement, Error> {
        self.place_among(count, near.as_slice(), named)
    }

    /// As [`place`](Self::place), with the threads near each of these nodes in turn.
    pub fn place_among(
        &self,
        count: usize,
        near: &[usize],
        named: Option<&[usize]>,
    ) -> Result<Placement, Error> {
        if count > MAX_THREADS {
            return Err(Error::TooManyThreads { count, limit: MAX_THREADS });
        }
        let (cpus, leases) = match named {
            Some(named) => self.take_named(count, named)?,
            None => self.take_best(count, near),
        };
        let taken: BTreeSet<usize> = cpus.iter().copied().collect();
        let mut spare = self.allowed().to_vec();
        if spare.iter().any(|cpu| !taken.contains(cpu)) {
            spare.retain(|cpu| !taken.contains(cpu));
        }
        let mut warnings = self.shortages(count, taken.len());
        let oversubscribed = !warnings.is_empty();
        warnings.extend(self.compromises(&taken, near));

        let mut placement = Placement {
            cpus,
            spare,
            warnings,
            registry: self.registry().cloned(),
            leases,
            oversubscribed,
            crowded: AtomicBool::new(oversubscribed),
        };
        let contested = placement.contested();
        if !contested.is_empty() {
            *placement.crowded.get_mut() = true;
            placement.warnings.push(format!(
                "other Weftline threads on this host also poll on CPU {}, so latency will suffer; \
                 run fewer threads, or give each process CPUs of its own",
                format_cpu_list(&contested)
            ));
        }
        for warning in &placement.warnings {
            tracing::warn!("{warning}");
        }
        Ok(placement)
    }

    fn take_named(&self, count: usize, named: &[usize]) -> Result<(Vec<usize>, Vec<Lease>), Error> {
        if named.is_empty() && count > 0 {
            return Err(Error::NoCpus);
        }
        if let Some(&cpu) = named.iter().find(|&&cpu| self.cpu(cpu).is_none()) {
            let online = self.cpus().iter().map(|cpu| cpu.id).collect();
            return Err(Error::UnknownCpu { cpu, online });
        }
        let cpus: Vec<usize> = named.iter().copied().cycle().take(count).collect();
        let Some(registry) = self.registry() else { return Ok((cpus, Vec::new())) };

        if named.iter().any(|cpu| !self.allowed().contains(cpu)) {
            let permitted = affinity::permitted_cpus()?;
            if let Some(&cpu) = named.iter().find(|cpu| !permitted.contains(cpu)) {
                return Err(Error::ForbiddenCpu { cpu, permitted });
            }
        }
        let distinct: BTreeSet<usize> = cpus.iter().copied().collect();
        Ok((cpus, distinct.into_iter().filter_map(|cpu| registry.take(cpu)).collect()))
    }

    fn take_best(&self, count: usize, near: &[usize]) -> (Vec<usize>, Vec<Lease>) {
        let orders: Vec<_> = (0..near.len().max(1))
            .map(|turn| self.allowed_by_distance(near.get(turn).copied()))
            .collect();
        let mut load = Load::default();
        if let Some(registry) = self.registry() {
            self.cpus().iter().for_each(|cpu| load.add(cpu, registry.holders(cpu.id)));
        }
        let (mut cpus, mut leases) = (Vec::with_capacity(count), Vec::new());
        while cpus.len() < count {
            let best = orders[cpus.len() % orders.len()].iter().min_by_key(|cpu| load.on(cpu));
            let best = best.expect("a topology has an allowed CPU");
            let registry = self.registry().filter(|_| !cpus.contains(&best.id));
            let lease = registry
                .map_or(Ok(None), |registry| registry.take_behind(best.id, load.on(best).0));
            load.add(best, 1);
            // Another process may have got there after the count. Slots are few, so this ends.
            let Ok(lease) = lease else { continue };
            leases.extend(lease);
            cpus.push(best.id);
        }
        (cpus, leases)
    }

    /// The allowed CPUs, node by node, starting with `near`.
    fn allowed_by_distance(&self, near: Option<usize>) -> Vec<Cpu> {
        let distances = near.map(|near| self.distances(near)).unwrap_or_default();
        let mut cpus: Vec<Cpu> = self.allowed().iter().filter_map(|&id| self.cpu(id)).collect();
        cpus.sort_by_cached_key(|cpu| {
            let distance = distances.iter().find(|(node, _)| *node == cpu.node);
            (Some(cpu.node) != near, distance.map(|&(_, distance)| distance), cpu.node)
        });
        cpus
    }

    /// Why `threads` threads on `cpus` CPUs cannot all run at once.
    fn shortages(&self, threads: usize, cpus: usize) -> Vec<String> {
        let mut warnings = Vec::new();
        if cpus < threads {
            warnings.push(format!(
                "polling threads outnumber their CPUs, {threads} to {cpus}, so they share and \
                 latency will suffer; run fewer threads, or give them more CPUs"
            ));
        }
        if let Some(quota) = self.cpu_quota().filter(|&quota| quota < threads as f64) {
            warnings.push(format!(
                "the cgroup's CPU quota is {quota:.2} but polling needs {threads}, so threads \
                 will be paused; raise the quota, or run fewer threads"
            ));
        }
        warnings
    }

    /// What makes `taken` slower than it could be, though each thread can run.
    fn compromises(&self, taken: &BTreeSet<usize>, near: &[usize]) -> Vec<String> {
        let cpus: Vec<Cpu> = taken.iter().filter_map(|&id| self.cpu(id)).collect();
        let list = |is_listed: &dyn Fn(&Cpu) -> bool| {
            let ids: Vec<usize> = cpus.iter().filter(|cpu| is_listed(cpu)).map(|c| c.id).collect();
            (!ids.is_empty()).then(|| format_cpu_list(&ids))
        };
        let has_sibling = |a: &Cpu| cpus.iter().any(|b| a.core == b.core && a.id != b.id);
        let siblings = list(&has_sibling).map(|cpus| {
            format!(
                "CPUs {cpus} share physical cores, so their threads slow each other; for the \
                 lowest latency run one thread a core"
            )
        });
        let far = list(&|cpu| !near.is_empty() && !near.contains(&cpu.node)).map(|cpus| {
            let near = format_cpu_list(&Vec::from_iter(BTreeSet::from_iter(near.iter().copied())));
            format!(
                "CPU {cpus} is not on NUMA node {near}, so its traffic crosses nodes; for the \
                 lowest latency use CPUs and a NIC on one node"
            )
        });
        siblings.into_iter().chain(far).collect()
    }
}

impl Placement {
    /// The CPU of each thread.
    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    /// Whether an idle poller should yield: a CPU has several threads, of this placement or of
    /// another, or the CPU quota is below the number of threads. Sibling threads do not count.
    ///
    /// This is one load from memory. It tells of the time of placing, or of the last
    /// [`refresh`](Self::refresh).
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Ordering::Relaxed)
    }

    /// Looks for placements that have come to these CPUs or left them, and returns the new
    /// [`is_crowded`](Self::is_crowded). It makes about ten system calls a CPU.
    pub fn refresh(&self) -> bool {
        let crowded = self.oversubscribed || !self.contested().is_empty();
        if crowded != self.is_crowded() {
            self.crowded.store(crowded, Ordering::Relaxed);
        }
        crowded
    }

    /// What was poor about this placement when it was made, a sentence each. These are logged too.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The allowed CPUs that this placement did not take, or all of them if it left none.
    /// Threads that do not poll belong here.
    pub fn spare(&self) -> &[usize] {
        &self.spare
    }

    /// Those of its CPUs that another placement holds.
    fn contested(&self) -> Vec<usize> {
        let Some(registry) = &self.registry else { return Vec::new() };
        let own = |cpu| usize::from(self.leases.iter().any(|lease| lease.cpu == cpu));
        let distinct: BTreeSet<usize> = self.cpus.iter().copied().collect();
        distinct.into_iter().filter(|&cpu| registry.holders(cpu) > own(cpu)).collect()
    }
}

/// How many threads are known to poll on each CPU and each core.
#[derive(Default)]
struct Load {
    cpus: BTreeMap<usize, usize>,
    cores: BTreeMap<usize, usize>,
}

impl Load {
    fn add(&mut self, cpu: &Cpu, threads: usize) {
        *self.cpus.entry(cpu.id).or_default() += threads;
        *self.cores.entry(cpu.core).or_default() += threads;
    }

    /// The threads on `cpu` and those on its core. The lower pair is the better place.
    fn on(&self, cpu: &Cpu) -> (usize, usize) {
        (*self.cpus.get(&cpu.id).unwrap_or(&0), *self.cores.get(&cpu.core).unwrap_or(&0))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    /// A machine of `cpus` cores, with leases that only the calling test sees.
    fn machine(cpus: usize, test: &str) -> Topology {
        let empty = tempfile::tempdir().unwrap();
        let topology = Topology::from_sysfs(empty.path(), &Vec::from_iter(0..cpus)).unwrap();
        topology.with_registry(Registry::private(test))
    }

    #[test]
    fn leased_cpu_is_avoided_until_its_placement_is_dropped() {
        let machine = machine(3, "avoid");
        let first = machine.place(2, None, None).unwrap();
        let second = machine.place(1, None, None).unwrap();
        assert_eq!((first.cpus(), second.cpus()), (&[0, 1][..], &[2][..]));
        assert!(!first.refresh() && !second.is_crowded());
        drop(first);
        assert_eq!(machine.place(2, None, None).unwrap().cpus(), [0, 1]);
    }

    #[test]
    fn placements_that_must_share_spread_evenly() {
        let machine = machine(2, "spread");
        let placements: Vec<_> = (0..6).map(|_| machine.place(1, None, None).unwrap()).collect();
        assert_eq!(Vec::from_iter(placements.iter().map(|p| p.cpus()[0])), [0, 1, 0, 1, 0, 1]);
    }

    #[test]
    fn both_holders_of_a_named_cpu_learn_that_it_is_shared() {
        let machine = machine(2, "named");
        let first = machine.place(1, None, Some(&[1])).unwrap();
        assert!(!first.is_crowded());
        let second = machine.place(1, None, Some(&[1])).unwrap();
        assert_eq!(second.cpus(), [1]);
        assert!(second.is_crowded() && second.warnings()[0].contains("also poll on CPU 1"));
        assert!(first.refresh() && first.is_crowded());
        drop(first);
        assert!(!second.refresh() && !second.is_crowded());
    }

    #[test]
    fn placement_succeeds_when_every_slot_is_held() {
        let machine = machine(1, "full");
        let placements: Vec<_> = (0..20).map(|_| machine.place(1, None, None).unwrap()).collect();
        assert!(placements[1..].iter().all(Placement::is_crowded));
    }

    #[test]
    fn simultaneous_placements_take_different_cpus() {
        let machine = machine(8, "race");
        for _ in 0..20 {
            let start = Barrier::new(8);
            let place = || {
                start.wait();
                machine.place(1, None, None).unwrap()
            };
            let placements = thread::scope(|scope| {
                [(); 8].map(|()| scope.spawn(place)).map(|thread| thread.join().unwrap())
            });
            assert_eq!(BTreeSet::from_iter(placements.iter().map(|p| p.cpus()[0])).len(), 8);
        }
    }

    #[test]
    fn named_cpu_that_the_kernel_will_not_grant_is_refused() {
        let empty = tempfile::tempdir().unwrap();
        let online = empty.path().join("devices/system/cpu/online");
        std::fs::create_dir_all(online.parent().unwrap()).unwrap();
        std::fs::write(online, "0,8191\n").unwrap();
        let machine = Topology::from_sysfs(empty.path(), &[0]).unwrap();
        let machine = machine.with_registry(Registry::private("cpuset"));
        let error = machine.place(1, None, Some(&[8191])).unwrap_err();
        assert!(matches!(error, Error::ForbiddenCpu { cpu: 8191, .. }), "{error}");
    }
}
