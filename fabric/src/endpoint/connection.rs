//! Sending the control messages of a [connection](crate::context::connection).

use crate::core::Core;
use crate::link::Progress;
use crate::transport::Transport;
use crate::{Action, Addr, Buffer, Cause, CompletionLevel, OpFlags, Operation};

impl Core<'_> {
    /// Does what is [due](crate::context::EndpointState::is_connection_due).
    #[cold]
    pub(crate) fn advance_connection(&mut self, transport: &mut dyn Transport) -> Progress {
        let mut progress = Progress::empty();
        self.confirm_if_routed();
        while let Some(connection) = &mut self.endpoint.connection
            && !connection.outbox.is_empty()
        {
            for (peer, control, payload) in std::mem::take(&mut connection.outbox) {
                let mut buffer = Buffer::owned(payload.len());
                buffer.bytes_at_mut(0, payload.len()).unwrap_or_default().copy_from_slice(&payload);
                let action =
                    Action::Send { header: control.header(), level: CompletionLevel::Inject };
                // No deferred work has this context, so nothing is reported.
                let (to, context, flags) = (Addr::UNSPECIFIED, 0, OpFlags::DEFERRED);
                let operation = Operation { to, action, buffer, context, flags };
                let sent = self.route_to(transport, peer).and_then(|_| {
                    self.post_to(transport, peer, operation).map_err(|_| Cause::Resources)
                });
                if let Err(cause) = sent {
                    self.note_loss(peer, cause);
                }
                self.endpoint.peers.release(peer);
            }
            // The transport may hold them back, and this poll has already flushed.
            progress |= Progress::WORKED | transport.progress(self);
        }
        self.advance_handshake();
        if self.endpoint.peers.iter().any(|peer| peer.removed_at.is_some()) {
            transport.release_links();
        }
        self.endpoint.is_connection_due = self.phase().is_some_and(|phase| phase.is_handshake());
        if self.endpoint.is_connection_due { progress | Progress::TX_PENDING } else { progress }
    }
}
