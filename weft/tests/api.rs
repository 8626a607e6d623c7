//! The API as a program uses it, between two endpoints of one process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use weft::bytes::{Bytes, BytesMut};
use weft::*;

const TIMEOUT: Duration = Duration::from_secs(20);
const LONG: usize = 3 << 20;

/// The endpoint under test, and a peer that makes progress by itself.
struct Pair {
    near: Endpoint,
    far: Endpoint,
    to_far: Peer,
    to_near: Peer,
}

fn pair(provider: Provider) -> Pair {
    static LOOPBACK: Once = Once::new();
    // SAFETY: every test comes through here before it starts a thread or reads the environment.
    LOOPBACK.call_once(|| unsafe { std::env::set_var("FI_WEFT_IFACE", "lo") });
    let builder = Endpoint::builder().provider(provider);
    let mut near = builder.clone().open().unwrap();
    let mut far = builder.background_progress(true).open().unwrap();
    let to_far = near.add_peer(far.address().to_string().parse().unwrap()).unwrap();
    let to_near = far.add_peer(Address::from_bytes(&near.address().to_bytes()).unwrap()).unwrap();
    Pair { near, far, to_far, to_near }
}

fn pairs() -> impl Iterator<Item = Pair> {
    [Provider::Weft, Provider::Tcp].into_iter().map(pair)
}

fn finish<B: Buffer, T>(
    endpoint: &mut Endpoint,
    start: impl FnOnce(&mut Endpoint) -> Result<Pending<B, T>, Failed<B>>,
) -> Result<T, Failed<B>> {
    let pending = start(endpoint)?;
    assert!(endpoint.wait_timeout(&pending, TIMEOUT));
    endpoint.wait(pending)
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(start.elapsed() < TIMEOUT),
        }
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// A buffer, and a reference that is unique once the buffer has been freed.
fn watched(len: usize) -> (Bytes, Arc<[u8]>) {
    let memory: Arc<[u8]> = pattern(len).into();
    (Bytes::from_owner(memory.clone()), memory)
}

#[test]
fn every_kind_of_buffer_arrives_whole() {
    for Pair { mut near, mut far, to_far, to_near } in pairs() {
        for len in [0, 8, 5000, LONG] {
            let receiving = far.receive(Filter::tag(0x10).ignoring(0xf), BytesMut::zeroed(len + 1));
            finish(&mut near, |near| near.send(to_far, 0x13, Bytes::from(pattern(len)))).unwrap();
            let (buffer, message) = finish(&mut far, |_| receiving).unwrap();
            assert_eq!((message.tag, message.len, message.source), (0x13, len, Some(to_near)));
            assert!(buffer[..len] == pattern(len));
        }
        drop(far.send(to_near, 1, vec![1.5f64, -2.0]).unwrap());
        let (numbers, _) =
            finish(&mut near, |near| near.receive(Filter::ANY, vec![0f64; 2])).unwrap();
        assert_eq!(numbers, [1.5, -2.0]);
    }
}

#[test]
fn a_failure_gives_the_buffer_back() {
    for Pair { mut near, mut far, to_far, to_near } in pairs() {
        drop(far.send(to_near, 1, pattern(100)).unwrap());
        let failed =
            finish(&mut near, |near| near.receive(Filter::ANY, vec![0u8; 10])).unwrap_err();
        assert!(matches!(failed.error, Error::Truncated(Message { len: 100, tag: 1, .. })));
        assert_eq!(failed.buffer, pattern(10));

        let receiving = near.receive(Filter::ANY, vec![7u8]).unwrap();
        assert!(!near.wait_timeout(&receiving, Duration::from_millis(5)));
        assert!(near.cancel(&receiving));
        let failed = near.wait(receiving).unwrap_err();
        assert!(matches!((failed.error, &failed.buffer[..]), (Error::Cancelled, [7])));

        let receiving = near.receive(Filter::ANY.from(to_far), vec![8u8]);
        drop(far);
        let failed = finish(&mut near, |_| receiving).unwrap_err();
        assert!(matches!((failed.error, &failed.buffer[..]), (Error::Disconnected, [8])));

        near.remove_peer(to_far).unwrap();
        let failed = near.send(to_far, 1, vec![9u8]).unwrap_err();
        assert!(matches!((failed.error, &failed.buffer[..]), (Error::Invalid(_), [9])));
    }
}

