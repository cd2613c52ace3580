//! The control path: admission, transport choice, link set-up, window keys and liveness.
//!
//! [`Control`] is a state machine. It opens no socket and reads no clock: a [`Network`] moves its
//! bytes, and time is an argument. The control thread only drives it.
//!
//! Two endpoints that have met share a *session*. If both dial at once it has two connections; each
//! side sends on the first that it admitted, and reads both.

mod choice;
mod device;
mod handshake;
mod kinds;
mod lanes;
mod links;
mod liveness;
mod message;
mod offers;
mod pacer;
mod probes;
mod session;
mod sharing;
#[cfg(feature = "sim")]
mod simulated;
mod spread;
mod table;
mod thread;
mod trades;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

#[cfg(feature = "sim")]
pub(crate) use simulated::SimulatedControl;
pub(crate) use thread::ControlThread;

use crate::Peer;
use crate::devices::MAX_DEVICES;
use crate::endpoint::Shared;
use crate::mailbox::{Command, Mail, Stream, Ticket};
use message::{Message, Reader};
use pacer::Pacer;

type ConnId = usize;

/// How often timers are looked at.
const TICK: Duration = Duration::from_millis(50);

const HUNG_UP: &str = "it closed the connection, or exited";
const REFUSED: &str = "connection refused; check that the peer is listening there";

/// The sockets under the control logic. What comes of a call is reported later, to [`Control`].
trait Network {
    /// Looks up `host:port`. The answer is a [`Command::Found`].
    fn look_up(&mut self, peer: Peer, name: &str);
    /// Starts to connect. Bytes may be sent at once.
    fn dial(&mut self, address: SocketAddr) -> ConnId;
    fn send(&mut self, conn: ConnId, bytes: &[u8]);
    /// Sends what it can without waiting, and closes. Nothing more is reported.
    fn close(&mut self, conn: ConnId);
    /// Stops reading, and hands the socket to [`Control::on_released`] once all has been sent.
    fn release(&mut self, conn: ConnId);
    fn local_address(&self, conn: ConnId) -> Option<SocketAddr>;
}

/// What a connection is for.
enum Role {
    Dialling(Box<handshake::Dialling>),
    Greeting(Box<handshake::Greeting>),
    Session(u64),
    Lane(Box<lanes::Joining>),
}

struct Conn {
    role: Role,
    reader: Reader,
}

impl Conn {
    fn new(role: Role) -> Self {
        Self { role, reader: Reader::default() }
    }
}

enum ContextState {
    Unopened,
    Open(kinds::OpenContext),
    Closed,
}

struct Control<N> {
    shared: Arc<Shared>,
    network: N,
    /// The time since the endpoint opened.
    now: Duration,
    next_tick: Duration,
    contexts: Vec<ContextState>,
    conns: table::Beside<Conn>,
    /// Accepted connections that are not admitted yet, oldest first.
    strangers: BTreeSet<ConnId>,
    /// No connection is accepted before this time.
    accepting_from: Duration,
    dials: BTreeMap<Peer, handshake::Dial>,
    dial_turns: Pacer<Peer>,
    sessions: BTreeMap<u64, Box<session::Session>>,
    last_session: u32,
    spread: spread::Spread,
    /// When to look at each session next.
    pulses: BTreeSet<(liveness::Nanos, u64)>,
    trials: BTreeMap<probes::Key, probes::Trial>,
    probe_turns: Pacer<probes::Key>,
    /// The trials whose probe is in flight.
    probing: BTreeSet<probes::Key>,
    /// The device of each context, once it has opened. The background context's is always the first.
    seats: Vec<Option<u8>>,
    /// What the contexts last heard of each RDMA port, which was up when the endpoint opened.
    port_is_up: [bool; MAX_DEVICES],
    links: BTreeMap<Ticket, links::Link>,
    /// The links that wait for their turn to be set up.
    setting_up: [VecDeque<Ticket>; 2],
    link_deadlines: BTreeSet<(Duration, Ticket)>,
    farewells: VecDeque<session::Farewell>,
}

impl<N: Network> Control<N> {
    fn new(shared: Arc<Shared>, network: N) -> Self {
        Self {
            contexts: shared.desks.iter().map(|_| ContextState::Unopened).collect(),
            spread: spread::Spread::new(shared.settings.rx_contexts),
            seats: [vec![None; shared.settings.context_count()], vec![Some(0)]].concat(),
            shared,
            network,
            now: Duration::ZERO,
            next_tick: Duration::ZERO,
            conns: table::Beside::new(),
            strangers: BTreeSet::new(),
            accepting_from: Duration::ZERO,
            dials: BTreeMap::new(),
            dial_turns: Pacer::new(),
            sessions: BTreeMap::new(),
            last_session: 0,
            pulses: BTreeSet::new(),
            trials: BTreeMap::new(),
            probe_turns: Pacer::new(),
            probing: BTreeSet::new(),
            port_is_up: [true; MAX_DEVICES],
            links: BTreeMap::new(),
            setting_up: Default::default(),
            link_deadlines: BTreeSet::new(),
            farewells: VecDeque::new(),
        }
    }

