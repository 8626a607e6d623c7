//! A real caller and a real answerer, with the fuzzer in the middle. Either accepts the other only
//! if they share the secret and it has heard exactly what the other said.
#![no_main]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use weft_fabric::address::Address;
use weft_os::Fd;
use weft_prov_util::stream::fuzzing::{Answer, Answered, Call, HandshakeSocket};
use weft_fuzz::{Tampering, identity};

#[derive(Arbitrary, Debug)]
struct Meeting {
    public: bool,
    with_token: bool,
    job_keys: [bool; 2],
    /// For each turn, what happens to the caller's bytes and to the answerer's.
    turns: Vec<[Tampering; 2]>,
}

/// One side's line, seen from the middle.
struct Tap {
    socket: UnixStream,
    said: Vec<u8>,
    heard: Vec<u8>,
}

fn tapped_line() -> (HandshakeSocket, Tap) {
    let (theirs, socket) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).and(socket.set_nonblocking(true)).unwrap();
    let line = HandshakeSocket::new(Fd::new(theirs.into()), *b"weft tcp v1\0");
    (line, Tap { socket, said: Vec::new(), heard: Vec::new() })
}

fn relay(from: &mut Tap, to: &mut Tap, tampering: &Tampering) {
    let start = from.said.len();
    let _ = from.socket.read_to_end(&mut from.said);
    let bytes = tampering.apply(&from.said[start..]);
    let sent = to.socket.write(&bytes).unwrap_or(0);
    to.heard.extend(&bytes[..sent]);
}

libfuzzer_sys::fuzz_target!(|meeting: Meeting| {
    let Meeting { public, with_token, job_keys, turns } = meeting;
    let (client, server) = (identity(false, job_keys[0]), identity(public, job_keys[1]));
    let target =
        if with_token { *server.address() } else { Address::plain(server.address().socket_addr()) };
    let belongs = job_keys[0] == job_keys[1] && (with_token || public);
    let ((mut calling, mut caller), (mut answering, mut answerer)) = (tapped_line(), tapped_line());
    let (mut call, mut answer) =
        (Call::begin(&calling, &client, &target).unwrap(), Answer::default());

    let (mut refused, mut admitted) = (false, false);
    for [forth, back] in &turns {
        relay(&mut caller, &mut answerer, forth);
        refused = refused || (!admitted && answer.advance(&mut answering, &server).is_err());
        if let Some(name) = answer.caller.filter(|_| !refused && !admitted) {
            assert!(belongs && name == client.address().without_token());
            assert!(answerer.heard.starts_with(&caller.said));
            answer.conclude(&answering, &server, true).unwrap();
            admitted = true;
        }
        relay(&mut answerer, &mut caller, back);
        match call.advance(&mut calling) {
            Ok(None) => {}
            Ok(Some(Answered::Accepted(instance_id))) => {
                assert!(admitted && instance_id == server.instance_id());
                return assert!(caller.heard.starts_with(&answerer.said));
            }
            Ok(Some(Answered::Yield)) => panic!("nobody asked the caller to yield"),
            Err(_) => return,
        }
    }
});
