//! What the NICs do with requests, a step at a time. Each poll is a step, and a timer adds more.
//!
//! Requests start in order and complete in order. In between, a read or an atomic takes effect
//! late, so that anything of another kind overtakes it unless fenced. A write is acknowledged while
//! its bytes are still in the target's NIC. They land when a read, an atomic or a receive on the
//! same queue pair pushes them, or after [`HOLD`].

use std::time::Duration;

use super::datagrams::Envelope;
use super::memory::{Denial, LOCAL_KEY, Place, REMOTE_KEY, Store};
use super::queues::Entry;
use super::state::{Id, State};
use super::{Atomics, sys};

const HOLD: Duration = Duration::from_millis(30);
const FOR_EVER: u8 = 7;

pub(super) const LOCAL_LENGTH_ERROR: u32 = 1;
pub(super) const LOCAL_PROTECTION_ERROR: u32 = 4;
pub(super) const INVALID_REQUEST: u32 = 9;
pub(super) const REMOTE_ACCESS_ERROR: u32 = 10;
pub(super) const REMOTE_OPERATION_ERROR: u32 = 11;
pub(super) const NOT_READY_ERROR: u32 = 13;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Queued,
    /// A read or an atomic that has left, and has not touched memory yet.
    Started,
    Ended(u32),
}

#[derive(Default)]
pub(super) struct Request {
    pub(super) wr_id: u64,
    pub(super) number: u64,
    pub(super) opcode: u32,
    pub(super) signalled: bool,
    pub(super) fenced: bool,
    pub(super) immediate: u32,
    pub(super) remote: sys::AtomicWr,
    pub(super) len: u32,
    pub(super) pieces: Vec<sys::Sge>,
    pub(super) inline: Option<Vec<u8>>,
    pub(super) envelope: Option<Envelope>,
    pub(super) stage: Stage,
    /// The step at which its next stage may begin.
    pub(super) due: u64,
    pub(super) found_no_receive: bool,
}

/// Why a request did not succeed in this step.
pub(super) enum Setback {
    Wait,
    Fail(u32),
}

pub(super) type Attempt<T = ()> = Result<T, Setback>;

impl State {
    pub(super) fn step(&mut self) {
        self.steps += 1;
        self.finish_atomic();
        self.carry_delayed();
        if self.busy.is_empty() {
            return;
        }
        for id in self.busy.iter().copied().collect::<Vec<_>>() {
            self.complete(id);
            self.advance(id);
            if self.pairs[id]
                .held
                .first()
                .is_some_and(|write| !self.stopped && self.now - write.since > HOLD)
            {
                self.land(id);
            }
            if self.pairs[id].requests.is_empty() && self.pairs[id].held.is_empty() {
                self.busy.remove(&id);
            }
        }
    }

    /// Reports the requests at the front that have ended. A failed queue pair reports them all.
    fn complete(&mut self, id: Id) {
        loop {
            let pair = &mut self.pairs[id];
            let status = match pair.requests.front().map(|request| request.stage) {
                Some(Stage::Ended(status)) => status,
                Some(_) if pair.attr.qp_state == sys::QPS_ERR => sys::WC_WR_FLUSH_ERR,
                _ => return,
            };
            let Some(request) = pair.requests.pop_front() else { return };
            let (cq, number) = (pair.send_cq, pair.number);
            if status != sys::WC_SUCCESS {
                // Whatever follows a failure is flushed, even if it has taken effect.
                pair.requests.iter_mut().for_each(|later| later.stage = Stage::Queued);
                self.break_pair(id, None);
            } else if !request.signalled {
                continue;
            }
            let mut completion = self.completion(request.wr_id, status, number);
            if status == sys::WC_SUCCESS {
                // By the request's opcode: write, write, send, send, read, swap, add.
                completion.opcode = [1, 1, 0, 0, 2, 3, 4][request.opcode as usize];
                completion.wc_flags = 0;
            }
            self.report(cq, Entry { completion, pair: id, frees: Some(request.number) });
        }
    }