    fn timeout(&self) -> Duration {
        self.shared.settings.timeout
    }

    /// Runs the timers that are due. Returns how soon to call again.
    fn tick(&mut self) -> Duration {
        self.start_dials();
        self.watch_probes();
        self.start_probes();
        self.set_up_links();
        if self.now >= self.next_tick {
            self.next_tick = self.now + TICK;
            let now_ms = self.now.as_millis() as u64;
            self.shared.desks.iter().for_each(|desk| desk.now_ms.store(now_ms, Ordering::Relaxed));
            self.time_handshakes();
            self.time_farewells();
            self.time_sessions();
            self.time_links();
        }
        let is_done =
            self.setting_up.iter().all(VecDeque::is_empty) && !self.probe_turns.has_next();
        match (is_done, self.probing.is_empty()) {
            (false, _) => Duration::ZERO,
            (true, false) => Duration::from_millis(1),
            (true, true) => self.next_tick - self.now,
        }
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Opened { context, queues, node, device } => {
                self.seat(context, device);
                let open = kinds::OpenContext::new(queues, node);
                self.contexts[usize::from(context)] = ContextState::Open(open);
                self.advance_links(|link| link.local == context);
            }
            Command::Closed { context } => self.on_context_closed(context),
            Command::Resolve { context, peer } => self.resolve(context, peer),
            Command::Link { context, identity, remote } => {
                self.want_link(context, identity, remote)
            }
            Command::BulkLane { ticket } => self.want_bulk_lane(ticket),
            Command::CloseLink { ticket, reason, orderly } => {
                self.end_link(ticket, &reason, orderly)
            }
            Command::Trade { ticket, handle, key } => self.trade(ticket, handle, key),
            Command::Remove { incarnation, handles } => self.remove(incarnation, &handles),
            Command::Found { peer, addresses } => self.on_found(peer, addresses),
            // These are for the thread.
            Command::Placed(_) | Command::Stop => {}
        }
    }

    fn on_context_closed(&mut self, context: u16) {
        self.contexts[usize::from(context)] = ContextState::Closed;
        let links = self.links.iter().filter(|(_, link)| link.local == context);
        for ticket in links.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.end_link(ticket, links::CONTEXT_CLOSED, true);
        }
        while self.shared.desks[usize::from(context)].mail.pop().is_some() {}
        if self.is_spent() {
            self.leave("it closed its last context");
        }
    }

    /// Whether every context has been opened and closed, so that no peer can be served again.
    fn is_spent(&self) -> bool {
        let (background, numbered) =
            self.contexts.split_last().expect("there is a background context");
        numbered.iter().all(|context| matches!(context, ContextState::Closed))
            && !matches!(background, ContextState::Open(_))
    }

    fn tell(&self, context: u16, event: Mail) {
        if !matches!(self.contexts[usize::from(context)], ContextState::Closed) {
            self.shared.desks[usize::from(context)].deliver(event);
        }
    }

    fn send(&mut self, conn: ConnId, message: &Message) {
        self.network.send(conn, &message.encode());
    }

    fn on_bytes(&mut self, id: ConnId, bytes: &[u8]) {
        let Some(conn) = self.conns.get_mut(id) else { return };
        conn.reader.feed(bytes);
        while let Some(conn) = self.conns.get_mut(id) {
            let admitted = matches!(conn.role, Role::Session(_));
            let handled = match (conn.reader.next(admitted), &conn.role) {
                (Ok(None), _) | (_, Role::Lane(_)) => return,
                (Err(reason), _) => Err(reason),
                (Ok(Some(message)), Role::Dialling(_)) => self.on_answer(id, message),
                (Ok(Some(message)), Role::Greeting(_)) => self.on_greeting(id, message),
                (Ok(Some(message)), &Role::Session(incarnation)) => {
                    self.on_message(id, incarnation, message)
                }
            };
            if let Err(reason) = handled {
                self.drop_conn(id, &reason);
            }
        }
    }

    /// Ends a connection, and whatever depends on it. The network calls it for one that has ended.
    fn drop_conn(&mut self, id: ConnId, reason: &str) {
        let Some(conn) = self.conns.remove(id) else { return };
        match conn.role {
            Role::Dialling(attempt) => {
                self.attempt_failed(attempt.peer, id, attempt.remote, reason)
            }
            Role::Greeting(greeting) => self.refuse(id, &greeting, reason),
            Role::Session(incarnation) => self.lose_session_conn(id, incarnation, reason),
            Role::Lane(lane) => {
                let reason = format!("cannot open a socket to {}: {reason}", lane.remote);
                self.close_link(lane.ticket, &reason);
            }
        }
        self.network.close(id);
    }

    fn on_released(&mut self, id: ConnId, stream: Stream) {
        if let Some(Conn { role: Role::Lane(lane), .. }) = self.conns.remove(id) {
            self.on_lane(lane.ticket, lane.bulk, stream);
        }
    }
}
