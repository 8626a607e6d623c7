//! Links to peers with Weft addresses, each of which has a [`Line`] beside it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::address::Address;
use weft_fabric::transport::{Core, PeerId};
use weft_fabric::{Cause, Result};
use weft_os::{Fd, Poller};
use weft_prov_util::auth::Identity;
use weft_prov_util::stream::linger::{self, TxBuffer};
use weft_prov_util::stream::{self, ACCEPTOR, Accepted, Acceptor, Connector};

use super::{Efa, PASSES_PER_VISIT};
use crate::device::Device;
use crate::line::{Line, Note, PROTOCOL};

/// The most notes read from one line at a time, so that a chatty peer starves no other.
const NOTES_PER_VISIT: usize = 4096;

/// The TCP side of an endpoint. Its tables are indexed by link.
pub struct Admission {
    acceptor: Acceptor,
    identity: Identity,
    timeout: Duration,
    connectors: HashMap<u32, Connector>,
    lines: HashMap<u32, Line>,
}

impl Admission {
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> Result<Self> {
        let (acceptor, port) = Acceptor::open(PROTOCOL, socket_addr, poller, timeout)?;
        identity.set_socket_addr(SocketAddr::new(identity.address().socket_addr().ip(), port));
        let (connectors, lines) = Default::default();
        Ok(Self { acceptor, identity: identity.clone(), timeout, connectors, lines })
    }

    /// Whether no connection is being made.
    pub fn is_settled(&self) -> bool {
        self.connectors.is_empty() && !self.acceptor.has_pending()
    }

    pub fn connector(
        &mut self,
        index: u32,
        peer: PeerId,
        address: Address,
        poller: &mut Poller,
    ) -> Result<(), Cause> {
        let mut connector = Connector::new(PROTOCOL, peer, address, index.into(), self.timeout);
        // A first step cannot be the last: it neither succeeds nor gives up.
        connector.advance(poller, &self.identity)?;
        self.connectors.insert(index, connector);
        Ok(())
    }

    pub fn forget(&mut self, index: u32, poller: &Poller) {
        self.connectors.remove(&index);
        if let Some(line) = self.lines.remove(&index) {
            poller.ignore(line.socket());
        }
    }

    pub fn say_last_words(&mut self, device: &mut dyn Device) {
        for (&index, line) in &mut self.lines {
            device.last_words(index, &mut |word| line.queue(Note::LastWord, word));
        }
    }

    pub fn wait_for_delivery(&mut self) {
        linger::wait_for_delivery(self.lines.values_mut().collect());
    }

    pub fn close(self) {
        linger::close(self.lines.into_values().collect(), self.timeout);
    }
}

impl Efa {
    fn line(&mut self, index: u32) -> Option<&mut Line> {
        self.admission.as_mut()?.lines.get_mut(&index)
    }

    /// Acts on a ready token.
    pub(super) fn serve(&mut self, core: &mut Core, token: u64) {
        let Some(admission) = &mut self.admission else { return };
        if token >= ACCEPTOR {
            admission.acceptor.serve(token, &mut self.poller, &admission.identity);
        } else if admission.connectors.contains_key(&(token as u32)) {
            self.advance_connector(core, token as u32);
        } else if let Err(cause) = self.listen(core, token as u32) {
            // What has arrived from the peer is still received.
            self.drain(core, PASSES_PER_VISIT);
            if self.line(token as u32).is_some() {
                self.disconnect(core, token as u32, cause);
            }
        }
    }

    /// Acts on the deadlines of callers and calls. True if a call has ended.
    pub(super) fn advance_calls(&mut self, core: &mut Core) -> bool {
        let Some(admission) = &mut self.admission else { return false };
        admission.acceptor.expire(&mut self.poller, &admission.identity);
        let connectors: Vec<u32> = admission.connectors.keys().copied().collect();
        connectors.into_iter().filter(|&index| self.advance_connector(core, index)).count() > 0
    }

