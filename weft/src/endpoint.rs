//! Opening an endpoint, and the one way in which it lends memory to the core.
#![allow(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::Duration;

use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{CounterHandle, EndpointHandle, QueueHandle, WaitObject};
use weft_fabric::settings::Settings;
use weft_fabric::{AddressVector, Buffer as Memory, EndpointSpec, Event};

use crate::requests::{Entry, Request, RequestTable};
use crate::router::Router;
use crate::{Address, BindConfig, Buffer, Error, Failed, Peer, Provider};

/// One end of any number of conversations.
///
/// It can move between threads. Transfers advance during its calls, unless it
/// has [background progress](Builder::background_progress).
///
/// Dropping it abandons the operations that have not completed. Messages whose sends have
/// completed still arrive. In a forked child it can only be dropped.
///
/// # Panics
///
/// A method that takes a [`Pending`](crate::Pending), [`Claimed`](crate::Claimed) or
/// [`Region`](crate::Region) panics if that came from another endpoint.
pub struct Endpoint {
    /// Before `requests`, so that the core lets go of every buffer before any is freed.
    pub(crate) domain: Domain<Router>,
    pub(crate) requests: RequestTable,
    pub(crate) core: EndpointHandle<Router>,
    pub(crate) queue: QueueHandle<Router>,
    pub(crate) descriptor: WaitObject,
    pub(crate) av: Arc<AddressVector>,
    pub(crate) counters: Vec<(Event, CounterHandle<Router>)>,
    address: Address,
    provider: Provider,
}

/// The choices for a new [`Endpoint`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    provider: Option<Provider>,
    pub(crate) background_progress: Option<bool>,
    /// Another default for `FI_WEFT_TAKEOVER`.
    pub(crate) takeover: Option<Duration>,
    keep_write_data: bool,
    /// A host and port that reach it without its address.
    pub(crate) public_at: Option<SocketAddr>,
}

impl Builder {
    /// Uses `provider`, whatever `FI_PROVIDER` says.
    pub fn provider(self, provider: Provider) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// Has a thread advance transfers and serve regions while the program makes no call.
    pub fn background_progress(self, background_progress: bool) -> Self {
        Self { background_progress: Some(background_progress), ..self }
    }

    /// Keeps the completion data of peers' writes until it is
    /// [received](Endpoint::receive_write_data). Otherwise it is dropped.
    pub fn keep_write_data(self, keep_write_data: bool) -> Self {
        Self { keep_write_data, ..self }
    }

    /// Opens the endpoint.
    pub fn open(self) -> Result<Endpoint, Error> {
        static TYPOS: Once = Once::new();
        TYPOS.call_once(|| {
            for misnamed in Settings::misnamed_variables() {
                log::warn!("{misnamed}");
            }
        });
        let provider = match self.provider {
            Some(provider) => provider,
            None => choose(&std::env::var("FI_PROVIDER").unwrap_or_default())?,
        };
        self.open_on(provider).map_err(Error::refused)
    }

    fn open_on(self, provider: Provider) -> weft_fabric::Result<Endpoint> {
        let mut settings = Settings::from_env()?;
        // Only libfabric knows Weft by an alias.
        settings.alias = None;
        settings.takeover = settings.takeover.or(self.takeover);
        let bind_config = match self.public_at {
            Some(socket_addr) => BindConfig { public: true, ..BindConfig::new(socket_addr) },
            None => BindConfig::new((provider.default_ip(&settings, |_| true)?, 0).into()),
        };
        let (transport, address) = provider.open(&bind_config, &settings)?;

        let domain = Domain::new(settings, self.background_progress == Some(true));
        let (queue, av) = (QueueHandle::open(), Arc::default());
        let core =
            domain.open_endpoint(EndpointSpec::default(), Bindings::new(&av, &queue), transport)?;
        let (mut requests, descriptor) = (RequestTable::default(), WaitObject::new()?);
        requests.write_data = self.keep_write_data.then(Default::default);
        let (address, counters) = (Address(address), Vec::new());
        Ok(Endpoint { domain, requests, core, queue, descriptor, av, counters, address, provider })
    }
}

