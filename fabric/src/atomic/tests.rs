//! Every operation on every type, against the formulas of fi_atomic(3) on plain numbers.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weft_hmem::{Config, Copier};

use super::*;
use crate::Buffer;

/// Small whole numbers, which every type holds exactly. Only complex types use the second.
type Value = (i128, i128);

fn model(op: Op, t: Value, o: Value, c: Value) -> Value {
    let (truth, set) = (|holds: bool| (holds.into(), 0), |value: Value| value != (0, 0));
    let swap_if = |holds: bool| if holds { o } else { t };
    match op {
        Op::Min => swap_if(o < t),
        Op::Max => swap_if(o > t),
        Op::Sum => (t.0 + o.0, t.1 + o.1),
        Op::Difference => (t.0 - o.0, t.1 - o.1),
        Op::Product => (t.0 * o.0 - t.1 * o.1, t.0 * o.1 + t.1 * o.0),
        Op::LogicalOr => truth(set(t) || set(o)),
        Op::LogicalAnd => truth(set(t) && set(o)),
        Op::LogicalXor => truth(set(t) != set(o)),
        Op::BitOr => (t.0 | o.0, 0),
        Op::BitAnd => (t.0 & o.0, 0),
        Op::BitXor => (t.0 ^ o.0, 0),
        Op::MaskedSwap => (o.0 & c.0 | t.0 & !c.0, 0),
        Op::Read => t,
        Op::Write => o,
        Op::SwapIfEqual => swap_if(c == t),
        Op::SwapIfNotEqual => swap_if(c != t),
        Op::SwapIfLessOrEqual => swap_if(c <= t),
        Op::SwapIfLess => swap_if(c < t),
        Op::SwapIfGreaterOrEqual => swap_if(c >= t),
        Op::SwapIfGreater => swap_if(c > t),
    }
}

/// A float with these widths of exponent and fraction, built by hand.
fn float(value: i128, exponent_bits: u32, fraction_bits: u32, explicit_one: bool) -> u128 {
    let Some(power) = value.unsigned_abs().checked_ilog2() else { return 0 };
    let stored_bits = fraction_bits + u32::from(explicit_one);
    let fraction = (value.unsigned_abs() << fraction_bits >> power) & ((1 << stored_bits) - 1);
    let exponent = u128::from(power + (1 << (exponent_bits - 1)) - 1);
    (u128::from(value < 0) << exponent_bits | exponent) << stored_bits | fraction
}

fn encode(datatype: Datatype, (value, imaginary): Value) -> Vec<u8> {
    let pair = |part| [encode(part, (value, 0)), encode(part, (imaginary, 0))].concat();
    let bits = match datatype {
        Datatype::ComplexF32 => return pair(Datatype::F32),
        Datatype::ComplexF64 => return pair(Datatype::F64),
        Datatype::ComplexLongDouble => return pair(Datatype::LongDouble),
        Datatype::F8E4M3 => float(value, 4, 3, false),
        Datatype::F8E5M2 => float(value, 5, 2, false),
        Datatype::F16 => float(value, 5, 10, false),
        Datatype::BFloat16 => float(value, 8, 7, false),
        Datatype::F32 => float(value, 8, 23, false),
        Datatype::F64 => float(value, 11, 52, false),
        Datatype::LongDouble if cfg!(target_arch = "x86_64") => float(value, 15, 63, true),
        Datatype::LongDouble => float(value, 15, 112, false),
        _ => value as u128,
    };
    bits.to_le_bytes()[..datatype.size()].to_vec()
}

fn run(atomic: Atomic, target: &mut [u8], operands: &[u8]) -> Vec<u8> {
    let mut old = vec![0; target.len()];
    // SAFETY: the slice outlives the call.
    let buffer = unsafe { Buffer::host(target.as_mut_ptr(), target.len()) };
    apply(atomic, &buffer, operands, &mut old, &mut Copier::new(&Config::default())).unwrap();
    old
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn every_defined_atomic_follows_the_model(
        elements in prop::collection::vec(prop::array::uniform3((-2..=2i128, -2..=2i128)), 1..5),
        misalignment in 0..2usize,
    ) {
        let pairs = Datatype::ALL.iter().flat_map(|&d| Op::ALL.iter().map(move |&op| (d, op)));
        for atomic in pairs.filter_map(|(datatype, op)| Atomic::new(datatype, op, true)) {
            let Atomic { datatype, op, .. } = atomic;
            use Datatype::*;
            let unsigned = matches!(datatype, U8 | U16 | U32 | U64 | U128);
            let fit = |(value, imaginary): Value| match (datatype.is_ordered(), unsigned) {
                (false, _) => (value, imaginary),
                (true, true) => (value + 2, 0),
                (true, false) => (value, 0),
            };
            let column = |pick: &dyn Fn([Value; 3]) -> Value| -> Vec<u8> {
                elements.iter().flat_map(|row| encode(datatype, pick(row.map(fit)))).collect()
            };
            let before = column(&|[t, _, _]| t);
            let mut operands = [column(&|[_, o, _]| o), column(&|[_, _, c]| c)].concat();
            operands.truncate(atomic.operands_len(before.len()));
            let mut memory = [vec![0; misalignment], before.clone()].concat();
            let target = &mut memory[misalignment..];

            prop_assert_eq!(&run(atomic, target, &operands), &before);
            if op == Op::Product && !datatype.is_integer() {
                // Adding zero turns the negative zero, which the model lacks, into zero.
                run(Atomic { op: Op::Sum, ..atomic }, target, &vec![0; before.len()]);
            }
            let expected = column(&|[t, o, c]| model(op, t, o, c));
            prop_assert_eq!(&*target, &expected[..], "{:?}", atomic);
        }
    }
}

#[test]
fn native_widths_are_atomic_against_the_cpu() {
    const ROUNDS: u64 = 200_000;
    let total = AtomicU64::new(0);
    let sum = Atomic::new(Datatype::U64, Op::Sum, false).unwrap();
    let mut copier = Copier::new(&Config::default());
    // SAFETY: the cell outlives the buffer, and is only changed atomically.
    let target = unsafe { Buffer::host(total.as_ptr().cast(), 8) };
    let mut local_additions = 0;
    std::thread::scope(|scope| {
        let remote = scope.spawn(|| {
            for _ in 0..ROUNDS {
                apply(sum, &target, &1u64.to_ne_bytes(), &mut [0; 8], &mut copier).unwrap();
            }
        });
        while !remote.is_finished() {
            total.fetch_add(1, Relaxed);
            local_additions += 1;
        }
    });
    assert_eq!(total.into_inner(), ROUNDS + local_additions);
}
