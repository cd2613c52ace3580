//! One context, the hub, with thousands of peers that have each talked to it and then gone idle.

use std::time::Duration;

use weftline::sim::{Host, Nic, Simulation};
use weftline::{Address, Builder, Context, Endpoint, Filter, Io, LinkKind, Tag, Transport};

const GREETING: Tag = Tag(1);
/// The greetings that the hub can take at once.
const RECEIVES: usize = 64;

/// Every endpoint has some descriptors, a simulated one too.
pub fn allow_descriptors(count: usize) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls touch only `limit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        limit.rlim_cur = limit.rlim_max;
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
    assert!(limit.rlim_max >= count as u64 + 100, "raise ulimit -Hn above {count}");
}

pub fn open(endpoint: weftline::Result<Endpoint>) -> Context {
    endpoint.unwrap().token(0).unwrap().open().unwrap()
}

/// A peer's part: it sends its number, and expects it back.
pub fn greet(context: &mut Context, hub: &Address, number: usize) {
    let hub = context.endpoint().insert(hub).unwrap();
    context
        .recv(Filter::tagged(GREETING).source(hub), vec![0; 8])
        .user(number as u64)
        .post()
        .unwrap();
    context.send(hub, number.to_le_bytes().to_vec()).tag(GREETING).post().unwrap();
}

/// Polls a peer, and returns how many of its two operations have just ended.
pub fn check_greeting(context: &mut Context) -> usize {
    context.poll();
    let ended = std::iter::from_fn(|| context.take()).map(|done| done.ok().unwrap());
    let is_right = |done: &weftline::Completion| {
        assert!(done.source.is_none() || done.data() == done.user.to_le_bytes());
    };
    ended.inspect(is_right).count()
}

/// The hub's part: it returns each greeting.
pub struct Hub {
    pub context: Context,
    pub answered: usize,
}

impl Hub {
    pub fn new(mut context: Context) -> Self {
        (0..RECEIVES).for_each(|_| _ = context.recv(GREETING, vec![0; 8]).post().unwrap());
        Self { context, answered: 0 }
    }

    pub fn serve(&mut self) {
        self.context.poll();
        while let Some(done) = self.context.take() {
            let done = done.ok().unwrap();
            self.context.inject(done.source.unwrap(), done.data()).tag(GREETING).post().unwrap();
            self.answered += 1;
            self.context.recv(GREETING, done.buffer.unwrap()).post().unwrap();
        }
    }
}

pub fn on_tcp(timeout: Duration) -> Builder {
    Endpoint::builder().listen(([127, 0, 0, 1], 0)).transports([Transport::Tcp]).timeout(timeout)
}

/// Opens `count` endpoints that greet the hub over TCP, all at once. They need a process of their own.
pub fn tcp_peers(hub: &Address, count: usize, timeout: Duration) -> Vec<Context> {
    allow_descriptors(10 * count);
    let small = || on_tcp(timeout).io(Io::Epoll).tx_depth(4).rx_depth(4);
    let mut peers: Vec<_> = (0..count).map(|_| open(small().open())).collect();
    peers.iter_mut().enumerate().for_each(|(number, peer)| greet(peer, hub, number));
    let mut ended = 0;
    while ended < 2 * count {
        ended += peers.iter_mut().map(check_greeting).sum::<usize>();
        std::thread::sleep(Duration::from_millis(10));
    }
    peers.iter_mut().for_each(Context::submit);
    peers
}

pub fn on_ud(timeout: Duration) -> Builder {
    Endpoint::builder().transports([Transport::Verbs]).link_kind(LinkKind::Ud).timeout(timeout)
}

/// A hub and its peers, each on a simulated host of its own.
pub struct Simulated {
    pub hub: Hub,
    pub peers: Vec<Context>,
    /// The hub's is first.
    pub hosts: Vec<Host>,
    pub sim: Simulation,
}

impl Simulated {
    /// All `count` peers dial the hub at the same moment, as it dials them.
    pub fn over_ud(count: usize, timeout: Duration) -> Self {
        allow_descriptors(count);
        let sim = Simulation::new(1);
        let mut hosts = vec![sim.rdma_host()];
        hosts.extend(
            (0..count).map(|_| sim.rdma_host_with(Nic { max_srq_wr: 8, ..Nic::default() })),
        );
        let mut hub = Hub::new(open(hosts[0].open(on_ud(timeout))));
        let small = || on_ud(timeout).tx_depth(4).rx_depth(4);
        let mut peers: Vec<_> = hosts[1..].iter().map(|host| open(host.open(small()))).collect();
        let address = hub.context.endpoint().address();
        peers.iter_mut().enumerate().for_each(|(number, peer)| greet(peer, &address, number));

        // The dearest peer is one that the hub has inserted, and has named without a context.
        for peer in &peers {
            let peer = hub.context.endpoint().insert(&peer.endpoint().address()).unwrap();
            hub.context.start_connect(peer).unwrap();
        }

        let mut ended = 0;
        while ended < 2 * count || hub.answered < count {
            for peer in &mut peers {
                ended += check_greeting(peer);
                hub.serve();
            }
            assert!(sim.now() < Duration::from_secs(60), "{ended} operations have ended");
        }
        for peer in &mut peers {
            peer.submit();
            hub.serve();
        }
        assert_eq!(sim.violations(), [""; 0]);
        Self { hub, peers, hosts, sim }
    }
}
