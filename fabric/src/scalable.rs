//! The addresses of a scalable endpoint's contexts.
//!
//! Each context has transports of its own, so that threads on different contexts share nothing.
//! The endpoint's address is that of context 0, and the others follow from it: context `n` listens
//! `n` ports higher, with the same token, and has `n` in its instance id.

use std::net::SocketAddr;

use crate::Result;
use crate::address::{Address, InstanceId};

/// The most contexts of either kind in a scalable endpoint. Open MPI shares this number out among
/// the ranks of a host, and fails unless it exceeds their count.
pub const CONTEXT_LIMIT: usize = 512;

/// The low bits of an instance id. They are 1 in that of a scalable endpoint, and `n << 2` in that
/// of its context `n`. No other instance id ends in two zeros.
const LOW_BITS: u64 = ((CONTEXT_LIMIT as u64) << INDEX_SHIFT) - 1;
const INDEX_SHIFT: u32 = 2;

impl Address {
    /// A new name for a scalable endpoint at `socket_addr`.
    pub fn new_scalable(socket_addr: SocketAddr) -> Result<Self> {
        let instance_id = InstanceId::MIN | (u64::from_ne_bytes(weft_os::random()?) & !LOW_BITS);
        Ok(Self::full(socket_addr, instance_id, weft_os::random()?))
    }

    /// The address of the context `index` of this endpoint, if it could have one.
    pub fn context(&self, index: usize) -> Option<Self> {
        if index == 0 {
            return Some(*self);
        }
        let is_scalable = self.instance_id().is_none_or(|id| id.get() & LOW_BITS == 1);
        if !is_scalable || index >= CONTEXT_LIMIT {
            return None;
        }
        self.moved(index as i16, (index as u64) << INDEX_SHIFT)
    }

    /// The endpoint and the index, if this is the full address of a context other than 0.
    pub(crate) fn split_context(&self) -> Option<(Self, usize)> {
        let low_bits = self.instance_id()?.get() & LOW_BITS;
        let index = low_bits >> INDEX_SHIFT;
        if index == 0 || index << INDEX_SHIFT != low_bits {
            return None;
        }
        Some((self.moved(-(index as i16), 1)?, index as usize))
    }

    fn moved(&self, ports: i16, low_bits: u64) -> Option<Self> {
        let mut socket_addr = self.socket_addr_as_given();
        // Shared memory alone needs no port.
        if socket_addr.port() != 0 {
            socket_addr.set_port(socket_addr.port().checked_add_signed(ports)?);
        }
        let Some(instance_id) = self.instance_id() else { return Some(Self::plain(socket_addr)) };
        let instance_id = InstanceId::new(instance_id.get() & !LOW_BITS | low_bits)?;
        Some(Self::full(socket_addr, instance_id, *self.token()).with_alternates(self.alternates()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_leads_back_to_its_endpoint() {
        let endpoint = Address::new_scalable(([127, 0, 0, 1], 5000).into()).unwrap();
        assert_eq!(endpoint.split_context(), None);
        for index in 1..CONTEXT_LIMIT {
            let context = endpoint.context(index).unwrap();
            assert_eq!(usize::from(context.socket_addr().port()), 5000 + index);
            assert_eq!(context.split_context(), Some((endpoint, index)));
        }
        assert_eq!(endpoint.context(CONTEXT_LIMIT), None);
    }

    #[test]
    fn there_is_no_context_beyond_the_last_port() {
        let endpoint = Address::plain(([127, 0, 0, 1], u16::MAX - 1).into());
        assert!(endpoint.context(1).is_some());
        assert_eq!(endpoint.context(2), None);
    }
}
