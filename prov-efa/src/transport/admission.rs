//! Links to peers with Weft addresses, each of which has a [`Line`] beside it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::address::Address;
use weft_fabric::auth::{self, Identity};
use weft_fabric::os::{Fd, Poller, cause_of};
use weft_fabric::stream::linger::{self, Outflow};
use weft_fabric::stream::{self, Admitted, DOOR, Dial, Door};
use weft_fabric::transport::{Core, PeerId};
use weft_fabric::{Cause, Result};

use super::{Efa, PASSES_PER_VISIT};
use crate::device::Device;
use crate::line::{Line, Note, PROTOCOL};

/// The most notes read from one line at a time, so that a chatty peer starves no other.
const NOTES_PER_VISIT: usize = 4096;

/// The TCP side of an endpoint. Its tables are indexed by link.
pub struct Admission {
    door: Door,
    identity: Identity,
    timeout: Duration,
    dials: HashMap<u32, Dial>,
    lines: HashMap<u32, Line>,
}

impl Admission {
    pub fn open(
        identity: &mut Identity,
        place: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> Result<Self> {
        let (door, port) = Door::open(PROTOCOL, place, poller, timeout)?;
        identity.settle_at(SocketAddr::new(identity.address().place().ip(), port));
        let (dials, lines) = Default::default();
        Ok(Self { door, identity: identity.clone(), timeout, dials, lines })
    }

    /// Whether no connection is being made.
    pub fn is_settled(&self) -> bool {
        self.dials.is_empty() && !self.door.has_callers()
    }

    pub fn dial(
        &mut self,
        index: u32,
        peer: PeerId,
        address: Address,
        poller: &mut Poller,
    ) -> Result<(), Cause> {
        let mut dial = Dial::new(PROTOCOL, peer, address, index.into(), self.timeout);
        // A first step cannot be the last: it neither succeeds nor gives up.
        dial.advance(poller, &self.identity)?;
        self.dials.insert(index, dial);
        Ok(())
    }

    pub fn forget(&mut self, index: u32, poller: &Poller) {
        self.dials.remove(&index);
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
        if token >= DOOR {
            admission.door.serve(token, &mut self.poller, &admission.identity);
        } else if admission.dials.contains_key(&(token as u32)) {
            self.advance_dial(core, token as u32);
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
        admission.door.expire(&mut self.poller, &admission.identity);
        let dials: Vec<u32> = admission.dials.keys().copied().collect();
        dials.into_iter().filter(|&index| self.advance_dial(core, index)).count() > 0
    }

    fn advance_dial(&mut self, core: &mut Core, index: u32) -> bool {
        let Some(Admission { dials, identity, .. }) = &mut self.admission else { return false };
        let Some(dial) = dials.get_mut(&index) else { return false };
        match dial.advance(&mut self.poller, identity) {
            Ok(Some((socket, incarnation))) => {
                core.identify(dial.peer, incarnation);
                self.open_line(core, index, socket);
            }
            Ok(None) => return false,
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    pub(super) fn admit_callers(&mut self, core: &mut Core) -> bool {
        let (mut admitted, mut vacant) = (false, self.protocol.vacant());
        while let Some(Admission { door, identity, dials, .. }) = &mut self.admission
            && let Some(Admitted { index, peer, socket }) =
                door.admit(core, identity, |index| dials.get(&index), vacant)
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
        self.poller.set_alarm(self.checkup_period());
        if let Err(cause) = self.introduce(index, socket) {
            self.disconnect(core, index, cause);
        }
    }

    fn introduce(&mut self, index: u32, socket: Fd) -> Result<(), Cause> {
        self.poller.watch_setup(&socket, index.into(), false).map_err(|error| cause_of(&error))?;
        let connid = auth::random().map_err(|_| Cause::Resources)?;
        let mut line = Line::new(socket, u32::from_le_bytes(connid))?;
        line.say(
            Note::Introduction,
            &[&connid[..], &self.device.introduce(index, line.route)?].concat(),
        );
        if let Some(admission) = &mut self.admission {
            admission.dials.remove(&index);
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
        let (period, timeout) = (self.checkup_period(), self.timeout);
        let is_unanswered =
            self.device.unanswered_since(index).is_some_and(|since| since + period <= now);
        let Some(line) = self.line(index) else { return };
        line.push();
        if stream::has_timed_out(line.socket(), timeout) {
            self.disconnect(core, index, Cause::TimedOut);
        } else if is_unanswered {
            line.ping();
        }
    }
}
