//! The handshake byte for byte, against a peer that is written from the documented format, and with
//! someone in the middle.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::unix::net::UnixStream;

use weft_fabric::Cause;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_os::Fd;

use super::{
    Call, ClientHandshake, Established, HandshakeSocket, Outcome, Purpose, ServerHandshake, Ticket,
    Verdict,
};
use crate::auth::Identity;
use crate::stream::{Config, Service, Wire};

const PROTOCOL: &[u8; 12] = b"weft tcp v2\0";
const JOB_KEY: &[u8] = b"sesame";
const HOST: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1];

fn configured(port: u16, public: bool, encrypt: bool) -> Config {
    let identity = Identity::new(([192, 0, 2, 1], port).into(), public, JOB_KEY.into()).unwrap();
    let mut settings = Settings::default();
    settings.encrypt = encrypt;
    Config::new(Service::Data(*PROTOCOL), &identity, &settings).unwrap()
}

fn config(port: u16) -> Config {
    configured(port, false, false)
}

fn id(config: &Config) -> [u8; 8] {
    config.identity.instance_id().get().to_le_bytes()
}

fn call(client: &Config, to: Address) -> Call {
    Call {
        to,
        ticket: Ticket::new(&client.identity, &to).unwrap(),
        purpose: Purpose::Open,
        rank: 0,
    }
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

/// The hello with which a client at 192.0.2.1:258 opens `session`, on a socket that has no host.
fn hello(client: &Config, to: [u8; 8], nonce: &[u8], session: u64) -> Vec<u8> {
    let from = [&b"weft:\x01"[..], &[2, 1], &HOST, &id(client), &[0; 16]].concat();
    [PROTOCOL, &from[..], &to, nonce, &session.to_le_bytes(), &[0; 8], &[0; 16], &[0; 3]].concat()
}

/// Four lanes, and one host.
fn offer() -> Vec<u8> {
    [&[4][..], &HOST, &[0; 15 * 16]].concat()
}

fn proof(server: &Config, parts: &[&[u8]]) -> [u8; 32] {
    let material = [server.identity.address().token(), JOB_KEY].concat();
    let secret = blake3::derive_key("weft 1 admission secret", &material);
    let framed = parts.iter().map(|part| [&(part.len() as u64).to_le_bytes(), *part].concat());
    blake3::keyed_hash(&secret, &framed.collect::<Vec<_>>().concat()).into()
}

fn reply(server: &Config, (status, rank): (u8, u64), hello: &[u8], challenge: &[u8]) -> Vec<u8> {
    let terms = [&[status][..], &id(server), &rank.to_le_bytes(), &offer()].concat();
    [&terms[..], &proof(server, &[hello, challenge, &[0; 32], &offer(), &terms])].concat()
}

fn client_proof(server: &Config, hello: &[u8], challenge: &[u8]) -> Vec<u8> {
    [offer(), proof(server, &[hello, challenge, &[0; 32], &offer()]).into()].concat()
}

#[test]
fn client_sends_hello_then_proof_and_accepts_the_servers_proof() {
    let (client, server, (mut ours, mut theirs)) = (config(258), config(1), sockets());
    let call = call(&client, *server.identity.address());
    let mut handshake = ClientHandshake::begin(&ours, &client, &call).unwrap();
    let first = sent(&mut theirs);
    assert_eq!(first, hello(&client, id(&server), &first[68..84], call.ticket.key + 1));

    let challenge = [7; 16];
    theirs.write_all(&[PROTOCOL, &[0][..], &challenge].concat()).unwrap();
    assert!(matches!(handshake.advance(&mut ours, &client), Ok(None)));
    assert_eq!(sent(&mut theirs), client_proof(&server, &first, &challenge));

    theirs.write_all(&reply(&server, (0, 6), &first, &challenge)).unwrap();
    let Ok(Some(Outcome::Accepted(admission))) = handshake.advance(&mut ours, &client) else {
        panic!()
    };
    let Established { peer, rank, lanes, hosts, .. } = admission.establish(ours, &call);
    assert_eq!((peer, rank, lanes), (server.identity.address().without_token(), 6, 4));
    assert_eq!(hosts, [peer.socket_addr().ip()]);
}

#[test]
fn server_sends_challenge_then_reply() {
    for (verdict, terms) in
        [(Verdict::Accepted { rank: 3 }, (0, 3)), (Verdict::LostTieBreak, (1, 0))]
    {
        let (client, server, (mut ours, mut theirs)) = (config(258), config(1), sockets());
        let (mut handshake, hello) =
            (ServerHandshake::default(), hello(&client, id(&server), &[7; 16], 1));
        theirs.write_all(&hello).unwrap();
        handshake.advance(&mut ours, &server, |_| None).unwrap();
        let challenge = sent(&mut theirs);
        assert_eq!(challenge, [PROTOCOL, &[0][..], &challenge[13..29]].concat());

        theirs.write_all(&client_proof(&server, &hello, &challenge[13..])).unwrap();
        handshake.advance(&mut ours, &server, |_| None).unwrap();
        assert_eq!(handshake.client.unwrap().name, client.identity.address().without_token());
        assert_eq!(handshake.reply(ours, &server, verdict).is_some(), terms.0 == 0);
        assert_eq!(sent(&mut theirs), reply(&server, terms, &hello, &challenge[13..]));
    }
}

#[test]
fn server_says_why_it_refuses_a_hello() {
    let (client, server) = (config(258), config(1));
    let good = hello(&client, id(&server), &[7; 16], 1);
    let ending = |purpose: u8, encrypts: u8| [&good[..116], &[purpose, 0, encrypts]].concat();
    for (hello, status, cause) in [
        ([b"weft tcp v1\0", &good[12..84]].concat(), 2, Cause::Version),
        (hello(&client, id(&client), &[7; 16], 1), 3, Cause::Rejected),
        (hello(&client, [0; 8], &[7; 16], 1), 2, Cause::Rejected),
        (ending(1, 0), 3, Cause::Disconnected),
        (ending(0, 1), 5, Cause::Encryption),
    ] {
        let (mut ours, mut theirs) = sockets();
        theirs.write_all(&hello).unwrap();
        assert_eq!(ServerHandshake::default().advance(&mut ours, &server, |_| None), Err(cause));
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
        (PROTOCOL, 5, Cause::Encryption),
        (PROTOCOL, 6, Cause::Protocol),
    ] {
        let (client, (mut ours, mut theirs)) = (config(2), sockets());
        let call = call(&client, *config(1).identity.address());
        let mut handshake = ClientHandshake::begin(&ours, &client, &call).unwrap();
        theirs.write_all(&[protocol, &[status][..], &[0; 16]].concat()).unwrap();
        assert_eq!(handshake.advance(&mut ours, &client).err(), Some(cause));
    }
}

#[test]
fn server_takes_one_proof_and_only_of_a_hello_that_makes_sense() {
    let (no_instance_id, servers_own_session, open_with_a_lane) =
        ((36..44, 0), (84..85, 2), (117..118, 1));
    for change in [None, Some(no_instance_id), Some(servers_own_session), Some(open_with_a_lane)] {
        let (client, server, (mut ours, mut theirs)) = (config(258), config(1), sockets());
        let (mut handshake, mut hello) =
            (ServerHandshake::default(), hello(&client, id(&server), &[7; 16], 1));
        change.iter().for_each(|(bytes, value)| hello[bytes.clone()].fill(*value));
        theirs.write_all(&hello).unwrap();
        handshake.advance(&mut ours, &server, |_| None).unwrap();
        let proof = client_proof(&server, &hello, &sent(&mut theirs)[13..]);
        theirs.write_all(&proof.repeat(2)).unwrap();
        if change.is_none() {
            handshake.advance(&mut ours, &server, |_| None).unwrap();
        }
        assert_eq!(handshake.advance(&mut ours, &server, |_| None), Err(Cause::Protocol));
    }
}

/// A client and a server, and the far ends of their sockets.
struct Meeting {
    ends: [Established; 2],
    taps: [UnixStream; 2],
}

/// Runs a handshake with a server that has the session of `known`. `tamper` is given each piece
/// that passes: from which side it comes, and how many bytes came from there before it.
fn meet(
    (client, call): (&Config, &Call),
    (server, known): (&Config, Option<&Ticket>),
    mut tamper: impl FnMut(usize, usize, &mut Vec<u8>),
) -> Result<Meeting, Cause> {
    let ((mut near, near_tap), (mut far, far_tap)) = (sockets(), sockets());
    let (mut taps, mut passed) = ([near_tap, far_tap], [0; 2]);
    let mut relay = |from: usize| {
        let mut bytes = sent(&mut taps[from]);
        tamper(from, passed[from], &mut bytes);
        passed[from] += bytes.len();
        taps[1 - from].write_all(&bytes).unwrap();
    };
    let (mut calling, mut serving) =
        (ClientHandshake::begin(&near, client, call)?, ServerHandshake::default());
    for _ in 0..9 {
        relay(0);
        serving.advance(&mut far, server, |key| known.filter(|ticket| ticket.key == key))?;
        if serving.client.is_some() {
            let served = serving.reply(far, server, Verdict::Accepted { rank: 0 }).unwrap();
            relay(1);
            return match calling.advance(&mut near, client)? {
                Some(Outcome::Accepted(it)) => {
                    Ok(Meeting { ends: [it.establish(near, call), served], taps })
                }
                _ => Err(Cause::TimedOut),
            };
        }
        relay(1);
        calling.advance(&mut near, client)?;
    }
    Err(Cause::TimedOut)
}

#[test]
fn only_the_sessions_own_secret_gets_into_it() {
    let (client, server) = (config(2), configured(1, true, false));
    let first = call(&client, *server.identity.address());
    let [_, served] = meet((&client, &first), (&server, None), |_, _, _| ()).unwrap().ends;
    let outcome =
        |call: &Call| meet((&client, call), (&server, Some(&served.ticket)), |_, _, _| ()).err();
    for purpose in [Purpose::Open, Purpose::Resume, Purpose::Lane(1)] {
        assert_eq!(outcome(&Call { purpose, ..first.clone() }), None);
        // This one has the job key and has overheard the session's number, but lacks the token.
        let mut other = call(&client, Address::plain(first.to.socket_addr()));
        (other.ticket.key, other.purpose) = (first.ticket.key, purpose);
        assert_eq!(outcome(&other), Some(Cause::Rejected));
    }
    // The server calls back, though it has never had the client's token.
    let back = Call { to: served.peer, ticket: served.ticket, purpose: Purpose::Resume, rank: 0 };
    assert!(meet((&server, &back), (&client, Some(&first.ticket)), |_, _, _| ()).is_ok());
}

#[test]
fn a_handshake_with_any_byte_changed_fails() {
    let (client, server) = (config(2), config(1));
    let (call, mut lengths) = (call(&client, *server.identity.address()), [0; 2]);
    meet((&client, &call), (&server, None), |from, _, bytes| lengths[from] += bytes.len()).unwrap();
    for (side, place) in (0..2).flat_map(|side| (0..lengths[side]).map(move |place| (side, place)))
    {
        let met = meet((&client, &call), (&server, None), |from, before, bytes| {
            let byte =
                place.checked_sub(before).filter(|_| from == side).and_then(|at| bytes.get_mut(at));
            byte.into_iter().for_each(|byte| *byte ^= 1);
        });
        assert!(met.is_err(), "byte {place} of side {side}");
    }
}

fn encrypted_meeting() -> Meeting {
    let (client, server) = (configured(2, false, true), configured(1, false, true));
    meet((&client, &call(&client, *server.identity.address())), (&server, None), |_, _, _| ())
        .unwrap()
}

#[test]
fn an_encrypted_record_that_is_changed_replayed_or_injected_ends_the_connection() {
    let receive = |end: &Established| {
        let mut bytes = [0; 64];
        end.stream.receive(&mut [IoSliceMut::new(&mut bytes)]).map(|len| bytes[..len].to_vec())
    };
    type Forgery = fn(&[u8], &[u8]) -> Vec<u8>;
    let forgeries: [Forgery; 3] = [
        |_, next| [&next[..9], &[next[9] ^ 1], &next[10..]].concat(),
        |first, _| first.to_vec(),
        |_, _| b"\x17\x03\x03\x00\x20 thirty-two bytes of plain text.".to_vec(),
    ];
    for forge in forgeries {
        let Meeting { ends: [client, server], mut taps } = encrypted_meeting();
        let [first, next] = [b"secret one", b"secret two"].map(|text| {
            assert_eq!(client.stream.send(&[IoSlice::new(text)]), Ok(text.len()));
            sent(&mut taps[0])
        });
        assert!(!first.windows(6).any(|bytes| bytes == b"secret"));
        taps[1].write_all(&[&first[..], &forge(&first, &next), &next].concat()).unwrap();
        assert_eq!(receive(&server), Ok(b"secret one".into()));
        assert!(server.stream.has_unread());
        assert_eq!(receive(&server), Err(rustix::io::Errno::BADMSG));
    }
}

/// It has a TLS connection to each side, and passes on what comes through them.
#[test]
fn someone_in_the_middle_of_tls_is_found_out() {
    let [client, middle, server] = [2, 3, 1].map(|port| configured(port, false, true));
    let ((mut near, mut near_tap), (mut far, mut far_tap)) = (sockets(), sockets());
    let call = call(&client, *server.identity.address());
    let (mut calling, mut serving) =
        (ClientHandshake::begin(&near, &client, &call).unwrap(), ServerHandshake::default());
    far_tap.write_all(&sent(&mut near_tap)).unwrap();
    serving.advance(&mut far, &server, |_| None).unwrap();
    near_tap.write_all(&sent(&mut far_tap)).unwrap();

    let [mut as_server, mut as_client] =
        [near_tap, far_tap].map(|tap| HandshakeSocket::new(Fd::new(tap.into()), *PROTOCOL));
    as_server.stream.encrypt(middle.tls.as_ref().unwrap().accept().unwrap());
    as_client.stream.encrypt(middle.tls.as_ref().unwrap().connect().unwrap());
    for _ in 0..3 {
        calling.advance(&mut near, &client).unwrap();
        as_server.binding().and(as_client.binding()).unwrap();
        serving.advance(&mut far, &server, |_| None).unwrap();
    }
    as_client.send(&as_server.receive::<super::Proof>().unwrap().unwrap()).unwrap();
    assert_eq!(serving.advance(&mut far, &server, |_| None), Err(Cause::Rejected));
}
