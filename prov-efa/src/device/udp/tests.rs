//! What the UDP device refuses from a peer that has the link's secret.

use std::net::SocketAddr;
use std::time::Instant;

use weft_fabric::{Cause, RmaIov};
use zerocopy::IntoBytes;

use super::connection::{Connection, LONGEST_FRAGMENTED};
use super::read::Reads;
use super::rx_window::RxWindow;
use super::tx_window::{Entry, Payload, TxWindow};
use super::wire::*;
use crate::device::Destination;
use crate::with_core::{LEN, with_core};

fn fragment(offset: u16, total: u16) -> Fragment {
    Fragment { offset: offset.into(), total: total.into(), following: 1.into() }
}

#[test]
fn content_must_agree_with_its_length() {
    let parses = |kind: u8, rest: &[u8]| Header { kind, ..Header::default() }.content(rest).is_ok();
    let piece = |offset| [fragment(offset, 10).as_bytes(), &[0; 4]].concat();
    assert!(parses(Kind::Fragment as u8, &piece(6)) && !parses(Kind::Fragment as u8, &piece(7)));
    assert!(
        parses(Kind::Ack as u8, &[0; SPAN / 8]) && !parses(Kind::Ack as u8, &[0; SPAN / 8 + 1])
    );
    assert!(!parses(Kind::Void as u8 + 1, &[]));
    assert!(
        Header::split(Header { version: VERSION + 1, ..Header::default() }.as_bytes()).is_none()
    );
}

#[test]
fn fragments_must_agree_with_each_other_and_take_bounded_memory() {
    let assemble = |pieces: &[(u32, Fragment)]| {
        let to = SocketAddr::from(([127, 0, 0, 1], 1)).into();
        let mut link = Connection::new(0, to, &Introduction::default(), 1500, 1 << 20);
        pieces
            .iter()
            .try_for_each(|&(sequence, piece)| link.assemble(sequence, piece, &[0; 6]).map(drop))
    };
    let many: Vec<_> = (0..SPAN as u32 + 2).map(|sequence| (sequence, fragment(0, 10))).collect();
    assert_eq!(assemble(&many[..SPAN]), Ok(()));
    for pieces in [
        &many[..],
        &[(0, fragment(0, LONGEST_FRAGMENTED as u16 + 1))],
        &[(0, fragment(0, 10)), (0, fragment(0, 10))],
        &[(0, fragment(0, 20)), (0, fragment(0, 30))],
    ] {
        assert_eq!(assemble(pieces), Err(Cause::Protocol));
    }
}

#[test]
fn a_read_gets_only_what_was_exposed_and_only_once() {
    with_core(|core, _, transfer| {
        let mut reads = Reads::default();
        let key = reads.expose(transfer, LEN).key.get();
        let (whole, stale) = (LEN as u64, key + (1 << 32));
        for (key, offset, len, is_served) in [
            (stale, 0, whole, false),
            (key, 1, whole, false),
            (key, u64::MAX, 2, false),
            (key, 0, 0, false),
            (key, 0, whole, true),
            (key, 0, whole, false),
        ] {
            let [key, offset, len] = [key, offset, len].map(Into::into);
            let request = ReadRequest { id: ReadId::default(), key, offset, len };
            assert_eq!(reads.request(core, request).is_none(), is_served, "{request:?}");
        }
    });
}

#[test]
fn a_read_stores_only_what_was_asked_for() {
    with_core(|core, _, transfer| {
        let mut reads = Reads::default();
        reads.begin(RmaIov::new(0, 10, 0), Destination { transfer, offset: 0, flow_id: 1 });
        let mut store = |flow_id: u32, offset: u64, len| {
            let id = ReadId { slot: (transfer.index() as u32).into(), flow_id: flow_id.into() };
            reads.store(core, ReadData { id, offset: offset.into() }, &vec![0; len])
        };
        assert_eq!(store(2, 0, 10), Ok(false), "the bytes of an earlier read");
        assert_eq!(store(1, 5, 6), Err(Cause::Protocol));
        assert_eq!(store(1, 0, 6), Ok(false));
        assert_eq!(store(1, 0, 6), Err(Cause::Protocol));
        assert_eq!(store(1, 6, 4), Ok(true));
    });
}

#[test]
fn numbers_outside_the_windows_are_ignored() {
    let mut rx = RxWindow::default();
    assert!(!rx.take(SPAN as u32 + 1, false) && rx.take(1, false) && !rx.take(1, false));

    let (mut tx, now) = (TxWindow::new(1500, 1 << 20), Instant::now());
    tx.push(Entry::new(Kind::Void, &(), Payload::Nothing, None));
    let stamp = tx.transmit(0, now).stamp;
    for (ack, echo, is_taken) in [(2, stamp, false), (1, stamp + 1, false), (1, stamp, true)] {
        let header = Header { ack: ack.into(), echo: echo.into(), ..Header::default() };
        tx.acknowledge(&header, None, now, &mut fastrand::Rng::with_seed(0), drop);
        assert_eq!(tx.is_empty(), is_taken);
    }
}
