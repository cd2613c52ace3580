//! Gathers a context's [`Report`].

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Protocol;
use super::link::State;
use super::receive::{RX, UNKEPT};
use crate::{
    Kind, LinkReport, LinkState, Listed, MessageReport, OperationReport, ReceiveReport, Report,
    Request,
};

const MOST_LISTED: usize = 16;

/// The oldest of `all`, which are ranked by a key that is greatest for the oldest.
fn list<K: Ord, T, R>(all: impl Iterator<Item = (K, T)>, make: impl Fn(T) -> R) -> Listed<R> {
    let mut all: Vec<_> = all.collect();
    all.sort_by(|(first, _), (second, _)| second.cmp(first));
    let count = all.len();
    Listed { count, oldest: all.into_iter().take(MOST_LISTED).map(|(_, it)| make(it)).collect() }
}

impl Protocol {
    pub(super) fn age(&self, born: u32) -> Duration {
        Duration::from_millis(self.stamp().wrapping_sub(born).into())
    }

    /// What `request` is, with the time of its post.
    fn outline(&self, request: Request, kind: Kind, born: u32) -> OperationReport {
        let (user, target, len, waits_for) = Default::default();
        OperationReport { request, kind, user, target, len, age: self.age(born), waits_for }
    }

    pub(super) fn outline_op(&self, index: u32) -> OperationReport {
        let op = &self.ops[index];
        let outline = self.outline(Request::new(index, op.serial), self.kind_of(op), op.born);
        let target = Some(self.links[op.link].target);
        OperationReport { user: op.options.user, target, len: op.len, ..outline }
    }

    /// The flushes, disconnects and changes to windows, each with the time of its post.
    pub(super) fn outline_others(&self) -> Vec<(u32, OperationReport)> {
        let flushes = self
            .flushes
            .iter()
            .map(|(_, flush)| (Request::new(UNKEPT, flush.serial), Kind::Flush, flush.born, None));
        let disconnects = self
            .disconnects
            .iter()
            .map(|it| (it.request, Kind::Disconnect, it.born, Some(self.links[it.link].target)));
        let changes = self.served.values().flat_map(|served| &served.changes);
        let changes = changes.filter_map(|it| Some((it.request?, it.kind(), it.born, None)));
        let outline = |(request, kind, born, target)| {
            (born, OperationReport { target, ..self.outline(request, kind, born) })
        };
        flushes.chain(disconnects).chain(changes).map(outline).collect()
    }

    pub(super) fn explained(&self, outline: OperationReport) -> OperationReport {
        OperationReport { waits_for: self.explain(outline.request), ..outline }
    }

    pub(super) fn report_receive(&self, index: u32) -> ReceiveReport {
        let receive = &self.receives[index];
        self.describe_receive((
            Request::new(RX | index, receive.serial),
            receive.user,
            receive.born,
        ))
    }

    fn describe_receive(&self, (request, user, born): (Request, u64, u32)) -> ReceiveReport {
        let filter = self.filter_of(request).or(self.standing_of(request).map(|it| it.filter));
        let age = self.age(born);
        ReceiveReport { request, user, filter, age, waits_for: self.explain(request) }
    }

    pub(super) fn report_message(&self, index: u32) -> MessageReport {
        let held = &self.held[index];
        let (envelope, claimed) = (held.envelope, held.claim.is_some());
        MessageReport { envelope, claimed, age: self.age(held.born) }
    }

    pub(super) fn unmatched_elsewhere(&self) -> impl Iterator<Item = (usize, usize)> {
        let counts = self.shared.desks.iter().map(|desk| desk.unmatched.load(Ordering::Relaxed));
        counts.enumerate().filter(|&(context, count)| count > 0 && context != self.index())
    }

    fn report_links(&self) -> Vec<LinkReport> {
        let mut counts = vec![0; self.links.bound()];
        self.ops.iter().for_each(|(_, op)| counts[op.link as usize] += 1);
        let links = self.links.iter().map(|(id, link)| LinkReport {
            target: link.target,
            peer: link.peer_name.to_string(),
            state: match link.state {
                State::Ending => LinkState::Lost,
                _ if link.closing.is_some() => LinkState::Closing,
                State::Up => LinkState::Up,
                State::Resolving | State::Connecting | State::Open => LinkState::Connecting,
            },
            transport: link.info.as_ref().map(|info| info.transport),
            kind: link.info.as_ref().and_then(|info| info.kind),
            credit: link.credit,
            granted: link.account.granted(),
            held: link.account.held,
            operations: counts[id as usize],
        });
        links.collect()
    }

    pub(crate) fn report_state(&self) -> Report {
        let since = |serial: u32| self.serial().wrapping_sub(serial);
        let ops = self.ops.iter().filter(|(_, op)| !op.reported).map(|(at, _)| self.outline_op(at));
        let ops = ops.chain(self.outline_others().into_iter().map(|(_, outline)| outline));
        let ops = ops.map(|outline| ((outline.age, since(outline.request.serial())), outline));
        let receives = self
            .receives
            .iter()
            .map(|(index, it)| (Request::new(RX | index, it.serial), it.user, it.born));
        let receives = receives.chain(self.line.iter().map(|it| (it.request, it.user, it.born)));
        let receives =
            receives.chain(self.standing.iter().map(|it| (it.request, it.user, it.born)));
        let receives = receives.map(|it| ((self.age(it.2), since(it.0.serial())), it));
        let messages = self.held.iter().map(|(index, held)| {
            ((self.age(held.born), std::cmp::Reverse(self.unexpected.order(index))), index)
        });
        Report {
            context: self.index(),
            links: self.report_links(),
            operations: list(ops, |outline| self.explained(outline)),
            receives: list(receives, |it| self.describe_receive(it)),
            unmatched: list(messages, |index| self.report_message(index)),
            unmatched_elsewhere: self.unmatched_elsewhere().collect(),
            completions: self.tx.ready() + self.rx.ready(),
        }
    }
}
