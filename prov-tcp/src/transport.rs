//! The transport: its links, which of them are polled, and what happens when both sides connect.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;
use weft_fabric::settings::Settings;
use weft_fabric::transport::{
    Busy, Cancel, Core, Descriptors, Link, Origin, PeerId, Progress, SendReceipt, SmallRma,
    TransferId, Transport,
};
use weft_fabric::{Cause, Header};
use weft_os::{Fd, PollInterval, Poller};
use weft_prov_util::auth::Identity;
use weft_prov_util::batch::HeldSend;
use weft_prov_util::channel::{Channel, Traffic};
use weft_prov_util::release;
use weft_prov_util::stream::{self, ACCEPTOR, Accepted, Acceptor, Connector, Protocol, linger};

use crate::connection::{Connection, Read, SCRATCH};
use crate::tx::TxHalf;

/// Names the layout of every frame.
const PROTOCOL: Protocol = *b"weft tcp v2\0";

/// Reads in a row that one connection gets from a poll, and from a full poll.
const READS_PER_POLL: usize = 16;
const READS_PER_FULL_POLL: usize = 256;

/// Polls that read only the hot socket, between those that ask epoll: with other links, and without.
const EPOLL_SKIP: u32 = 3;
const EPOLL_SKIP_ALONE: u32 = 64;

enum Slot {
    Connecting(Box<Connector>),
    Open(Box<Connection>),
}

/// TCP, for peers anywhere.
pub struct Tcp {
    links: Slab<Slot>,
    /// The connection that spoke last. Reading it directly saves the call to epoll.
    hot: Option<u32>,
    epoll: PollInterval,
    /// The connections that have something to send.
    active: Vec<u32>,
    scratch: Box<[u8]>,
    poller: Poller,
    acceptor: Acceptor,
    identity: Identity,
    timeout: Duration,
    next_keepalive: Instant,
    release_timer: release::Timer,
    /// The traffic of closed connections.
    closed_traffic: Traffic,
}

