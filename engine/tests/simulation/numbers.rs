//! Random atomics, and the model's own arithmetic for them.

use weftline::{AtomicOp, Completion, Context, Number, RemoteWindow, RmaOp};

use crate::dice::Dice;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Type {
    U64,
    I32,
    F64,
}

/// An atomic on an array. Numbers are kept as small integers, which every type holds exactly.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    kind: Type,
    op: AtomicOp<i64>,
    count: usize,
    /// The first number's old value and operand. Each later one's are one and two more.
    old: i64,
    operand: i64,
    pub fetch: bool,
}

impl Atomic {
    /// An addition to one `u64`.
    pub fn add(operand: u64, fetch: bool) -> Self {
        let operand = operand as i64;
        Self { kind: Type::U64, op: AtomicOp::Add, count: 1, old: 0, operand, fetch }
    }

    /// With `for_a_nic`, it is one that a NIC can do.
    pub fn choose(dice: &mut Dice, for_a_nic: bool) -> Self {
        use AtomicOp::{Add, And, CompareSwap, Max, Min, Or, Swap, Xor};
        let (old, operand) = (dice.below(2000) as i64 - 1000, dice.below(2000) as i64 - 1000);
        let compare = CompareSwap(old + i64::from(dice.percent(25)));
        let fetch = dice.percent(40);
        if for_a_nic {
            let op = dice.pick(&[Add, compare]);
            return Self { kind: Type::U64, op, count: 1, old, operand, fetch };
        }
        let kind = dice.pick(&[Type::U64, Type::I32, Type::F64]);
        let ops = [Add, Min, Max, Swap, And, Or, Xor, compare];
        let op = dice.pick(&ops[..if kind == Type::F64 { 4 } else { 8 }]);
        let many = if dice.percent(4) { 1030 } else { dice.pick(&[1, 1, 2, 9]) };
        Self { kind, op, count: if fetch { 1 } else { many }, old, operand, fetch }
    }

    pub fn suits_a_nic(&self) -> bool {
        let simple = matches!(self.op, AtomicOp::Add | AtomicOp::CompareSwap(_));
        simple && self.kind == Type::U64 && self.count == 1
    }

    pub fn len(&self) -> usize {
        self.count * if self.kind == Type::I32 { 4 } else { 8 }
    }

    fn encode(&self, number: impl Fn(i64) -> i64) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        for number in (0..self.count as i64).map(number) {
            match self.kind {
                Type::U64 => bytes.extend_from_slice(&number.to_ne_bytes()),
                Type::I32 => bytes.extend_from_slice(&(number as i32).to_ne_bytes()),
                Type::F64 => bytes.extend_from_slice(&(number as f64).to_ne_bytes()),
            }
        }
        bytes
    }

    pub fn before(&self) -> Vec<u8> {
        self.encode(|position| self.old + position)
    }

    pub fn after(&self) -> Vec<u8> {
        self.encode(|position| {
            let (old, operand) = (self.old + position, self.operand + 2 * position);
            let smaller =
                if self.kind == Type::U64 { (operand as u64) < old as u64 } else { operand < old };
            match self.op {
                AtomicOp::Add => old + operand,
                AtomicOp::And => old & operand,
                AtomicOp::Or => old | operand,
                AtomicOp::Xor => old ^ operand,
                AtomicOp::Min if !smaller => old,
                AtomicOp::Max if smaller => old,
                AtomicOp::CompareSwap(expected) if expected != old => old,
                _ => operand,
            }
        })
    }

    /// The bytes of the number that a completion has fetched.
    pub fn fetched(&self, done: &Completion) -> Vec<u8> {
        match self.kind {
            Type::U64 => done.fetched::<u64>().unwrap().to_ne_bytes().into(),
            Type::I32 => done.fetched::<i32>().unwrap().to_ne_bytes().into(),
            Type::F64 => done.fetched::<f64>().unwrap().to_ne_bytes().into(),
        }
    }

    pub fn start<'c>(&self, context: &'c mut Context, to: RemoteWindow, at: u64) -> RmaOp<'c> {
        match self.kind {
            Type::U64 => self.start_as(context, to, at, |number| number as u64),
            Type::I32 => self.start_as(context, to, at, |number| number as i32),
            Type::F64 => self.start_as(context, to, at, |number| number as f64),
        }
    }

    fn start_as<'c, T: Number>(
        &self,
        context: &'c mut Context,
        window: RemoteWindow,
        offset: u64,
        convert: fn(i64) -> T,
    ) -> RmaOp<'c> {
        let op = match self.op {
            AtomicOp::Add => AtomicOp::Add,
            AtomicOp::And => AtomicOp::And,
            AtomicOp::Or => AtomicOp::Or,
            AtomicOp::Xor => AtomicOp::Xor,
            AtomicOp::Min => AtomicOp::Min,
            AtomicOp::Max => AtomicOp::Max,
            AtomicOp::CompareSwap(expected) => AtomicOp::CompareSwap(convert(expected)),
            _ => AtomicOp::Swap,
        };
        let operands: Vec<_> =
            (0..self.count as i64).map(|position| convert(self.operand + 2 * position)).collect();
        match operands[..] {
            [operand] if self.fetch => context.fetch_atomic(window, offset, op, operand),
            [operand] => context.atomic(window, offset, op, operand),
            _ => context.accumulate(window, offset, op, &operands),
        }
    }
}
