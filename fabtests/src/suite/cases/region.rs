//! Registered memory: how peers name it, and what they may not do to it (`fi_mr(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(keys_and_addresses).any_memory(),
    case!(modes_are_taken_when_offered).weft_only().ranks(1),
    case!(key_in_use).ranks(1),
    case!(several_segments).any_memory(),
    case!(wrong_key).weft_only().any_memory(),
    case!(out_of_range).weft_only().any_memory(),
    case!(not_permitted).weft_only().any_memory(),
    case!(one_bad_window_of_two).weft_only(),
    case!(closed).weft_only().any_memory(),
];

const MODES: [i32; 4] = [0, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY];
const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

fn offering(mr_mode: i32) -> Setup {
    Setup { mr_mode: Some(mr_mode), ..Setup::new(FI_RMA).delivered() }
}

fn guarded() -> Setup {
    Setup::new(FI_RMA | FI_ATOMIC | FI_TAGGED).delivered()
}

/// Fails unless a write, a read and an atomic on `window` are each refused.
#[track_caller]
fn assert_unreachable(node: &Node, window: Window) {
    let buffer = node.buffer(window.len);
    node.wait_error(&node.post(write(&node.filled(window.len, 1), window)), FI_EACCES);
    node.wait_error(&node.post(read(&buffer, window)), FI_EACCES);
    if window.len <= 64 {
        let swap = atomic(FI_ATOMIC_WRITE, FI_UINT8, &node.filled(window.len, 1), window);
        node.wait_error(&node.post(swap.clone()), FI_EACCES);
        node.wait_error(&node.post(swap.fetch(&buffer)), FI_EACCES);
    }
    buffer.check_untouched();
}

fn keys_and_addresses(rank: Rank) {
    for mr_mode in each(MODES) {
        let node = rank.join(offering(mr_mode));
        for key in each([0, 1, 1 << 63 | 0xabcd]) {
            let (buffer, back) = (node.buffer(5000), node.buffer(4000));
            let region = node.domain.register_as(&buffer, REMOTE, key).unwrap();
            assert!(node.info.domain().mr_mode & FI_MR_PROV_KEY != 0 || region.window.key == key);
            let window = rank.exchange(region.window)[rank.next()].slice(1000, 4000);
            node.run(write(&node.filled(4000, key), window));
            node.run(read(&back, window));
            rank.barrier();
            back.check(key);
            buffer.check_bytes(&[vec![POISON; 1000], pattern(key, 4000)].concat());
        }
    }
}

fn modes_are_taken_when_offered(rank: Rank) {
    for mr_mode in each(MODES) {
        let also = FI_MR_LOCAL | FI_MR_ENDPOINT;
        assert_eq!(offering(mr_mode | also).info(rank).unwrap().domain().mr_mode, mr_mode);
    }
    let node = rank.open(offering(FI_MR_PROV_KEY));
    let regions = [(); 2].map(|()| node.domain.register_as(&node.buffer(8), REMOTE, 0).unwrap());
    assert_ne!(regions[0].window.key, regions[1].window.key);
}

fn key_in_use(rank: Rank) {
    let node = rank.open(offering(0));
    let register = || node.domain.register_as(&node.buffer(8), REMOTE, 5);
    let first = register().unwrap();
    assert_eq!(code(register()), FI_ENOKEY);
    drop(first);
    register().unwrap();
}

/// Offsets run on from one segment into the next.
fn several_segments(rank: Rank) {
    let node = rank.join(offering(0));
    rank.require(node.info.domain().mr_iov_limit >= 4, "regions of four segments");
    for size in each([160, 100_003, MIB + 5]) {
        let (target, back) = (node.expose(node.scattered(size + 5, 4)), node.buffer(size));
        node.run(write(&node.filled(size, 1), target.remote.slice(3, size)));
        node.run(read(&back, target.remote.slice(3, size)));
        rank.barrier();
        back.check(1);
        target.buffer.check_bytes(&[vec![POISON; 3], pattern(1, size)].concat());
    }
}

fn wrong_key(rank: Rank) {
    let node = rank.join(guarded());
    for size in each([8, 5001, MIB + 5]) {
        let target = node.expose(node.buffer(size));
        assert_unreachable(&node, Window { key: target.remote.key ^ 1 << 40, ..target.remote });
        node.trade(size, 1);
        rank.barrier();
        target.buffer.check_untouched();
    }
}

fn out_of_range(rank: Rank) {
    for mr_mode in each([0, FI_MR_VIRT_ADDR]) {
        let node = rank.join(Setup { mr_mode: Some(mr_mode), ..guarded() });
        for size in each([16, 200_003]) {
            let target = node.expose(node.buffer(size));
            let (whole, before) = (target.remote, 1usize.wrapping_neg());
            let wrapping = Window { addr: u64::MAX - 3, len: 8, ..whole };
            for window in each([
                whole.slice(0, size + 1),
                whole.slice(1, size),
                whole.slice(size, 1),
                whole.slice(before, size),
                wrapping,
            ]) {
                assert_unreachable(&node, window);
            }
            node.trade(size, 1);
            rank.barrier();
            target.buffer.check_untouched();
        }
    }
}

fn not_permitted(rank: Rank) {
    let node = rank.join(guarded());
    let (buffer, scratch) = (node.buffer(64), node.filled(64, 1));
    let regions = [FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND | FI_RECV]
        .map(|access| node.domain.register(&buffer, access).unwrap());
    let [readable, writable, private] =
        rank.exchange(regions.each_ref().map(|region| region.window))[rank.next()];

    node.wait_error(&node.post(write(&scratch, readable)), FI_EACCES);
    node.wait_error(&node.post(atomic(FI_SUM, FI_UINT64, &scratch, readable)), FI_EACCES);
    node.wait_error(&node.post(read(&scratch, writable)), FI_EACCES);
    node.wait_error(
        &node.post(atomic(FI_SUM, FI_UINT64, &scratch, writable).fetch(&node.buffer(64))),
        FI_EACCES,
    );
    assert_unreachable(&node, private);
    scratch.check(1);

    node.run(read(&scratch, readable));
    scratch.check_untouched();
    rank.barrier();
    buffer.check_untouched();
}

fn one_bad_window_of_two(rank: Rank) {
    let node = rank.join(guarded());
    let target = node.expose(node.buffer(64));
    let both =
        write(&node.filled(64, 1), target.remote.slice(0, 32)).and(target.remote.slice(33, 32));
    node.wait_error(&node.post(both), FI_EACCES);
    rank.barrier();
    target.buffer.check_untouched();
}

/// Not even a peer that has used the region before can reach it.
fn closed(rank: Rank) {
    let node = rank.join(guarded());
    for size in each([8, MIB + 5]) {
        let target = node.expose(node.buffer(size));
        node.run(write(&node.filled(size, 7), target.remote));
        rank.barrier();
        drop(target.region);
        rank.barrier();
        assert_unreachable(&node, target.remote);
        rank.barrier();
        target.buffer.check(7);
    }
}
