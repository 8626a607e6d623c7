//! Arithmetic on a peer's memory (`fi_atomic(3)`).

use std::sync::Arc;

use super::atomic_model::{TYPES, Type, operations};
use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(plain).any_memory(),
    case!(fetching).any_memory(),
    case!(comparing).any_memory(),
    case!(queries_agree).ranks(1),
    case!(meaningless_is_refused).weft_only().ranks(1),
    case!(every_form).any_memory(),
    case!(inject).any_memory(),
    case!(longest).any_memory(),
    case!(contended_counter).any_memory().ranks(3),
    case!(contended_across_routes).weft_only().network().ranks(3),
    case!(contended_swap).ranks(3),
    case!(against_the_targets_cpu).weft_only(),
];

const FAMILIES: [Family; 3] = [Family::Plain, Family::Fetch, Family::Compare];

fn join(rank: Rank) -> Arc<Node> {
    rank.join(Setup::new(FI_ATOMIC).delivered())
}

fn words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

fn word(buffer: &Buffer) -> u64 {
    u64::from_ne_bytes(buffer.load().try_into().unwrap())
}

fn plain(rank: Rank) {
    against_the_model(rank, Family::Plain);
}

fn fetching(rank: Rank) {
    against_the_model(rank, Family::Fetch);
}

fn comparing(rank: Rank) {
    against_the_model(rank, Family::Compare);
}

/// Every type and operation: all of them on Weft, and elsewhere those that the provider reports.
fn against_the_model(rank: Rank, family: Family) {
    const COUNT: usize = 48;
    let node = join(rank);
    let mut tried = 0;
    for &kind in each(TYPES) {
        let is_valid =
            |&op: &fi_op| node.ep.atomic_valid(family, kind.id, op).is_ok_and(|most| most >= COUNT);
        let (ops, missing): (Vec<_>, Vec<_>) =
            operations(family).into_iter().filter(|&op| kind.takes(op)).partition(is_valid);
        assert!(missing.is_empty() || !rank.on_weft(), "operations {missing:?} are not offered");
        if ops.is_empty() {
            continue;
        }

        // Each operation has a stretch of the target to itself.
        let (len, seed) = (COUNT * kind.size, rank.job().seed);
        let [before, operands, compares] =
            [0, 1, 2].map(|part| kind.sample(seed.wrapping_mul(3).wrapping_add(part), COUNT));
        let target = node.expose(node.holding(&kind.encode(&before).repeat(ops.len())));
        for (stretch, &op) in each(ops.iter().enumerate()) {
            let result = node.buffer(len);
            let transfer = atomic(
                op,
                kind.id,
                &node.holding(&kind.encode(&operands)),
                target.remote.slice(stretch * len, len),
            );
            let done = node.run(match family {
                Family::Plain => transfer,
                Family::Fetch => transfer.fetch(&result),
                Family::Compare => {
                    transfer.fetch(&result).compare(&node.holding(&kind.encode(&compares)))
                }
            });
            assert_flags(&done, FI_ATOMIC, 0);
            assert!(
                family == Family::Plain || kind.decode(&result.load()) == before,
                "the fetched values are wrong"
            );
        }
        rank.barrier();
        for (stretch, &op) in each(ops.iter().enumerate()) {
            for (index, found) in
                kind.decode(&target.buffer.slice(stretch * len, len).load()).into_iter().enumerate()
            {
                let (old, operand, compare) = (before[index], operands[index], compares[index]);
                assert_eq!(
                    found,
                    kind.apply(op, old, operand, compare),
                    "{old:?} with {operand:?}, comparing {compare:?}"
                );
            }
        }
        tried += ops.len();
    }
    rank.require(tried > 0, "these atomics");
}

fn combinations() -> impl Iterator<Item = (Family, Type, fi_op)> {
    let of_family = |family| {
        TYPES.iter().flat_map(move |&kind| (FI_MIN..=FI_DIFF).map(move |op| (family, kind, op)))
    };
    FAMILIES.into_iter().flat_map(of_family)
}