    fn advance(&mut self, id: Id) {
        let mut requests = std::mem::take(&mut self.pairs[id].requests);
        let most_fetches = self.pairs[id].attr.max_rd_atomic;
        // The earlier reads and atomics that are still to take effect.
        let mut earlier = [0, 0];
        for request in &mut requests {
            let fetches = request.opcode >= sys::WR_RDMA_READ;
            let kind = usize::from(request.opcode > sys::WR_RDMA_READ);
            let (due, in_flight) = (request.due <= self.steps, earlier[0] + earlier[1]);
            let attempt = match request.stage {
                _ if self.pairs[id].attr.qp_state != sys::QPS_RTS => break,
                Stage::Ended(sys::WC_SUCCESS) => continue,
                Stage::Ended(_) => break,
                Stage::Queued if !due || (request.fenced && in_flight > 0) => break,
                Stage::Queued if fetches && in_flight >= most_fetches => break,
                Stage::Queued if fetches => {
                    request.stage = Stage::Started;
                    request.due = self.steps + 4 + u64::from(self.random() % 12);
                    Err(Setback::Wait)
                }
                Stage::Queued => match request.envelope {
                    Some(envelope) => self.emit(id, request, envelope),
                    None => self.transmit(id, request),
                },
                Stage::Started if due && earlier[kind] == 0 => self.fetch(id, request),
                Stage::Started => Err(Setback::Wait),
            };
            match attempt {
                Ok(()) => {
                    request.stage = Stage::Ended(sys::WC_SUCCESS);
                    self.activity.carried += 1;
                }
                Err(Setback::Wait) if fetches => earlier[kind] += 1,
                Err(Setback::Wait) => break,
                Err(Setback::Fail(status)) => {
                    request.stage = Stage::Ended(status);
                    break;
                }
            }
        }
        self.pairs[id].requests = requests;
    }

    fn reach(&mut self, id: Id) -> Attempt<Id> {
        let responder = self.responder(id).map_err(|refusal| {
            self.refuse("modify_qp", refusal);
            Setback::Fail(INVALID_REQUEST)
        })?;
        let pair = &mut self.pairs[id];
        if let Some(responder) = responder {
            pair.unanswered_since = None;
            return Ok(responder);
        }
        let sys::QpAttr { timeout, retry_cnt, .. } = pair.attr;
        let patience = Duration::from_nanos(4096 << timeout) * (u32::from(retry_cnt) + 1);
        let waited = self.now - *pair.unanswered_since.get_or_insert(self.now);
        let for_ever =
            timeout == 0 || retry_cnt == FOR_EVER || self.nics[pair.device].never_gives_up;
        Err(match for_ever || waited < patience {
            true => Setback::Wait,
            false => Setback::Fail(sys::WC_RETRY_EXC_ERR),
        })
    }

    fn local(&mut self, id: Id, request: &Request, access: u32) -> Attempt<Vec<Place>> {
        let domain = self.pairs[id].domain;
        let places = request.pieces.iter().map(|&it| self.locate(domain, LOCAL_KEY, it, access));
        places.collect::<Result<_, _>>().map_err(|denial| {
            let text = match denial {
                Denial::Revoked => "a region that ended before the request did",
                Denial::Wrong(text) => text,
            };
            self.violate(format!("a request's local memory names {text}"));
            Setback::Fail(LOCAL_PROTECTION_ERROR)
        })
    }

    /// The target's memory. An empty access has none, and its key is not looked at.
    fn remote(&mut self, target: Id, request: &Request, access: u32) -> Attempt<Option<Place>> {
        let (pair, remote) = (&self.pairs[target], request.remote);
        let piece = sys::Sge { addr: remote.remote_addr, length: request.len, lkey: remote.rkey };
        let place = if pair.attr.qp_access_flags & access == 0 {
            Err(Denial::Wrong("a queue pair without the right"))
        } else if access == sys::ACCESS_REMOTE_ATOMIC && !piece.addr.is_multiple_of(8) {
            Err(Denial::Wrong("a word that is not aligned"))
        } else if request.len == 0 {
            Ok(None)
        } else {
            self.locate(pair.domain, REMOTE_KEY, piece, access).map(Some)
        };
        place.map_err(|denial| {
            match denial {
                // An origin cannot know that its target has just gone.
                Denial::Revoked => self.counts.revoked_keys += 1,
                Denial::Wrong(text) => self.violate(format!("a remote access names {text}")),
            }
            self.break_pair(target, Some(sys::EVENT_QP_ACCESS_ERR));
            Setback::Fail(REMOTE_ACCESS_ERROR)
        })
    }

    /// Carries out a send or a write. Only now is its source read.
    fn transmit(&mut self, id: Id, request: &mut Request) -> Attempt {
        let target = self.reach(id)?;
        let takes_receive = request.opcode != sys::WR_RDMA_WRITE;
        if takes_receive && self.receive_queues[self.pairs[target].srq].receives.is_empty() {
            let again = std::mem::replace(&mut request.found_no_receive, true);
            self.counts.not_ready += usize::from(!again);
            let for_ever = self.pairs[id].attr.rnr_retry == FOR_EVER;
            return Err(if for_ever { Setback::Wait } else { Setback::Fail(NOT_READY_ERROR) });
        }
        let bytes = self.gather(id, request)?;
        if request.opcode >= sys::WR_SEND {
            return self.receive(target, request, &bytes);
        }
        if let Some(place) = self.remote(target, request, sys::ACCESS_REMOTE_WRITE)? {
            self.hold(target, place, bytes);
        }
        if takes_receive { self.receive(target, request, &[]) } else { Ok(()) }
    }

