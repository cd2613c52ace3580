//! Three simulated endpoints: a victim with work in progress, a rogue in whose name bytes are forged,
//! and a friend who must not notice.

use std::collections::HashSet;
use std::fmt::Debug;
use std::time::Duration;

use weftline::sim::{Host, Simulation};
use weftline::{
    AtomicOp, Context, Endpoint, Event, Filter, Level, Peer, RemoteWindow, Request, Rights, Tag,
    Window, WindowKey, WindowOptions,
};

use crate::input::Input;
use crate::{assert_plain, heap};

/// The length of each window.
pub(crate) const WINDOW_LEN: usize = 16 << 10;
/// The length of a message or an access that moves as bulk data.
pub(crate) const LONG: usize = 9000;
const TIMEOUT: Duration = Duration::from_secs(2);
const SEALED: u8 = 0x5e;
const GREETING: &[u8] = b"from a friend";

/// What the victim can post.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    Send,
    Recv,
    Read,
    Write,
    Atomic,
    Flush,
    /// Resizes a window's counters, closes it, or disconnects.
    End,
}

/// One endpoint, by its only context.
pub(crate) struct Party {
    pub(crate) context: Context,
    pub(crate) host: Host,
}

pub(crate) struct Scene {
    pub(crate) sim: Simulation,
    pub(crate) victim: Party,
    pub(crate) rogue: Party,
    friend: Party,
    /// What the victim calls the rogue and the friend, and what each of those calls the victim.
    rogue_peer: Peer,
    friend_peer: Peer,
    victim_peers: [Peer; 2],
    /// The victim's windows: one that is only to be read, one with counters, and one with events.
    windows: [Window; 3],
    rogue_window: Window,
    /// The victim's latest handle for that.
    attached: RemoteWindow,
    /// The victim's operations that have not ended.
    pending: HashSet<Request>,
    /// The wire's names for the victim's operations and handles, the latest last.
    pub(crate) names: Vec<u64>,
    /// Whether the rogue's process is stopped, so that only forged bytes come from it.
    frozen: bool,
    /// Whether the victim has given up a link or a peer.
    pub(crate) lost: bool,
}

/// Runs `attack` on a new scene, and checks that it did no lasting harm.
pub(crate) fn play(
    rdma: bool,
    admit_anyone: bool,
    attack: impl FnOnce(&mut Scene) -> bool,
) -> bool {
    let sim = Simulation::new(1);
    let mut scene = Scene::new(&sim, rdma, admit_anyone);
    let from_friend = Filter::untagged().source(scene.friend_peer);
    let greeting = scene.victim.context.recv(from_friend, vec![0; 64]).post().unwrap();
    scene.pending.insert(greeting);
    let accepted = heap::within(8 << 20, || attack(&mut scene));
    scene.end(greeting);
    // The rogue can lie about its own keys and queue pairs, which only its NIC can find out.
    let lies = ["a remote access names", "the ends disagree", "more than the other end serves"];
    let mut violations = sim.violations();
    violations.retain(|violation| !lies.iter().any(|lie| violation.contains(lie)));
    assert_eq!(violations, [""; 0]);
    assert_eq!(sim.live_objects(), []);
    accepted
}

/// The wire names an operation by its handle's serial number and index, which only `Debug` shows.
fn name_of(handle: impl Debug) -> u64 {
    let text = format!("{handle:?}");
    let mut numbers = text.split([' ', ',']).filter_map(|word| word.parse::<u64>().ok());
    numbers.next().expect("it has an index") | numbers.next().expect("it has a serial") << 32
}

fn secret_of(key: WindowKey) -> u64 {
    u64::from_le_bytes(*key.to_bytes().last_chunk().unwrap())
}

