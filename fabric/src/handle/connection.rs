//! Listening, connecting and accepting, on endpoints of the [connected](crate::EndpointKind) kind.

use super::endpoint::EndpointHandle;
use crate::address::Address;

use crate::core::Core;
use crate::transport::Transport;
use crate::{Cause, Error, Result};

impl<T: Transport> EndpointHandle<T> {
    /// Has this listener reject requests beyond `backlog` that have no answer yet.
    pub fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.control(|core| core.set_backlog(backlog))
    }

    /// Asks `listener` for a connection to this endpoint, whose address is `own`.
    pub fn connect(&self, own: &Address, listener: Address, data: &[u8]) -> Result<()> {
        self.control(|core| core.connect(own, listener, data))
    }

    /// Has this endpoint, whose address is `own`, take the request `id` that `listener` has from
    /// `client`. If the client has gone, an event tells.
    pub fn accept(
        &self,
        own: &Address,
        (listener, id, client): (&Self, u64, Address),
        data: &[u8],
    ) -> Result<()> {
        self.control(|core| core.expect(client))?;
        let answered = listener.control(|core| core.answer(id, Some(own), data));
        let cause = match &answered {
            Ok(()) => return Ok(()),
            Err(Error::Failed(cause)) => *cause,
            Err(_) => Cause::Canceled,
        };
        self.control(|core| {
            core.end_connection(cause);
            answered.or_else(|error| if cause == Cause::Canceled { Err(error) } else { Ok(()) })
        })
    }

    /// Has this listener turn the request `id` down, unless it has been answered.
    pub fn reject(&self, id: u64, data: &[u8]) -> Result<()> {
        self.control(|core| core.answer(id, None, data))
    }

    fn control(&self, call: impl FnOnce(&mut Core) -> Result<()>) -> Result<()> {
        self.call_core(|core, transport| {
            let result = call(core);
            core.advance_connection(transport);
            core.schedule_progress();
            core.notify();
            result
        })
    }
}
