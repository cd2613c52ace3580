//! The state of one run: the real objects, and all that the model knows of them.
//!
//! The model predicts no timing. It records what was posted and what has been promised, and holds
//! each thing that it sees against that record. Everything is named by its index in a list here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use weftline::sim::{Host, Simulation};
use weftline::{
    Claim, Context, Counter, Endpoint, ErrorKind, Level, Peer, Pool, RemoteWindow, Request, Target,
};

use crate::accesses::Access;
use crate::bytes::Loan;
use crate::chores::Chore;
use crate::counts::Tally;
use crate::dice::Dice;
use crate::matching::{Message, Receive};
use crate::slots::{Region, Slot};
use crate::windows::Offer;
use crate::world::{MOST_HOSTS, World};

/// Adds a line to the trace, if one is kept.
macro_rules! note {
    ($run:expr, $($text:tt)*) => {
        if $run.trace.is_some() {
            let line = format!("{:>12.3?}  {}", $run.sim.now(), format_args!($($text)*));
            $run.trace.get_or_insert_default().push(line);
        }
    };
}
pub(crate) use note;

pub struct Machine {
    pub host: Host,
    /// Its latest process.
    pub process: usize,
    pub stopped: bool,
    pub port_down: bool,
}

/// One run of an endpoint.
pub struct Process {
    pub machine: usize,
    pub endpoint: Option<Endpoint>,
    /// Its handle for each process that has been alive at the same time.
    pub peers: BTreeMap<usize, Peer>,
    /// The actor of its context 0. The others follow.
    pub first_actor: usize,
}

/// One context. It opens when the program first uses it.
#[derive(Default)]
pub struct Actor {
    pub process: usize,
    pub machine: usize,
    pub index: usize,
    pub context: Option<Context>,
    pub gone: bool,
    /// The step before which it does nothing.
    pub busy_until: usize,
    pub pool: Option<Pool>,
    pub attached: BTreeMap<usize, RemoteWindow>,
    pub claims: Vec<(Claim, usize)>,
    /// The completions that its tx half owes for certain.
    pub tx_owed: usize,
    /// For each process: the `PeerLost` events seen, and the calls of `connect`.
    pub losses: BTreeMap<usize, usize>,
    pub dials: BTreeMap<usize, usize>,
    /// Killed processes whose loss it has yet to hear of.
    pub bereaved: BTreeSet<usize>,
}

/// What one actor has posted to another.
#[derive(Default)]
pub struct Channel {
    pub ops: Vec<usize>,
    pub last_fence: Option<usize>,
    /// When the sender last heard that the link was lost.
    pub lost_at: u64,
    /// Whether either end has ever asked to disconnect.
    pub disconnected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Pending,
    Succeeded,
    Failed(ErrorKind),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub level: Level,
    /// Whether the level is given, or is the endpoint's.
    pub names_level: bool,
    pub fence: bool,
    pub silent: bool,
    pub batch: bool,
    pub counter: Option<Counter>,
}

#[derive(Debug)]
pub enum Task {
    Message(Message),
    Access(Access),
}

/// A send or an access that was accepted.
pub struct Op {
    pub from: usize,
    pub to: usize,
    pub posted_at: u64,
    pub options: Options,
    pub request: Option<Request>,
    pub loan: Loan,
    pub task: Task,
    pub state: State,
    /// The latest fenced operation on its channel, which may be this one.
    pub fence: Option<usize>,
    /// The target's host has it, so it must take effect whatever becomes of its sender.
    pub transmitted: bool,
    /// When all of its effects were seen at the target.
    pub delivered_at: Option<u64>,
    /// Why it must not succeed.
    pub doom: Option<String>,
}

impl Op {
    /// Whether it has failed in a way that promises that nothing happened.
    pub fn never_left(&self) -> bool {
        matches!(self.state, State::Failed(kind) if kind != ErrorKind::OutcomeUnknown)
    }

    pub fn message(&self) -> Option<&Message> {
        if let Task::Message(message) = &self.task { Some(message) } else { None }
    }

    pub fn access(&self) -> Option<&Access> {
        if let Task::Access(access) = &self.task { Some(access) } else { None }
    }
}

/// An operation that must be visible at its target now, and what has said so.
pub struct Promise {
    pub op: usize,
    pub by: (&'static str, usize),
}

pub struct Run {
    pub world: World,
    pub dice: Dice,
    pub step: usize,
    pub completions: usize,
    /// Orders what the model sees, more finely than the virtual clock.
    ticks: u64,

    pub actors: Vec<Actor>,
    pub processes: Vec<Process>,
    pub machines: Vec<Machine>,
    /// The pairs of machines that a fault has touched, and those that are cut now.
    pub shaken: [[bool; MOST_HOSTS]; MOST_HOSTS],
    pub cuts: Vec<(usize, usize)>,

    pub channels: BTreeMap<(usize, usize), Channel>,
    pub ops: Vec<Op>,
    pub receives: Vec<Receive>,
    pub chores: Vec<Chore>,
    pub offers: Vec<Offer>,
    pub regions: Vec<Region>,
    pub slots: Vec<Slot>,
    pub tallies: Vec<Tally>,

