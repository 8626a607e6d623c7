//! Atomic operations on a peer's region.

use weft_fabric::Action;
use weft_fabric::atomic::{Atomic, Datatype, Op};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Endpoint, Error, Failed, Pending, Remote};

/// What an atomic does to an element of the region, given an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Leaves it, and ignores the operand.
    Load,
    /// Replaces it.
    Swap,
    /// Adds to it. Integers wrap.
    Add,
    /// Multiplies it. Integers wrap.
    Multiply,
    /// Keeps the lesser.
    Min,
    /// Keeps the greater.
    Max,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

/// A type that atomics work on: an integer of 8 to 128 bits, `f32` or `f64`.
pub trait Number: Typed + FromBytes + IntoBytes + Immutable + Send + 'static {}

/// Keeps other crates from implementing [`Number`].
pub trait Typed {
    #[doc(hidden)]
    const DATATYPE: Datatype;
}

macro_rules! numbers {
    ($($type:ty: $datatype:ident),*) => {$(
        impl Number for $type {}

        impl Typed for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

numbers!(i8: I8, i16: I16, i32: I32, i64: I64, i128: I128, f32: F32);
numbers!(u8: U8, u16: U16, u32: U32, u64: U64, u128: U128, f64: F64);

type Started<T> = Result<Pending<Vec<T>>, Failed<Vec<T>>>;

impl Endpoint {
    /// Starts to apply `op` to as many elements as there are `operands`, up to 4 KiB. Each element
    /// changes atomically. The vector comes back holding their previous values.
    pub fn atomic<T: Number>(
        &mut self,
        at: Remote,
        op: AtomicOp,
        operands: Vec<T>,
    ) -> Result<Pending<Vec<T>>, Failed<Vec<T>>> {
        let op = match op {
            AtomicOp::Load => return self.fetch(at, Op::Read, Box::default(), operands),
            AtomicOp::Swap => Op::Write,
            AtomicOp::Add => Op::Sum,
            AtomicOp::Multiply => Op::Product,
            AtomicOp::Min => Op::Min,
            AtomicOp::Max => Op::Max,
            AtomicOp::And => Op::BitAnd,
            AtomicOp::Or => Op::BitOr,
            AtomicOp::Xor => Op::BitXor,
        };
        self.fetch(at, op, operands.as_bytes().into(), operands)
    }

    /// Starts to replace each element that equals its `expected` value by its `new` one. The
    /// vector comes back holding their previous values.
    pub fn compare_swap<T: Number>(
        &mut self,
        at: Remote,
        expected: &[T],
        new: Vec<T>,
    ) -> Result<Pending<Vec<T>>, Failed<Vec<T>>> {
        if expected.len() != new.len() {
            return invalid("there must be as many expected values as new ones", new);
        }
        self.fetch(at, Op::SwapIfEqual, [new.as_bytes(), expected.as_bytes()].concat().into(), new)
    }

    fn fetch<T: Number>(
        &mut self,
        at: Remote,
        op: Op,
        operands: Box<[u8]>,
        old: Vec<T>,
    ) -> Started<T> {
        let Some(atomic) = Atomic::new(T::DATATYPE, op, true) else {
            return invalid("bitwise atomics need an integer type", old);
        };
        self.access(at, old, |rma_iovs| Action::Atomic { rma_iovs, atomic, operands, data: None })
    }
}

fn invalid<T: Number>(reason: &str, buffer: Vec<T>) -> Started<T> {
    Err(Failed { error: Error::Invalid(reason.into()), buffer })
}
