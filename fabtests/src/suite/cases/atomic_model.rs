//! What each atomic operation should do (`fi_atomic(3)`), worked out apart from any provider.
//!
//! Integers take any bits. Floating-point operands are whole numbers from -2 to 2, so that every
//! result is exact even in 8 bits, and rounding never comes into it.

use std::cmp::Ordering;

use super::prelude::*;

/// How a type's bits stand for numbers.
#[derive(Clone, Copy)]
enum Encoding {
    Integer { signed: bool },
    Real(Float),
    Complex(Float),
}

/// A binary floating-point format, by the widths of its fields.
#[derive(Clone, Copy)]
struct Float {
    exponent: u32,
    fraction: u32,
    /// The x87 format stores the leading 1 that the others imply, and pads 80 bits to 128.
    x87: bool,
}

const fn ieee(exponent: u32, fraction: u32) -> Float {
    Float { exponent, fraction, x87: false }
}

const LONG_DOUBLE: Float = if cfg!(target_arch = "x86_64") {
    Float { exponent: 15, fraction: 63, x87: true }
} else {
    ieee(15, 112)
};

/// An atomic element type.
#[derive(Clone, Copy)]
pub struct Type {
    name: &'static str,
    pub id: fi_datatype,
    pub size: usize,
    encoding: Encoding,
}

macro_rules! types {
    ($($id:ident: $size:literal, $encoding:expr;)*) => {
        &[$(Type { name: stringify!($id), id: $id, size: $size, encoding: $encoding }),*]
    };
}

const SIGNED: Encoding = Encoding::Integer { signed: true };
const UNSIGNED: Encoding = Encoding::Integer { signed: false };

pub const TYPES: &[Type] = types! {
    FI_INT8: 1, SIGNED; FI_UINT8: 1, UNSIGNED;
    FI_INT16: 2, SIGNED; FI_UINT16: 2, UNSIGNED;
    FI_INT32: 4, SIGNED; FI_UINT32: 4, UNSIGNED;
    FI_INT64: 8, SIGNED; FI_UINT64: 8, UNSIGNED;
    FI_INT128: 16, SIGNED; FI_UINT128: 16, UNSIGNED;
    FI_FLOAT8_E4M3: 1, Encoding::Real(ieee(4, 3));
    FI_FLOAT8_E5M2: 1, Encoding::Real(ieee(5, 2));
    FI_FLOAT16: 2, Encoding::Real(ieee(5, 10));
    FI_BFLOAT16: 2, Encoding::Real(ieee(8, 7));
    FI_FLOAT: 4, Encoding::Real(ieee(8, 23));
    FI_DOUBLE: 8, Encoding::Real(ieee(11, 52));
    FI_LONG_DOUBLE: 16, Encoding::Real(LONG_DOUBLE);
    FI_FLOAT_COMPLEX: 8, Encoding::Complex(ieee(8, 23));
    FI_DOUBLE_COMPLEX: 16, Encoding::Complex(ieee(11, 52));
    FI_LONG_DOUBLE_COMPLEX: 32, Encoding::Complex(LONG_DOUBLE);
};

/// One element. An integer is sign-extended, and a real has no imaginary part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Integer(u128),
    Float(f64, f64),
}

impl std::fmt::Debug for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// The operations that a family of calls takes.
pub fn operations(family: Family) -> Vec<fi_op> {
    match family {
        Family::Plain => (FI_MIN..=FI_BXOR).chain([FI_ATOMIC_WRITE, FI_DIFF]).collect(),
        Family::Fetch => (FI_MIN..=FI_ATOMIC_WRITE).chain([FI_DIFF]).collect(),
        Family::Compare => (FI_CSWAP..=FI_MSWAP).collect(),
    }
}

impl Type {
    /// Whether `op` means anything for this type.
    pub fn takes(self, op: fi_op) -> bool {
        let bitwise = matches!(op, FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP);
        let ordering = matches!(op, FI_MIN | FI_MAX | FI_CSWAP_LE..=FI_CSWAP_GT);
        match self.encoding {
            Encoding::Integer { .. } => true,
            Encoding::Real(_) => !bitwise,
            Encoding::Complex(_) => !bitwise && !ordering,
        }
    }