#[test]
fn a_claimed_message_is_for_its_claimant_alone() {
    for Pair { mut near, mut far, to_near, .. } in pairs() {
        assert_eq!(near.peek(Filter::ANY).unwrap(), None);
        let [kept, discarded] = [1, 2].map(|tag| far.send(to_near, tag, pattern(LONG)));
        assert_eq!(eventually(|| near.peek(Filter::tag(2)).unwrap()).len, LONG);
        let claims = [1, 2].map(|tag| near.claim(Filter::tag(tag)).unwrap().unwrap());
        assert_eq!(near.peek(Filter::ANY).unwrap(), None);

        let [claimed, unwanted] = claims;
        drop(unwanted);
        let buffer = vec![0u8; claimed.message().len];
        let (buffer, _) = finish(&mut near, |near| near.receive_claimed(claimed, buffer)).unwrap();
        assert!(buffer == pattern(LONG));
        for sending in [kept.unwrap(), discarded.unwrap()] {
            eventually(|| {
                near.progress().and(far.progress()).unwrap();
                far.is_done(&sending).then_some(())
            });
        }
    }
}

#[test]
fn a_dropped_send_keeps_its_buffer_until_it_is_done() {
    for Pair { mut near, mut far, to_far, .. } in pairs() {
        let (buffer, memory) = watched(LONG);
        drop(near.send(to_far, 1, buffer).unwrap());
        near.sleep(Some(Duration::from_millis(5))).unwrap();
        assert_eq!(Arc::strong_count(&memory), 2);

        let receiving = far.receive(Filter::ANY, vec![0u8; LONG]);
        eventually(|| near.progress().ok().filter(|()| Arc::strong_count(&memory) == 1));
        assert!(finish(&mut far, |_| receiving).unwrap().0 == pattern(LONG));
    }
}

#[test]
fn handles_and_their_endpoint_go_in_any_order() {
    let Pair { mut near, far: _far, to_far, .. } = pair(Provider::Weft);
    let [(before, first), (after, second), (never, third)] = [LONG; 3].map(watched);
    drop(near.send(to_far, 1, before).unwrap());
    let outliving = near.send(to_far, 1, after).unwrap();
    std::mem::forget(near.send(to_far, 1, never).unwrap());
    near.progress().unwrap();
    drop(near);
    drop(outliving);
    assert_eq!([first, second, third].each_ref().map(Arc::strong_count), [1, 1, 2]);
}

#[test]
fn a_dropped_receive_takes_no_later_message() {
    let Pair { mut near, mut far, to_near, .. } = pair(Provider::Weft);
    drop(near.receive(Filter::ANY, vec![0u8]).unwrap());
    let receiving = near.receive(Filter::ANY, vec![0u8]);
    drop(far.send(to_near, 1, vec![5u8]).unwrap());
    assert_eq!(finish(&mut near, |_| receiving).unwrap().0, [5]);
}

#[test]
#[should_panic = "another endpoint"]
fn a_handle_is_no_use_on_another_endpoint() {
    let Pair { mut near, mut far, to_near, .. } = pair(Provider::Weft);
    let _same_number = far.send(to_near, 1, vec![0u8]).unwrap();
    let _ = far.wait(near.receive(Filter::tag(2), vec![0u8]).unwrap());
}

