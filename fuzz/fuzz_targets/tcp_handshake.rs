//! A real client and a real server, with the fuzzer in the middle. Either accepts the other only
//! if they share the secret and it has heard exactly what the other said.
#![no_main]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use weft_fabric::address::Address;
use weft_fuzz::{Tampering, identity};
use weft_os::Fd;
use weft_prov_util::stream::fuzzing::{ClientHandshake, HandshakeSocket, Outcome, ServerHandshake};

#[derive(Arbitrary, Debug)]
struct Meeting {
    public: bool,
    with_token: bool,
    job_keys: [bool; 2],
    /// For each turn, what happens to the client's bytes and to the server's.
    turns: Vec<[Tampering; 2]>,
}

/// One side's socket, seen from the middle.
struct Tap {
    socket: UnixStream,
    said: Vec<u8>,
    heard: Vec<u8>,
}

fn tapped_socket() -> (HandshakeSocket, Tap) {
    let (theirs, socket) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).and(socket.set_nonblocking(true)).unwrap();
    let handshake_socket = HandshakeSocket::new(Fd::new(theirs.into()), *b"weft tcp v1\0");
    (handshake_socket, Tap { socket, said: Vec::new(), heard: Vec::new() })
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
    let ((mut client_socket, mut client_tap), (mut server_socket, mut server_tap)) =
        (tapped_socket(), tapped_socket());
    let (mut client_side, mut server_side) = (
        ClientHandshake::begin(&client_socket, &client, &target).unwrap(),
        ServerHandshake::default(),
    );

    let (mut refused, mut accepted) = (false, false);
    for [forth, back] in &turns {
        relay(&mut client_tap, &mut server_tap, forth);
        refused =
            refused || (!accepted && server_side.advance(&mut server_socket, &server).is_err());
        if let Some(name) = server_side.peer_name.filter(|_| !refused && !accepted) {
            assert!(belongs && name == client.address().without_token());
            assert!(server_tap.heard.starts_with(&client_tap.said));
            server_side.reply(&server_socket, &server, true).unwrap();
            accepted = true;
        }
        relay(&mut server_tap, &mut client_tap, back);
        match client_side.advance(&mut client_socket) {
            Ok(None) => {}
            Ok(Some(Outcome::Accepted(instance_id))) => {
                assert!(accepted && instance_id == server.instance_id());
                return assert!(client_tap.heard.starts_with(&server_tap.said));
            }
            Ok(Some(Outcome::LostTieBreak)) => panic!("there was no tie to break"),
            Err(_) => return,
        }
    }
});