impl Scene {
    fn new(sim: &Simulation, rdma: bool, admit_anyone: bool) -> Self {
        let open = |rdma, admit_anyone| {
            let host = if rdma { sim.rdma_host() } else { sim.host() };
            let builder = Endpoint::builder().timeout(TIMEOUT).tx_depth(64).rx_depth(64);
            let builder = if admit_anyone { builder.admit_anyone() } else { builder };
            let context = host.open(builder).unwrap().token(0).unwrap().open().unwrap();
            Party { context, host }
        };
        let (mut victim, mut rogue) = (open(rdma, admit_anyone), open(rdma, false));
        let friend = open(false, false);
        let insert = |at: &Party, other: &Party| {
            at.context.endpoint().insert(&other.context.endpoint().address()).unwrap()
        };
        let (rogue_peer, friend_peer) = (insert(&victim, &rogue), insert(&victim, &friend));
        let victim_peers = [insert(&rogue, &victim), insert(&friend, &victim)];

        let all = WindowOptions::new(Rights::ALL).counters(2);
        let windows = [Rights::READ.into(), all.count_accesses(), all.events()]
            .map(|options| victim.context.allocate_window(WINDOW_LEN, options).unwrap());
        windows[0].memory().write(0, &[SEALED; WINDOW_LEN]).unwrap();
        let rogue_window = rogue.context.allocate_window(WINDOW_LEN, all).unwrap();
        let attached = victim.context.attach(rogue_peer, &rogue_window.key()).unwrap();
        let mut scene = Self {
            sim: sim.clone(),
            victim,
            rogue,
            friend,
            rogue_peer,
            friend_peer,
            victim_peers,
            windows,
            rogue_window,
            attached,
            pending: HashSet::new(),
            names: vec![0],
            frozen: false,
            lost: false,
        };
        scene.link_up();
        scene
    }

    /// The victim dials first, so that it has one control connection with the rogue.
    fn link_up(&mut self) {
        let [from_rogue, from_friend] = self.victim_peers;
        self.friend.context.start_connect(from_friend).unwrap();
        self.until("the victim has the terms", |it| {
            it.victim.context.window_info(it.attached).unwrap().is_some()
        });
        let held = self.rogue.context.attach(from_rogue, &self.windows[1].key()).unwrap();
        self.until("the others are ready", |it| {
            it.rogue.context.window_info(held).unwrap().is_some()
                && it.friend.context.link(from_friend).unwrap().is_some()
        });
    }

    /// The secret of one of the windows, or a wrong one.
    pub(crate) fn key(&self, input: &mut Input) -> u64 {
        let [sealed, counted, evented] = &self.windows;
        let window = input.pick(&[counted, evented, counted, sealed, &self.rogue_window]);
        if input.one_in(16) { input.number() } else { secret_of(window.key()) }
    }

    /// The name of one of the victim's operations, the latest most often, or a wrong one.
    pub(crate) fn name(&self, input: &mut Input) -> u64 {
        let back = if input.one_in(4) { input.below(self.names.len()) } else { 0 };
        if input.one_in(16) { input.number() } else { self.names[self.names.len() - 1 - back] }
    }

    pub(crate) fn freeze(&mut self, frozen: bool) {
        match (std::mem::replace(&mut self.frozen, frozen), frozen) {
            (false, true) => self.rogue.host.stop(),
            (true, false) => self.rogue.host.resume(),
            _ => {}
        }
    }

    /// Does something honest, so that forged bytes meet work at every stage.
    pub(crate) fn act(&mut self, input: &mut Input) {
        match input.below(8) {
            0..=4 => self.post_any(input),
            5 => self.freeze(!self.frozen),
            6 => self.attach(),
            _ if self.frozen => {}
            _ => {
                let (tag, bytes) = (Tag(input.below(4) as u64), vec![7; input.pick(&[8, LONG])]);
                _ = self.rogue.context.send(self.victim_peers[0], bytes).tag(tag).post();
            }
        }
        self.poll(input.below(8));
    }

    /// Asks the rogue for its window's terms again.
    pub(crate) fn attach(&mut self) {
        if let Ok(window) = self.victim.context.attach(self.rogue_peer, &self.rogue_window.key()) {
            self.attached = window;
            // The trade takes the next serial number.
            self.names.push(name_of(window).wrapping_add(1 << 32));
        }
    }

    /// Has the victim post any one operation that involves the rogue.
    pub(crate) fn post_any(&mut self, input: &mut Input) {
        use Work::*;
        let all = [Send, Send, Recv, Recv, Read, Read, Write, Write, Atomic, Flush, Flush, End];
        self.post(input.pick(&all), input);
    }

