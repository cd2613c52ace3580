//! Atomics. The engine fetches one number at a time, so a fetching array is posted number by number.

use weftline::{AtomicOp, Completion, Context, RemoteWindow, RmaOp};

use super::{Access, ORDERED, Op, Role, State, check_inject};
use crate::cq::{Entry, Failure};
use crate::errno::{Errno, Outcome};
use crate::sys::*;
use crate::user::{Parts, Span};

/// The operands are copied, to the stack if there are this few bytes of them.
const FEW_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    Update,
    Fetch,
    Compare,
}

#[derive(Clone, Copy)]
pub struct Atomic {
    pub sort: Sort,
    pub datatype: fi_datatype,
    pub op: fi_op,
}

/// The bytes of a number, if it is of a type that the engine has.
fn width(datatype: fi_datatype) -> Option<usize> {
    match datatype {
        FI_INT32 | FI_UINT32 | FI_FLOAT => Some(4),
        FI_INT64 | FI_UINT64 | FI_DOUBLE => Some(8),
        _ => None,
    }
}

/// Runs `$body` with `$number` as the type of `$datatype`.
macro_rules! typed {
    ($datatype:expr, $number:ident => $body:expr) => {
        typed!($datatype, $number => $body; FI_INT32 i32, FI_UINT32 u32, FI_INT64 i64, FI_FLOAT f32, FI_DOUBLE f64, _ u64)
    };
    ($datatype:expr, $number:ident => $body:expr; $($pattern:tt $type:ty),*) => {
        match $datatype {
            $($pattern => {
                type $number = $type;
                $body
            })*
        }
    };
}

impl Atomic {
    pub const MOST_NUMBERS: usize = 1 << 20;

    /// The bytes of a number, if the operation is supported.
    pub fn check(self) -> Outcome<usize> {
        let is_integer = !matches!(self.datatype, FI_FLOAT | FI_DOUBLE);
        let is_known = match (self.sort, self.op) {
            (Sort::Compare, op) => op == FI_CSWAP && is_integer,
            (sort, FI_ATOMIC_READ) => sort == Sort::Fetch,
            (_, FI_BOR | FI_BAND | FI_BXOR) => is_integer,
            (_, op) => matches!(op, FI_MIN | FI_MAX | FI_SUM | FI_ATOMIC_WRITE),
        };
        width(self.datatype).filter(|_| is_known).ok_or(Errno::NOT_ALLOWED)
    }

    fn engine_op<T>(self, compare: impl FnOnce() -> T) -> AtomicOp<T> {
        match self.op {
            FI_MIN => AtomicOp::Min,
            FI_MAX => AtomicOp::Max,
            FI_SUM => AtomicOp::Add,
            FI_BAND => AtomicOp::And,
            FI_BXOR => AtomicOp::Xor,
            FI_ATOMIC_WRITE => AtomicOp::Swap,
            FI_CSWAP => AtomicOp::CompareSwap(compare()),
            // A read is an or with zero.
            _ => AtomicOp::Or,
        }
    }

    fn fetch<'c>(
        self,
        context: &'c mut Context,
        (window, address): (RemoteWindow, u64),
        [operand, compare]: [&[u8]; 2],
    ) -> RmaOp<'c> {
        let datatype = match (self.op, self.datatype) {
            (FI_ATOMIC_READ, FI_FLOAT) => FI_UINT32,
            (FI_ATOMIC_READ, FI_DOUBLE) => FI_UINT64,
            (_, datatype) => datatype,
        };
        typed!(datatype, T => {
            let number = |bytes: &[u8]| T::from_ne_bytes(bytes.first_chunk().copied().unwrap_or_default());
            context.fetch_atomic(window, address, self.engine_op(|| number(compare)), number(operand))
        })
    }

    fn update<'c>(
        self,
        context: &'c mut Context,
        (window, address): (RemoteWindow, u64),
        bytes: &[u8],
    ) -> RmaOp<'c> {
        typed!(self.datatype, T => {
            let (op, numbers) = (self.engine_op(T::default), bytes.as_chunks().0);
            let each = numbers.iter().map(|&bytes| T::from_ne_bytes(bytes));
            match numbers {
                &[one] => context.atomic(window, address, op, T::from_ne_bytes(one)),
                _ if bytes.len() <= FEW_BYTES => {
                    let mut few = [T::default(); FEW_BYTES / size_of::<T>()];
                    few.iter_mut().zip(each).for_each(|(place, number)| *place = number);
                    context.accumulate(window, address, op, &few[..numbers.len()])
                }
                _ => context.accumulate(window, address, op, &Vec::from_iter(each)),
            }
        })
    }
}

/// A fetching atomic on other than one number.
pub(super) struct Array {
    atomic: Atomic,
    access: Access,
    flags: u64,
    width: usize,
    operands: [Vec<u8>; 2],
    results: Vec<Span>,
    posted: usize,
    ended: usize,
    failure: Option<Box<Failure>>,
}

pub(super) fn deliver(done: &Completion, result: Span) -> weftline::Result<()> {
    match result.len {
        4 => done.fetched::<u32>().map(|old| result.write(&old.to_ne_bytes())),
        _ => done.fetched::<u64>().map(|old| result.write(&old.to_ne_bytes())),
    }
}

fn gathered(parts: &Parts) -> Vec<u8> {
    let mut bytes = vec![0; parts.len];
    parts.copy_to(&mut bytes);
    bytes
}