#[test]
fn a_region_is_reached_as_far_as_it_allows_and_while_it_is_open() {
    for Pair { mut near, mut far, to_far, .. } in pairs() {
        let region = far.open_region(vec![0u8; LONG + 8], Access::ReadWrite).unwrap();
        let at = |key, offset| Remote { peer: to_far, key, offset };
        let key = region.key();
        finish(&mut near, |near| near.write(at(key, 8), pattern(LONG))).unwrap();
        far.copy_to_region(&region, 6, &[9, 9]).unwrap();
        assert_eq!(
            finish(&mut near, |near| near.read(at(key, 6), vec![7u8; 4])).unwrap(),
            [9, 9, 0, 1]
        );
        let mut seen = [0; 2];
        far.copy_from_region(&region, 9, &mut seen).unwrap();
        assert_eq!(seen, [1, 2]);
        assert!(far.copy_from_region(&region, LONG + 7, &mut seen).is_err());
        assert!(far.copy_to_region(&region, usize::MAX, &seen).is_err());

        let read_only = far.open_region(vec![0u8], Access::Read).unwrap();
        let dropped = far.open_region(vec![0u8], Access::Write).unwrap().key();
        far.progress().unwrap();
        let mut is_denied = |to| {
            let failed = finish(&mut near, |near| near.write(to, vec![1u8])).unwrap_err();
            matches!(failed.error, Error::Denied)
        };
        assert!(is_denied(at(key, LONG as u64 + 8)));
        assert!(is_denied(at(read_only.key(), 0)));
        assert!(is_denied(at(dropped, 0)));
        assert!(far.close_region(region)[8..] == pattern(LONG));
        assert!(is_denied(at(key, 0)));
    }
}

#[test]
fn atomics_return_what_was_there() {
    use AtomicOp::*;
    for Pair { mut near, mut far, to_far, .. } in pairs() {
        let region = far.open_region(vec![1u64, 6], Access::ReadWrite).unwrap();
        let at = Remote { peer: to_far, key: region.key(), offset: 8 };
        for (op, operand, before) in [
            (Add, 4u64, 6),
            (Multiply, 3, 10),
            (Min, 12, 30),
            (Max, 13, 12),
            (And, 6, 13),
            (Or, 5, 4),
            (Xor, 3, 5),
            (Load, 99, 6),
            (Swap, 2, 6),
        ] {
            let old = finish(&mut near, |near| near.atomic(at, op, vec![operand])).unwrap();
            assert_eq!(old, [before], "{op:?}");
        }
        let both = Remote { offset: 0, ..at };
        let old = finish(&mut near, |near| near.compare_swap(both, &[0u64, 2], vec![8, 9]));
        assert_eq!(old.unwrap(), [1, 2]);
        assert_eq!(near.atomic(at, Xor, vec![1f64]).unwrap_err().buffer, [1.0]);
        assert_eq!(far.close_region(region), [1, 9]);
    }
}

#[test]
fn what_ended_during_another_wait_forbids_sleep() {
    let Pair { mut near, mut far, to_near, .. } = pair(Provider::Weft);
    let [first, second] = [1, 2].map(|tag| near.receive(Filter::tag(tag), vec![0u8]));
    drop([1, 2].map(|tag| far.send(to_near, tag, vec![0u8]).unwrap()));
    finish(&mut near, |_| second).unwrap();
    assert!(!near.prepare_to_sleep().unwrap());
    assert!(near.is_done(&first.unwrap()));
    eventually(|| {
        assert_eq!(near.peek(Filter::ANY).unwrap(), None);
        near.prepare_to_sleep().unwrap().then_some(())
    });
}

