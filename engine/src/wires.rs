//! A context's transports behind one safe face, with static dispatch.
//!
//! Memory that a transport works on is *lent*: its payload moves in here, and comes out again only
//! when the transport has let go. That is what lets the protocol do without `unsafe`.

use std::net::TcpStream;
use std::sync::Arc;

use weftline_transport::frame::MAX_LEN;
use weftline_transport::{Action, LinkId, Outcome, Reach, Remote, Sink, Transport, Work};
use weftline_uring::Tcp;
use weftline_verbs::{Access, Device, Queues, Rc};

use crate::endpoint::Shared;
use crate::mailbox::Connection;
use crate::protocol::{Protocol, Purpose};
use crate::slab::Slab;
use crate::{Error, Payload, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Carrier {
    None,
    Tcp,
    Rc,
}

/// A link, as its transport knows it.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    id: LinkId,
    carrier: Carrier,
}

impl Wire {
    /// For a link that has no transport yet. It takes no frames.
    pub(crate) const NONE: Self = Self { id: 0, carrier: Carrier::None };

    #[inline]
    pub(crate) fn is_native(self) -> bool {
        let reach = if self.carrier == Carrier::Rc { Rc::REACH } else { Tcp::REACH };
        reach == Reach::Native
    }
}

struct Loan {
    payload: Payload,
    purpose: Purpose,
}

pub(crate) struct Wires {
    tcp: Option<Tcp>,
    rc: Option<Rc>,
    device: Option<Arc<Device>>,
    loans: Slab<Loan>,
}

/// Calls the transport that carries `wire`.
macro_rules! on {
    ($wires:expr, $wire:expr, $transport:ident => $call:expr, else $otherwise:expr) => {
        match ($wire.carrier, &mut $wires.tcp, &mut $wires.rc) {
            (Carrier::Tcp, Some($transport), _) => $call,
            (Carrier::Rc, _, Some($transport)) => $call,
            _ => $otherwise,
        }
    };
}

impl Wires {
    /// Also returns the queues for the control thread, or the reason that there are none.
    pub(crate) fn open(
        shared: &Shared,
        node: Option<usize>,
    ) -> Result<(Self, Result<Arc<Queues>, String>)> {
        let tcp =
            shared.tcp.is_ok().then(|| Tcp::open(node)).transpose().map_err(Error::resources)?;
        let rc = shared.device.clone().and_then(|device| {
            Rc::open(&device, node, shared.desks.len()).map_err(|error| error.to_string())
        });
        let queues = rc.as_ref().map(|rc| Arc::clone(rc.queues())).map_err(String::clone);
        if let (Err(reason), None) = (&queues, &tcp) {
            return Err(Error::resources(reason));
        }
        let device = shared.device.clone().ok().filter(|_| rc.is_ok());
        Ok((Self { tcp, rc: rc.ok(), device, loans: Slab::default() }, queues))
    }

    pub(crate) fn device(&self) -> Option<&Arc<Device>> {
        self.device.as_ref()
    }

    pub(crate) fn attach(&mut self, id: LinkId, connection: Connection) -> Wire {
        let carrier = match (connection, &mut self.tcp, &mut self.rc) {
            (Connection::Tcp(stream), Some(tcp), _) => {
                tcp.attach(id, stream);
                Carrier::Tcp
            }
            (Connection::Rc(pair), _, Some(rc)) => {
                rc.attach(id, pair);
                Carrier::Rc
            }
            _ => unreachable!("links are made only on transports that the context has"),
        };
        Wire { id, carrier }
    }

    pub(crate) fn attach_bulk(&mut self, wire: Wire, stream: TcpStream) {
        if let (Carrier::Tcp, Some(tcp)) = (wire.carrier, &mut self.tcp) {
            tcp.attach_bulk(wire.id, stream);
        }
    }

    #[inline]
    pub(crate) fn frame(&mut self, wire: Wire, len: usize, awaited: bool) -> Option<&mut [u8]> {
        on!(self, wire, transport => transport.frame(wire.id, len, awaited), else None)
    }

