//! The ring against a `VecDeque`, and under every interleaving that loom can find.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weft_os::RawBytes;
use weft_prov_util::channel::{Fields, Frame};

use super::budget::Budget;
use super::consumer::Consumer;
use super::layout::{LINE, Memory, sequence_word};
use super::producer::Producer;
use crate::segment::{Half, Segment};

const BASE: usize = 1 << 20;
const PAGE: usize = 2 * LINE;
const MIN_END: usize = 2 * PAGE;
const MAX_END: usize = 12 * PAGE;
const WORDS: usize = MAX_END / 8;

/// Payloads are relaxed atomics here, so that a missing ordering shows as stale bytes. Word 0,
/// which lies before the ring, is the consumer's position.
macro_rules! model_memory {
    ($name:ident, $atomic:ty) => {
        #[derive(Clone)]
        struct $name {
            words: Arc<Vec<$atomic>>,
            /// A bit for each page that is there.
            pages: Arc<Mutex<u32>>,
        }

        impl $name {
            fn ring(budget: &Arc<Budget>) -> (Self, Producer<Self>, Consumer<Self>) {
                let words = Arc::new((0..WORDS).map(|_| <$atomic>::new(0)).collect());
                let memory = Self { words, pages: Arc::new(Mutex::new(0b11)) };
                let producer = Producer::new(memory.clone(), budget.clone());
                (memory.clone(), producer, Consumer::new(memory))
            }

            fn word(&self, address: usize) -> &$atomic {
                let offset = address - BASE;
                assert!(offset >= Self::START, "an access before the ring");
                let pages = *self.pages.lock().unwrap();
                assert!(pages >> (offset / PAGE) & 1 == 1, "an access to a page that is not there");
                &self.words[offset / 8]
            }
        }

        impl Memory for $name {
            const START: usize = LINE;
            const MIN_END: usize = MIN_END;
            const MAX_END: usize = MAX_END;

            fn base(&self) -> usize {
                BASE
            }
            fn load(&self, address: usize, ordering: Ordering) -> u64 {
                self.word(address).load(ordering)
            }
            fn store(&self, address: usize, word: u64, ordering: Ordering) {
                self.word(address).store(word, ordering);
            }
            fn write(&self, address: usize, bytes: &[u8]) {
                for (index, word) in bytes.as_chunks().0.iter().enumerate() {
                    self.store(address + 8 * index, u64::from_ne_bytes(*word), Relaxed);
                }
            }
            fn read<R>(&self, address: usize, len: usize, reader: impl FnOnce(RawBytes) -> R) -> R {
                let words = (address..address + len).step_by(8).map(|at| self.load(at, Relaxed));
                reader(RawBytes::from(&words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>()))
            }
            fn consumed(&self, ordering: Ordering) -> usize {
                self.words[0].load(ordering) as usize
            }
            fn set_consumed(&self, offset: usize, ordering: Ordering) {
                self.words[0].store(offset as u64, ordering);
            }
            fn populate(&self, addresses: Range<usize>) -> bool {
                pages_in(addresses).for_each(|page| *self.pages.lock().unwrap() |= 1 << page);
                true
            }
            fn discard(&self, addresses: Range<usize>) {
                pages_in(addresses).for_each(|page| *self.pages.lock().unwrap() &= !(1 << page));
            }
        }
    };
}

model_memory!(Plain, std::sync::atomic::AtomicU64);
model_memory!(Loom, loom::sync::atomic::AtomicU64);

fn pages_in(addresses: Range<usize>) -> Range<usize> {
    (addresses.start - BASE).div_ceil(PAGE)..(addresses.end - BASE) / PAGE
}

fn budget(limit: usize) -> Arc<Budget> {
    Arc::new(Budget::new(limit).unwrap())
}

fn write<M: Memory>(producer: &mut Producer<M>, words: &[u64]) -> bool {
    let payload: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let frame = Frame::new(Fields::Transport { key: words.len() as u64, value: 7 }, payload.len());
    producer.write(frame, [&[], &payload], 0).is_ok()
}

fn read<M: Memory>(consumer: &mut Consumer<M>) -> Option<Vec<u64>> {
    let mut found = None;
    while found.is_none() && consumer.is_ready() {
        let reader = |frame: Frame, payload: RawBytes| {
            let payload = payload.to_smallvec::<8>();
            assert_eq!(frame.words, [payload.len() as u64 / 8, 7]);
            found = Some(payload.as_chunks().0.iter().map(|w| u64::from_ne_bytes(*w)).collect());
            Ok(())
        };
        consumer.read(reader).unwrap();
        consumer.release();
    }
    found
}

