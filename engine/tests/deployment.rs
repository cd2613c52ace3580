//! The engine as it is deployed: variables, port mappings, names that move, and several NICs.

#[macro_use]
mod harness;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use harness::*;

suite! {
    sandboxed: [
        one_mapped_port_is_enough_for_a_client_that_cannot_be_dialled,
        a_name_is_resolved_again_when_its_server_comes_back_elsewhere,
    ],
}

/// Short and long messages, a write and a read, from context `from` to context `to`.
#[track_caller]
fn assert_works(all: &mut Vec<Context>, from: usize, to: usize, peer: Peer) -> LinkInfo {
    let target = peer.context(all[to].index());
    let window = all[to].window(&Memory::new(vec![0; LONG]), Rights::READ | Rights::WRITE).unwrap();
    let remote = all[from].attach(peer, &window.key()).unwrap();
    for len in [8, LONG] {
        let bytes = pattern(from + len, len);
        let recv = all[to].recv(Filter::untagged(), vec![0; len]).post().unwrap();
        let send = all.insist(bytes.clone(), |all, buffer| all[from].send(target, buffer).post());
        assert_bytes(all.finish(to, recv).data(), &bytes);
        all.finish(from, send);
        let write = all.insist(bytes.clone(), |all, it| all[from].write(remote, 0, it).post());
        all.finish(from, write);
        let read = all.insist(vec![0; len], |all, it| all[from].read(remote, 0, it).fence().post());
        assert_bytes(all.finish(from, read).data(), &bytes);
    }
    all.link_up(from, target).unwrap()
}

/// Passes each connection on to `server`, as a port mapping does, until the process ends.
fn forward(listener: TcpListener, server: SocketAddr) {
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(server).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
}

/// Each endpoint listens on its own host's loopback, so the mapping is the only way across.
fn one_mapped_port_is_enough_for_a_client_that_cannot_be_dialled(fabric: Fabric) {
    sandboxed(fabric, || {
        let (hosts, outside) = (Hosts::new(), SocketAddr::from((Hosts::IPS[B], 30700)));
        hosts.enter(B);
        let server = fabric.builder(B).listen((Ipv4Addr::LOCALHOST, 7000)).advertise(outside);
        let server = server.contexts(2).open().unwrap();
        forward(TcpListener::bind(outside).unwrap(), server.local_addr());
        hosts.enter(A);
        let client = fabric.builder(A).open().unwrap();
        let (mut all, to_server) =
            (open_all(&[&client, &server]), client.insert(&server.address()));
        let link = assert_works(&mut all, 0, 1, to_server.unwrap());
        assert_eq!(link.transport, fabric.transport());
        // The server starts a link of its own, and the first bulk transfer on it.
        let to_client = server.insert(&client.address()).unwrap();
        assert_eq!(assert_works(&mut all, 2, 0, to_client).transport, fabric.transport());
    });
}

fn a_name_is_resolved_again_when_its_server_comes_back_elsewhere(fabric: Fabric) {
    sandboxed(fabric, || {
        let hosts = Hosts::new();
        hosts.run(B, "ip address add 192.0.2.3/24 dev wire noprefixroute");
        cover("/etc");
        std::fs::write("/etc/nsswitch.conf", "hosts: files\n").unwrap();
        let mut all = vec![hosts.open(A, fabric.builder(A).job_key("a test"))];
        for ip in [Hosts::IPS[B], Ipv4Addr::new(192, 0, 2, 3)] {
            std::fs::write("/etc/hosts", format!("{ip} store.test\n")).unwrap();
            hosts.enter(B);
            all.push(open_one(fabric.builder(B).job_key("a test").listen((ip, 7000))));
            let server = all[0].endpoint().insert_host("store.test:7000").unwrap();
            assert_works(&mut all, 0, 1, server);
            let lost = all[0].recv(Filter::untagged().source(server), vec![]).post();
            all.truncate(1);
            assert_lost(&all.failure(0, lost));
        }
    });
}

mod variables {
    use super::*;

