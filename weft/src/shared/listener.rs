//! Meeting at a host and port, for programs that have no other way to exchange addresses.
//!
//! The exchange has TCP endpoints of its own, so it takes no tag from the program, and the program's
//! endpoint stays closed to those who lack its address. The client sends the address of its
//! temporary endpoint and that of its own, and the server answers with its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use weft_fabric::address;

use super::endpoint::SharedEndpoint;
use crate::{Address, Builder, Error, Filter, Peer, Provider};

/// The tag of both messages. Its last byte is the version of the exchange.
const GREETING: u64 = u64::from_be_bytes(*b"weftmt\x00\x01");

/// A host and port at which clients [connect](SharedEndpoint::connect) to an endpoint.
///
/// Whoever reaches the port, and has the same `FI_WEFT_AUTH_KEY` if there is one, is given the
/// endpoint's address. Dropping the listener frees the port, and affects no peer.
#[derive(Debug)]
pub struct Listener {
    public: SharedEndpoint,
    endpoint: SharedEndpoint,
}

fn open_public(at: SocketAddr) -> Result<SharedEndpoint, Error> {
    let mut builder = Builder::default().provider(Provider::Tcp).background_progress(false);
    builder.public_at = Some(at);
    builder.open_shared()
}

impl SharedEndpoint {
    /// Listens for clients. Port 0 is any free port.
    pub fn listen(&self, at: SocketAddr) -> Result<Listener, Error> {
        self.progress()?;
        Ok(Listener { public: open_public(at)?, endpoint: self.clone() })
    }

    /// Exchanges addresses with the [`Listener`] at `server`, and adds its endpoint as a peer. It ends
    /// once the server has accepted, and fails with [`Error::Unreachable`] if nobody listens.
    pub async fn connect(&self, server: SocketAddr) -> Result<Peer, Error> {
        self.progress()?;
        let anywhere: IpAddr = match server {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let near = if server.ip().is_loopback() { server.ip() } else { anywhere };
        let temporary = open_public((near, 0).into())?;
        let listener = temporary.add_peer(Address(address::Address::plain(server)))?;
        let answer = temporary.receive(Filter::tag(GREETING).from(listener), vec![0; Address::LEN]);
        let greeting = [temporary.address().to_bytes(), self.address().to_bytes()].concat();
        temporary.send(listener, GREETING, greeting).await?;
        let (answer, message) = answer.await?;
        self.add_peer(Address::from_bytes(&answer[..message.len])?)
    }
}

impl Listener {
    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.public.address().0.socket_addr().port()
    }

    /// Waits for a client, and adds it as a peer of the endpoint. If the future is dropped, the
    /// client is left for the next call.
    pub async fn accept(&self) -> Result<Peer, Error> {
        loop {
            self.public.arrival(Filter::ANY).await?;
            // Nothing is awaited from here on, so the future cannot be dropped halfway.
            let Some((temporary, client)) = self.take_greeting()? else { continue };
            let peer = self.endpoint.add_peer(client)?;
            let temporary = self.public.add_peer(temporary)?;
            let answer = self.endpoint.address().to_bytes().to_vec();
            // A client that has given up is a peer that has gone, which the next operation reports.
            let _ = self.public.send(temporary, GREETING, answer).detach();
            self.public.remove_peer(temporary)?;
            return Ok(peer);
        }
    }

    /// Stops listening, and ends every [`accept`](Self::accept) with [`Error::Closed`].
    pub fn close(&self) {
        self.public.close();
    }

    /// The two addresses in the oldest message. Any other message is dropped.
    fn take_greeting(&self) -> Result<Option<(Address, Address)>, Error> {
        let Some(claimed) = self.public.claim(Filter::ANY)? else { return Ok(None) };
        let (message, room) = (claimed.message(), vec![0; 2 * Address::LEN]);
        if message.tag != GREETING || message.len != room.len() {
            return Ok(None);
        }
        let receiving = self.public.receive_claimed(claimed, room);
        // So short a message has come whole, unless its sender means to keep the server waiting.
        let Some(Ok((bytes, _))) = receiving.is_done().then(|| receiving.wait()) else {
            return Ok(None);
        };
        let (temporary, client) = bytes.split_at(Address::LEN);
        Ok(Address::from_bytes(temporary).ok().zip(Address::from_bytes(client).ok()))
    }
}