#[derive(Clone, Debug)]
enum Step {
    /// A frame of `len` words, each of which looks like the sequence word `ahead` frames on.
    Write {
        len: usize,
        ahead: u32,
    },
    Read,
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![3 => 0..6usize, 1 => 0..30usize];
    prop_oneof![
        4 => (len, 1..24u32).prop_map(|(len, ahead)| Step::Write { len, ahead }),
        5 => Just(Step::Read),
        2 => Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn behaves_as_a_queue(limit in 0..2 * MAX_END, steps in prop::collection::vec(step(), 0..400)) {
        let budget = budget(limit);
        let (memory, mut producer, mut consumer) = Plain::ring(&budget);
        let (mut model, mut frames) = (VecDeque::new(), 0);
        for step in steps {
            match step {
                Step::Write { len, ahead } => {
                    let words = vec![sequence_word(frames + ahead, 1); len];
                    let mut written = write(&mut producer, &words);
                    if !written && model.is_empty() {
                        prop_assert_eq!(read(&mut consumer), None);
                        written = write(&mut producer, &words);
                        prop_assert!(written, "an empty ring refused a frame");
                    }
                    frames += u32::from(written);
                    model.extend(written.then_some(words));
                }
                Step::Read => prop_assert_eq!(read(&mut consumer), model.pop_front()),
                Step::Trim => producer.trim(),
            }
            // The longest frame here needs a ring of 8 pages.
            prop_assert!(budget.used() <= limit.max(8 * PAGE - MIN_END));
        }
        prop_assert!(std::iter::from_fn(|| read(&mut consumer)).eq(model));
        (0..2).for_each(|_| producer.trim());
        prop_assert_eq!(budget.used(), 0);
        prop_assert!(memory.pages.lock().unwrap().count_ones() <= 3);
    }

    #[test]
    fn nonsense_stays_in_bounds(
        nonsense in prop::collection::vec((0..4u32, 0..2048u32, 0..4u8), WORDS),
        heads in prop::collection::vec(0..2 * MAX_END, 40),
    ) {
        let (memory, mut producer, mut consumer) = Plain::ring(&budget(MAX_END));
        for (cell, (sequence, number, shape)) in memory.words.iter().zip(nonsense) {
            let jump = sequence_word(sequence, u32::MAX);
            let frame = sequence_word(sequence, number << 8);
            let word = [jump, frame, number.into(), (number & !63).into()][usize::from(shape)];
            cell.store(word, Relaxed);
        }
        // The model memory panics on any access outside the ring.
        memory.populate(BASE..BASE + MAX_END);
        while consumer.read(|_, _| Ok(())).is_ok_and(|size| size > 0) {}
        memory.discard(BASE + MIN_END..BASE + MAX_END);
        for (len, head) in heads.into_iter().enumerate() {
            memory.set_consumed(head, Relaxed);
            write(&mut producer, &vec![0; len % 16]);
            producer.trim();
        }
    }
}

#[test]
fn rings_share_a_budget_and_give_it_back() {
    let budget = budget(MAX_END - MIN_END);
    let fill = |producer: &mut _| (0..).take_while(|_| write(producer, &[])).count();
    let (_, mut first, mut consumer) = Plain::ring(&budget);
    let (_, mut second, _) = Plain::ring(&budget);
    assert_eq!((fill(&mut first), fill(&mut second)), (MAX_END / LINE - 2, MIN_END / LINE - 2));

    while read(&mut consumer).is_some() {}
    (0..2).for_each(|_| first.trim());
    assert_eq!(fill(&mut second), (MAX_END - MIN_END) / LINE);
    drop(second);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_stream_grows_the_ring_further_than_a_ping_pong_and_keeps_it() {
    for (in_flight, grown_by) in [(0, 24 << 10), (1, Half::MAX_END - Half::MIN_END)] {
        let (budget, half) = (budget(Half::MAX_END), Segment::create().unwrap().0.ours);
        let mut producer = Producer::new(half.clone(), budget.clone());
        let mut consumer = Consumer::new(half);
        (0..in_flight).for_each(|_| assert!(write(&mut producer, &[])));
        for _ in 0..200_000 {
            assert!(write(&mut producer, &[]) && read(&mut consumer).is_some());
        }
        while read(&mut consumer).is_some() {}
        producer.trim();
        assert_eq!(budget.used(), grown_by);
    }
}

/// Depending on how far the consumer has come, the ring wraps, grows, or is trimmed.
#[test]
fn every_interleaving_delivers_every_frame_intact() {
    let budget = budget(MAX_END);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 10_000;
    model.check(move || {
        let (_, mut producer, mut consumer) = Loom::ring(&budget);
        let writer = loom::thread::spawn(move || {
            (1..=3).for_each(|number| assert!(write(&mut producer, &[number])));
            (0..2).for_each(|_| producer.trim());
            (4..=5).for_each(|number| assert!(write(&mut producer, &[number])));
        });
        let mut seen: Vec<_> = (0..4).filter_map(|_| read(&mut consumer)).collect();
        writer.join().unwrap();
        seen.extend(std::iter::from_fn(|| read(&mut consumer)));
        assert_eq!(seen.concat(), [1, 2, 3, 4, 5]);
    });
}