    /// Runs `body` with these variables and no others of ours. Call it inside `alone`.
    fn with<T>(variables: &[(&str, &str)], body: impl FnOnce() -> T) -> T {
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"WEFTLINE_")) {
            // SAFETY: the test has this process to itself, and no endpoint is open.
            unsafe { std::env::remove_var(name) };
        }
        for (name, value) in variables {
            // SAFETY: as above.
            unsafe { std::env::set_var(format!("WEFTLINE_{name}"), value) };
        }
        body()
    }

    fn local() -> Builder {
        Endpoint::builder().listen((Ipv4Addr::LOCALHOST, 0))
    }

    fn link(builder: Builder) -> LinkInfo {
        let mut pair = Pair::open(builder.clone(), builder);
        pair.link_up(A, pair.to_b).unwrap()
    }

    #[test]
    fn they_override_the_builder_unless_it_ignores_them() {
        enter(module_path!(), "they_override_the_builder_unless_it_ignores_them");
        alone(|| {
            let (log, shm) = (Log::capture(), local().transports([Transport::Shm]));
            with(&[("TRANSPORT", "TCP"), ("DEVICE", "")], || {
                assert_eq!(link(shm.clone()).transport, Transport::Tcp);
                assert_eq!(link(local().device("absent")).transport, Transport::Tcp);
                assert_eq!(link(shm.clone().ignore_environment()).transport, Transport::Shm);
                assert_eq!(shm.clone().open_datagrams().unwrap().info().transport, Transport::Tcp);
                let required = local().require(Capability::NativeRma).open().unwrap_err();
                assert_names(&required, &["NativeRma", "WEFTLINE_TRANSPORT=\"TCP\""]);
            });
            assert!(log.mentions("WEFTLINE_TRANSPORT=\"TCP\" overrides"));
            Fabric::on_nics([Default::default(); 2], |_, network| {
                let strict = local().verbs_library(network.library()).device("strict0");
                let chosen =
                    [("TRANSPORT", "verbs, tcp"), ("DEVICE", "strict1:1"), ("GID_INDEX", "6")];
                let link = with(&chosen, || link(strict.clone()));
                assert_eq!((link.device.as_deref(), link.gid_index), (Some("strict1"), Some(6)));
                let error = with(&[("GID_INDEX", "2")], || strict.clone().open().unwrap_err());
                assert_names(&error, &["WEFTLINE_GID_INDEX", "choose from 0"]);
                let error = with(&[("DEVICE", "mlx9")], || strict.open().unwrap_err());
                assert_names(&error, &["WEFTLINE_DEVICE", "choose from strict0, strict1"]);
            });
            let (cpu, port) = (weftline_topology::current_cpu().unwrap(), Port::reserve());
            let (cores, listen) = (cpu.to_string(), port.address().port().to_string());
            with(&[("CORES", &cores), ("LISTEN", &listen), ("ADVERTISE", "127.0.0.2")], || {
                let endpoint = local().contexts(2).open().unwrap();
                assert_eq!(endpoint.cores().unwrap(), [cpu, cpu]);
                assert_eq!(endpoint.local_addr(), port.address());
                assert_names(&format!("{:?}", endpoint.address()), &["[127.0.0.2]", &listen]);
            });
        });
    }

    #[test]
    fn a_bad_or_unknown_one_is_named() {
        enter(module_path!(), "a_bad_or_unknown_one_is_named");
        alone(|| {
            for (name, value, remedy) in [
                ("TRANSPORT", "tcp,\x1b[2J", "shm, verbs or tcp"),
                ("DEVICE", "mlx5_0:0", "device:port"),
                ("DEVICE", "mlx5_0,", "device:port"),
                ("GID_INDEX", "256", "0 to 255"),
                ("CORES", "3-1", "such as 0-3,8"),
                ("LISTEN", "70000", "give a port"),
                ("ADVERTISE", "store:7000", "give an IP address"),
                ("ADVERTISE", "0.0.0.0", "cannot advertise"),
            ] {
                let error = with(&[(name, value)], || local().open().unwrap_err());
                assert_names(&error, &[&format!("WEFTLINE_{name}"), remedy]);
                assert!(!error.to_string().contains(char::is_control));
                sim::Simulation::new(1).host().open(Endpoint::builder()).unwrap();
            }
            let kubernetes = ["PORT", "KV_PORT", "PORT_7000_TCP", "KV_SERVICE_HOST"];
            let mut variables = kubernetes.map(|name| (name, "tcp://127.0.0.1:7000")).to_vec();
            variables.push(("TRANSPORTS", "tcp"));
            let warnings = with(&variables, || warnings_during(|| drop(local().open().unwrap())));
            assert_eq!(warnings.len(), 1, "{warnings:?}");
            assert_names(&warnings[0], &["\"WEFTLINE_TRANSPORTS\"", "WEFTLINE_TRANSPORT,"]);
        });
    }
}

/// Commands that make a tree under `/sys/class`, once it is covered, say that `entry` is on `node`.
fn put_on_node(entry: &str, node: usize) -> String {
    let device = format!("/sys/class/{entry}/device");
    format!("mkdir -p {device}; echo {node} >{device}/numa_node\n")
}

mod several_nics {
    use weftline_verbs::strict::{Network, Nic};

    use super::*;

