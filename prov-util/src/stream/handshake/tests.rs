//! The handshake byte for byte, against a peer that is written from the documented format.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::{ClientHandshake, HandshakeSocket, Outcome, ServerHandshake};
use crate::auth::Identity;
use weft_fabric::Cause;
use weft_os::Fd;

const PROTOCOL: &[u8; 12] = b"weft tcp v2\0";
const JOB_KEY: &[u8] = b"sesame";

fn identity(port: u16) -> Identity {
    Identity::new(([192, 0, 2, 1], port).into(), false, JOB_KEY.into()).unwrap()
}

fn id(identity: &Identity) -> [u8; 8] {
    identity.instance_id().get().to_le_bytes()
}

fn sockets() -> (HandshakeSocket, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).and(theirs.set_nonblocking(true)).unwrap();
    (HandshakeSocket::new(Fd::new(ours.into()), *PROTOCOL), theirs)
}

fn sent(socket: &mut UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = socket.read_to_end(&mut bytes);
    bytes
}

/// The hello of a client at 192.0.2.1:258.
fn hello(client: &Identity, to: [u8; 8], nonce: &[u8]) -> Vec<u8> {
    let ip = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1];
    [PROTOCOL, &b"weft:\x01"[..], &[2, 1], &ip, &id(client), &[0; 16], &to, nonce].concat()
}

fn proof(server: &Identity, parts: &[&[u8]]) -> [u8; 32] {
    let material = [server.address().token(), JOB_KEY].concat();
    let secret = blake3::derive_key("weft 1 admission secret", &material);
    let framed = parts.iter().map(|part| [&(part.len() as u64).to_le_bytes(), *part].concat());
    blake3::keyed_hash(&secret, &framed.collect::<Vec<_>>().concat()).into()
}

#[test]
fn client_sends_hello_then_proof_and_accepts_the_servers_proof() {
    let (client, server, (mut ours, mut theirs)) = (identity(258), identity(1), sockets());
    let mut handshake = ClientHandshake::begin(&ours, &client, server.address()).unwrap();
    let first = sent(&mut theirs);
    assert_eq!(first, hello(&client, id(&server), &first[68..84]));

    let challenge = [7; 16];
    theirs.write_all(&[PROTOCOL, &[0][..], &challenge].concat()).unwrap();
    assert!(matches!(handshake.advance(&mut ours), Ok(None)));
    assert_eq!(sent(&mut theirs), proof(&server, &[&first, &challenge]));

    let proof = proof(&server, &[&first, &challenge, &[0], &id(&server)]);
    theirs.write_all(&[&[0][..], &id(&server), &proof].concat()).unwrap();
    let outcome = handshake.advance(&mut ours);
    assert!(matches!(outcome, Ok(Some(Outcome::Accepted(id))) if id == server.instance_id()));
}

#[test]
fn server_sends_challenge_then_reply() {
    for (keep, status) in [(true, 0), (false, 1)] {
        let (client, server, (mut ours, mut theirs)) = (identity(258), identity(1), sockets());
        let (mut handshake, hello) =
            (ServerHandshake::default(), hello(&client, id(&server), &[7; 16]));
        theirs.write_all(&hello).unwrap();
        handshake.advance(&mut ours, &server).unwrap();
        let challenge = sent(&mut theirs);
        assert_eq!(challenge, [PROTOCOL, &[0][..], &challenge[13..29]].concat());

        theirs.write_all(&proof(&server, &[&hello, &challenge[13..]])).unwrap();
        handshake.advance(&mut ours, &server).unwrap();
        assert_eq!(handshake.peer_name, Some(client.address().without_token()));
        handshake.reply(&ours, &server, keep).unwrap();
        let proof = proof(&server, &[&hello, &challenge[13..], &[status], &id(&server)]);
        assert_eq!(sent(&mut theirs), [&[status][..], &id(&server), &proof].concat());
    }
}

#[test]
fn server_refuses_the_old_version_another_instance_and_a_plain_address() {
    let (client, server) = (identity(258), identity(1));
    let old = [b"weft tcp v1\0", &hello(&client, id(&server), &[7; 16])[12..]].concat();
    for (hello, status, cause) in [
        (old, 2, Cause::Version),
        (hello(&client, id(&client), &[7; 16]), 3, Cause::Rejected),
        (hello(&client, [0; 8], &[7; 16]), 2, Cause::Rejected),
    ] {
        let (mut ours, mut theirs) = sockets();
        theirs.write_all(&hello).unwrap();
        assert_eq!(ServerHandshake::default().advance(&mut ours, &server), Err(cause));
        assert_eq!(sent(&mut theirs), [PROTOCOL, &[status][..], &[0; 16]].concat());
    }
}

#[test]
fn server_without_descriptors_says_so() {
    let (ours, mut theirs) = sockets();
    ours.refuse_for_lack_of_descriptors();
    assert_eq!(sent(&mut theirs), [PROTOCOL, &[4][..], &[0; 16]].concat());
}

#[test]
fn client_reports_why_it_was_refused() {
    for (protocol, status, cause) in [
        (b"weft tcp v1\0", 2, Cause::Version),
        (PROTOCOL, 2, Cause::Rejected),
        (PROTOCOL, 3, Cause::Unreachable),
        (PROTOCOL, 4, Cause::Resources),
        (PROTOCOL, 5, Cause::Protocol),
    ] {
        let (mut ours, mut theirs) = sockets();
        let mut handshake =
            ClientHandshake::begin(&ours, &identity(2), identity(1).address()).unwrap();
        theirs.write_all(&[protocol, &[status][..], &[0; 16]].concat()).unwrap();
        assert_eq!(handshake.advance(&mut ours).err(), Some(cause));
    }
}

#[test]
fn server_takes_one_proof_and_only_from_a_client_with_an_instance_id() {
    for has_instance_id in [true, false] {
        let (client, server, (mut ours, mut theirs)) = (identity(258), identity(1), sockets());
        let (mut handshake, mut hello) =
            (ServerHandshake::default(), hello(&client, id(&server), &[7; 16]));
        if !has_instance_id {
            hello[36..44].fill(0);
        }
        theirs.write_all(&hello).unwrap();
        handshake.advance(&mut ours, &server).unwrap();
        let proof = proof(&server, &[&hello, &sent(&mut theirs)[13..]]);
        theirs.write_all(&proof.repeat(2)).unwrap();
        if has_instance_id {
            handshake.advance(&mut ours, &server).unwrap();
        }
        assert_eq!(handshake.advance(&mut ours, &server), Err(Cause::Protocol));
    }
}