impl Tcp {
    /// Listens at `socket_addr`, and gives `identity` the port that this got.
    #[inline(never)]
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        settings: &Settings,
    ) -> io::Result<Box<Self>> {
        let poller = Poller::new()?;
        let (mut acceptor, port) =
            Acceptor::open(PROTOCOL, socket_addr, &poller, settings.timeout)?;
        acceptor.hold_udp_port()?;
        identity.set_port(port);
        Ok(Box::new(Self {
            links: Slab::new(),
            hot: None,
            epoll: PollInterval::default(),
            active: Vec::new(),
            scratch: vec![0; SCRATCH].into(),
            poller,
            acceptor,
            identity: identity.clone(),
            timeout: settings.timeout,
            next_keepalive: Instant::now(),
            release_timer: release::Timer::default(),
            closed_traffic: Traffic::default(),
        }))
    }

    fn connections(&mut self) -> impl Iterator<Item = (u32, &mut Connection)> {
        self.links.iter_mut().filter_map(|(index, slot)| match slot {
            Slot::Open(connection) => Some((index as u32, &mut **connection)),
            Slot::Connecting(_) => None,
        })
    }

    /// Runs a call on an open connection, and sees to it that what the call wrote leaves.
    #[inline]
    fn post(
        &mut self,
        core: &mut Core,
        link: Link,
        has_completion: bool,
        call: impl FnOnce(&mut Channel<TxHalf>, &mut Core) -> bool,
    ) -> bool {
        let Slot::Open(connection) = &mut self.links[link.index as usize] else { return false };
        let accepted = connection.post(core, has_completion, call);
        if !std::mem::replace(&mut connection.is_active, true) {
            self.active.push(link.index);
        }
        accepted
    }

    fn open_connection(&mut self, core: &mut Core, index: u32, socket: Fd, peer: PeerId) {
        let watched = self.poller.watch_traffic(&socket, index.into(), false);
        let slot = Slot::Open(Box::new(Connection::new(socket, peer, Link::network(index))));
        match self.links.get_mut(index as usize) {
            Some(connecting) => *connecting = slot,
            None => drop(self.links.insert(slot)),
        }
        self.poller.set_alarm(stream::keepalive_period(self.timeout));
        if watched.is_err() {
            self.disconnect(core, index, Cause::Resources);
        }
    }

    #[cold]
    fn disconnect(&mut self, core: &mut Core, index: u32, cause: Cause) {
        self.hot.take_if(|hot| *hot == index);
        self.active.retain(|&other| other != index);
        match self.links.remove(index as usize) {
            Slot::Connecting(connector) => {
                core.link_closed(connector.peer, Link::network(index), cause)
            }
            Slot::Open(mut connection) => {
                self.poller.ignore(&connection.channel.pipe.socket);
                connection.close(core, cause);
                self.closed_traffic += connection.channel.traffic;
            }
        }
    }

    fn advance_connector(&mut self, core: &mut Core, index: u32) {
        let Some(Slot::Connecting(connector)) = self.links.get_mut(index as usize) else { return };
        let peer = connector.peer;
        match connector.advance(&mut self.poller, &self.identity) {
            Ok(Some((socket, instance_id))) => {
                core.identify(peer, instance_id);
                self.open_connection(core, index, socket, peer);
            }
            Ok(None) => {}
            Err(cause) => self.disconnect(core, index, cause),
        }
    }

    fn accept_next(&mut self, core: &mut Core) -> Option<Accepted> {
        let connector_at = |index| match &self.links[index as usize] {
            Slot::Connecting(connector) => Some(&**connector),
            Slot::Open(_) => None,
        };
        self.acceptor.accept_authenticated(
            core,
            &self.identity,
            connector_at,
            self.links.vacant_key() as u32,
        )
    }

    fn on_alarm(&mut self, core: &mut Core) {
        self.acceptor.expire(&mut self.poller, &self.identity);
        let now = Instant::now();
        let is_keepalive = now >= self.next_keepalive;
        if is_keepalive {
            self.next_keepalive = now + stream::keepalive_period(self.timeout);
        }
        for index in self.links.iter().map(|(index, _)| index as u32).collect::<Vec<_>>() {
            match &mut self.links[index as usize] {
                Slot::Connecting(_) => self.advance_connector(core, index),
                Slot::Open(connection) if is_keepalive => {
                    let tx = &mut connection.channel.pipe;
                    tx.trim();
                    if tx.refused_for().is_some_and(|time| time > self.timeout) {
                        self.disconnect(core, index, Cause::Resources);
                    } else if stream::has_timed_out(&tx.socket, self.timeout) {
                        self.disconnect(core, index, Cause::TimedOut);
                    }
                }
                Slot::Open(_) => {}
            }
        }
        if !self.links.is_empty() {
            self.poller.set_alarm(self.next_keepalive - now);
        }
        if self.release_timer.is_due(&mut self.poller) {
            self.on_release_timer(core);
        }
    }

    fn on_release_timer(&mut self, core: &mut Core) {
        for (index, slot) in &mut self.links {
            match slot {
                Slot::Connecting(connector) if core.is_removed(connector.peer) => {
                    self.release_timer.start(&mut self.poller)
                }
                Slot::Connecting(_) => {}
                Slot::Open(connection) => {
                    let Connection { channel, is_active, .. } = &mut **connection;
                    if channel.on_release_timer(core, &mut self.release_timer, &mut self.poller) {
                        channel.pipe.flush();
                        if !std::mem::replace(is_active, true) {
                            self.active.push(index as u32);
                        }
                    }
                }
            }
        }
    }

    /// Reads a connection until it is empty, at most `reads` times. True if anything came.
    #[inline]
    fn read(&mut self, core: &mut Core, index: u32, reads: usize) -> bool {
        let Some(Slot::Open(connection)) = self.links.get_mut(index as usize) else { return false };
        let mut worked = false;
        for _ in 0..reads {
            match connection.read(core, &mut self.scratch) {
                Ok(Read::Nothing) => break,
                Ok(read) => {
                    worked = true;
                    if read == Read::All && reads <= READS_PER_POLL {
                        break;
                    }
                }
                Err(cause) => {
                    let cause = connection.channel.pipe.failure.unwrap_or(cause);
                    self.disconnect(core, index, cause);
                    return true;
                }
            }
        }
        if worked {
            self.hot = Some(index);
            if connection.has_work() && !std::mem::replace(&mut connection.is_active, true) {
                self.active.push(index);
            }
        }
        worked
    }

    fn poll_descriptors(&mut self, core: &mut Core, reads: usize) -> bool {
        let is_alone = self.links.len() == 1 && !self.acceptor.has_pending();
        self.epoll.skip(if is_alone { EPOLL_SKIP_ALONE } else { EPOLL_SKIP });
        let (ready, alarmed) = self.poller.poll();
        let before = self.links.len();
        let mut worked = false;
        for ready in ready {
            let index = ready.token as u32;
            match self.links.get(index as usize) {
                _ if ready.token >= ACCEPTOR => {
                    self.acceptor.serve(ready.token, &mut self.poller, &self.identity)
                }
                Some(Slot::Connecting(_)) => self.advance_connector(core, index),
                _ => {
                    worked |= self.read(
                        core,
                        index,
                        if ready.hung_up { READS_PER_FULL_POLL } else { reads },
                    );
                    continue;
                }
            }
            worked = true;
        }
        if alarmed {
            self.on_alarm(core);
        }
        while let Some(Accepted { index, peer, socket }) = self.accept_next(core) {
            self.open_connection(core, index, socket, peer);
        }
        worked || self.links.len() != before
    }

    #[inline]
    fn advance_active(&mut self, core: &mut Core) -> Progress {
        let mut progress = Progress::empty();
        self.active.retain(|&index| {
            let Slot::Open(connection) = &mut self.links[index as usize] else { return false };
            progress |= connection.advance(core);
            if connection.watches_writable && !connection.channel.pipe.awaits_socket() {
                connection.watches_writable = false;
                let _ =
                    self.poller.watch_traffic(&connection.channel.pipe.socket, index.into(), false);
            }
            connection.is_active = connection.has_work();
            connection.is_active
        });
        progress
    }

    fn progress_with(
        &mut self,
        core: &mut Core,
        read: impl FnOnce(&mut Self, &mut Core) -> bool,
    ) -> Progress {
        let mut progress = self.advance_active(core);
        if read(self, core) {
            progress = Progress::WORKED | self.advance_active(core);
        }
        progress
    }
}

