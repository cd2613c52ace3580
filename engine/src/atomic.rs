//! Atomic operations, the numbers that they work on, and their arithmetic.

use crate::{Error, Result};

/// What an atomic does to a number in a window, given an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum AtomicOp<T> {
    /// Adds the operand. Integers wrap.
    Add,
    /// Bitwise and, on integers.
    And,
    /// Bitwise or, on integers.
    Or,
    /// Bitwise exclusive or, on integers.
    Xor,
    /// Keeps the smaller. Of a number and a NaN it keeps the number.
    Min,
    /// Keeps the larger, likewise.
    Max,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the integer equals this value.
    CompareSwap(T),
}

/// Who carries out the atomics on some memory. A CPU's and a NIC's are not atomic with each other,
/// so all windows on one [`Memory`](crate::Memory) share a domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicDomain {
    /// The target's CPU, when the window's context polls. Every operation works on every transport.
    #[default]
    Cpu,
    /// The target's RDMA device, with no help from its CPU. Only `Add` and `CompareSwap` on one
    /// 64-bit integer work, and only over verbs.
    Nic,
}

mod sealed {
    /// The order is the wire's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Type {
        U32,
        I32,
        U64,
        I64,
        F32,
        F64,
    }

    pub trait Bits: Copy {
        const TYPE: Type;
        fn bits(self) -> u64;
        fn with_bits(bits: u64) -> Self;
    }
}
pub(crate) use sealed::Type;

/// A number that atomics work on: `u32`, `i32`, `u64`, `i64`, `f32` or `f64`.
pub trait Number: sealed::Bits {}

macro_rules! numbers {
    ($($number:ty, $name:ident, $word:ty;)*) => {$(
        impl sealed::Bits for $number {
            const TYPE: Type = Type::$name;

            #[inline]
            fn bits(self) -> u64 {
                <$word>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            #[inline]
            fn with_bits(bits: u64) -> Self {
                Self::from_ne_bytes((bits as $word).to_ne_bytes())
            }
        }

        impl Number for $number {}
    )*};
}

numbers! { u32, U32, u32; i32, I32, u32; u64, U64, u64; i64, I64, u64; f32, F32, u32; f64, F64, u64; }

/// An [`AtomicOp`] and its type of number, which make sense together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spec {
    /// With the value to compare as bits.
    pub(crate) op: AtomicOp<u64>,
    ty: Type,
}

impl Spec {
    #[inline]
    pub(crate) fn new<T: Number>(op: AtomicOp<T>) -> Result<Self> {
        let (code, compare) = op.code();
        Self::from_code(code | (T::TYPE as u8) << 4, compare.map_or(0, T::bits)).ok_or_else(|| {
            Error::invalid("and, or, xor and compare-and-swap work on integers, not on floats")
        })
    }

    /// The operation and the type in one byte, and the value to compare.
    #[inline]
    pub(crate) fn code(self) -> (u8, u64) {
        let (code, compare) = self.op.code();
        (code | (self.ty as u8) << 4, compare.unwrap_or(0))
    }

    #[inline]
    pub(crate) fn from_code(code: u8, compare: u64) -> Option<Self> {
        use AtomicOp::*;
        let op = *[Add, Min, Max, Swap, And, Or, Xor, CompareSwap(compare)]
            .get(usize::from(code & 15))?;
        let ty = *[Type::U32, Type::I32, Type::U64, Type::I64, Type::F32, Type::F64]
            .get(usize::from(code >> 4))?;
        (code & 15 < 4 || !matches!(ty, Type::F32 | Type::F64)).then_some(Self { op, ty })
    }

    /// The size of one number.
    #[inline]
    pub(crate) fn size(self) -> usize {
        if matches!(self.ty, Type::U32 | Type::I32 | Type::F32) { 4 } else { 8 }
    }

    #[inline]
    pub(crate) fn is_integer(self) -> bool {
        !matches!(self.ty, Type::F32 | Type::F64)
    }

    #[inline]
    pub(crate) fn suits_a_nic(self) -> bool {
        matches!(self.op, AtomicOp::Add | AtomicOp::CompareSwap(_))
            && matches!(self.ty, Type::U64 | Type::I64)
    }

    /// The bits of the number that replaces `old`.
    #[inline]
    pub(crate) fn combine(self, old: u64, operand: u64) -> u64 {
        use sealed::Bits;
        macro_rules! by_type {
            ($integer:ident, $float:path, $double:path) => {
                match self.ty {
                    Type::U32 => u32::with_bits(old).$integer(Bits::with_bits(operand)).bits(),
                    Type::I32 => i32::with_bits(old).$integer(Bits::with_bits(operand)).bits(),
                    Type::U64 => old.$integer(operand),
                    Type::I64 => i64::with_bits(old).$integer(Bits::with_bits(operand)).bits(),
                    Type::F32 => $float(f32::with_bits(old), f32::with_bits(operand)).bits(),
                    Type::F64 => $double(f64::with_bits(old), f64::with_bits(operand)).bits(),
                }
            };
        }
        match self.op {
            AtomicOp::Add => by_type!(wrapping_add, std::ops::Add::add, std::ops::Add::add),
            AtomicOp::Min => by_type!(min, f32::min, f64::min),
            AtomicOp::Max => by_type!(max, f32::max, f64::max),
            AtomicOp::And => old & operand,
            AtomicOp::Or => old | operand,
            AtomicOp::Xor => old ^ operand,
            AtomicOp::CompareSwap(expected) if old != expected => old,
            AtomicOp::Swap | AtomicOp::CompareSwap(_) => operand,
        }
    }
}

impl<T> AtomicOp<T> {
    /// Those that floats have come first.
    #[inline]
    fn code(self) -> (u8, Option<T>) {
        match self {
            Self::Add => (0, None),
            Self::Min => (1, None),
            Self::Max => (2, None),
            Self::Swap => (3, None),
            Self::And => (4, None),
            Self::Or => (5, None),
            Self::Xor => (6, None),
            Self::CompareSwap(expected) => (7, Some(expected)),
        }
    }
}

/// Appends numbers as the wire has them.
#[inline]
pub(crate) fn put_operands<T: Number>(bytes: &mut Vec<u8>, operands: &[T]) {
    for operand in operands {
        bytes.extend_from_slice(&operand.bits().to_le_bytes()[..size_of::<T>()]);
    }
}

/// The bits of one number of four or eight bytes from the wire.
#[inline]
pub(crate) fn operand(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}
