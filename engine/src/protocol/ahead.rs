//! Messages of middling length, whose bytes follow their announcement without being asked for.
//!
//! That saves the round trip of a pull if the receive is already posted. If it is not, the receiver
//! drops the bytes, so it never holds more than an envelope, and pulls them after the match. Each
//! pull says whether its message matched on arrival, and a link sends ahead only while they do.

use weftline_transport::LinkId;

use super::link::{Link, Reply};
use super::operation::Op;
use super::receive::Stage;
use super::wire::Frame;
use super::{Protocol, Violation};
use crate::EAGER_LIMIT;
use crate::wires::Wires;

/// Past these lengths the copies in and out of frames cost more than the round trip.
const LONGEST: usize = 64 << 10;
const LONGEST_ON_SHM: usize = 16 << 10;
/// A stream hides the round trip, and the longer its messages the shorter it need be. So the length squared,
/// times the messages in flight, may be at most this: 128 of 8 KiB, 32 of 16 KiB, or two of 64 KiB.
const MOST_WEIGHT: u64 = 1 << 33;

/// The receive that a link's next parts belong to.
#[derive(Clone, Copy)]
pub(super) struct Filling {
    receive: u32,
    filled: u32,
}

impl Link {
    /// No reply may be owed, since it could be the end of the last message's parts.
    pub(super) fn should_send_ahead(&self, op: &Op) -> bool {
        let longest = match self.wire {
            wire if wire.is_native() => 0,
            wire if wire.is_shm() => op.payload.place().map_or(LONGEST_ON_SHM, |_| 0),
            _ => LONGEST,
        };
        op.len <= longest
            && (op.len as u64).pow(2) * u64::from(self.live) <= MOST_WEIGHT
            && self.matches_promptly
            && self.replies.is_empty()
    }
}

impl Protocol {
    /// If room runs out, an empty part tells the receiver to pull after all.
    pub(super) fn send_parts(&mut self, wires: &mut Wires, index: u32) {
        let op = &self.ops[index];
        let link = &mut self.links[op.link];
        for offset in (0..op.len).step_by(EAGER_LIMIT) {
            match link.write(wires, Frame::Part, EAGER_LIMIT.min(op.len - offset), false) {
                Some(space) => op.payload.copy_out(offset, space),
                None => return self.owe(op.link, Reply::Frame(Frame::Part)),
            }
        }
    }

    /// An announcement has said that parts follow. Without a `receive` they are dropped.
    pub(super) fn expect_parts(
        &mut self,
        id: LinkId,
        receive: Option<u32>,
        len: usize,
    ) -> Result<(), Violation> {
        let link = &mut self.links[id];
        if link.filling.is_some() || link.wire.is_native() || len > LONGEST {
            return Err("a message that may not be sent ahead");
        }
        link.filling = receive.map(|receive| Filling { receive, filled: 0 });
        Ok(())
    }

    pub(super) fn on_part(&mut self, id: LinkId, bytes: &[u8]) -> Result<(), Violation> {
        let Some(Filling { receive: index, filled }) = self.links[id].filling.take() else {
            return Ok(());
        };
        let receive = &mut self.receives[index];
        let Stage::Fetching { envelope, .. } = receive.stage else {
            unreachable!("a receive that is being filled ends only here, or with its link");
        };
        let (start, end) = (filled as usize, filled as usize + bytes.len());
        if end > envelope.len {
            return Err("more bytes than it announced");
        }
        let fitting = &bytes[..bytes.len().min(receive.payload.len().saturating_sub(start))];
        let copied =
            if fitting.is_empty() { Ok(()) } else { receive.payload.copy_in(start, fitting) };
        match copied {
            Err(error) => self.refuse_fetch(index, error),
            Ok(()) if bytes.is_empty() => self.begin_fetch(index, true),
            Ok(()) if end == envelope.len => self.finish_fetch(index),
            Ok(()) => self.links[id].filling = Some(Filling { receive: index, filled: end as u32 }),
        }
        self.check_owed(id)
    }
}
