//! The live counters, in all and by peer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use weft::*;

const TIMEOUT: Duration = Duration::from_secs(20);

type Values = HashMap<&'static str, u64>;

fn of_peer(endpoint: &SharedEndpoint, peer: Option<Peer>) -> Values {
    let found = endpoint.peer_counters().unwrap().into_iter().find(|found| found.peer == peer);
    found.map(|found| found.counters.into_iter().collect()).unwrap_or_default()
}

fn in_all(endpoint: &SharedEndpoint) -> Values {
    endpoint.counters().unwrap().into_iter().collect()
}

/// Waits until the counters have these values. A name that starts with `_` is one of `transport`.
#[track_caller]
fn expect(transport: &str, read: impl Fn() -> Values, wanted: &[(&str, u64)]) {
    let start = Instant::now();
    loop {
        let values = read();
        let is_right = |&(name, value): &(&str, u64)| {
            let prefix = if name.starts_with('_') { transport } else { "" };
            values.get(&*format!("{prefix}{name}")) == Some(&value)
        };
        if wanted.iter().all(is_right) {
            return;
        }
        assert!(start.elapsed() < TIMEOUT, "{transport}: {wanted:?} are not in {values:?}");
        std::thread::yield_now();
    }
}

fn follow_a_conversation(provider: Provider, transport: &str) {
    let open = || Endpoint::builder().provider(provider).open_shared().unwrap();
    let (hub, left, right) = (open(), open(), open());
    let [to_left, to_right] = [&left, &right].map(|side| hub.add_peer(side.address()).unwrap());
    let at = |peer| {
        let hub = &hub;
        move || of_peer(hub, Some(peer))
    };

    // All but the first few take the inline path, where there is one.
    for _ in 0..1000 {
        hub.send(to_left, 1, vec![0u8; 8]).wait().unwrap();
    }
    hub.send(to_right, 1, vec![0u8; 100]).wait().unwrap();
    expect(transport, at(to_left), &[("_operations", 1000), ("_bytes_sent", 8000), ("_links", 1)]);
    expect(transport, at(to_right), &[("_operations", 1), ("_bytes_sent", 100)]);
    expect(transport, || in_all(&hub), &[("_operations", 1001), ("_links", 2), ("errors", 0)]);

    // The left has not added the hub, and lists it all the same.
    expect(
        transport,
        || of_peer(&left, None),
        &[("_bytes_received", 8000), ("rx_unexpected", 1000)],
    );
    assert!(of_peer(&left, None)["unexpected_bytes"] >= 8000);
    assert_ne!(left.peer_counters().unwrap()[0].address, hub.address());
    left.receive(Filter::ANY, vec![0u8; 8]).wait().unwrap();
    expect(transport, || in_all(&left), &[("rx_unexpected", 999)]);

    let sending = hub.send(to_right, 2, vec![0u8; 8 << 20]);
    let directed = hub.receive(Filter::ANY.from(to_right), vec![0u8; 8]);
    let open_to_all = hub.receive(Filter::ANY, vec![0u8; 8]);
    expect(transport, at(to_right), &[("_tx_pending", 1), ("rx_posted", 1)]);
    expect(transport, at(to_left), &[("tx_pending", 0), ("rx_posted", 0)]);
    expect(transport, || in_all(&hub), &[("tx_pending", 1), ("rx_posted", 2)]);

    // Neither a cancelled receive nor a fruitless peek is an error.
    drop(open_to_all);
    assert_eq!(hub.peek(Filter::ANY).unwrap(), None);
    let nowhere = Remote { peer: to_left, key: 1, offset: 0 };
    assert!(matches!(hub.read(nowhere, vec![0u8; 8]).wait().unwrap_err().error, Error::Denied));
    expect(transport, at(to_left), &[("errors", 1), ("_errors", 1)]);

    // A closed link keeps its share, and a removed peer still counts in all.
    right.close();
    assert!(sending.wait().is_err() && directed.wait().is_err());
    let gone = [("_links", 0), ("_operations", 2), ("_errors", 2), ("tx_pending", 0)];
    expect(transport, at(to_right), &gone);
    hub.remove_peer(to_right).unwrap();
    assert!(at(to_right)().is_empty());
    expect(transport, || in_all(&hub), &[("_operations", 1003), ("errors", 3), ("_errors", 3)]);

    // Its successor in the tables inherits nothing.
    let next = open();
    let to_next = hub.add_peer(next.address()).unwrap();
    hub.send(to_next, 1, vec![0u8; 8]).wait().unwrap();
    expect(transport, at(to_next), &[("_operations", 1), ("errors", 0)]);

    // Beyond its credit, a sender queues its messages.
    let flood: Vec<_> = (0..4000).map(|_| hub.send(to_next, 1, vec![0u8; 4096])).collect();
    let queued = at(to_next)()["tx_queued"];
    assert!(queued > 0 && queued < flood.len() as u64, "{transport}: {queued}");
}

#[test]
fn counters_follow_traffic_queues_and_errors_by_transport_and_peer() {
    // SAFETY: this is the only test here, and it has started no thread.
    unsafe {
        std::env::set_var("FI_WEFT_IFACE", "lo");
        std::env::set_var("FI_WEFT_UNEXPECTED_LIMIT", "4MiB");
    }
    follow_a_conversation(Provider::Weft, "shm");
    follow_a_conversation(Provider::Tcp, "tcp");
    follow_a_conversation(Provider::Efa, "efa");
}
