//! The control logic on a simulated network, stepped by its simulation in place of a thread.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use weftline_sim::{Listener, Machine, Socket};

use super::table::Table;
use super::{ConnId, Control, HUNG_UP, Network, REFUSED};
use crate::Peer;
use crate::endpoint::Shared;
use crate::mailbox::{Command, Commands, Stream};

struct Sockets {
    network: weftline_sim::Network,
    machine: Machine,
    commands: Commands,
    all: Table<Socket>,
    releasing: BTreeSet<ConnId>,
}

impl Sockets {
    fn add(&mut self, socket: Socket) -> ConnId {
        self.all.add(|id| {
            socket.set_label(id);
            socket
        })
    }
}

impl Network for Sockets {
    fn look_up(&mut self, peer: Peer, _name: &str) {
        let addresses = Err("a simulated host has an address and no name".to_owned());
        self.commands.send(Command::Found { peer, addresses });
    }

    fn dial(&mut self, address: SocketAddr) -> ConnId {
        self.add(Socket::dial(&self.network, self.machine, address))
    }

    fn send(&mut self, conn: ConnId, bytes: &[u8]) {
        // A failure shows when the socket is read.
        let _ = self.all.get(conn).map(|socket| socket.write(bytes));
    }

    fn close(&mut self, conn: ConnId) {
        self.all.remove(conn);
    }

    fn release(&mut self, conn: ConnId) {
        self.releasing.insert(conn);
    }

    fn local_address(&self, conn: ConnId) -> Option<SocketAddr> {
        self.all.get(conn).map(Socket::address)
    }
}

/// One endpoint's control logic.
pub(crate) struct SimulatedControl {
    control: Control<Sockets>,
    listener: Listener,
    opened: Duration,
    pub(crate) due: Duration,
    /// These sockets may have news, and with any of them the listener.
    pub(crate) alerted: BTreeSet<ConnId>,
    accepting: bool,
    pub(crate) device_alerted: bool,
}

impl SimulatedControl {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        network: &weftline_sim::Network,
        machine: Machine,
        listener: Listener,
    ) -> Self {
        let (commands, opened) = (shared.commands.clone(), network.now());
        let (all, (releasing, alerted, device_alerted)) = (Table::new(), Default::default());
        let sockets = Sockets { network: network.clone(), machine, commands, all, releasing };
        let control = Control::new(Arc::clone(shared), sockets);
        Self { control, listener, opened, due: opened, alerted, accepting: false, device_alerted }
    }

    /// Does what a turn of the thread would. Returns whether a context had asked for anything.
    pub(crate) fn step(&mut self, now: Duration) -> bool {
        let asked = !self.control.network.commands.is_empty();
        if !(asked || !self.alerted.is_empty() || self.device_alerted || now >= self.due) {
            return false;
        }
        let control = &mut self.control;
        control.now = now - self.opened;
        if std::mem::take(&mut self.device_alerted) {
            control.read_device_events();
        }
        while let Some(command) = control.network.commands.next() {
            control.on_command(command);
        }
        self.accepting |= !self.alerted.is_empty();
        while self.accepting && control.has_room_for_a_stranger() {
            let Some((socket, remote)) = self.listener.accept() else {
                self.accepting = false;
                break;
            };
            let id = control.network.add(socket);
            control.on_accepted(id, remote);
            self.alerted.insert(id);
        }
        std::mem::take(&mut self.alerted).into_iter().for_each(|id| serve(control, id));
        while let Some(id) = control.network.releasing.pop_first() {
            if let Some(socket) = control.network.all.remove(id) {
                control.on_released(id, Stream::Simulated(socket));
            }
        }
        self.due = now + control.tick();
        asked
    }

    /// Handles the last commands, and says goodbye to every peer.
    pub(crate) fn stop(mut self, now: Duration) {
        self.step(now);
        self.control.leave("it closed its endpoint");
    }
}

fn serve(control: &mut Control<Sockets>, id: ConnId) {
    let mut bytes = Vec::new();
    while let Some(socket) = control.network.all.get(id) {
        if control.network.releasing.contains(&id) {
            return;
        }
        bytes.clear();
        match socket.read_into(&mut bytes, usize::MAX).map_err(|error| error.kind()) {
            Ok(1..) => control.on_bytes(id, &bytes),
            Err(ErrorKind::WouldBlock) => return,
            Err(ErrorKind::ConnectionRefused) => return control.drop_conn(id, REFUSED),
            _ => return control.drop_conn(id, HUNG_UP),
        }
    }
}