    pub(crate) fn post(&mut self, work: Work, input: &mut Input) {
        let (context, peer, window) = (&mut self.victim.context, self.rogue_peer, self.attached);
        let (bytes, offset) = (vec![1; input.pick(&[8, LONG, LONG, 8, 0])], input.number());
        context.set_level(input.pick(&[Level::Transmit, Level::Match, Level::Inject]));
        let variant = input.below(4);
        let posted = match work {
            Work::Send => context.send(peer, bytes).post().map_err(|refused| refused.error),
            Work::Recv => {
                let any = Filter::any_tag();
                let filter = [any, any, Filter::untagged(), Tag(1).into()][variant];
                context.recv(filter.source(peer), bytes).post().map_err(|refused| refused.error)
            }
            Work::Read | Work::Write | Work::Atomic => {
                let access = match work {
                    Work::Read => context.read(window, offset, bytes),
                    Work::Write => context.write(window, offset, bytes),
                    _ => context.fetch_atomic(window, offset, AtomicOp::Add, 1_u64),
                };
                let access = match variant {
                    0 | 1 => access,
                    2 => access.notify(input.below(3)),
                    _ => access.fence(),
                };
                access.post().map_err(|refused| refused.error)
            }
            Work::Flush => context.flush(peer),
            Work::End => match variant {
                0 | 1 => context.resize_counters(&self.windows[1], input.below(4)),
                2 => context.close_window(&self.windows[1]),
                _ => context.disconnect(peer),
            },
        };
        if let Ok(request) = posted.inspect_err(assert_plain) {
            assert!(self.pending.insert(request), "{request:?} names two operations");
            self.names.push(name_of(request));
        }
    }

    /// Polls everyone who is running, and checks all that the victim reports.
    pub(crate) fn poll(&mut self, rounds: usize) {
        for _ in 0..rounds {
            self.victim.context.poll();
            self.friend.context.poll();
            if !self.frozen {
                self.rogue.context.poll();
            }
        }
        self.sim.audit(&self.victim.context).unwrap();
        while let Some(done) = self.victim.context.take() {
            use weftline::Kind::{RemoteAtomic, RemoteRead, RemoteWrite};
            let is_event = matches!(done.kind, RemoteAtomic | RemoteRead | RemoteWrite);
            assert!(is_event || self.pending.remove(&done.request), "{done:?} ended twice");
            _ = done.result.as_ref().inspect_err(assert_plain);
            assert_ne!(done.source.map(|source| source.peer()), Some(self.friend_peer));
        }
        while let Some(event) = self.victim.context.take_event() {
            let (peer, cause) = match event {
                Event::PeerLost { peer, cause, .. } => (peer, cause),
                Event::LinkLost { target, cause, .. } => (target.peer(), cause),
                _ => continue,
            };
            assert_plain(&cause);
            assert_ne!(peer, self.friend_peer, "{cause}");
            self.lost = true;
        }
    }

    /// Lets what has been forged arrive, and any loss that it causes be reported.
    pub(crate) fn settle(&mut self) {
        self.poll(32);
        self.sim.advance(Duration::from_millis(150));
        self.poll(8);
    }

    fn until(&mut self, what: &str, done: impl Fn(&mut Self) -> bool) {
        let deadline = self.sim.now() + 3 * TIMEOUT;
        while !done(self) {
            assert!(self.sim.now() < deadline, "never: {what}\n{}", self.victim.context.report());
            self.poll(2);
        }
    }

    /// The friend is still heard, and with the rogue dead everything ends.
    fn end(mut self, greeting: Request) {
        self.victim.context.report().to_string().lines().for_each(|line| {
            assert!(!line.contains(char::is_control), "{line:?}");
        });
        assert!(self.pending.remove(&greeting), "the friend's receive has ended");
        self.friend.context.inject(self.victim_peers[1], GREETING).post().unwrap();
        self.friend.context.submit();
        let heard = self.victim.context.wait(greeting, TIMEOUT).unwrap().ok().unwrap();
        assert_eq!(heard.data(), GREETING);

        self.rogue.host.kill();
        self.frozen = true;
        // A receive that was posted after its peer was lost waits for that peer's return.
        self.pending.iter().for_each(|&request| _ = self.victim.context.cancel(request));
        self.until("every operation ends", |it| it.pending.is_empty());
        let mut sealed = [0; WINDOW_LEN];
        self.windows[0].memory().read(0, &mut sealed).unwrap();
        assert!(sealed == [SEALED; WINDOW_LEN], "a window that is only to be read has changed");
    }
}
