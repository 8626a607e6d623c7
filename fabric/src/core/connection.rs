//! Making and ending the connection of an endpoint that has one peer.
//!
//! ```text
//! connecting endpoint           listener          accepting endpoint
//!         -- Request ---------->
//!         <- Accept or Reject --
//!         -- Greeting ---------------------------->
//!         <- Greeting -----------------------------
//! ```
//!
//! These are ordinary eager messages, so every transport carries and authenticates them. The link
//! to the listener is released after its answer. The connection ends when the other link does.

use std::net::SocketAddr;
use std::time::Instant;

use super::Core;
use crate::address::Address;
use crate::context::connection::{
    CONNECTION_DATA_LIMIT, Connection, ConnectionEvent, Control, Phase,
};

use crate::link::PeerId;
use crate::{Addr, Cause, Error, Header, Result};

/// The tag of control messages. Its last byte is their version.
const CONTROL_TAG: u64 = u64::from_be_bytes(*b"weft cm1");

impl Control {
    pub(crate) fn header(self) -> Header {
        Header { tag: Some(CONTROL_TAG), data: Some(self as u64) }
    }

    fn of(header: Header) -> Option<Self> {
        let all = [Self::Request, Self::Accept, Self::Reject, Self::Greeting];
        all.into_iter().find(|control| control.header() == header)
    }
}

fn with_address(address: &Address, data: &[u8]) -> Vec<u8> {
    [&address.to_bytes()[..], data].concat()
}

fn split_address(payload: &[u8]) -> Option<(Address, Vec<u8>)> {
    let (address, data) = payload.split_at_checked(Address::LEN)?;
    let address = Address::from_bytes(address).ok().filter(|it| it.instance_id().is_some())?;
    (data.len() <= CONNECTION_DATA_LIMIT).then(|| (address, data.to_vec()))
}

fn require_fit(data: &[u8]) -> Result<()> {
    if data.len() > CONNECTION_DATA_LIMIT {
        return Err(Error::Invalid("the connection data is too long"));
    }
    Ok(())
}

