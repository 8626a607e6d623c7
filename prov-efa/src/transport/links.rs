//! Opening and watching the links that have a control connection.

use std::time::Instant;

use weft_fabric::Cause;
use weft_fabric::transport::Core;
use weft_os::Fd;
use weft_prov_util::release::Step;
use weft_prov_util::stream::linger::TxBuffer;
use weft_prov_util::stream::{self, ACCEPTOR, Accepted};

use super::control_plane::ControlPlane;
use super::{DRAIN_LIMIT, Efa};
use crate::control::{ControlConnection, ControlMessage};

/// The most messages read from one control connection at a time, so that no peer starves others.
const MESSAGES_PER_POLL: usize = 4096;

impl Efa {
    fn control(&mut self, index: u32) -> Option<&mut ControlConnection> {
        self.control_plane.as_mut()?.controls.get_mut(&index)
    }

    /// Acts on a ready token.
    pub(super) fn serve(&mut self, core: &mut Core, token: u64) {
        let Some(control_plane) = &mut self.control_plane else { return };
        if token >= ACCEPTOR {
            control_plane.acceptor.serve(token, &mut self.poller, &control_plane.identity);
        } else if control_plane.connectors.contains_key(&(token as u32)) {
            self.advance_connector(core, token as u32);
        } else if let Err(cause) = self.receive_control(core, token as u32) {
            // What has arrived from the peer is still received.
            self.drain(core, DRAIN_LIMIT);
            if self.control(token as u32).is_some() {
                self.disconnect(core, token as u32, cause);
            }
        }
    }

    /// Acts on the deadlines of connections being made. True if one of our attempts has ended.
    pub(super) fn advance_connections(&mut self, core: &mut Core) -> bool {
        let Some(control_plane) = &mut self.control_plane else { return false };
        control_plane.acceptor.expire(&mut self.poller, &control_plane.identity);
        let connectors: Vec<u32> = control_plane.connectors.keys().copied().collect();
        connectors.into_iter().filter(|&index| self.advance_connector(core, index)).count() > 0
    }

    fn advance_connector(&mut self, core: &mut Core, index: u32) -> bool {
        let Some(ControlPlane { connectors, identity, .. }) = &mut self.control_plane else {
            return false;
        };
        let Some(connector) = connectors.get_mut(&index) else { return false };
        match connector.advance(&mut self.poller, identity) {
            Ok(Some((socket, instance_id))) => {
                core.identify(connector.peer, instance_id);
                self.open_control(core, index, socket);
            }
            Ok(None) => return false,
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    pub(super) fn accept_pending(&mut self, core: &mut Core) -> bool {
        let (mut authenticated, mut vacant) = (false, self.protocol.vacant());
        while let Some(ControlPlane { acceptor, identity, connectors, .. }) =
            &mut self.control_plane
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
            self.open_control(core, index, socket);
            (authenticated, vacant) = (true, self.protocol.vacant());
        }
        authenticated
    }

    fn open_control(&mut self, core: &mut Core, index: u32, socket: Fd) {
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
        let mut control = ControlConnection::new(socket, u32::from_le_bytes(connid))?;
        control.send(
            ControlMessage::Introduction,
            &[&connid[..], &self.device.introduce(index, control.route)?].concat(),
        );
        if let Some(control_plane) = &mut self.control_plane {
            control_plane.connectors.remove(&index);
            control_plane.controls.insert(index, control);
        }
        Ok(())
    }

    /// Acts on the messages that have come on a control connection.
    fn receive_control(&mut self, core: &mut Core, index: u32) -> Result<(), Cause> {
        for _ in 0..MESSAGES_PER_POLL {
            let Some(control) = self
                .control_plane
                .as_mut()
                .and_then(|control_plane| control_plane.controls.get_mut(&index))
            else {
                break;
            };
            let Some((message, body)) = control.receive()? else { break };
            match (message, control.is_introduced) {
                (ControlMessage::Introduction, false) => {
                    let (&connid, introduction) =
                        body.split_first_chunk().ok_or(Cause::Protocol)?;
                    let path = self
                        .device
                        .connect(index, control.route, introduction)
                        .inspect_err(|_| {
                            log::warn!(
                                "the device of {} does not suit ours; check FI_WEFT_EFA_DEVICE",
                                control.route.peer
                            )
                        })?;
                    self.protocol.open(index, path, control.connid, u32::from_le_bytes(connid));
                    control.is_introduced = true;
                    control.send(ControlMessage::Ready, &[]);
                }
                (ControlMessage::Ready, true) => self.with(core, index, |peer, _| peer.begin(true)),
                (ControlMessage::Ping, true) if control.has_pending() => {}
                (ControlMessage::Ping, true) => {
                    control.send(ControlMessage::Pong, &[]);
                    self.device.probe(index);
                }
                (ControlMessage::Closing, true) => {
                    self.with(core, index, |peer, cx| cx.core.peer_is_closing(peer.id))
                }
                (ControlMessage::Pong, true) => {
                    control.pong(self.device.unanswered_since(index), self.timeout)?
                }
                (ControlMessage::Forwarded, true) => {
                    self.inbox.get_mut(..body.len()).ok_or(Cause::Protocol)?.copy_from_slice(&body);
                    if let Some(event) =
                        self.device.receive_forwarded(core, index, &mut self.inbox, body.len())
                    {
                        self.handle(core, event);
                    }
                }
                (ControlMessage::Release, true) if body.len() == 1 && !control.has_pending() => {
                    let step = Step::from_number(body[0].into()).ok_or(Cause::Protocol)?;
                    self.receive_release(core, index, step)?;
                }
                _ => return Err(Cause::Protocol),
            }
        }
        Ok(())
    }

    fn receive_release(&mut self, core: &mut Core, index: u32, step: Step) -> Result<(), Cause> {
        // What the peer sent before may still lie in the device.
        self.drain(core, DRAIN_LIMIT);
        if self.control(index).is_some()
            && let Some(answer) = self
                .with(core, index, |peer, cx| peer.release.receive(cx.core, step, peer.is_idle()))?
        {
            self.send_release(index, answer);
        }
        Ok(())
    }

    pub(super) fn on_release_timer(&mut self, core: &mut Core) {
        for index in self.protocol.links() {
            let Self { protocol, device, release_timer, poller, .. } = self;
            if protocol.with(core, &mut **device, index, |peer, cx| {
                peer.release.on_timer(cx.core, release_timer, poller, peer.is_idle())
            }) {
                self.send_release(index, Step::Ask);
            }
        }
    }

    fn send_release(&mut self, index: u32, step: Step) {
        if let Some(control) = self.control(index) {
            control.send(ControlMessage::Release, &[step as u8]);
        }
    }

    /// Closes the link if the peer's host is silent. Pings the peer if only its device is.
    pub(super) fn check_control(&mut self, core: &mut Core, index: u32, now: Instant) {
        let (period, timeout) = (self.keepalive_period(), self.timeout);
        let is_unanswered =
            self.device.unanswered_since(index).is_some_and(|since| since + period <= now);
        let Some(control) = self.control(index) else { return };
        control.try_flush();
        if stream::has_timed_out(control.socket(), timeout) {
            self.disconnect(core, index, Cause::TimedOut);
        } else if is_unanswered {
            control.ping();
        }
    }
}
