//! What a conformance case is.

use std::time::Duration;

use crate::api::is_weft;
use crate::job::{Placement, Rank};

/// Declares the case whose script is this function, named after it and its module.
macro_rules! case {
    ($script:ident) => {
        $crate::suite::Case::new(module_path!(), stringify!($script), $script)
    };
}

/// A script that every rank runs, and what it needs.
#[derive(Clone, Copy)]
pub struct Case {
    module: &'static str,
    function: &'static str,
    former_name: Option<&'static str>,
    pub(crate) script: fn(Rank),
    pub(crate) environment: fn(usize) -> Vec<(&'static str, &'static str)>,
    pub(crate) ranks: usize,
    pub(crate) deadline: Duration,
    suits: fn(Placement) -> bool,
    pub(crate) one_host: bool,
    pub(crate) slow: bool,
    weft_only: bool,
    network: bool,
}

impl Case {
    /// A quick case for two ranks with host memory, on any provider.
    pub const fn new(module: &'static str, function: &'static str, script: fn(Rank)) -> Case {
        Case {
            module,
            function,
            former_name: None,
            script,
            environment: |_| Vec::new(),
            ranks: 2,
            deadline: Duration::from_secs(20),
            suits: |placement| !placement.uses_devices(),
            one_host: false,
            slow: false,
            weft_only: false,
            network: false,
        }
    }

    /// Runs it with this many processes.
    pub const fn ranks(self, ranks: usize) -> Case {
        Case { ranks, ..self }
    }

    /// Runs it for every pairing of the kinds in `--memory`.
    pub const fn any_memory(self) -> Case {
        Case { suits: |_| true, ..self }
    }

    /// The same, but for the pairing of host memory with itself.
    pub const fn any_device_memory(self) -> Case {
        Case { suits: Placement::uses_devices, ..self }
    }

    /// Runs it only on Weft, with every rank using the same one of the kinds in `--memory`, on
    /// one GPU.
    pub const fn gpu_only(self) -> Case {
        let suits = |placement: Placement| {
            placement.uses_devices()
                && placement.memory[0] == placement.memory[1]
                && !placement.spread
        };
        Case { suits, weft_only: true, ..self }
    }

    /// Keeps all of its ranks on the first host.
    pub const fn one_host(self) -> Case {
        Case { one_host: true, ..self }
    }

    /// Runs it only under `--slow`, and allows it this long.
    pub const fn slow(self, seconds: u64) -> Case {
        Case { slow: true, deadline: Duration::from_secs(seconds), ..self }
    }

    /// Marks it as checking a promise of Weft's that libfabric does not demand.
    pub const fn weft_only(self) -> Case {
        Case { weft_only: true, ..self }
    }

    /// Marks it as being about IP addresses, which `weft_shm` does not have.
    pub const fn network(self) -> Case {
        Case { network: true, ..self }
    }

    /// Starts each rank with the variables that `environment` lists for it.
    pub const fn environment(
        self,
        environment: fn(usize) -> Vec<(&'static str, &'static str)>,
    ) -> Case {
        Case { environment, ..self }
    }

    /// Has filters find it by the full name that it was released under, too.
    pub const fn formerly(self, name: &'static str) -> Case {
        Case { former_name: Some(name), ..self }
    }

    /// Whether `filter` picks it.
    pub fn matches(&self, filter: &str) -> bool {
        self.name().contains(filter) || self.former_name.is_some_and(|name| name.contains(filter))
    }

    /// Such as `peek/claim`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.module.rsplit("::").next().unwrap(), self.function)
    }

    /// Whether it is run with buffers placed like this.
    pub(crate) fn suits(&self, placement: Placement) -> bool {
        (self.suits)(placement)
    }

    /// Whether it is quick, and needs nothing of its two ranks that they could not give another.
    pub(crate) fn can_share_ranks(&self) -> bool {
        self.ranks == 2 && !self.slow && (0..2).all(|rank| (self.environment)(rank).is_empty())
    }

    /// Why it does not apply to `provider`, if it does not.
    pub(crate) fn exemption(&self, provider: &str) -> Option<&'static str> {
        if self.weft_only && !is_weft(provider) {
            Some("a promise of Weft's own")
        } else {
            (self.network && provider == "weft_shm").then_some("shared memory has no IP address")
        }
    }
}
