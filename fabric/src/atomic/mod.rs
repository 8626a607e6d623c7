//! Remote atomics: which exist, what they compute, and how they are applied to memory.

mod arithmetic;
mod memory;
#[cfg(test)]
mod tests;

pub(crate) use memory::apply;

/// The most bytes that one atomic operation changes.
pub const ATOMIC_LIMIT: usize = 4096;

macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$item_doc:meta])* $item:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name { $($(#[$item_doc])* $item,)* }

        impl $name {
            /// All of them, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$item,)*];

            /// The one that libfabric and the wire know by `number`.
            pub fn from_number(number: u32) -> Option<Self> {
                Self::ALL.get(number as usize).copied()
            }
        }
    };
}

numbered! {
    /// The type of the elements. The long ones are C's `long double`.
    #[allow(missing_docs)]
    Datatype {
        I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64, LongDouble,
        ComplexLongDouble, I128, U128, F16, BFloat16, F8E4M3, F8E5M2,
    }
}

numbered! {
    /// What becomes of a target element `t`, given an operand `o` and a compare value `c`.
    Op {
        /// The lesser of `t` and `o`.
        Min,
        /// The greater of `t` and `o`.
        Max,
        /// `t + o`
        Sum,
        /// `t * o`
        Product,
        /// `t || o`
        LogicalOr,
        /// `t && o`
        LogicalAnd,
        /// `t | o`
        BitOr,
        /// `t & o`
        BitAnd,
        /// 1 if exactly one of `t` and `o` is zero, otherwise 0.
        LogicalXor,
        /// `t ^ o`
        BitXor,
        /// `t`
        Read,
        /// `o`
        Write,
        /// `o` if `c == t`.
        SwapIfEqual,
        /// `o` if `c != t`.
        SwapIfNotEqual,
        /// `o` if `c <= t`.
        SwapIfLessOrEqual,
        /// `o` if `c < t`.
        SwapIfLess,
        /// `o` if `c >= t`.
        SwapIfGreaterOrEqual,
        /// `o` if `c > t`.
        SwapIfGreater,
        /// `o` in the bits that `c` sets.
        MaskedSwap,
        /// `t - o`
        Difference,
    }
}

impl Datatype {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | BFloat16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 => 8,
            I128 | U128 | LongDouble | ComplexF64 => 16,
            ComplexLongDouble => 32,
        }
    }

    fn is_integer(self) -> bool {
        use Datatype::*;
        matches!(self, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | I128 | U128)
    }

    fn is_ordered(self) -> bool {
        !matches!(self, Self::ComplexF32 | Self::ComplexF64 | Self::ComplexLongDouble)
    }
}

impl Op {
    /// Whether it takes a compare value.
    pub fn compares(self) -> bool {
        (Self::SwapIfEqual as u8..=Self::MaskedSwap as u8).contains(&(self as u8))
    }
}

/// An operation on a type for which it is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    datatype: Datatype,
    op: Op,
    fetch: bool,
}

impl Atomic {
    /// `None` if fi_atomic(3) does not define the combination. Reads and swaps must `fetch`.
    pub fn new(datatype: Datatype, op: Op, fetch: bool) -> Option<Self> {
        use Op::*;
        let defined = match op {
            BitOr | BitAnd | BitXor | MaskedSwap => datatype.is_integer(),
            Min | Max | SwapIfLess | SwapIfLessOrEqual | SwapIfGreater | SwapIfGreaterOrEqual => {
                datatype.is_ordered()
            }
            _ => true,
        };
        let must_fetch = op == Read || op.compares();
        (defined && (fetch || !must_fetch)).then_some(Self { datatype, op, fetch })
    }

    /// The type of the elements.
    pub fn datatype(self) -> Datatype {
        self.datatype
    }

    /// The operation.
    pub fn op(self) -> Op {
        self.op
    }

    /// Whether the old values come back.
    #[inline]
    pub fn fetches(self) -> bool {
        self.fetch
    }

    /// The bytes of operands and compare values that go with `len` bytes of target.
    pub fn operands_len(self, len: usize) -> usize {
        match self.op {
            Op::Read => 0,
            op if op.compares() => 2 * len,
            _ => len,
        }
    }

    /// The length of the target, if `rma_iovs` hold whole elements, within the limit, and agree
    /// with the length of the operands.
    #[inline(always)]
    pub fn target_len(self, rma_iovs: &[crate::RmaIov], operands_len: usize) -> Option<usize> {
        // Every size is a power of two.
        let odd_bits = self.datatype.size() as u64 - 1;
        let whole = rma_iovs.iter().all(|rma_iov| rma_iov.len.get() & odd_bits == 0);
        crate::RmaIov::total(rma_iovs)
            .filter(|&len| whole && len <= ATOMIC_LIMIT && operands_len == self.operands_len(len))
    }
}
