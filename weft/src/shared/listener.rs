//! Meeting at a host and port, for programs that have no other way to exchange addresses.
//!
//! The exchange has TCP endpoints of its own, so it takes no tag from the program, and the program's
//! endpoint stays closed to those who lack its address. The client sends the address of its
//! temporary endpoint and that of its own, and the server answers with its own. They do that twice,
//! so that a client which gave up while nobody was accepting is not taken for one that waits.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use weft_fabric::address;

use super::endpoint::SharedEndpoint;
use crate::{Address, Builder, Error, Filter, Peer, Provider};

/// The tags of the two rounds. The last byte is the version of the exchange.
const GREETING: u64 = u64::from_be_bytes(*b"weftmt\x00\x01");
const CONFIRMATION: u64 = u64::from_be_bytes(*b"weftmt\x01\x01");

/// A host and port at which clients [connect](SharedEndpoint::connect) to an endpoint.
///
/// Whoever reaches the port, and has the same `FI_WEFT_AUTH_KEY` if there is one, is given the
/// endpoint's address. Dropping the listener frees the port, and affects no peer.
#[derive(Debug)]
pub struct Listener {
    public: SharedEndpoint,
    endpoint: SharedEndpoint,
}

impl SharedEndpoint {
    fn open_public(&self, at: SocketAddr) -> Result<SharedEndpoint, Error> {
        self.progress()?;
        let mut builder = Builder::default().provider(Provider::Tcp).background_progress(false);
        builder.public_at = Some(at);
        let public = builder.open_shared()?;
        self.owner.add_dependant(&public.owner)?;
        Ok(public)
    }
    /// Listens for clients. Port 0 is any free port.
    pub fn listen(&self, at: SocketAddr) -> Result<Listener, Error> {
        Ok(Listener { public: self.open_public(at)?, endpoint: self.clone() })
    }

    /// Exchanges addresses with the [`Listener`] at `server`, and adds its endpoint as a peer. It ends
    /// once the server has accepted, and fails with [`Error::Unreachable`] if nobody listens.
    pub async fn connect(&self, server: SocketAddr) -> Result<Peer, Error> {
        let anywhere: IpAddr = match server {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let near = if server.ip().is_loopback() { server.ip() } else { anywhere };
        let temporary = self.open_public((near, 0).into())?;
        let listener = temporary.add_peer(Address(address::Address::plain(server)))?;
        let exchange = async |tag| {
            let answer = temporary.receive(Filter::tag(tag).from(listener), vec![0; Address::LEN]);
            let greeting = [temporary.address().to_bytes(), self.address().to_bytes()].concat();
            temporary.send(listener, tag, greeting).await?;
            let (answer, message) = answer.await?;
            Address::from_bytes(&answer[..message.len])
        };
        exchange(GREETING).await?;
        self.add_peer(exchange(CONFIRMATION).await?)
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
            let Some((tag, temporary, client)) = self.take_greeting()? else { continue };
            let peer = (tag == CONFIRMATION).then(|| self.endpoint.add_peer(client)).transpose()?;
            let temporary = self.public.add_peer(temporary)?;
            let answer = self.endpoint.address().to_bytes().to_vec();
            // It fails if the client has given up.
            let _ = self.public.send(temporary, tag, answer).detach();
            self.public.remove_peer(temporary)?;
            if let Some(peer) = peer {
                return Ok(peer);
            }
        }
    }

    /// Stops listening, and ends every [`accept`](Self::accept) with [`Error::Closed`].
    pub fn close(&self) {
        self.public.close();
    }

    /// The tag and the two addresses of the oldest message. Any other message is dropped.
    fn take_greeting(&self) -> Result<Option<(u64, Address, Address)>, Error> {
        let Some(claimed) = self.public.claim(Filter::ANY)? else { return Ok(None) };
        let (message, room) = (claimed.message(), vec![0; 2 * Address::LEN]);
        if ![GREETING, CONFIRMATION].contains(&message.tag) || message.len != room.len() {
            return Ok(None);
        }
        let receiving = self.public.receive_claimed(claimed, room);
        // So short a message has come whole, unless its sender means to keep the server waiting.
        let Some(Ok((bytes, _))) = receiving.is_done().then(|| receiving.wait()) else {
            return Ok(None);
        };
        let (temporary, client) = bytes.split_at(Address::LEN);
        let addresses = Address::from_bytes(temporary).ok().zip(Address::from_bytes(client).ok());
        Ok(addresses.map(|(temporary, client)| (message.tag, temporary, client)))
    }
}
