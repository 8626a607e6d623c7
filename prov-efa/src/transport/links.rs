//! Opening and watching the links that have a control connection.

use std::time::Instant;

use weft_fabric::Cause;
use weft_fabric::transport::{Core, PeerId};
use weft_prov_util::release::Step;
use weft_prov_util::stream::{ACCEPTOR, Accepted, Established, LinkState};

use super::control_plane::ControlPlane;
use super::{DRAIN_LIMIT, Efa};
use crate::control::{ControlConnection, ControlMessage};

/// The most messages read from one control connection at a time, so that no peer starves others.
const MESSAGES_PER_POLL: usize = 4096;

impl Efa {
    fn control(&mut self, index: u32) -> Option<&mut ControlConnection> {
        Some(&mut self.control_plane.as_mut()?.controls.get_mut(&index)?.1)
    }

    /// Acts on a ready token.
    pub(super) fn serve(&mut self, core: &mut Core, token: u64) {
        let Some(control_plane) = &mut self.control_plane else { return };
        if token >= ACCEPTOR {
            control_plane.acceptor.serve(token, &mut self.poller);
        } else if control_plane.connectors.contains_key(&(token as u32)) {
            self.advance_connector(core, token as u32);
        } else {
            self.advance_control(core, token as u32);
        }
    }

    /// Acts on the deadlines of connections being made. True if one of our attempts has ended.
    pub(super) fn advance_connections(&mut self, core: &mut Core) -> bool {
        let Some(ControlPlane { acceptor, connectors, controls }) = &mut self.control_plane else {
            return false;
        };
        acceptor.expire(&mut self.poller);
        let connecting: Vec<u32> = connectors.keys().copied().collect();
        let interrupted =
            controls.iter().filter(|(_, (_, control))| control.session.is_interrupted());
        let interrupted: Vec<u32> = interrupted.map(|(&index, _)| index).collect();
        let opened =
            connecting.into_iter().filter(|&index| self.advance_connector(core, index)).count();
        interrupted.into_iter().filter(|&index| self.advance_control(core, index)).count() + opened
            > 0
    }