fn queries_agree(rank: Rank) {
    let node = join(rank);
    for (family, kind, op) in
        each(combinations().filter(|&(family, _, op)| operations(family).contains(&op)))
    {
        let flags = match family {
            Family::Plain => 0,
            Family::Fetch => FI_FETCH_ATOMIC,
            Family::Compare => FI_COMPARE_ATOMIC,
        };
        let queried =
            node.domain.query_atomic(kind.id, op, flags).map(|attr| (attr.count, attr.size));
        assert_eq!(
            queried.ok(),
            node.ep.atomic_valid(family, kind.id, op).ok().map(|count| (count, kind.size))
        );
    }
}

fn meaningless_is_refused(rank: Rank) {
    let node = join(rank);
    for (family, kind, op) in each(combinations()) {
        let meaningful = kind.takes(op) && operations(family).contains(&op);
        assert_eq!(node.ep.atomic_valid(family, kind.id, op).is_ok(), meaningful);
    }
    assert!(node.ep.atomic_valid(Family::Plain, 99, FI_SUM).is_err());
    assert!(node.ep.atomic_valid(Family::Plain, FI_INT32, 99).is_err());

    let target = node.expose(node.buffer(8));
    assert!(node.try_post(atomic(FI_BXOR, FI_DOUBLE, &node.filled(8, 1), target.remote)).is_err());
    target.buffer.check_untouched();
}

/// In the vector forms each list is split at a different place.
fn every_form(rank: Rank) {
    let node = join(rank);
    rank.require(node.info.tx().iov_limit >= 2 && node.info.tx().rma_iov_limit >= 2, "iovecs");
    for form in each([Form::Plain, Form::Vector, Form::Msg]) {
        let list = |values: [u64; 4], split: usize| {
            let split_up =
                || [8 * split, 32 - 8 * split].into_iter().map(|len| node.buffer(len)).collect();
            let buffer = if form == Form::Plain { node.buffer(32) } else { split_up() };
            buffer.store(&words(values));
            buffer
        };
        let (target, result) = (node.expose(node.holding(&words([1, 2, 3, 4]))), list([0; 4], 3));
        let apply = |op, values| match form {
            Form::Msg => atomic(op, FI_UINT64, &list(values, 1), target.remote.slice(0, 16))
                .and(target.remote.slice(16, 16)),
            _ => atomic(op, FI_UINT64, &list(values, 1), target.remote).form(form),
        };
        node.run(apply(FI_SUM, [10, 20, 30, 40]));
        node.run(apply(FI_PROD, [1, 2, 3, 4]).fetch(&result));
        result.check_bytes(&words([11, 22, 33, 44]));
        node.run(apply(FI_CSWAP, [5, 6, 7, 8]).fetch(&result).compare(&list([11, 0, 0, 176], 2)));
        result.check_bytes(&words([11, 44, 99, 176]));
        rank.barrier();
        target.buffer.check_bytes(&words([5, 44, 99, 8]));
    }
}

fn inject(rank: Rank) {
    let node = join(rank);
    let (target, operand) = (node.expose(node.holding(&words([0]))), node.host_buffer(8));
    for addend in 1..=100 {
        operand.store(&words([addend]));
        node.post(atomic(FI_SUM, FI_UINT64, &operand, target.remote).form(Form::Inject));
    }
    node.until("the sum", || (word(&target.buffer) == 5050).then_some(()));
}

/// As many elements as the provider says that it takes.
fn longest(rank: Rank) {
    let node = join(rank);
    for (family, op) in each(FAMILIES.into_iter().zip([FI_ATOMIC_WRITE, FI_ATOMIC_WRITE, FI_CSWAP]))
    {
        let len = 8 * rank.supported(node.ep.atomic_valid(family, FI_UINT64, op)).min(MIB / 8);
        let (target, result) = (node.expose(node.filled(len, 1)), node.buffer(len));
        let transfer = atomic(op, FI_UINT64, &node.filled(len, 2), target.remote);
        node.run(match family {
            Family::Plain => transfer,
            Family::Fetch => transfer.fetch(&result),
            Family::Compare => transfer.fetch(&result).compare(&node.filled(len, 1)),
        });
        rank.barrier();
        target.buffer.check(2);
        if family != Family::Plain {
            result.check(1);
        }
    }
}

