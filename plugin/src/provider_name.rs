//! The names that libfabric knows Weft by: its own, and the alias that a job may ask for.

use std::sync::OnceLock;

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::settings::Alias;

/// Of two providers with one name, libfabric keeps the one with the higher version.
const ALIAS_VERSION: u32 = FI_VERSION(i16::MAX as u32, 0);

/// A provider, under its own name or an alias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProviderName {
    pub provider: Provider,
    pub alias: Option<Alias>,
}

impl ProviderName {
    pub fn own(provider: Provider) -> Self {
        Self { provider, alias: None }
    }

    /// The alias of this process. It stands for the first of Weft's names in `FI_PROVIDER`.
    pub fn alias() -> Option<Self> {
        static ALIAS: OnceLock<Option<ProviderName>> = OnceLock::new();
        *ALIAS.get_or_init(|| {
            let alias = Alias::from_env()?;
            let names = std::env::var("FI_PROVIDER").unwrap_or_default();
            let named = names.split(',').find_map(Provider::named);
            let provider = match alias {
                Alias::Shm => Provider::Shm,
                _ => named.filter(|_| !names.starts_with('^')).unwrap_or_default(),
            };
            Some(Self { provider, alias: Some(alias) })
        })
    }

    /// The one that `text` names, in either case.
    pub fn parse(text: &str) -> Option<Self> {
        let alias = || Self::alias().filter(|alias| alias.text().eq_ignore_ascii_case(text));
        Provider::named(text).map(Self::own).or_else(alias)
    }

    /// The one that has a fabric of this name. See [`Self::fabric_of`].
    pub fn of_fabric(fabric: &str) -> Option<Self> {
        Self::parse(fabric.split_once(':').map_or(fabric, |(provider, _)| provider))
    }

    pub fn text(self) -> &'static str {
        self.alias.map_or(self.provider.name(), Alias::name)
    }

    /// The name of the fabric that has `domain` alone.
    pub fn fabric_of(self, domain: &str) -> String {
        format!("{}:{domain}", self.text())
    }

    /// The version that libfabric is told.
    pub fn version(self) -> u32 {
        if self.alias.is_some() { ALIAS_VERSION } else { own_version() }
    }
}

/// Weft's own version, as libfabric packs it.
fn own_version() -> u32 {
    let number = |digits: &str| digits.parse().unwrap_or(0);
    FI_VERSION(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")))
}