    #[inline]
    pub(crate) fn can_lend(&mut self, wire: Wire) -> bool {
        on!(self, wire, transport => transport.can_post(wire.id), else false)
    }

    /// Lets a peer on a native link read the payload for as long as it lives.
    pub(crate) fn expose(&self, payload: &mut Payload) -> Result<Remote> {
        let device = self.device.as_ref().expect("a native link has a device");
        payload.register(device, usize::MAX, Access { remote_read: true, ..Access::default() })
    }

    /// Starts `action` on the first `len` bytes of `payload`, on a link that [can](Self::can_lend).
    /// On success the payload is taken, and a later poll returns it with `purpose`.
    #[inline]
    pub(crate) fn lend(
        &mut self,
        wire: Wire,
        action: Action,
        payload: &mut Payload,
        len: usize,
        purpose: Purpose,
    ) -> Result<()> {
        let fills = matches!(action, Action::Read(_) | Action::Pull);
        let device = self.device.as_ref().filter(|_| wire.is_native());
        if let Some(device) = device.filter(|_| len > MAX_LEN) {
            payload.register(device, len, Access { local_write: fills, ..Access::default() })?;
        }
        let mut segment = payload.segment(device.map(Arc::as_ref));
        assert!((1..=segment.len).contains(&len) && (!fills || payload.is_writable()));
        segment.len = len;
        let token = self.loans.insert(Loan { payload: std::mem::take(payload), purpose });
        let work = Work { action, segment, token };
        // SAFETY: the segment lies in the payload, whose memory and registration stay put. Nothing
        // can borrow or drop it until the transport reports the token or has shut down.
        on!(self, wire, transport => unsafe { transport.post(wire.id, work) }, else unreachable!());
        Ok(())
    }

    #[inline]
    pub(crate) fn submit(&mut self, wire: Wire) {
        on!(self, wire, transport => transport.submit(wire.id), else ());
    }

    pub(crate) fn settle(&mut self, wire: Wire) -> bool {
        on!(self, wire, transport => transport.settle(wire.id), else true)
    }

    pub(crate) fn close(&mut self, wire: Wire) {
        on!(self, wire, transport => transport.close(wire.id), else ());
    }

    #[inline]
    pub(crate) fn poll(&mut self, protocol: &mut Protocol) {
        let mut sink = Courier { protocol, loans: &mut self.loans };
        if let Some(rc) = &mut self.rc {
            rc.poll(&mut sink);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.poll(&mut sink);
        }
    }

    /// Ends every link, and only then drops what was lent.
    pub(crate) fn shut_down(&mut self) {
        let tcp = self.tcp.take().is_none_or(|mut tcp| tcp.shut_down());
        let rc = self.rc.take().is_none_or(|mut rc| rc.shut_down());
        let loans = std::mem::take(&mut self.loans);
        if !(tcp && rc) {
            tracing::warn!("a queue pair could not be destroyed, so its buffers are leaked");
            std::mem::forget(loans);
        }
    }
}

impl Drop for Wires {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// Passes what a transport finds to the protocol, turning tokens back into payloads.
struct Courier<'a> {
    protocol: &'a mut Protocol,
    loans: &'a mut Slab<Loan>,
}

impl Sink for Courier<'_> {
    #[inline]
    fn frame(&mut self, link: LinkId, frame: &[u8]) {
        self.protocol.on_frame(link, frame);
    }

    #[inline]
    fn arrived(&mut self, link: LinkId, frames: u32) {
        self.protocol.on_arrived(link, frames);
    }

    #[inline]
    fn finished(&mut self, token: u32, outcome: Outcome) {
        let Loan { mut payload, purpose } = self.loans.remove(token);
        if outcome == Outcome::Stuck {
            tracing::warn!("a queue pair could not be destroyed, so a buffer is leaked");
            std::mem::forget(std::mem::take(&mut payload));
        }
        self.protocol.on_returned(purpose, payload, outcome == Outcome::Done);
    }

    fn needs_bulk_lane(&mut self, link: LinkId) {
        self.protocol.on_needs_bulk_lane(link);
    }

    fn closed(&mut self, link: LinkId, reason: &str) {
        self.protocol.on_closed(link, reason);
    }
}
