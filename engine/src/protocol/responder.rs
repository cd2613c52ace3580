//! Serves the reads, writes and atomics that no NIC does.

use weftline_transport::{Action, LinkId};

use super::link::{Intake, Landing, Reply};
use super::wire::{Frame, Note, Place};
use super::{Protocol, Purpose, Violation};
use crate::atomic::{self, Spec};
use crate::builder::MAX_TX_DEPTH;
use crate::wires::Wires;
use crate::{AtomicDomain, EAGER_LIMIT, Error, Memory, Rights};

/// More than a peer that keeps to its tx depth can make us owe.
const MOST_OWED: usize = 4 * MAX_TX_DEPTH;
const FORBIDDEN: Violation = "an access that its window does not allow";

impl Protocol {
    pub(super) fn check_owed(&self, id: LinkId) -> Result<(), Violation> {
        let link = &self.links[id];
        let owed =
            link.replies.len() + link.intakes.len() + link.serving as usize + link.revoked.len();
        if owed > MOST_OWED { Err("too many requests at once") } else { Ok(()) }
    }

    /// The memory that holds a range, and the range's offset in it. The origin has made this check
    /// already, so only a faulty one fails it.
    #[inline]
    fn locate(&self, place: Place, right: Rights, len: u64) -> Result<(&Memory, usize), Violation> {
        let served =
            self.served.get(&place.key).filter(|served| served.options.rights.contains(right));
        let served = served
            .filter(|served| right != Rights::ATOMIC || served.options.domain == AtomicDomain::Cpu);
        let regions = &served.ok_or(FORBIDDEN)?.regions;
        let before =
            &regions[..regions.partition_point(|region| region.part.offset <= place.offset)];
        let region = before.last().filter(|region| {
            usize::try_from(len).is_ok_and(|len| region.part.holds(place.offset, len))
        });
        region
            .map(|region| (region.memory(), (place.offset - region.part.offset) as usize))
            .ok_or(FORBIDDEN)
    }

    /// The part of a window for an access that is answered later.
    fn part_for(
        &self,
        id: LinkId,
        place: Place,
        right: Rights,
        len: u64,
    ) -> Result<Memory, Violation> {
        self.check_owed(id)?;
        let (memory, offset) = self.locate(place, right, len)?;
        let len = len as usize;
        if len > EAGER_LIMIT && (self.links[id].wire.is_native() || memory.is_on_device()) {
            return Err("a long access that it should have split");
        }
        Ok(memory.slice(offset..offset + len).expect("the access was checked"))
    }

    /// No frame says that a served access has failed, so its link ends instead.
    #[cold]
    fn device_failed(&mut self, id: LinkId, error: &Error) {
        tracing::error!(context = self.index, "{error}");
        self.fault(id, error.to_string());
    }

    #[inline]
    pub(super) fn on_write(
        &mut self,
        id: LinkId,
        place: Place,
        note: Option<Note>,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (memory, offset) = self.locate(place, Rights::WRITE, bytes.len() as u64)?;
        if let Err(error) = memory.write(offset, bytes) {
            self.device_failed(id, &error);
            return Ok(());
        }
        note.map_or(Ok(()), |note| self.on_note(id, place.key, note))
    }

    /// With `op`, the old value is sent back.
    pub(super) fn on_atomic(
        &mut self,
        id: LinkId,
        place: Place,
        spec: Spec,
        op: Option<u64>,
        note: Option<Note>,
        operands: &[u8],
    ) -> Result<(), Violation> {
        let (size, mut old) = (spec.size(), 0);
        if !operands.len().is_multiple_of(size) || (op.is_some() && operands.len() != size) {
            return Err("an atomic on part of a number");
        }
        let (memory, offset) = self.locate(place, Rights::ATOMIC, operands.len() as u64)?;
        for (at, operand) in (offset..).step_by(size).zip(operands.chunks_exact(size)) {
            old = memory.apply(at, spec, atomic::operand(operand)).map_err(|_| FORBIDDEN)?;
        }
        if let Some(op) = op {
            self.check_owed(id)?;
            self.owe(id, Reply::Value { op, bits: old, size });
        }
        note.map_or(Ok(()), |note| self.on_note(id, place.key, note))
    }

    pub(super) fn on_write_bulk(
        &mut self,
        id: LinkId,
        op: u64,
        place: Place,
        len: u64,
        note: Option<Note>,
    ) -> Result<(), Violation> {
        if len <= EAGER_LIMIT as u64 {
            return Err("a short write in the bulk stream");
        }
        let to = self.part_for(id, place, Rights::WRITE, len)?;
        self.links[id].landings.push_back(Landing { op, place, note });
        self.expect(id, Intake::Write(to));
        Ok(())
    }

    pub(super) fn on_read(
        &mut self,
        id: LinkId,
        op: u64,
        place: Place,
        len: u64,
    ) -> Result<(), Violation> {
        let from = self.part_for(id, place, Rights::READ, len)?;
        self.owe(id, Reply::Data { op, from });
        Ok(())
    }

    /// Answers a read. Returns whether there was room.
    pub(super) fn send_data(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        op: u64,
        from: &Memory,
    ) -> bool {
        let link = &mut self.links[id];
        if from.len() > EAGER_LIMIT {
            let written = link.write(wires, Frame::ReadBulk { op }, 0, false).is_some();
            if written {
                self.lend_window(wires, id, Action::Push, from);
            }
            return written;
        }
        let Some(space) = link.write(wires, Frame::ReadData { op }, from.len(), false) else {
            return false;
        };
        if let Err(error) = from.read(0, space) {
            // The frame is already queued, and must not leave.
            wires.close(link.wire);
            self.device_failed(id, &error);
        }
        true
    }

    pub(super) fn lend_window(
        &mut self,
        wires: &mut Wires,
        id: LinkId,
        action: Action,
        part: &Memory,
    ) {
        let link = &mut self.links[id];
        link.serving += 1;
        let purpose = Purpose::Serve { link: id, write: action == Action::Pull };
        wires
            .transfer(link.wire, action, &mut part.into(), part.len(), purpose)
            .expect("a stream takes host memory as it is");
    }

    /// Bulk writes land in the order that they were announced.
    pub(super) fn on_served(&mut self, id: LinkId, write: bool, done: bool) {
        let link = &mut self.links[id];
        link.serving -= 1;
        let landing = if write { link.landings.pop_front() } else { None };
        if let Some(Landing { op, place, note }) = landing.filter(|_| done) {
            match note.map_or(Ok(()), |note| self.on_note(id, place.key, note)) {
                Ok(()) => self.owe(id, Reply::Frame(Frame::Done { op, failed: false })),
                Err(violation) => self.violated(id, violation),
            }
        }
    }
}
