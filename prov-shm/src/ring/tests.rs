//! The ring against a `VecDeque`, and under every interleaving that loom can find.

use std::collections::VecDeque;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weft_prov_util::channel::Fields;

use super::*;

const SMALL: usize = 4 * LINE;
const LARGE: usize = 8 * LINE;
const WORDS: usize = (SMALL + LARGE) / 8;

/// Payloads are relaxed atomics here, so that a missing ordering shows as stale bytes.
macro_rules! model_memory {
    ($name:ident, $atomic:ty) => {
        #[derive(Clone)]
        struct $name(Arc<Vec<$atomic>>);

        impl $name {
            fn ring() -> (Producer<Self>, Consumer<Self>) {
                let memory = Self(Arc::new((0..=WORDS).map(|_| <$atomic>::new(0)).collect()));
                (Producer::new(memory.clone()), Consumer::new(memory))
            }
        }

        impl Memory for $name {
            const SMALL: usize = SMALL;
            const LARGE: usize = LARGE;

            fn load(&self, offset: usize, ordering: Ordering) -> u64 {
                self.0[..WORDS][offset / 8].load(ordering)
            }
            fn store(&self, offset: usize, word: u64, ordering: Ordering) {
                self.0[..WORDS][offset / 8].store(word, ordering);
            }
            fn write(&self, offset: usize, bytes: &[u8]) {
                for (index, word) in bytes.as_chunks().0.iter().enumerate() {
                    self.store(offset + 8 * index, u64::from_ne_bytes(*word), Relaxed);
                }
            }
            fn read<R>(&self, offset: usize, len: usize, reader: impl FnOnce(&[u8]) -> R) -> R {
                let words = (offset..offset + len).step_by(8).map(|at| self.load(at, Relaxed));
                reader(&words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())
            }
            fn consumed(&self, ordering: Ordering) -> usize {
                self.0[WORDS].load(ordering) as usize
            }
            fn set_consumed(&self, offset: usize, ordering: Ordering) {
                self.0[WORDS].store(offset as u64, ordering);
            }
            fn reserve_large(&self) -> bool {
                true
            }
        }
    };
}

model_memory!(Plain, std::sync::atomic::AtomicU64);
model_memory!(Loom, loom::sync::atomic::AtomicU64);

fn write<M: Memory>(producer: &mut Producer<M>, words: &[u64]) -> bool {
    let payload: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let frame = Frame::new(Fields::Transport { key: words.len() as u64, value: 7 }, payload.len());
    producer.write(frame, [&[], &payload], 0).is_ok()
}

fn read<M: Memory>(consumer: &mut Consumer<M>) -> Option<Vec<u64>> {
    let mut found = None;
    while found.is_none() && consumer.is_ready() {
        let reader = |frame: Frame, payload: &[u8]| {
            assert_eq!(frame.words, [payload.len() as u64 / 8, 7]);
            found = Some(payload.as_chunks().0.iter().map(|w| u64::from_ne_bytes(*w)).collect());
            Ok(())
        };
        consumer.read(reader).unwrap();
        consumer.release();
    }
    found
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    /// Every payload word looks like the mark of a frame that is soon to come.
    #[test]
    fn behaves_as_a_queue(steps in prop::collection::vec(prop::option::of((0..22usize, 1..8u32)), 0..300)) {
        let (mut producer, mut consumer) = Plain::ring();
        let mut model = VecDeque::new();
        for step in steps {
            match step {
                Some((len, ahead)) => {
                    let words = vec![u64::from(producer.sequence + ahead) << 32 | 1; len];
                    let written = write(&mut producer, &words);
                    prop_assert!(written || !model.is_empty(), "an empty ring refused a frame");
                    model.extend(written.then_some(words));
                }
                None => prop_assert_eq!(read(&mut consumer), model.pop_front()),
            }
        }
    }

    #[test]
    fn nonsense_stays_in_bounds(nonsense in prop::collection::vec((0..4u64, 0..1024u64, 0..32u64), WORDS + 1)) {
        let (mut producer, mut consumer) = Plain::ring();
        for (cell, (sequence, len, kind)) in producer.memory.0.iter().zip(nonsense) {
            cell.store(sequence << 32 | len << 8 | kind, Relaxed);
        }
        // The model memory panics on any access outside the ring.
        let frames = (0..8).take_while(|_| consumer.read(|_, _| Ok(())).is_ok()).count();
        for len in 0..frames { write(&mut producer, &vec![0; len]); }
        prop_assert!(consumer.head < SMALL + LARGE && producer.tail < SMALL + LARGE);
    }
}

/// Five frames are enough to wrap within the small area or to move to the large one, depending on
/// how far the consumer has come.
#[test]
fn every_interleaving_delivers_every_frame_intact() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 10_000;
    model.check(|| {
        let (mut producer, mut consumer) = Loom::ring();
        let writer = loom::thread::spawn(move || {
            (1..=5).for_each(|number| assert!(write(&mut producer, &[number])));
        });
        let mut seen: Vec<_> = (0..3).filter_map(|_| read(&mut consumer)).collect();
        writer.join().unwrap();
        seen.extend(std::iter::from_fn(|| read(&mut consumer)));
        assert_eq!(seen.concat(), [1, 2, 3, 4, 5]);
    });
}