    /// Reads the source of a send or a write.
    pub(super) fn gather(&mut self, id: Id, request: &mut Request) -> Attempt<Vec<u8>> {
        let mut bytes = Vec::new();
        match request.inline.take() {
            Some(inline) => bytes = inline,
            None => self.local(id, request, 0)?.iter().for_each(|it| it.append_to(&mut bytes)),
        }
        Ok(bytes)
    }

    pub(super) fn receive(&mut self, target: Id, request: &Request, bytes: &[u8]) -> Attempt {
        self.land(target);
        let pair = &self.pairs[target];
        let (cq, number, queue) = (pair.recv_cq, pair.number, &mut self.receive_queues[pair.srq]);
        let (domain, (wr_id, pieces)) =
            (queue.domain, queue.receives.pop_front().ok_or(Setback::Wait)?);
        let locate = |&piece| self.locate(domain, LOCAL_KEY, piece, sys::ACCESS_LOCAL_WRITE);
        let status = match pieces.iter().map(locate).collect::<Result<Vec<_>, _>>() {
            Ok(places) if places.iter().map(|it| it.len).sum::<usize>() >= bytes.len() => {
                scatter(&places, bytes);
                sys::WC_SUCCESS
            }
            Ok(_) => {
                self.violate("a send is longer than the receive that it met".into());
                LOCAL_LENGTH_ERROR
            }
            Err(Denial::Wrong(text)) => {
                self.violate(format!("a receive names {text}"));
                LOCAL_PROTECTION_ERROR
            }
            // A receive cannot be taken back, so ending its region is the way to be rid of it.
            Err(Denial::Revoked) => LOCAL_PROTECTION_ERROR,
        };
        let mut completion = self.completion(wr_id, status, number);
        if status == sys::WC_SUCCESS {
            let writes = request.opcode == sys::WR_RDMA_WRITE_WITH_IMM;
            completion.opcode = if writes { sys::WC_RECV_RDMA_WITH_IMM } else { sys::WC_RECV };
            (completion.byte_len, completion.wc_flags) = (request.len, 0);
            if request.opcode != sys::WR_SEND {
                (completion.imm_data, completion.wc_flags) = (request.immediate, sys::WC_WITH_IMM);
            }
            if let Some(envelope) = request.envelope {
                envelope.stamp(&mut completion);
            }
        }
        self.report(cq, Entry { completion, pair: target, frees: None });
        if status == sys::WC_SUCCESS {
            return Ok(());
        }
        self.break_pair(target, Some(sys::EVENT_QP_FATAL));
        Err(Setback::Fail(REMOTE_OPERATION_ERROR))
    }

    /// Carries out a read or an atomic. It sees every write taken so far, later ones too.
    fn fetch(&mut self, id: Id, request: &Request) -> Attempt {
        let target = self.reach(id)?;
        let reads = request.opcode == sys::WR_RDMA_READ;
        let access = if reads { sys::ACCESS_REMOTE_READ } else { sys::ACCESS_REMOTE_ATOMIC };
        // An empty read does not cross the bus, so it pushes nothing.
        let Some(place) = self.remote(target, request, access)? else { return Ok(()) };
        let results = self.local(id, request, sys::ACCESS_LOCAL_WRITE)?;
        self.land(target);
        let mut bytes = Vec::new();
        place.append_to(&mut bytes);
        if let Some(word) = bytes.first_chunk_mut().filter(|_| !reads) {
            let (old, operands) = (u64::from_ne_bytes(*word), request.remote);
            let new = match request.opcode {
                sys::WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(operands.compare_add),
                _ if old == operands.compare_add => operands.swap,
                _ => old,
            };
            self.store = Some(Store(place, new));
            if self.nics[self.pairs[id].device].atomics == Atomics::BigEndian {
                *word = old.to_be_bytes();
            }
        }
        scatter(&results, &bytes);
        Ok(())
    }
}

fn scatter(places: &[Place], mut bytes: &[u8]) {
    for place in places {
        let (part, rest) = bytes.split_at(place.len.min(bytes.len()));
        place.fill(0, part);
        bytes = rest;
    }
}