/// Reads `FI_PROVIDER` as libfabric does: names to allow, or after `^` names to exclude.
fn choose(list: &str) -> Result<Provider, Error> {
    let named = |names: &str| -> Vec<_> {
        names.split(',').filter_map(|name| Provider::named(name.trim())).collect()
    };
    let chosen = match list.trim().strip_prefix('^') {
        Some(excluded) => Provider::ALL.iter().copied().find(|p| !named(excluded).contains(p)),
        None if list.trim().is_empty() => Some(Provider::default()),
        None => named(list).first().copied(),
    };
    chosen.ok_or_else(|| {
        let names: Vec<_> = Provider::ALL.iter().map(|provider| provider.name()).collect();
        let names = names.join(", ");
        Error::Setting(format!("FI_PROVIDER is \"{list}\"; unset it, or name one of {names}"))
    })
}

impl Endpoint {
    /// Opens an endpoint on the provider that `FI_PROVIDER` names, or else on [`Provider::Weft`].
    pub fn open() -> Result<Self, Error> {
        Self::builder().open()
    }

    /// Starts to describe an endpoint.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The name by which peers reach it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The provider that it runs on.
    pub fn provider(&self) -> Provider {
        self.provider
    }

    /// Makes `address` a destination, and a source that messages name. Contacts nobody.
    pub fn add_peer(&mut self, address: Address) -> Result<Peer, Error> {
        self.domain.insert_address(&self.av, address.0).map(Peer).map_err(Error::refused)
    }

    /// The address that `peer` stands for, unless it has been removed.
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.av.get(peer.0).ok().map(Address)
    }

    /// Undoes one [`add_peer`](Self::add_peer). After the last, receives that wait for this peer
    /// alone are cancelled, and the same [`Peer`] may come to stand for another address. So a message
    /// of its that has been received, but not yet waited for, then has no source.
    pub fn remove_peer(&mut self, peer: Peer) -> Result<(), Error> {
        self.call(|this| this.domain.remove_address(&this.av, peer.0))?;
        if self.address_of(peer).is_none() {
            self.progress()?;
            self.requests.forget_source(peer);
        }
        Ok(())
    }

    /// Makes a call into the core, once the handles that were dropped have been seen to.
    #[inline(always)]
    pub(crate) fn call(
        &mut self,
        call: impl FnOnce(&Self) -> weft_fabric::Result<()>,
    ) -> Result<(), Error> {
        if self.requests.has_dropped() {
            self.requests.collect_dropped(&self.domain, &self.core).map_err(Error::refused)?;
        }
        call(self).map_err(Error::refused)
    }

    /// Gives `post` the memory of `buffer` and the context for its completion. If it succeeds, the
    /// buffer is on loan as `entry`. `post` may have the memory filled only for a `BufferMut`.
    #[inline(always)]
    pub(crate) fn lend<B: Buffer>(
        &mut self,
        entry: Entry,
        mut buffer: B,
        post: impl FnOnce(&Self, Memory, usize) -> weft_fabric::Result<()>,
    ) -> Result<Request<B>, Failed<B>> {
        // SAFETY: the buffer goes straight into a request, which ends only once the core is done.
        let memory = match unsafe { buffer.lend() } {
            Ok(memory) => memory,
            Err(error) => return Err(Failed { error: Error::refused(error), buffer }),
        };
        let request = self.requests.open(entry, buffer);
        let context = self.requests.context(&request);
        match self.call(
            #[inline(always)]
            |this| post(this, memory, context),
        ) {
            Ok(()) => Ok(request),
            Err(error) => Err(Failed { error, buffer: self.requests.close(request).1 }),
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Endpoint");
        fields.field("provider", &self.provider).field("address", &self.address);
        fields.finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fi_provider_is_a_list_to_allow_or_to_exclude() {
        for (list, provider) in [
            ("", Provider::Weft),
            ("WEFT_TCP", Provider::Tcp),
            ("verbs, weft_shm,weft", Provider::Shm),
            ("^tcp", Provider::Weft),
            ("^weft,weft_shm", Provider::Tcp),
        ] {
            assert_eq!(choose(list).unwrap(), provider, "{list}");
        }
        assert!(choose("tcp").unwrap_err().to_string().contains("weft_tcp"));
    }
}
