//! A real client and a real server, with the fuzzer in the middle. Either accepts the other only
//! if they share the secret and agree on encryption, and it has heard exactly what the other said.
#![no_main]

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_fuzz::{Tampering, identity};
use weft_os::Fd;
use weft_prov_util::stream::fuzzing::{
    Call, ClientHandshake, HandshakeSocket, Outcome, ServerHandshake, Verdict,
};
use weft_prov_util::stream::{Config, Established, Purpose, Service, Ticket, Wire};

const PROTOCOL: [u8; 12] = *b"weft tcp v2\0";
const PAYLOAD: &[u8] = b"what only the server may read";

#[derive(Arbitrary, Debug)]
struct Meeting {
    public: bool,
    with_token: bool,
    job_keys: [bool; 2],
    encrypts: [bool; 2],
    /// `None` opens a session, zero resumes it, and any other number is a lane's.
    purpose: Option<u8>,
    server_has_session: bool,
    afterwards: Tampering,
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
    let handshake_socket = HandshakeSocket::new(Fd::new(theirs.into()), PROTOCOL);
    (handshake_socket, Tap { socket, said: Vec::new(), heard: Vec::new() })
}

fn relay(from: &mut Tap, to: &mut Tap, tampering: &Tampering) {
    let start = from.said.len();
    let _ = from.socket.read_to_end(&mut from.said);
    let bytes = tampering.apply(&from.said[start..]);
    let sent = to.socket.write(&bytes).unwrap_or(0);
    to.heard.extend(&bytes[..sent]);
}

/// Making one lists the host's interfaces, which takes too long to do for each input.
fn config(is_server: bool, public: bool, job_key: bool, encrypts: bool) -> &'static Config {
    static ALL: LazyLock<Vec<Config>> = LazyLock::new(|| {
        let config = |bits: u8| {
            let mut settings = Settings::default();
            settings.encrypt = bits & 4 != 0;
            let identity = identity(bits & 1 != 0, bits & 2 != 0);
            Config::new(Service::Data(PROTOCOL), &identity, &settings).unwrap()
        };
        (0..16).map(config).collect()
    });
    let bits = [public, job_key, encrypts, is_server].into_iter().enumerate();
    &ALL[bits.map(|(bit, is_set)| usize::from(is_set) << bit).sum::<usize>()]
}

libfuzzer_sys::fuzz_target!(|meeting: Meeting| {
    let Meeting { public, with_token, job_keys, encrypts, purpose, server_has_session, .. } =
        meeting;
    let client = config(false, false, job_keys[0], encrypts[0]);
    let server = config(true, public, job_keys[1], encrypts[1]);
    let name = *server.identity.address();
    let to = if with_token { name } else { Address::plain(name.socket_addr()) };
    let purpose = match purpose {
        None => Purpose::Open,
        Some(0) => Purpose::Resume,
        Some(lane) => Purpose::Lane(lane),
    };
    let ticket = Ticket::new(&client.identity, &to).unwrap();
    let call = Call { to, ticket, purpose, rank: 0 };
    let mut known = call.ticket.clone();
    known.key ^= 1;
    let has_secret =
        if purpose == Purpose::Open { job_keys[0] == job_keys[1] } else { server_has_session };
    let belongs = has_secret && (with_token || public) && encrypts[0] == encrypts[1];

    let (mut client_socket, mut client_tap) = tapped_socket();
    let (server_socket, mut server_tap) = tapped_socket();
    let mut client_side = ClientHandshake::begin(&client_socket, client, &call).unwrap();
    let mut server_side = Some((ServerHandshake::default(), server_socket));
    let mut served: Option<Established> = None;
    for [forth, back] in &meeting.turns {
        relay(&mut client_tap, &mut server_tap, forth);
        let ticket_of = |key| Some(&known).filter(|it| server_has_session && it.key == key);
        server_side.take_if(|(side, socket)| side.advance(socket, server, ticket_of).is_err());
        if let Some((side, socket)) = server_side.take_if(|(side, _)| side.client.is_some()) {
            let said = side.client.unwrap();
            assert!(belongs && said.name == client.identity.address().without_token());
            assert!(said.purpose == purpose && said.key == known.key);
            // TLS ignores a few bytes of its own framing.
            assert!(encrypts[0] || server_tap.heard.starts_with(&client_tap.said));
            served = side.reply(socket, server, Verdict::Accepted { rank: 0 });
        }
        relay(&mut server_tap, &mut client_tap, back);
        match client_side.advance(&mut client_socket, client) {
            Ok(None) => {}
            Ok(Some(Outcome::Accepted(admission))) => {
                assert!(admission.instance_id == server.identity.instance_id());
                let served = served.expect("the server has not accepted");
                if !encrypts[0] {
                    return assert!(client_tap.heard.starts_with(&server_tap.said));
                }
                if client_socket.stream.send(&[IoSlice::new(PAYLOAD)]).is_err() {
                    // Junk behind the reply has ended the connection.
                    return assert!(client_tap.heard != server_tap.said);
                }
                relay(&mut client_tap, &mut server_tap, &meeting.afterwards);
                assert!(!client_tap.said.windows(PAYLOAD.len()).any(|bytes| bytes == PAYLOAD));
                let mut bytes = [0; 100];
                let len = served.stream.receive(&mut [IoSliceMut::new(&mut bytes)]).unwrap_or(0);
                return assert!(len == 0 || bytes[..len] == *PAYLOAD);
            }
            Ok(Some(Outcome::LostTieBreak)) => panic!("there was no tie to break"),
            Err(_) => return,
        }
    }
});
