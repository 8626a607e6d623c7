//! What each operation computes, written once for all types.

use std::cmp::Ordering;

use rustc_apfloat::{Float, ieee};

use super::{Datatype, Op};

/// Rewrites one target element, given its operand and compare value.
pub(super) type Rule = fn(Op, &mut [u8], &[u8], &[u8]);

#[cfg(target_arch = "x86_64")]
type LongDouble = Soft<ieee::X87DoubleExtended>;
#[cfg(not(target_arch = "x86_64"))]
type LongDouble = Soft<ieee::Quad>;

pub(super) fn rule(datatype: Datatype) -> Rule {
    match datatype {
        Datatype::I8 => combine::<i8>,
        Datatype::U8 => combine::<u8>,
        Datatype::I16 => combine::<i16>,
        Datatype::U16 => combine::<u16>,
        Datatype::I32 => combine::<i32>,
        Datatype::U32 => combine::<u32>,
        Datatype::I64 => combine::<i64>,
        Datatype::U64 => combine::<u64>,
        Datatype::I128 => combine::<i128>,
        Datatype::U128 => combine::<u128>,
        Datatype::F32 => combine::<f32>,
        Datatype::F64 => combine::<f64>,
        Datatype::LongDouble => combine::<LongDouble>,
        Datatype::ComplexF32 => combine::<Complex<f32>>,
        Datatype::ComplexF64 => combine::<Complex<f64>>,
        Datatype::ComplexLongDouble => combine::<Complex<LongDouble>>,
        Datatype::F16 => combine::<Soft<ieee::Half>>,
        Datatype::BFloat16 => combine::<Soft<ieee::BFloat>>,
        Datatype::F8E4M3 => combine::<Soft<ieee::Float8E4M3FN>>,
        Datatype::F8E5M2 => combine::<Soft<ieee::Float8E5M2>>,
    }
}

fn combine<N: Number>(op: Op, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    let (t, o) = (N::load(target), N::load(operand));
    let (zero, c) = (N::of(false), || N::load(compare));
    let swap = match op {
        Op::Sum => return t.plus(o).store(target),
        Op::Difference => return t.minus(o).store(target),
        Op::Product => return t.times(o).store(target),
        Op::LogicalOr => return N::of(t != zero || o != zero).store(target),
        Op::LogicalAnd => return N::of(t != zero && o != zero).store(target),
        Op::LogicalXor => return N::of((t != zero) != (o != zero)).store(target),
        Op::BitOr => return bytewise(target, |t, at| t | operand[at]),
        Op::BitAnd => return bytewise(target, |t, at| t & operand[at]),
        Op::BitXor => return bytewise(target, |t, at| t ^ operand[at]),
        Op::MaskedSwap => {
            return bytewise(target, |t, at| operand[at] & compare[at] | t & !compare[at]);
        }
        Op::Read => false,
        Op::Write => true,
        Op::Min => o < t,
        Op::Max => o > t,
        Op::SwapIfEqual => c() == t,
        Op::SwapIfNotEqual => c() != t,
        Op::SwapIfLessOrEqual => c() <= t,
        Op::SwapIfLess => c() < t,
        Op::SwapIfGreaterOrEqual => c() >= t,
        Op::SwapIfGreater => c() > t,
    };
    if swap {
        target.copy_from_slice(operand);
    }
}

fn bytewise(target: &mut [u8], change: impl Fn(u8, usize) -> u8) {
    target.iter_mut().enumerate().for_each(|(at, byte)| *byte = change(*byte, at));
}

trait Number: Copy + PartialOrd {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn of(truth: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! native {
    ($plus:ident, $minus:ident, $times:ident: $($type:ty),*) => {$(
        impl Number for $type {
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element"))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn of(truth: bool) -> Self {
                truth.into()
            }
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

use std::ops::{Add, Mul, Sub};
native!(add, sub, mul: f32, f64);
native!(wrapping_add, wrapping_sub, wrapping_mul: i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);

/// A floating-point type that Rust does not have.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Soft<F>(F);

impl<F: Float> Number for Soft<F> {
    fn load(bytes: &[u8]) -> Self {
        let mut bits = [0; 16];
        bits[..F::BITS / 8].copy_from_slice(&bytes[..F::BITS / 8]);
        Self(F::from_bits(u128::from_le_bytes(bits)))
    }
    fn store(self, bytes: &mut [u8]) {
        bytes[..F::BITS / 8].copy_from_slice(&self.0.to_bits().to_le_bytes()[..F::BITS / 8]);
    }
    fn of(truth: bool) -> Self {
        Self(F::from_u128(truth.into()).value)
    }
    fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }
    fn minus(self, other: Self) -> Self {
        Self((self.0 - other.0).value)
    }
    fn times(self, other: Self) -> Self {
        Self((self.0 * other.0).value)
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Complex<N>(N, N);

impl<N: Number> PartialOrd for Complex<N> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl<N: Number> Number for Complex<N> {
    fn load(bytes: &[u8]) -> Self {
        let (real, imaginary) = bytes.split_at(bytes.len() / 2);
        Self(N::load(real), N::load(imaginary))
    }
    fn store(self, bytes: &mut [u8]) {
        let (real, imaginary) = bytes.split_at_mut(bytes.len() / 2);
        self.0.store(real);
        self.1.store(imaginary);
    }
    fn of(truth: bool) -> Self {
        Self(N::of(truth), N::of(false))
    }
    fn plus(self, other: Self) -> Self {
        Self(self.0.plus(other.0), self.1.plus(other.1))
    }
    fn minus(self, other: Self) -> Self {
        Self(self.0.minus(other.0), self.1.minus(other.1))
    }
    fn times(self, other: Self) -> Self {
        let real = self.0.times(other.0).minus(self.1.times(other.1));
        Self(real, self.0.times(other.1).plus(self.1.times(other.0)))
    }
}
