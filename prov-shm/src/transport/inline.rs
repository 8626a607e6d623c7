//! The transport's part of the inline path. [`Transport`](weft_fabric::transport::Transport) states
//! the terms of each call.

use weft_fabric::transport::{
    Core, Delivery, InlineGrant, InlineLink, NeedsProgress, PeerId, Served,
};
use weft_fabric::{Header, SendForm};
use weft_os::RawBytes;

use super::Shm;

impl Shm {
    #[inline(always)]
    pub(super) fn inject_at(
        &mut self,
        form: SendForm,
        link: InlineLink,
        header: Header,
        payload: &[u8],
    ) -> bool {
        let Some(connection) = self.connections.use_at(link.index, link.position) else {
            return false;
        };
        match form {
            SendForm::Small => connection.inject_small(header, payload),
            SendForm::Eager => connection.channel.inject(header, payload),
        }
    }

    #[inline(always)]
    pub(super) fn grant(&self) -> Option<InlineGrant> {
        let has_work = self.connections.active().iter().any(|member| member.connection.has_work());
        let polls = self.sweep_interval.left();
        (!has_work).then(|| InlineGrant { polls, has_idle_links: self.connections.has_idle() })
    }

    #[inline(always)]
    pub(super) fn last_arrival(&self) -> Option<usize> {
        let active = self.connections.active();
        let mut position = active.len();
        loop {
            position = position.checked_sub(1)?;
            if active[position].connection.has_frames() {
                return Some(position);
            }
        }
    }

    #[inline(always)]
    pub(super) fn receive_small_at(
        &mut self,
        position: usize,
        wants_one: bool,
        deliver: impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool {
        let Some([others @ .., member]) = self.connections.active_mut().get_mut(..=position) else {
            return false;
        };
        member.is_used = true;
        (others.is_empty()
            || wants_one
            || !others.iter().any(|other| other.connection.has_frames()))
            && member.connection.receive_small(!wants_one, deliver)
    }

    #[inline(always)]
    pub(super) fn poll_active_inline(
        &mut self,
        core: &mut Core,
        mut deliver: impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> Result<Served, NeedsProgress> {
        let mut served = Served::Nothing;
        for member in self.connections.active_mut() {
            let connection = &mut member.connection;
            let Some(first) = connection.next_frame() else { continue };
            member.is_used = true;
            if served == Served::Nothing && connection.receive_inline(core, first, &mut deliver) {
                continue;
            }
            served = Served::Frames;
            match connection.serve_inline(core) {
                Ok(false) => {}
                Ok(true) => return Err(NeedsProgress),
                Err(cause) => {
                    let index = member.index;
                    self.disconnect(core, index, cause);
                    return Err(NeedsProgress);
                }
            }
        }
        Ok(served)
    }
}