fn contended_counter(rank: Rank) {
    fetch_and_add(&join(rank));
}

/// Under `weft`, rank 1 arrives by shared memory and rank 2 by the network.
fn contended_across_routes(rank: Rank) {
    let permitted = [u8::from(!rank.is(2))];
    let choose = |ep: &Endpoint| ep.set_option(FI_OPT_SHARED_MEMORY_PERMITTED, &permitted).unwrap();
    let node = rank.adopt(rank.open(FI_ATOMIC).sibling(choose));
    node.exchange_addresses();
    fetch_and_add(&node);
}

/// Every rank, rank 0 included, adds to one word on rank 0. No two may fetch the same value.
fn fetch_and_add(node: &Node) {
    const ADDS: usize = 200;
    let rank = node.rank;
    let counter = node.expose(node.holding(&words([0])));
    let window = rank.exchange(counter.region.window)[0];
    let (one, results) = (node.holding(&words([1])), node.buffer(8 * ADDS));
    let result = |add: usize| results.slice(8 * add, 8);
    let add = |add| {
        node.post(atomic(FI_SUM, FI_UINT64, &one, window).fetch(&result(add)).peer(node.peer(0)))
    };
    node.wait_all(&(0..ADDS).map(add).collect::<Vec<_>>());

    let mut fetched =
        rank.exchange((0..ADDS).map(|add| word(&result(add))).collect::<Vec<_>>()).concat();
    fetched.sort();
    assert!(
        fetched.into_iter().eq(0..(ADDS * rank.job().ranks) as u64),
        "a value was lost or fetched twice"
    );
}

fn contended_swap(rank: Rank) {
    const STEPS: u64 = 30;
    let node = join(rank);
    let counter = node.expose(node.holding(&words([0])));
    let window = rank.exchange(counter.region.window)[0];
    let (result, mut guess, mut won) = (node.buffer(8), 0, 0);
    while won < STEPS {
        let (old, new) = (node.holding(&words([guess])), node.holding(&words([guess + 1])));
        node.run(
            atomic(FI_CSWAP, FI_UINT64, &new, window)
                .fetch(&result)
                .compare(&old)
                .peer(node.peer(0)),
        );
        won += u64::from(word(&result) == guess);
        guess = word(&result);
    }
    rank.barrier();
    assert!(!rank.is(0) || word(&counter.buffer) == STEPS * rank.job().ranks as u64);
}

/// A thread of the target adds to the same word with the processor's own atomics.
fn against_the_targets_cpu(rank: Rank) {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    const REMOTE_ADDS: u64 = 20_000;
    let node = join(rank);
    let (counter, one, done) =
        (node.expose(node.holding(&words([0]))), node.holding(&words([1])), AtomicBool::new(false));
    if rank.is(0) {
        node.wait_all(
            &(0..REMOTE_ADDS)
                .map(|_| node.post(atomic(FI_SUM, FI_UINT64, &one, counter.remote)))
                .collect::<Vec<_>>(),
        );
        return rank.barrier();
    }
    let local_adds = std::thread::scope(|scope| {
        let adder = scope.spawn(|| {
            (0..)
                .take_while(|_| !done.load(Relaxed))
                .inspect(|_| _ = counter.buffer.word().fetch_add(1, Relaxed))
                .count()
        });
        rank.barrier();
        done.store(true, Relaxed);
        adder.join().unwrap() as u64
    });
    assert_eq!(word(&counter.buffer), REMOTE_ADDS + local_adds);
}