impl Transport for Tcp {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        let index = self.links.vacant_key() as u32;
        let mut connector =
            Connector::new(PROTOCOL, peer, core.address(peer), index.into(), self.timeout);
        // A first step cannot be the last: it neither succeeds nor gives up.
        connector.advance(&mut self.poller, &self.identity)?;
        self.links.insert(Slot::Connecting(Box::new(connector)));
        self.epoll.skip(0);
        Ok(Link::network(index))
    }

    #[inline]
    fn inject(&mut self, core: &mut Core, link: Link, &header: &Header, payload: &[u8]) -> bool {
        self.post(core, link, false, |channel, _| channel.inject(header, payload))
    }

    fn send(
        &mut self,
        core: &mut Core,
        link: Link,
        &header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        let is_observed = core.is_observed(receipt);
        self.post(core, link, is_observed, |channel, core| {
            let sent = channel.inject(header, payload);
            if sent && is_observed {
                core.defer_send(receipt);
                channel.pipe.hold(HeldSend::Deferred(receipt));
            }
            sent
        })
    }

    fn start_small(&mut self, core: &mut Core, link: Link, rma: SmallRma) -> bool {
        let is_observed = core.is_rma_observed(&rma.receipt);
        self.post(core, link, is_observed, |channel, _| channel.start_small(rma))
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        let is_observed = core.is_transfer_observed(transfer);
        let started = self
            .post(core, link, is_observed, |channel, core| channel.start(core, transfer).is_ok());
        started.then_some(()).ok_or(Busy)
    }

    fn resume(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.post(core, link, true, |channel, core| {
            channel.resume(core, handle);
            true
        });
    }

    fn cancel(&mut self, core: &mut Core, Origin { link, handle }: Origin, step: Cancel) -> bool {
        self.post(core, link, true, |channel, core| channel.cancel(core, handle, step))
    }

    fn revoke(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.post(core, link, true, |channel, core| {
            channel.revoke(core, handle);
            true
        });
    }

    fn release_links(&mut self) {
        self.release_timer.start(&mut self.poller);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        self.progress_with(core, |tcp, core| match tcp.hot {
            Some(hot) if !tcp.epoll.is_due() => tcp.read(core, hot, READS_PER_POLL),
            _ => tcp.poll_descriptors(core, READS_PER_POLL),
        })
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        self.progress_with(core, |tcp, core| tcp.poll_descriptors(core, READS_PER_FULL_POLL))
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        self.epoll.skip(0);
        self.active.iter().all(|&index| match &mut self.links[index as usize] {
            Slot::Open(connection) if connection.channel.pipe.refused_for().is_some() => {
                connection.watches_writable = false;
                self.poller
                    .watch_traffic(&connection.channel.pipe.socket, index.into(), false)
                    .is_ok()
            }
            Slot::Open(connection) if connection.channel.pipe.awaits_socket() => {
                connection.watches_writable = true;
                let tx = &mut connection.channel.pipe;
                tx.arm().and(self.poller.watch_traffic(&tx.socket, index.into(), true)).is_ok()
            }
            _ => true,
        })
    }

    fn descriptors(&self) -> Descriptors {
        self.poller.descriptors()
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let mut traffic = self.closed_traffic;
        for (_, slot) in &self.links {
            if let Slot::Open(connection) = slot {
                traffic += connection.channel.traffic;
            }
        }
        report("tcp_operations", traffic.operations);
        report("tcp_bytes_sent", traffic.bytes_sent);
        report("tcp_bytes_received", traffic.bytes_received);
    }

    fn flush_at_exit(&mut self) -> bool {
        linger::flush(self.connections().map(|(_, connection)| &mut connection.channel.pipe))
    }

    fn close(&mut self, _core: &mut Core) {
        self.connections().for_each(|(_, connection)| connection.channel.say_closing());
        let buffers = self.links.drain().filter_map(|slot| match slot {
            Slot::Open(connection) => Some(connection.channel.pipe),
            Slot::Connecting(_) => None,
        });
        linger::close(buffers.collect(), self.timeout);
    }
}
