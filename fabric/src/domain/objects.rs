//! Opening, binding and closing the objects of a domain.

use super::{AvId, CounterId, EndpointId, QueueId, Source, State};
use crate::address::Address;
use crate::endpoint::EndpointSpec;
use crate::{Addr, Count, Error, RegionSpec, Result};

impl State {
    /// Opens a completion queue. It has no size: it grows rather than lose an entry.
    pub fn open_queue(&mut self) -> QueueId {
        QueueId::new(self.resources.queues.insert(Default::default()))
    }

    /// Closes a queue to which no endpoint is bound.
    pub fn close_queue(&mut self, id: QueueId) -> Result<()> {
        self.refuse_if(|spec| spec.reports_to(Source::Queue(id)))?;
        self.resources.queues.remove(id.index());
        Ok(())
    }

    /// Opens a counter at zero.
    pub fn open_counter(&mut self) -> CounterId {
        CounterId::new(self.resources.counters.insert(Default::default()))
    }

    /// Closes a counter to which no endpoint or region is bound.
    pub fn close_counter(&mut self, id: CounterId) -> Result<()> {
        self.refuse_if(|spec| spec.reports_to(Source::Counter(id)))?;
        if self.resources.regions.counts_on(id) {
            return Err(Error::InUse);
        }
        self.resources.counters.remove(id.index());
        Ok(())
    }

    /// Sets or adds to a counter, and wakes whoever waits on it.
    pub fn change_counter(&mut self, id: CounterId, change: impl FnOnce(&mut Count)) {
        self.resources.counters[id.index()].change(change);
    }

    /// Opens an empty address vector.
    pub fn open_av(&mut self) -> AvId {
        AvId::new(self.resources.avs.insert(Default::default()))
    }

    /// Closes an address vector to which no endpoint is bound.
    pub fn close_av(&mut self, id: AvId) -> Result<()> {
        self.refuse_if(|spec| spec.av == Some(id))?;
        self.resources.avs.remove(id.index());
        Ok(())
    }

    /// Numbers an address, without contacting it. One that is there already keeps its number.
    pub fn insert_address(&mut self, av: AvId, address: Address) -> Addr {
        let addr = self.resources.avs[av.index()].insert(address);
        for (_, endpoint) in self.endpoints.iter_mut().filter(|(_, e)| e.spec().av == Some(av)) {
            endpoint.address_inserted(addr, address);
        }
        addr
    }

    /// Undoes one insertion. After the last, receives directed at the address are cancelled.
    pub fn remove_address(&mut self, av: AvId, addr: Addr) -> Result<()> {
        if self.resources.avs[av.index()].remove(addr)?.is_some() {
            for (_, endpoint) in self.endpoints.iter_mut().filter(|(_, e)| e.spec().av == Some(av))
            {
                endpoint.address_removed(&mut self.resources, addr);
            }
        }
        Ok(())
    }

    /// The address behind a number.
    pub fn address(&self, av: AvId, addr: Addr) -> Result<Address> {
        self.resources.avs[av.index()].get(addr).copied()
    }

    /// Lets the peers of every endpoint reach a region. Returns its key.
    pub fn open_region(&mut self, spec: RegionSpec) -> Result<u64> {
        self.resources.regions.open(spec)
    }

    /// Counts the writes to a region.
    pub fn count_region(&mut self, key: u64, counter: CounterId) -> Result<()> {
        self.resources.regions.get_mut(key).ok_or(Error::NotFound)?.counter = Some(counter);
        self.endpoint_ids().into_iter().for_each(|endpoint| self.rebind(endpoint));
        Ok(())
    }

    /// Closes a region. Accesses under way fail, and none touches its memory after this returns.
    pub fn close_region(&mut self, key: u64) {
        for (_, endpoint) in &mut self.endpoints {
            endpoint.revoke(&mut self.resources, key);
        }
        self.resources.regions.close(key);
    }

    /// Changes the counters or the multi-receive minimum of an open endpoint.
    pub fn respecify(&mut self, id: EndpointId, changed: &EndpointSpec) {
        let spec = self.endpoints[id.index()].spec_mut();
        (spec.counters, spec.min_multi_receive) = (changed.counters, changed.min_multi_receive);
        self.rebind(id);
    }

    /// What an endpoint has done, by name: bytes by transport and copy path, fallbacks, and the
    /// peak of unexpected data.
    pub fn counters(&self, id: EndpointId) -> Vec<(&'static str, u64)> {
        self.endpoints[id.index()].counters()
    }

    /// [`Self::counters`] as `name=value`, separated by spaces.
    pub fn counters_text(&self, id: EndpointId) -> String {
        let pairs = self.counters(id).into_iter().map(|(name, value)| format!("{name}={value}"));
        pairs.collect::<Vec<_>>().join(" ")
    }

    pub(super) fn endpoint_ids(&self) -> Vec<EndpointId> {
        self.endpoints.iter().map(|(index, _)| EndpointId::new(index)).collect()
    }

    /// Has each queue and counter drive the endpoint if, and only if, it can hear from it.
    pub(super) fn rebind(&mut self, id: EndpointId) {
        let spec = self.endpoints.get(id.index()).map(|endpoint| endpoint.spec());
        let update = |endpoints: &mut Vec<EndpointId>, drives: bool| {
            endpoints.retain(|&driven| driven != id);
            endpoints.extend(drives.then_some(id));
        };
        for (index, queue) in &mut self.resources.queues {
            let source = Source::Queue(QueueId::new(index));
            update(&mut queue.endpoints, spec.is_some_and(|spec| spec.reports_to(source)));
        }
        for (index, counter) in &mut self.resources.counters {
            let counter_id = CounterId::new(index);
            let of_region = self.resources.regions.counts_on(counter_id);
            let hears =
                |spec: &EndpointSpec| of_region || spec.reports_to(Source::Counter(counter_id));
            update(&mut counter.endpoints, spec.is_some_and(hears));
        }
    }

    fn refuse_if(&self, bound: impl Fn(&EndpointSpec) -> bool) -> Result<()> {
        match self.endpoints.iter().any(|(_, endpoint)| bound(endpoint.spec())) {
            true => Err(Error::InUse),
            false => Ok(()),
        }
    }
}

impl EndpointSpec {
    fn reports_to(&self, source: Source) -> bool {
        match source {
            Source::Queue(id) => [self.transmit_queue, self.receive_queue].contains(&Some(id)),
            Source::Counter(id) => self.counters.contains(&Some(id)),
        }
    }
}