impl Core<'_> {
    pub(crate) fn set_backlog(&mut self, requests: usize) -> Result<()> {
        let Phase::Listening { backlog, .. } = &mut self.connection()?.phase else {
            return Err(Error::State("the endpoint is not a listener"));
        };
        *backlog = requests;
        Ok(())
    }

    /// Asks `listener` for a connection to this endpoint, which is at `own`.
    pub(crate) fn connect(&mut self, own: &Address, listener: Address, data: &[u8]) -> Result<()> {
        require_fit(data)?;
        self.require_idle()?;
        let listener = self.endpoint.peers.add(listener);
        self.enter(Phase::Requesting(listener));
        self.send_control(listener, Control::Request, with_address(own, data));
        Ok(())
    }

    /// Waits for the endpoint at `client`, which is about to be told that it is accepted.
    pub(crate) fn expect(&mut self, client: Address) -> Result<()> {
        self.require_idle()?;
        let deadline = Instant::now() + self.connection()?.timeout;
        let client = self.endpoint.peers.add(client);
        self.enter(Phase::Accepting(client, deadline));
        Ok(())
    }

    /// Answers a request with the address of the endpoint that accepts it, or else rejects it.
    pub(crate) fn answer(&mut self, id: u64, by: Option<&Address>, data: &[u8]) -> Result<()> {
        require_fit(data)?;
        let client = match &mut self.connection()?.phase {
            Phase::Listening { requests, .. } => requests.remove(&id),
            _ => None,
        };
        let client = match (client, by) {
            (Some(client), _) => client,
            (None, None) => return Ok(()),
            (None, Some(_)) => return Err(Error::Invalid("the request has been answered already")),
        };
        let is_there = self.route(client).is_some() && !self.endpoint.peers[client].has_closed;
        match by {
            _ if !is_there => {}
            Some(by) => self.send_control(client, Control::Accept, with_address(by, data)),
            None => self.send_control(client, Control::Reject, data.to_vec()),
        }
        self.endpoint.peers.release(client);
        if is_there || by.is_none() { Ok(()) } else { Err(Cause::Disconnected.into()) }
    }

    /// Takes a message if it is not the application's.
    #[cold]
    pub(crate) fn receive_control(&mut self, from: PeerId, header: Header, payload: &[u8]) {
        let (Some(connection), control) = (&mut self.endpoint.connection, Control::of(header))
        else {
            return;
        };
        match (&mut connection.phase, control) {
            (Phase::Listening { requests, next_id, backlog }, Some(Control::Request)) => {
                let Some((client, data)) = split_address(payload) else { return };
                if self.endpoint.peers[from].instance_id != client.instance_id() {
                    return;
                }
                if requests.len() >= *backlog {
                    return self.send_control(from, Control::Reject, Vec::new());
                }
                let id = std::mem::replace(next_id, *next_id + 1);
                requests.insert(id, from);
                self.endpoint.peers.hold(from);
                (connection.on_event)(ConnectionEvent::Request { id, from: client, data });
            }
            (phase, _) if phase.peer() != Some(from) => {}
            (Phase::Requesting(_), Some(Control::Accept)) => match split_address(payload) {
                Some((server, data)) => self.greet(from, server, data),
                None => self.end_connection(Cause::Protocol),
            },
            (Phase::Requesting(_), Some(Control::Reject)) => {
                let data = payload[..payload.len().min(CONNECTION_DATA_LIMIT)].to_vec();
                self.leave_listener(from);
                self.enter(Phase::Ended);
                self.raise(ConnectionEvent::Rejected(data));
            }
            (Phase::Accepting(..), Some(Control::Greeting)) => {
                self.enter(Phase::Confirming(from));
                self.send_control(from, Control::Greeting, Vec::new());
            }
            (Phase::Greeting(_, data), Some(Control::Greeting)) => {
                let data = std::mem::take(data);
                self.establish(from, data);
            }
            _ => self.end_connection(Cause::Protocol),
        }
    }

    fn greet(&mut self, listener: PeerId, server: Address, data: Vec<u8>) {
        // The listener's host may have other addresses, but this one is known to reach it.
        let mut socket_addr: SocketAddr = self.address(listener).socket_addr();
        socket_addr.set_port(server.socket_addr().port());
        let Some(instance_id) = server.instance_id() else { return };
        let server = Address::full(socket_addr, instance_id, *server.token());
        self.leave_listener(listener);
        let server = self.endpoint.peers.add(server);
        self.enter(Phase::Greeting(server, data));
        self.send_control(server, Control::Greeting, Vec::new());
    }

    fn leave_listener(&mut self, listener: PeerId) {
        self.endpoint.peers[listener].removed_at = Some(Instant::now());
    }

    fn establish(&mut self, peer: PeerId, data: Vec<u8>) {
        self.enter(Phase::Connected(peer));
        let address = self.address(peer);
        self.endpoint.peers.bind(Addr(0), address);
        self.raise(ConnectionEvent::Connected(data));
    }

    /// Call it before the greeting goes out, under the same lock. A client that has the greeting may
    /// ask for another connection at once, and that request must not come before this event.
    pub(crate) fn confirm_if_routed(&mut self) {
        if let Some(&Phase::Confirming(peer)) = self.phase()
            && self.endpoint.peers.has_route(peer)
        {
            self.advance_handshake();
        }
    }

    /// Takes the steps that wait for no message. Call it after a poll.
    pub(crate) fn advance_handshake(&mut self) {
        match self.phase() {
            Some(&Phase::Accepting(_, deadline)) if Instant::now() >= deadline => {
                self.end_connection(Cause::TimedOut)
            }
            // The application may close at once, and the greeting must arrive all the same.
            Some(&Phase::Confirming(peer)) if self.endpoint.peers[peer].backlog.is_idle() => {
                self.establish(peer, Vec::new())
            }
            _ => {}
        }
    }

    /// The last link to `peer` has closed, or none could be opened.
    pub(crate) fn note_loss(&mut self, peer: PeerId, cause: Cause) {
        if self.phase().is_some_and(|phase| phase.peer() == Some(peer)) {
            // The peer may have got the greeting, and have sent all that it had to send.
            if let Some(Phase::Confirming(_)) = self.phase() {
                self.establish(peer, Vec::new());
            }
            self.end_connection(cause);
        }
    }

    /// Ends the connection, or the attempt to make one. The messages that have arrived can still
    /// be received.
    pub(crate) fn end_connection(&mut self, cause: Cause) {
        let event = match self.phase() {
            Some(Phase::Connected(_)) => ConnectionEvent::Shutdown,
            Some(phase) if phase.is_handshake() => ConnectionEvent::Failed(cause),
            _ => return,
        };
        if let Some(peer) = self.endpoint.peers.unbind(Addr(0)) {
            self.endpoint.peers.release(peer);
        }
        self.enter(Phase::Ended);
        self.raise(event);
    }

    fn enter(&mut self, phase: Phase) {
        let Some(connection) = &mut self.endpoint.connection else { return };
        let (peer, has_ended) = (phase.peer(), matches!(phase, Phase::Ended));
        self.endpoint.progress_state.set_connecting(phase.is_handshake());
        let before = std::mem::replace(&mut connection.phase, phase);
        peer.into_iter().for_each(|peer| self.endpoint.peers.hold(peer));
        before.peer().into_iter().for_each(|peer| self.endpoint.peers.release(peer));
        self.endpoint.is_connection_due = true;
        self.update_blocking();
        if has_ended {
            self.cancel_receives_later();
        }
    }

    /// Leaves that to the worker, which first takes what has arrived on its other endpoints. A peer
    /// that sends on several connections and then closes them would otherwise seem to have failed.
    pub(crate) fn cancel_receives_later(&mut self) {
        (self.reports.is_cancel_due, self.reports.is_flush_due) = (true, true);
        self.notify();
    }

    pub(crate) fn cancel_receives_if_ended(&mut self) {
        if let Some(Phase::Ended) = self.phase() {
            self.cancel_own_receives();
        }
    }

    fn send_control(&mut self, peer: PeerId, control: Control, payload: Vec<u8>) {
        if let Some(connection) = &mut self.endpoint.connection {
            connection.outbox.push((peer, control, payload));
            self.endpoint.peers.hold(peer);
            self.endpoint.is_connection_due = true;
        }
    }

    fn raise(&self, event: ConnectionEvent) {
        if let Some(connection) = &self.endpoint.connection {
            (connection.on_event)(event);
        }
    }

    #[inline(always)]
    pub(crate) fn phase(&self) -> Option<&Phase> {
        self.endpoint.connection.as_ref().map(|connection| &connection.phase)
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let connection = self.endpoint.connection.as_deref_mut();
        connection.ok_or(Error::Unsupported("connections on a connectionless endpoint"))
    }

    fn require_idle(&mut self) -> Result<()> {
        match self.connection()?.phase {
            Phase::Idle => Ok(()),
            _ => Err(Error::State("an endpoint connects or accepts only once")),
        }
    }
}