    fn advance_connector(&mut self, core: &mut Core, index: u32) -> bool {
        let Some(Admission { connectors, identity, .. }) = &mut self.admission else {
            return false;
        };
        let Some(connector) = connectors.get_mut(&index) else { return false };
        match connector.advance(&mut self.poller, identity) {
            Ok(Some((socket, instance_id))) => {
                core.identify(connector.peer, instance_id);
                self.open_line(core, index, socket);
            }
            Ok(None) => return false,
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    pub(super) fn accept_pending(&mut self, core: &mut Core) -> bool {
        let (mut admitted, mut vacant) = (false, self.protocol.vacant());
        while let Some(Admission { acceptor, identity, connectors, .. }) = &mut self.admission
            && let Some(Accepted { index, peer, socket }) = acceptor.accept_authenticated(
                core,
                identity,
                |index| connectors.get(&index),
                vacant,
            )
        {
            if index == vacant {
                self.protocol.add(peer);
            }
            self.open_line(core, index, socket);
            (admitted, vacant) = (true, self.protocol.vacant());
        }
        admitted
    }

    fn open_line(&mut self, core: &mut Core, index: u32, socket: Fd) {
        self.poller.set_alarm(self.keepalive_period());
        if let Err(cause) = self.introduce(index, socket) {
            self.disconnect(core, index, cause);
        }
    }

    fn introduce(&mut self, index: u32, socket: Fd) -> Result<(), Cause> {
        self.poller
            .watch_setup(&socket, index.into(), false)
            .map_err(|error| Cause::of_io(&error))?;
        let connid = weft_os::random().map_err(|_| Cause::Resources)?;
        let mut line = Line::new(socket, u32::from_le_bytes(connid))?;
        line.say(
            Note::Introduction,
            &[&connid[..], &self.device.introduce(index, line.route)?].concat(),
        );
        if let Some(admission) = &mut self.admission {
            admission.connectors.remove(&index);
            admission.lines.insert(index, line);
        }
        Ok(())
    }

    /// Acts on the notes that have come on a line.
    fn listen(&mut self, core: &mut Core, index: u32) -> Result<(), Cause> {
        for _ in 0..NOTES_PER_VISIT {
            let Some(line) =
                self.admission.as_mut().and_then(|admission| admission.lines.get_mut(&index))
            else {
                break;
            };
            let Some((note, body)) = line.next()? else { break };
            match (note, line.has_met) {
                (Note::Introduction, false) => {
                    let (&connid, introduction) =
                        body.split_first_chunk().ok_or(Cause::Protocol)?;
                    let path =
                        self.device.meet(index, line.route, introduction).inspect_err(|_| {
                            log::warn!(
                                "the device of {} does not suit ours; check FI_WEFT_EFA_DEVICE",
                                line.route.peer
                            )
                        })?;
                    self.protocol.open(index, path, line.connid, u32::from_le_bytes(connid));
                    line.has_met = true;
                    line.say(Note::Ready, &[]);
                }
                (Note::Ready, true) => self.with(core, index, |peer, _| peer.begin(true)),
                (Note::Ping, true) if line.has_pending() => {}
                (Note::Ping, true) => line.say(Note::Pong, &[]),
                (Note::Pong, true) => {
                    line.pong(self.device.unanswered_since(index), self.timeout)?
                }
                (Note::LastWord, true) => {
                    self.inbox.get_mut(..body.len()).ok_or(Cause::Protocol)?.copy_from_slice(&body);
                    if let Some(event) =
                        self.device.overhear(core, index, &mut self.inbox, body.len())
                    {
                        self.handle(core, event);
                    }
                }
                _ => return Err(Cause::Protocol),
            }
        }
        Ok(())
    }

    /// Gives up a link whose peer's host is silent, and asks after one whose device is.
    pub(super) fn check_line(&mut self, core: &mut Core, index: u32, now: Instant) {
        let (period, timeout) = (self.keepalive_period(), self.timeout);
        let is_unanswered =
            self.device.unanswered_since(index).is_some_and(|since| since + period <= now);
        let Some(line) = self.line(index) else { return };
        line.try_flush();
        if stream::has_timed_out(line.socket(), timeout) {
            self.disconnect(core, index, Cause::TimedOut);
        } else if is_unanswered {
            line.ping();
        }
    }
}
