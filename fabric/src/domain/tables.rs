//! Changing address vectors and regions, and telling the endpoints that have copies.

use std::sync::Arc;

use super::{Domain, Members};
use crate::address::Address;
use crate::handle::{CounterHandle, EndpointHandle};
use crate::link::EndpointId;
use crate::pinning::{PinUse, Registered};
use crate::transport::Transport;

use crate::{Addr, AddressVector, Iov, RegionSpec, Result};

impl<T: Transport> Domain<T> {
    /// Numbers addresses, without contacting them. One that is there already keeps its number.
    pub fn insert_addresses(
        &self,
        av: &Arc<AddressVector>,
        addresses: &[Address],
    ) -> Result<Vec<Addr>> {
        self.insert_with_user_ids(av, addresses, &[])
    }

    /// The same, and has completions call each by its entry in `user_ids`, if it has one.
    pub fn insert_with_user_ids(
        &self,
        av: &Arc<AddressVector>,
        addresses: &[Address],
        user_ids: &[Addr],
    ) -> Result<Vec<Addr>> {
        let members = self.members()?;
        let mut addresses = addresses.to_vec();
        if addresses.iter().any(|address| address.instance_id().is_none()) {
            for endpoint in members.bound_to(av) {
                let resolved = endpoint.visit(|endpoint, reports| {
                    let (core, _) = endpoint.split(reports);
                    addresses.iter().map(|&address| core.resolve(address)).collect::<Result<_>>()
                })?;
                addresses = resolved.transpose()?.unwrap_or(addresses);
            }
        }
        let insert = |(index, &address)| av.insert(address, user_ids.get::<usize>(index).copied());
        let addrs: Vec<Addr> = addresses.iter().enumerate().map(insert).collect::<Result<_>>()?;
        for endpoint in members.bound_to(av) {
            endpoint.visit(|endpoint, reports| {
                let (mut core, _) = endpoint.split(reports);
                for (&addr, &address) in addrs.iter().zip(&addresses) {
                    core.address_inserted(addr, address);
                }
            })?;
        }
        Ok(addrs)
    }

    /// [`Self::insert_addresses`] for one address.
    pub fn insert_address(&self, av: &Arc<AddressVector>, address: Address) -> Result<Addr> {
        Ok(self.insert_addresses(av, &[address])?[0])
    }

    /// Has completions call the peer at `addr` by `user_id`.
    pub fn set_user_id(&self, av: &Arc<AddressVector>, addr: Addr, user_id: Addr) -> Result<()> {
        let members = self.members()?;
        av.set_user_id(addr, user_id)?;
        let address = av.get(addr)?;
        for endpoint in members.bound_to(av) {
            endpoint.visit(|endpoint, reports| {
                endpoint.split(reports).0.address_inserted(addr, address)
            })?;
        }
        Ok(())
    }

    /// Undoes one insertion. After the last, receives directed at the address are cancelled, and
    /// its links are closed once neither side uses them.
    pub fn remove_address(&self, av: &Arc<AddressVector>, addr: Addr) -> Result<()> {
        let members = self.members()?;
        if av.remove(addr)? {
            for endpoint in members.bound_to(av) {
                endpoint.visit(|endpoint, reports| {
                    let (mut core, transport) = endpoint.split(reports);
                    if core.address_removed(addr) {
                        transport.release_links();
                    }
                })?;
            }
        }
        Ok(())
    }

    /// Lets network adapters reach `memory` for this domain's own operations. Its addresses must
    /// keep their pages until the result drops. That is `None` if the memory is always copied.
    pub fn register_memory(&self, memory: Iov, is_source: bool) -> Result<Option<Registered>> {
        self.require_own()?;
        Ok(self.regions.pins.register(memory, PinUse::Local { is_source }))
    }

    /// Lets the peers of every endpoint reach a region. Returns its key.
    pub fn open_region(&self, spec: RegionSpec) -> Result<u64> {
        self.require_own()?;
        self.regions.open(spec)
    }

    /// Counts the writes to a region. This puts all endpoints of the domain on one worker.
    pub fn count_region(&self, key: u64, counter: &CounterHandle<T>) -> Result<()> {
        let mut members = self.members()?;
        if let Some(worker) = &members.sole_worker {
            worker.join(&counter.worker)?;
        } else {
            for (endpoint, _) in members.endpoints.values() {
                endpoint.worker.join(&counter.worker)?;
            }
            members.sole_worker = Some(counter.worker.clone());
        }
        for endpoint in members.named(&self.regions.set_counter(key, &counter.key)?) {
            endpoint.visit(|endpoint, _| {
                if let Some(region) = endpoint.state.regions.get_mut(key) {
                    region.counter = Some(counter.key.clone());
                }
            })?;
        }
        self.regions.revoke_pins(key);
        Ok(())
    }

    /// Closes a region. Accesses under way fail, and none touches its memory after this returns.
    pub fn close_region(&self, key: u64) -> Result<()> {
        self.require_own()?;
        let users = self.regions.close(key);
        if users.is_empty() {
            return Ok(());
        }
        let users: Vec<_> = self.members()?.named(&users).cloned().collect();
        for endpoint in users {
            endpoint.visit(|endpoint, reports| endpoint.close_region(reports, key))?;
        }
        Ok(())
    }
}

impl<T> Members<T> {
    fn bound_to(&self, av: &Arc<AddressVector>) -> impl Iterator<Item = &EndpointHandle<T>> {
        let bound = self.endpoints.values().filter(|(_, its_av)| Arc::ptr_eq(its_av, av));
        bound.map(|(endpoint, _)| endpoint)
    }

    fn named(&self, ids: &[EndpointId]) -> impl Iterator<Item = &EndpointHandle<T>> {
        ids.iter().filter_map(|id| self.endpoints.get(id)).map(|(endpoint, _)| endpoint)
    }
}