    /// `count` elements, among which zeroes, equal pairs and both signs are common.
    pub fn sample(self, seed: u64, count: usize) -> Vec<Value> {
        let small = |byte: u8| i32::from(byte % 5) - 2;
        let element = |noise: &[u8; 18]| match self.encoding {
            Encoding::Integer { .. } if noise[0] < 160 => self.wrap(small(noise[1]) as u128),
            Encoding::Integer { .. } => {
                self.wrap(u128::from_le_bytes(*noise.last_chunk().unwrap()))
            }
            Encoding::Real(_) => Value::Float(small(noise[0]).into(), 0.0),
            Encoding::Complex(_) => Value::Float(small(noise[0]).into(), (noise[1] % 2).into()),
        };
        pattern(seed, 18 * count).as_chunks().0.iter().map(element).collect()
    }

    /// What the target holds afterwards.
    pub fn apply(self, op: fi_op, target: Value, operand: Value, compare: Value) -> Value {
        let swap_if = |condition: bool| if condition { operand } else { target };
        let truth = |value: Value| value != self.whole(0);
        match (op, target, operand, compare) {
            (FI_ATOMIC_READ, ..) => target,
            (FI_ATOMIC_WRITE, ..) => operand,
            (FI_MIN, ..) => swap_if(self.order(operand, target).is_lt()),
            (FI_MAX, ..) => swap_if(self.order(operand, target).is_gt()),
            (FI_LOR, ..) => self.whole((truth(target) || truth(operand)).into()),
            (FI_LAND, ..) => self.whole((truth(target) && truth(operand)).into()),
            (FI_LXOR, ..) => self.whole((truth(target) != truth(operand)).into()),
            (FI_CSWAP, ..) => swap_if(compare == target),
            (FI_CSWAP_NE, ..) => swap_if(compare != target),
            (FI_CSWAP_LE, ..) => swap_if(self.order(compare, target).is_le()),
            (FI_CSWAP_LT, ..) => swap_if(self.order(compare, target).is_lt()),
            (FI_CSWAP_GE, ..) => swap_if(self.order(compare, target).is_ge()),
            (FI_CSWAP_GT, ..) => swap_if(self.order(compare, target).is_gt()),
            (_, Value::Integer(a), Value::Integer(b), Value::Integer(mask)) => {
                self.wrap(match op {
                    FI_SUM => a.wrapping_add(b),
                    FI_DIFF => a.wrapping_sub(b),
                    FI_PROD => a.wrapping_mul(b),
                    FI_BOR => a | b,
                    FI_BAND => a & b,
                    FI_BXOR => a ^ b,
                    _ => b & mask | a & !mask,
                })
            }
            (FI_SUM, Value::Float(a, i), Value::Float(b, j), _) => Value::Float(a + b, i + j),
            (FI_DIFF, Value::Float(a, i), Value::Float(b, j), _) => Value::Float(a - b, i - j),
            (FI_PROD, Value::Float(a, i), Value::Float(b, j), _) => {
                Value::Float(a * b - i * j, a * j + i * b)
            }
            _ => unreachable!("{self:?} does not take operation {op}"),
        }
    }

    /// The elements as they lie in memory.
    pub fn encode(self, values: &[Value]) -> Vec<u8> {
        let element = |value: &Value| match (self.encoding, *value) {
            (Encoding::Real(float), Value::Float(real, _)) => native(float.encode(real), self.size),
            (Encoding::Complex(float), Value::Float(real, imaginary)) => {
                [real, imaginary].map(|part| native(float.encode(part), self.size / 2)).concat()
            }
            (_, Value::Integer(bits)) => native(bits, self.size),
            _ => unreachable!("{value:?} is no {self:?}"),
        };
        values.iter().flat_map(element).collect()
    }