    fn advance_connector(&mut self, core: &mut Core, index: u32) -> bool {
        let Some(ControlPlane { connectors, acceptor, .. }) = &mut self.control_plane else {
            return false;
        };
        let Some(&mut (peer, ref mut connector)) = connectors.get_mut(&index) else { return false };
        match connector.advance(Some(&mut self.poller), &acceptor.config) {
            Ok(Some(established)) => {
                established
                    .peer
                    .instance_id()
                    .inspect(|&instance_id| core.identify(peer, instance_id));
                self.attach(core, index, peer, established);
            }
            Ok(None) => return false,
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    /// Reads a control connection, and replaces it if there is need. True if the link has ended.
    fn advance_control(&mut self, core: &mut Core, index: u32) -> bool {
        let advanced = self.receive_control(core, index).and_then(|()| {
            let Some(ControlPlane { controls, acceptor, .. }) = &mut self.control_plane else {
                return Ok(());
            };
            let Some(&mut (peer, ref mut control)) = controls.get_mut(&index) else {
                return Ok(());
            };
            if let Some(established) =
                control.session.advance(Some(&mut self.poller), &acceptor.config)?
            {
                self.attach(core, index, peer, established);
            }
            Ok(())
        });
        advanced.inspect_err(|&cause| self.end_link(core, index, cause)).is_err()
    }

    fn end_link(&mut self, core: &mut Core, index: u32, cause: Cause) {
        // What has arrived from the peer is still received.
        self.drain(core, DRAIN_LIMIT);
        if self.control(index).is_some() {
            self.disconnect(core, index, cause);
        }
    }

    pub(super) fn accept_pending(&mut self, core: &mut Core) -> bool {
        let (mut authenticated, mut vacant) = (false, self.protocol.vacant());
        while let Some(ControlPlane { acceptor, connectors, controls }) = &mut self.control_plane {
            let state_of = |index| match (connectors.get(&index), controls.get(&index)) {
                (Some(&(peer, ref connector)), _) => {
                    LinkState::Connecting { peer, may_be_accepted: connector.may_be_accepted() }
                }
                (_, Some(&(peer, ref control))) => {
                    LinkState::Open { peer, rank: control.session.rank(), takes_lanes: false }
                }
                (None, None) => unreachable!("each link has a connector or a control connection"),
            };
            let Some(Accepted { index, peer, established }) =
                acceptor.accept_authenticated(core, state_of, vacant)
            else {
                break;
            };
            if index == vacant {
                self.protocol.add(peer);
            }
            self.attach(core, index, peer, established);
            (authenticated, vacant) = (true, self.protocol.vacant());
        }
        authenticated
    }

    /// Gives a connection to its link, for which it may be the first.
    fn attach(&mut self, core: &mut Core, index: u32, peer: PeerId, established: Box<Established>) {
        self.poller.set_alarm(self.keepalive_period());
        if self.control(index).is_none() {
            if let Err(cause) = self.introduce(index, peer, &established) {
                return self.disconnect(core, index, cause);
            }
        } else {
            core.link_reconnected(peer);
            // The peer may end before it has sent those again.
            if let Err(cause) = self.receive_control(core, index) {
                return self.end_link(core, index, cause);
            }
        }
        if self.poller.watch_setup(established.stream.socket(), index.into(), false).is_err() {
            return self.end_link(core, index, Cause::Resources);
        }
        if let Some(control) = self.control(index) {
            control.adopt(*established);
        }
    }

    fn introduce(&mut self, index: u32, peer: PeerId, first: &Established) -> Result<(), Cause> {
        let Some(control_plane) = &mut self.control_plane else { return Err(Cause::Unreachable) };
        let connid = weft_os::random().map_err(|_| Cause::Resources)?;
        let config = &control_plane.acceptor.config;
        let mut control = Box::new(ControlConnection::new(
            first,
            config,
            index.into(),
            u32::from_le_bytes(connid),
        ));
        let introduction = self.device.introduce(index, control.route)?;
        control.queue(ControlMessage::Introduction, &[&connid[..], &introduction].concat());
        control_plane.forget(index, &self.poller);
        control_plane.acceptor.remember(&first.ticket, index);
        control_plane.controls.insert(index, (peer, control));
        Ok(())
    }

    /// Acts on the messages that have come on a control connection.
    fn receive_control(&mut self, core: &mut Core, index: u32) -> Result<(), Cause> {
        for count in 0.. {
            let Some((_, control)) = self
                .control_plane
                .as_mut()
                .and_then(|control_plane| control_plane.controls.get_mut(&index))
            else {
                break;
            };
            let may_read = count < MESSAGES_PER_POLL;
            let Some((message, body)) = control.receive(may_read)? else { break };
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
                (ControlMessage::Ping, true) if control.is_backed_up() => {}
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
                (ControlMessage::Release, true) if body.len() == 1 && !control.is_backed_up() => {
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

    /// Connects again if the peer's host is silent. Pings the peer if only its device is.
    pub(super) fn check_control(&mut self, core: &mut Core, index: u32, now: Instant) {
        let period = self.keepalive_period();
        let is_unanswered =
            self.device.unanswered_since(index).is_some_and(|since| since + period <= now);
        let Some(ControlPlane { controls, acceptor, .. }) = &mut self.control_plane else { return };
        let Some((_, control)) = controls.get_mut(&index) else { return };
        control.flush();
        control.session.check(&acceptor.config);
        if let Err(cause) = control.refusals.check(acceptor.config.timeout) {
            self.end_link(core, index, cause);
        } else if control.session.is_interrupted() {
            self.advance_control(core, index);
        } else if is_unanswered {
            control.ping();
        }
    }
}