    /// Contexts 0 and 1 are A's and 2 and 3 are B's, each on the strict NIC of its number.
    fn on_four(
        adjust: impl Fn(Builder) -> Builder,
        test: impl FnOnce(&mut Vec<Context>, Peer, Network),
    ) {
        let network = Network::start(1, &[Nic::default(); 4]);
        let [a, b] = ["strict0,strict1", "strict2,strict3:1"].map(|devices| {
            adjust(Fabric::Strict(network).mixed(A).device(devices).contexts(2)).open().unwrap()
        });
        test(&mut open_all(&[&a, &b]), a.insert(&b.address()).unwrap(), network);
        network.stop();
        assert_eq!(network.take_violations(), [""; 0]);
    }

    #[test]
    fn contexts_spread_over_equal_devices_and_every_pair_works() {
        for kind in [LinkKind::Rc, LinkKind::Ud] {
            on_four(
                |builder| builder.link_kind(kind),
                |all, b, _| {
                    let a = all[2].endpoint().insert(&all[0].endpoint().address()).unwrap();
                    let myself = all[0].endpoint().insert(&all[0].endpoint().address()).unwrap();
                    for (from, to, peer) in
                        [(0, 2, b), (0, 3, b), (2, 1, a), (3, 1, a), (1, 0, myself)]
                    {
                        let link = assert_works(all, from, to, peer);
                        assert_eq!(link.device, Some(Network::device_name(from)));
                        assert_eq!(link.kind, Some(kind));
                    }
                },
            );
        }
    }

    #[test]
    fn a_link_waits_to_hear_which_device_a_late_context_takes() {
        Fabric::on_nics([Nic::default(); 2], |fabric, _| {
            let server = fabric.builder(B).device("strict0,strict1").contexts(2).open().unwrap();
            let mut all =
                vec![open_one(fabric.builder(A)), server.token(0).unwrap().open().unwrap()];
            let peer = all[0].endpoint().insert(&server.address()).unwrap();
            all[0].start_connect(peer.context(1)).unwrap();
            assert_works(&mut all, 0, 1, peer);
            all.push(server.token(1).unwrap().open().unwrap());
            assert_works(&mut all, 0, 2, peer);
            let background = server.background().unwrap();
            let window = background.window(&Memory::new(vec![7; 8]), Rights::READ).unwrap();
            let remote = all[0].attach(peer, &window.key()).unwrap();
            let read = all.insist(vec![0; 8], |all, it| all[0].read(remote, 0, it).post());
            assert_eq!(all.finish(0, read).data(), [7; 8]);
        });
    }

    #[test]
    fn a_pool_and_a_memory_serve_contexts_on_other_devices_but_nic_atomics_do_not() {
        on_four(
            |builder| builder,
            |all, b, _| {
                let (pool, memory) = (all[0].pool(2, LONG).unwrap(), Memory::new(vec![0; LONG]));
                let local = Memory::new(vec![0; LONG]);
                for (from, to) in [(0, 2), (1, 3)] {
                    let window = all[to].window(&memory, Rights::READ | Rights::WRITE).unwrap();
                    let remote = all[from].attach(b, &window.key()).unwrap();
                    let mut buffer = pool.take().unwrap();
                    buffer.copy_from_slice(&pattern(from, LONG));
                    let write = all.insist(buffer, |all, it| all[from].write(remote, 0, it).post());
                    all.finish(from, write);
                    let read = all[from].read(remote, 0, local.clone()).fence().post().unwrap();
                    all.finish(from, read);
                    assert_bytes(&contents(&local), &pattern(from, LONG));
                }
                let options = || WindowOptions::new(Rights::ALL).atomics(AtomicDomain::Nic);
                let _window = all[2].window(&memory, options()).unwrap();
                assert_names(
                    &all[3].window(&memory, options()).unwrap_err(),
                    &["strict2", "strict3"],
                );
            },
        );
    }

    #[test]
    fn a_port_that_is_down_affects_only_its_own_contexts() {
        on_four(
            |builder| builder,
            |all, b, network| {
                assert_works(all, 1, 3, b);
                network.set_active(0, false);
                let event = all.until_some("it hears of its port", |all| all[0].take_event());
                assert_names(&event, &["strict0 is down"]);
                let link = assert_works(all, 0, 2, b);
                assert_names(&link.passed_over[0].1, &["strict0 port 1 is down"]);
                for to in [2, 3] {
                    assert_eq!(assert_works(all, 1, to, b).transport, Transport::Verbs);
                }
                let mut events = std::iter::from_fn(|| all[1].take_event());
                assert!(!events.any(|event| matches!(event, Event::PortDown { .. })));
            },
        );
    }