impl State {
    /// `FI_ATOMIC_READ` comes with no operands.
    pub fn atomic(
        &mut self,
        atomic: Atomic,
        access: Access,
        [operands, compares, results]: [Parts; 3],
    ) -> Outcome {
        let fetches = atomic.sort != Sort::Update;
        let entry_flags = FI_ATOMIC | if fetches { FI_READ } else { FI_WRITE };
        self.allow_tx(entry_flags)?;
        let (width, flags) = (atomic.check()?, self.access_flags(&access));
        let len = if atomic.op == FI_ATOMIC_READ { results.len } else { operands.len };
        let is_short =
            (fetches && results.len < len) || (atomic.sort == Sort::Compare && compares.len < len);
        if is_short || len == 0 || (access.notify.is_some() && len != width) {
            return Errno::INVALID
                .because("an atomic needs numbers, and a result and a value to compare for each");
        }
        if len / width > Atomic::MOST_NUMBERS {
            return Errno::TOO_LONG
                .because("the atomic has more numbers than fi_atomicvalid allows");
        }
        if flags & FI_INJECT != 0 {
            check_inject(operands.len)?;
        }
        let (mut op, user) =
            (Op::new(&access.ticket, &self.tx, entry_flags, len), self.ops.vacant_key());
        match (operands.single(), compares.single(), results.single()) {
            (single, ..) if !fetches => {
                let copy = if single.is_none() { gathered(&operands) } else { Vec::new() };
                let bytes = single.as_ref().map_or(&copy[..], Span::bytes);
                self.with_window(&access, |state, window| {
                    let op = atomic.update(state.core.context()?, (window, access.address), bytes);
                    Ok(access.post(op, flags, user as u64))
                })?;
            }
            (Some(operand), Some(compare), Some(result)) if len == width => {
                self.fetch_one(
                    atomic,
                    &access,
                    [operand.bytes(), compare.bytes()],
                    flags,
                    user as u64,
                )?;
                op.role = Role::Fetch(result.part(0, width));
            }
            _ => {
                self.core.context().and(self.peers.target(access.peer))?;
                let numbers = |&span: &Span| {
                    (0..span.len / width).map(move |at| span.part(at * width, width))
                };
                let results = results.spans().iter().flat_map(numbers).take(len / width).collect();
                let (operands, (posted, ended, failure)) =
                    ([&operands, &compares].map(gathered), Default::default());
                let array = Array {
                    atomic,
                    access,
                    flags,
                    width,
                    operands,
                    results,
                    posted,
                    ended,
                    failure,
                };
                (op.role, self.unposted) = (Role::Array(Box::new(array)), Some(user));
            }
        }
        self.ops.insert(op);
        self.post_array();
        self.posted(flags);
        Ok(())
    }

    fn fetch_one(
        &mut self,
        atomic: Atomic,
        access: &Access,
        operands: [&[u8]; 2],
        flags: u64,
        user: u64,
    ) -> Outcome {
        self.with_window(access, |state, window| {
            let op = atomic.fetch(state.core.context()?, (window, access.address), operands);
            Ok(access.post(op, flags, user))
        })
    }

    fn take_array(&mut self, index: usize) -> Box<Array> {
        let Role::Array(array) = std::mem::replace(&mut self.ops[index].role, Role::Plain) else {
            unreachable!("it is an array")
        };
        array
    }

    /// Ends an array if that is due, and otherwise puts it back.
    fn settle_array(&mut self, index: usize, array: Box<Array>) {
        if array.ended < array.posted || self.unposted == Some(index) {
            self.ops[index].role = Role::Array(array);
            return;
        }
        let Op { context, flags, len, reports, .. } = self.ops.remove(index);
        self.report(
            Entry { context, flags, len, failure: array.failure, ..Entry::default() },
            reports,
        );
    }

    pub(super) fn post_array(&mut self) {
        let Some(index) = self.unposted.take() else { return };
        let mut array = self.take_array(index);
        while array.posted < array.results.len() && array.failure.is_none() {
            let (at, is_last) =
                (array.posted * array.width, array.posted + 1 == array.results.len());
            let access =
                Access { address: array.access.address.saturating_add(at as u64), ..array.access };
            let left_out = if at > 0 { FI_FENCE | ORDERED } else { 0 }
                | if is_last { 0 } else { FI_REMOTE_CQ_DATA };
            let operands =
                array.operands.each_ref().map(|bytes| bytes.get(at..).unwrap_or_default());
            let user = (array.posted as u64) << 32 | index as u64;
            match self.fetch_one(
                array.atomic,
                &access,
                operands,
                array.flags & !left_out | FI_MORE,
                user,
            ) {
                Ok(()) => array.posted += 1,
                Err(Errno::AGAIN) => {
                    self.unposted = Some(index);
                    break;
                }
                Err(errno) => {
                    array.failure = Some(Failure::new(errno, "an atomic was refused; see the log"))
                }
            }
        }
        self.core.context().into_iter().for_each(Context::submit);
        self.settle_array(index, array);
    }

    pub(super) fn on_element(&mut self, index: usize, done: &Completion) {
        let mut array = self.take_array(index);
        array.ended += 1;
        if let Err(error) = deliver(done, array.results[(done.user >> 32) as usize]) {
            array.failure.get_or_insert_with(|| Failure::new(Errno::of(&error), error));
        }
        self.settle_array(index, array);
    }
}