#[test]
fn small_messages_allocate_nothing() {
    let Pair { mut near, mut far, to_far, .. } = pair(Provider::Weft);
    let (mut out, mut back, mut before) = (vec![1u8; 8], vec![0u8; 8], 0);
    for round in 0..2000 {
        if round == 1000 {
            before = ALLOCATIONS.get();
        }
        let receiving = far.receive(Filter::ANY, back).unwrap();
        let sending = near.send(to_far, round, out).unwrap();
        eventually(|| {
            near.progress().and(far.progress()).unwrap();
            far.is_done(&receiving).then_some(())
        });
        (out, back) = (near.wait(sending).unwrap(), far.wait(receiving).unwrap().0);
    }
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn an_endpoint_and_its_handles_can_change_threads() {
    let Pair { mut near, mut far, to_near, .. } = pair(Provider::Weft);
    let receiving = near.receive(Filter::ANY, vec![0u8]);
    let thread = std::thread::spawn(move || finish(&mut near, |_| receiving).unwrap().0);
    finish(&mut far, |far| far.send(to_near, 1, vec![3u8])).unwrap();
    assert_eq!(thread.join().unwrap(), [3]);
}

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// `count` blocks of odd lengths that fill `0..len` at both ends, in different orders.
fn shuffled_blocks(count: usize) -> (Vec<Block>, usize) {
    let len_of = |index: usize| index * 37 % 5003;
    let total = (0..count).map(len_of).sum();
    let mut local = 0;
    let block = |index| {
        local += len_of(index);
        Block { local: local - len_of(index), remote: (total - local) as u64, len: len_of(index) }
    };
    ((0..count).map(block).collect(), total)
}

#[test]
fn a_block_list_is_all_there_when_its_notification_comes() {
    for Pair { mut near, mut far, to_far, .. } in pairs().chain([pair(Provider::Efa)]) {
        for count in [0, 1, 64, 65, 2000] {
            let (blocks, len) = shuffled_blocks(count);
            let region = far.open_region(vec![0u8; 3 + len], Access::ReadWrite).unwrap();
            let remote = Remote { peer: to_far, key: region.key(), offset: 3 };
            let notification = Some(Notification { tag: 9, payload: b"done" });
            let notified = far.receive(Filter::tag(9), vec![0u8; 8]).unwrap();

            let writing = near.write_blocks(remote, pattern(len), &blocks, notification).unwrap();
            eventually(|| {
                near.progress().unwrap();
                far.wait_timeout(&notified, Duration::ZERO).then_some(())
            });
            let mut found = vec![0u8; len];
            far.copy_from_region(&region, 3, &mut found).unwrap();
            let source = near.wait(writing).unwrap();
            for &Block { local, remote, len } in &blocks {
                assert!(found[remote as usize..][..len] == source[local..][..len]);
            }
            let (payload, message) = far.wait(notified).unwrap();
            assert_eq!(&payload[..message.len], b"done");

            let read =
                finish(&mut near, |near| near.read_blocks(remote, vec![0u8; len], &blocks, None));
            assert!(read.unwrap() == source);
        }
    }
}

#[test]
fn a_block_list_that_fails_says_so_once_and_notifies_nobody() {
    for Pair { mut near, mut far, to_far, .. } in pairs() {
        let (mut blocks, len) = shuffled_blocks(300);
        let region = far.open_region(vec![0u8; len], Access::Write).unwrap();
        let remote = Remote { peer: to_far, key: region.key(), offset: 0 };
        let notification = Some(Notification { tag: 9, payload: &[] });
        let mut write = |blocks: &[Block], notification| {
            let failed = finish(&mut near, |near| {
                near.write_blocks(remote, pattern(len), blocks, notification)
            });
            let Failed { error, buffer } = failed.unwrap_err();
            assert!(buffer == pattern(len));
            error
        };

        let too_long = Some(Notification { tag: 9, payload: &[0; 4097] });
        assert!(write(&blocks, too_long).to_string().contains("4096"));
        for local in [len, usize::MAX] {
            let outside = Block { local, remote: 0, len: 1 };
            assert!(
                write(&[blocks[1], outside], notification)
                    .to_string()
                    .contains("not within the buffer")
            );
        }
        blocks[150].remote = len as u64;
        assert!(matches!(write(&blocks, notification), Error::Denied));

        finish(&mut near, |near| near.send(to_far, 1, vec![0u8])).unwrap();
        let (_, first) = finish(&mut far, |far| far.receive(Filter::ANY, vec![0u8])).unwrap();
        assert_eq!(first.tag, 1);
    }
}