    pub promises: Vec<Promise>,
    /// What is looked at after every poll: silent operations that are counted, accesses behind a
    /// fence, counters in use, and disconnects with the times at which they may give up.
    pub watched_counts: Vec<usize>,
    pub watched_accesses: Vec<usize>,
    pub watched_tallies: Vec<usize>,
    pub watched_disconnects: Vec<(usize, Duration)>,

    pub coverage: BTreeSet<&'static str>,
    pub trace: Option<Vec<String>>,
    pub sim: Simulation,
}

impl Run {
    pub fn new(seed: u64, traced: bool) -> Self {
        let (sim, mut dice) = (Simulation::new(seed), Dice::new(seed));
        let world = World::choose(&mut dice).with_datagrams(seed);
        let machine = |host| Machine { host, process: 0, stopped: false, port_down: false };
        Self {
            machines: world.build(&sim).into_iter().map(machine).collect(),
            trace: traced.then(|| vec![format!("{world:?}")]),
            world,
            dice,
            step: 0,
            completions: 0,
            ticks: 0,
            actors: Vec::new(),
            processes: Vec::new(),
            shaken: Default::default(),
            cuts: Vec::new(),
            channels: BTreeMap::new(),
            ops: Vec::new(),
            receives: Vec::new(),
            chores: Vec::new(),
            offers: Vec::new(),
            regions: Vec::new(),
            slots: Vec::new(),
            tallies: Vec::new(),
            promises: Vec::new(),
            watched_counts: Vec::new(),
            watched_accesses: Vec::new(),
            watched_tallies: Vec::new(),
            watched_disconnects: Vec::new(),
            coverage: BTreeSet::new(),
            sim,
        }
    }

    pub fn tick(&mut self) -> u64 {
        self.ticks += 1;
        self.ticks
    }

    pub fn saw(&mut self, what: &'static str) {
        self.coverage.insert(what);
    }

    pub fn context(&mut self, actor: usize) -> &mut Context {
        self.actors[actor].context.as_mut().expect("the actor is open")
    }

    pub fn is_open(&self, actor: usize) -> bool {
        self.actors[actor].context.is_some()
    }

    pub fn channel(&mut self, from: usize, to: usize) -> &mut Channel {
        self.channels.entry((from, to)).or_default()
    }

    /// An actor's handle for a process, if the two have been alive together.
    pub fn peer(&self, actor: usize, process: usize) -> Option<Peer> {
        self.processes[self.actors[actor].process].peers.get(&process).copied()
    }

    /// How `from` names `to`: by its index, or where that means the same, sometimes by default.
    pub fn target(&mut self, from: usize, to: usize) -> Option<Target> {
        let Actor { process, machine, index, .. } = self.actors[to];
        let peer = self.peer(from, process)?;
        let by_default = self.actors[from].index % self.world.hosts[machine].contexts == index;
        Some(if by_default && self.dice.percent(50) { peer.into() } else { peer.context(index) })
    }

    pub fn process_named(&self, actor: usize, peer: Peer) -> usize {
        let peers = &self.processes[self.actors[actor].process].peers;
        let found = peers.iter().find(|(_, handle)| **handle == peer);
        *found.unwrap_or_else(|| panic!("actor {actor} never inserted {peer}")).0
    }

    pub fn actor_named(&self, actor: usize, target: Target) -> usize {
        let process = &self.processes[self.process_named(actor, target.peer())];
        let by_default = self.actors[actor].index % self.world.hosts[process.machine].contexts;
        process.first_actor + target.context().unwrap_or(by_default)
    }

    /// Whether anything has happened that may break the link between two actors.
    pub fn is_disturbed(&self, a: usize, b: usize) -> bool {
        let (a, b) = (&self.actors[a], &self.actors[b]);
        a.gone || b.gone || self.shaken[a.machine][b.machine]
    }

    /// Whether anything has happened that may make an actor lose a whole process.
    pub fn may_lose(&self, actor: usize, process: usize) -> bool {
        let Process { machine, ref endpoint, .. } = self.processes[process];
        // An endpoint leaves with its last context.
        let spent = self.actors.iter().all(|actor| actor.process != process || actor.gone);
        endpoint.is_none() || spent || self.shaken[self.actors[actor].machine][machine]
    }

    pub fn shake(&mut self, a: usize, b: usize) {
        (self.shaken[a][b], self.shaken[b][a]) = (true, true);
    }

    pub fn describe(&self, id: usize) -> String {
        let Op { from, to, options, task, state, .. } = &self.ops[id];
        let Options { level, fence, silent, batch, counter, .. } = options;
        let flags = [
            (*fence, " fenced"),
            (*silent, " silent"),
            (*batch, " batch"),
            (counter.is_some(), " counted"),
        ];
        let flags: String = flags.iter().filter(|flag| flag.0).map(|flag| flag.1).collect();
        let task = match task {
            Task::Message(Message { tag, immediate, len, .. }) => {
                format!("Send of {len}, tag {tag:x?}, immediate {immediate:x?}")
            }
            Task::Access(access) => format!("{access}"),
        };
        format!("op {id} (actor {from} to {to}, {level:?}{flags}, {state:?}: {task})")
    }
}
