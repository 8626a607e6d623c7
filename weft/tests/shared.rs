//! Shared endpoints, from threads and from tasks.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use weft::bytes::Bytes;
use weft::*;

const TIMEOUT: Duration = Duration::from_secs(20);
const MOMENT: Duration = Duration::from_millis(20);
const LONG: usize = 3 << 20;

struct Pair {
    near: SharedEndpoint,
    far: SharedEndpoint,
    to_far: Peer,
    to_near: Peer,
}

fn builder(provider: Provider) -> Builder {
    static LOOPBACK: Once = Once::new();
    // SAFETY: every test comes through here before it starts a thread or reads the environment.
    LOOPBACK.call_once(|| unsafe { std::env::set_var("FI_WEFT_IFACE", "lo") });
    Endpoint::builder().provider(provider).keep_write_data(true)
}

/// The near endpoint has no background progress, so only its waiters and its driver serve it.
fn pairs() -> impl Iterator<Item = Pair> {
    [Provider::Weft, Provider::Tcp, Provider::Efa].into_iter().map(|provider| {
        let near = builder(provider).background_progress(false).open_shared().unwrap();
        let far = builder(provider).open_shared().unwrap();
        let to_far = near.add_peer(far.address()).unwrap();
        let to_near = far.add_peer(near.address()).unwrap();
        Pair { near, far, to_far, to_near }
    })
}

fn run<F: Future>(future: F) -> F::Output {
    block_on(future, Some(TIMEOUT)).expect("it ends in time")
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Calls its closure when it is dropped.
struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn raw(mut bytes: Vec<u8>, when_freed: impl Fn() + Send + Sync + 'static) -> RawBuffer {
    let (address, len) = (bytes.as_mut_ptr() as usize, bytes.len());
    // SAFETY: the owner holds the bytes, and no test uses them from two sides at once.
    unsafe { RawBuffer::host(address, len, (bytes, OnDrop(when_freed))) }
}

#[test]
fn a_task_is_woken_once_its_message_comes_and_not_before() {
    struct Wakes(AtomicUsize, mpsc::Sender<()>);
    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
            self.1.send(()).unwrap();
        }
    }
    for Pair { near, far, to_near, .. } in pairs() {
        let (sender, woken) = mpsc::channel();
        let wakes = Arc::new(Wakes(AtomicUsize::new(0), sender));
        let mut receiving = near.receive(Filter::tag(1), vec![0u8; LONG]);
        let waker = Waker::from(wakes.clone());
        assert!(Pin::new(&mut receiving).poll(&mut Context::from_waker(&waker)).is_pending());
        assert!(woken.recv_timeout(MOMENT).is_err());

        run(far.send(to_near, 1, pattern(LONG))).unwrap();
        woken.recv_timeout(TIMEOUT).unwrap();
        assert!(run(receiving).unwrap().0 == pattern(LONG));
        assert_eq!(wakes.0.load(SeqCst), 1);
    }
}

#[test]
fn threads_and_tasks_each_get_their_own_replies() {
    for Pair { near, far, to_far, to_near } in pairs() {
        thread::scope(|scope| {
            for tag in 0..4 {
                let (near, far) = (near.clone(), far.clone());
                scope.spawn(move || {
                    for round in 0..50u64 {
                        near.send(to_far, tag, vec![round]).detach().unwrap();
                        let reply = near.receive(Filter::tag(tag), vec![0u64]);
                        assert!(reply.wait_timeout(TIMEOUT));
                        assert_eq!(reply.wait().unwrap().0, [round]);
                    }
                });
                scope.spawn(move || {
                    run(async {
                        for _ in 0..50 {
                            let (value, _) = far.receive(Filter::tag(tag), vec![0u64]).await?;
                            far.send(to_near, tag, value).await?;
                        }
                        Ok::<_, Error>(())
                    })
                    .unwrap();
                });
            }
        });
    }
}

#[test]
fn dropping_a_future_cancels_it_and_frees_its_buffer_outside_the_lock() {
    for Pair { near, far, to_far, to_near } in pairs() {
        let (freed, is_freed) = mpsc::channel();
        let buffer = |len| {
            let (near, freed) = (near.clone(), freed.clone());
            raw(pattern(len), move || freed.send(near.progress().is_ok()).unwrap())
        };
        assert!(block_on(near.receive(Filter::ANY, buffer(8)), Some(MOMENT)).is_none());
        assert_eq!(is_freed.try_recv(), Ok(true));
        run(far.send(to_near, 1, pattern(8))).unwrap();
        assert_eq!(run(near.receive(Filter::ANY, vec![0u8; 8])).unwrap().0, pattern(8));

        assert!(block_on(near.send(to_far, 2, buffer(LONG)), Some(MOMENT)).is_none());
        assert_eq!(is_freed.recv_timeout(TIMEOUT), Ok(true));

        near.send(to_far, 3, buffer(LONG)).detach().unwrap();
        let (bytes, _) = run(far.receive(Filter::tag(3), vec![0u8; LONG])).unwrap();
        assert!(bytes == pattern(LONG));
        assert_eq!(is_freed.recv_timeout(TIMEOUT), Ok(true));
    }
}