    /// The elements that `bytes` hold.
    pub fn decode(self, bytes: &[u8]) -> Vec<Value> {
        let element = |bytes: &[u8]| match (self.encoding, bytes.split_at(self.size / 2)) {
            (Encoding::Integer { .. }, _) => self.wrap(bits(bytes)),
            (Encoding::Real(float), _) => Value::Float(float.decode(bits(bytes)), 0.0),
            (Encoding::Complex(float), (real, imaginary)) => {
                Value::Float(float.decode(bits(real)), float.decode(bits(imaginary)))
            }
        };
        bytes.chunks(self.size).map(element).collect()
    }

    fn whole(self, number: u8) -> Value {
        match self.encoding {
            Encoding::Integer { .. } => Value::Integer(number.into()),
            _ => Value::Float(number.into(), 0.0),
        }
    }

    /// The integer of this type that has the low bits of `bits`.
    fn wrap(self, bits: u128) -> Value {
        let spare = 128 - 8 * self.size;
        Value::Integer(match self.encoding {
            Encoding::Integer { signed: true } => ((bits << spare) as i128 >> spare) as u128,
            _ => bits << spare >> spare,
        })
    }

    fn order(self, a: Value, b: Value) -> Ordering {
        match (self.encoding, a, b) {
            (Encoding::Integer { signed: true }, Value::Integer(a), Value::Integer(b)) => {
                (a as i128).cmp(&(b as i128))
            }
            (_, Value::Integer(a), Value::Integer(b)) => a.cmp(&b),
            (_, Value::Float(a, _), Value::Float(b, _)) => a.total_cmp(&b),
            _ => unreachable!("{a:?} and {b:?} differ in type"),
        }
    }
}

impl Float {
    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The width of the significand as it is stored.
    fn stored(self) -> u32 {
        self.fraction + u32::from(self.x87)
    }

    /// `number` is whole, and fits.
    fn encode(self, number: f64) -> u128 {
        let magnitude = number.abs() as u128;
        let Some(power) = magnitude.checked_ilog2() else { return 0 };
        let significand = (magnitude << self.fraction >> power) % (1 << self.stored());
        let head =
            u128::from(number < 0.0) << self.exponent | (self.bias() as u128 + u128::from(power));
        head << self.stored() | significand
    }

    /// Exact for whole numbers. Anything else comes out as something that is not one.
    fn decode(self, bits: u128) -> f64 {
        let (head, fraction) = (bits >> self.stored(), bits % (1 << self.fraction));
        let sign = if head >> self.exponent & 1 == 1 { -1.0 } else { 1.0 };
        match (head % (1 << self.exponent)) as i32 {
            0 if fraction == 0 => 0.0,
            _ if fraction.trailing_zeros() + 8 < self.fraction => f64::NAN,
            exponent => {
                sign * (1.0 + fraction as f64 / 2f64.powi(self.fraction as i32))
                    * 2f64.powi(exponent - self.bias())
            }
        }
    }
}

fn native(bits: u128, size: usize) -> Vec<u8> {
    let bytes = bits.to_ne_bytes();
    if cfg!(target_endian = "little") {
        bytes[..size].to_vec()
    } else {
        bytes[16 - size..].to_vec()
    }
}

fn bits(bytes: &[u8]) -> u128 {
    let push = |bits: u128, &byte: &u8| bits << 8 | u128::from(byte);
    if cfg!(target_endian = "little") {
        bytes.iter().rev().fold(0, push)
    } else {
        bytes.iter().fold(0, push)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_encoded_as_the_hardware_does() {
        for number in [-4.0, -3.0, -1.0, 0.0, 1.0, 2.0, 5.0f64] {
            assert_eq!(ieee(11, 52).encode(number), number.to_bits().into());
            assert_eq!(ieee(8, 23).encode(number), (number as f32).to_bits().into());
            assert_eq!(LONG_DOUBLE.decode(LONG_DOUBLE.encode(number)), number);
        }
        assert_eq!((ieee(4, 3).encode(3.0), ieee(5, 2).encode(-3.0)), (0x44, 0xc2));
    }
}