    #[test]
    fn two_devices_that_do_not_reach_each_other_give_tcp_or_an_error() {
        for allowed in [&[Transport::Verbs, Transport::Tcp][..], &[Transport::Verbs]] {
            on_four(
                |builder| builder.transports(allowed.iter().copied()),
                |all, b, network| {
                    network.set_cut(0, 3, true);
                    all[0].start_connect(b.context(1)).unwrap();
                    assert_eq!(assert_works(all, 1, 3, b).transport, Transport::Verbs);
                    let reason = match allowed.len() {
                        1 => all.link_up(0, b.context(1)).unwrap_err().to_string(),
                        _ => assert_works(all, 0, 3, b).passed_over.remove(0).1,
                    };
                    assert_names(&reason, &["RDMA probe"]);
                    assert_eq!(assert_works(all, 0, 2, b).transport, Transport::Verbs);
                },
            );
        }
    }

    #[test]
    fn contexts_take_turns_at_the_nearest_devices_that_are_up() {
        enter(module_path!(), "contexts_take_turns_at_the_nearest_devices_that_are_up");
        sandboxed(Fabric::Tcp, || {
            weftline_topology::pin_current_thread(weftline_topology::current_cpu().unwrap())
                .unwrap();
            let here = weftline_topology::current_node().unwrap_or(0);
            cover("/sys/class");
            for (device, node) in [here + 1, here, here, here].into_iter().enumerate() {
                shell(&put_on_node(&format!("infiniband/strict{device}"), node));
            }
            let network = Network::start(1, &[Nic::default(); 4]);
            let builder = Fabric::Tcp.mixed(A).verbs_library(network.library());
            let endpoint = builder.contexts(3).open().unwrap();
            network.set_active(2, false);
            let (mut all, myself) = (open_all(&[&endpoint]), endpoint.insert(&endpoint.address()));
            let myself = myself.unwrap();
            let devices = [0, 1, 2].map(|at| all.link_up(at, myself.context(0)).unwrap().device);
            assert_eq!(devices.map(Option::unwrap), ["strict1", "strict3", "strict1"]);
        });
    }
}

mod guest {
    use super::*;

    fn verbs() -> Builder {
        let builder = Endpoint::builder().ignore_environment().transports([Transport::Verbs]);
        builder.listen((Ipv4Addr::LOCALHOST, 0)).timeout(PATIENCE * 2)
    }

    /// The kernel keeps an answer for 10 ms.
    fn packets_sent() -> [usize; 2] {
        std::thread::sleep(MOMENT);
        [0, 1].map(|device| {
            let path = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/sent_pkts");
            std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
        })
    }

    /// Soft-RoCE has no node, so the test gives its interfaces some: rxe0 gets 1, and rxe1 gets 0.
    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn each_context_sends_through_the_device_on_its_node() {
        let nodes = put_on_node("net/veth0", 1) + &put_on_node("net/veth1", 0);
        let script = format!("mount -t tmpfs none /sys/class/net\n{nodes}");
        let _nodes = Change::make(&script, "umount /sys/class/net");
        let open =
            |endpoint: &Endpoint, index| endpoint.token(index).unwrap().open_pinned().unwrap();
        let test = move || {
            let [a, b] = [A, B].map(|_| verbs().contexts(2).open().unwrap());
            let mut all = vec![open(&a, 0), open(&a, 1), open(&b, 0), open(&b, 1)];
            assert_ne!(all[0].node(), all[1].node(), "cores are taken near each device");
            let peer = a.insert(&b.address()).unwrap();
            for (from, to) in [(0, 2), (0, 3), (1, 2), (1, 3)] {
                let devices = [from, to].map(|at| 1 - all[at].node().unwrap());
                let (before, link) = (packets_sent(), assert_works(&mut all, from, to, peer));
                assert_eq!(link.device, Some(format!("rxe{}", devices[0])));
                for (device, after) in packets_sent().into_iter().enumerate() {
                    let sent = after - before[device];
                    assert_eq!(sent >= LONG / 4096, devices.contains(&device), "{sent} packets");
                }
            }
        };
        std::thread::spawn(test).join().unwrap();
    }

    #[test]
    #[ignore = "needs the guest: scripts/test runs it there"]
    fn rdma_takes_another_interface_and_subnet_than_set_up() {
        let _interfaces = Change::make(
            "ip link add setup0 type veth peer name setup1
             for i in 0 1; do ip address add 192.0.2.$((i + 1))/24 dev setup$i; ip link set setup$i up; done",
            "ip link delete setup0",
        );
        let [a, b] = [A, B].map(|side| {
            verbs().listen((Hosts::IPS[side], 0)).device(format!("rxe{side}")).open().unwrap()
        });
        let (mut all, before) = (open_all(&[&a, &b]), packets_sent());
        let link = assert_works(&mut all, 0, 1, a.insert(&b.address()).unwrap());
        assert_eq!(link.device.as_deref(), Some("rxe0"));
        assert!(packets_sent()[0] >= before[0] + 2 * LONG / 4096);
    }
}