#[test]
fn closing_ends_every_wait() {
    for Pair { near, to_far, .. } in pairs() {
        let region = near.open_region(vec![7u8; 8], Access::ReadWrite).unwrap();
        let [blocked, awaited] = [(); 2].map(|()| near.receive(Filter::ANY, vec![1u8]));
        let waiters = [thread::spawn(|| blocked.wait()), thread::spawn(|| run(awaited))];
        assert!(!near.arrival(Filter::ANY).wait_timeout(MOMENT));
        near.close();
        for waiter in waiters {
            let failed = waiter.join().unwrap().unwrap_err();
            assert!(matches!(failed.error, Error::Closed) && failed.buffer == [1]);
        }
        assert!(matches!(near.send(to_far, 1, ()).started().unwrap_err().error, Error::Closed));
        assert_eq!(near.close_region(region), [7; 8]);
    }
}

#[test]
fn a_message_outlasts_arrivals_and_receives_that_are_too_short() {
    for Pair { near, far, to_far, to_near } in pairs() {
        for (len, is_early) in [(0, false), (9, false), (9, true), (LONG, false), (LONG, true)] {
            let send = || far.send(to_near, 5, pattern(len));
            let early = is_early.then(send);
            if is_early {
                run(near.arrival(Filter::ANY)).unwrap();
            }
            let arrival = near.arrival(Filter::tag(5).from(to_far));
            let short = (len > 0).then(|| near.receive_whole(Filter::ANY, vec![9u8; 8]));
            let sending = early.unwrap_or_else(send);

            assert_eq!(run(arrival).unwrap().len, len);
            if let Some(Failed { error, buffer }) = short.map(|short| run(short).unwrap_err()) {
                assert!(matches!(error, Error::Truncated(message) if message.len == len));
                assert_eq!(buffer, [9; 8]);
            }
            assert!(
                run(near.receive_whole(Filter::ANY, vec![0u8; len])).unwrap().0 == pattern(len)
            );
            run(sending).unwrap();
        }
        let arrival = near.arrival(Filter::ANY.from(to_far));
        far.close();
        assert!(matches!(run(arrival).unwrap_err().error, Error::Disconnected));
    }
}

#[test]
fn untagged_messages_carry_data_and_vectors() {
    for Pair { near, far, to_far, .. } in pairs() {
        let tagged = far.receive(Filter::ANY, ());
        let parts = Vectored(vec![vec![0u8; 2], vec![], vec![0; 3]]);
        let receiving = far.receive(Filter::UNTAGGED, parts);
        let pair = (Bytes::from_static(b"abc"), b"de".to_vec());
        run(near.send(to_far, Header::UNTAGGED.with_data(u64::MAX), pair)).unwrap();
        let (Vectored(parts), message) = run(receiving).unwrap();
        assert_eq!((parts.concat(), message.data), (b"abcde".to_vec(), Some(u64::MAX)));
        assert!(!tagged.is_done());
        run(near.send(to_far, 4, ())).unwrap();
        assert_eq!(run(tagged).unwrap().1.data, None);

        let refused = run(near.send(to_far, 4, Vectored(vec![vec![0u8]; 65]))).unwrap_err();
        assert!(matches!(refused.error, Error::Invalid(_)) && refused.buffer.0.len() == 65);
    }
}

#[test]
fn a_target_learns_of_writes_from_their_data_or_a_counter() {
    for Pair { near, far, to_far, to_near } in pairs() {
        let counter = far.counter(Event::RemoteWrite).unwrap();
        let region = far.open_region(vec![0u8; 16], Access::Write).unwrap();
        let remote = Remote { peer: to_far, key: region.key(), offset: 4 };
        drop(far.receive_write_data());
        let first = far.receive_write_data();
        assert_eq!(counter.wait_until(Some(MOMENT), |count| count.successes > 0).unwrap(), None);

        let source = raw(pattern(16), || {});
        assert!(source.slice(9..17).is_none());
        for data in [10, 11] {
            run(near.write_with_data(remote, source.slice(1..3).unwrap(), data)).unwrap();
        }
        run(near.write(Remote { offset: 0, ..remote }, vec![9u8])).unwrap();
        for (receiving, data) in [(first, 10), (far.receive_write_data(), 11)] {
            let write = run(receiving).unwrap();
            assert_eq!((write.data, write.len, write.source), (Some(data), 2, Some(to_near)));
        }
        assert!(counter.wait_until(Some(TIMEOUT), |count| count.successes == 3).unwrap().is_some());
        assert_eq!(far.close_region(region)[..7], [9, 0, 0, 0, 1, 2, 0]);
    }
}

#[test]
fn a_client_connects_by_host_and_port() {
    let [server, client] = [(); 2].map(|()| builder(Provider::Weft).open_shared().unwrap());
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let at = ([127, 0, 0, 1], listener.port()).into();
    assert!(matches!(server.listen(at), Err(Error::Os(_))));
    assert!(block_on(listener.accept(), Some(MOMENT)).is_none());

    let (to_client, to_server) = thread::scope(|scope| {
        let connecting = scope.spawn(|| run(client.connect(at)).unwrap());
        let to_client = run(listener.accept()).unwrap();
        drop(listener);
        (to_client, connecting.join().unwrap())
    });
    assert_eq!(server.address_of(to_client), Some(client.address()));
    run(client.send(to_server, 1, ())).unwrap();
    assert_eq!(run(server.receive(Filter::ANY, ())).unwrap().1.source, Some(to_client));
    assert!(matches!(run(client.connect(at)), Err(Error::Unreachable)));
}
