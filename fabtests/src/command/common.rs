//! The options that `weft test` and `weft bench` share.

use std::time::Duration;

use clap::Args;

use crate::Result;
use crate::api::{Memory, weft_names};
use crate::job::{Cluster, Job, Placement, Target, Verdict};
use crate::task::Task;

/// What to run on, and where.
#[derive(Args)]
pub struct Common {
    /// A provider to run on; repeat for more [default: every Weft name that opens]
    #[arg(short, long = "provider", value_name = "NAME")]
    pub providers: Vec<String>,
    /// Use the Weft inside this program, even if libfabric offers one
    #[arg(long)]
    pub builtin: bool,
    /// Also use buffers of these kinds, such as cuda or rocm
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub memory: Vec<Memory>,
    /// Spread ranks and buffers over every GPU, and not only the first
    #[arg(long, requires = "memory")]
    pub spread: bool,
    /// Be the second host of one run: wait at this HOST:PORT and do as the first host says
    #[arg(long, value_name = "ADDR", exclusive = true)]
    pub listen: Option<String>,
    /// Run every other process on the host that listens at this HOST:PORT
    #[arg(long, value_name = "ADDR")]
    pub connect: Option<String>,
}

impl Common {
    /// Checks that `name` opens on every host, with every kind of memory that was asked for.
    pub fn find(&self, cluster: &mut Cluster, name: &str, deadline: Duration) -> Result<Target> {
        let ranks = if self.connect.is_some() { 2 } else { 1 };
        let mut probe = |memory| -> Result<String> {
            let placement = Placement { memory: [memory; 2], ..Placement::default() };
            let job = Job::new(Task::Probe, name, self.builtin);
            match cluster.run(Job { ranks, placement, deadline, ..job })? {
                Verdict::Passed(origin) => Ok(serde_json::from_value(origin)?),
                Verdict::Skipped(why) | Verdict::Failed(why) => {
                    Err(format!("cannot open {name} with {memory} memory: {why}").into())
                }
            }
        };
        let origin = probe(Memory::HOST)?;
        self.memory.iter().try_for_each(|&memory| probe(memory).map(drop))?;
        Ok(Target { name: name.into(), origin })
    }

    /// The providers that were named, which must all open, or else those of Weft's that do.
    pub fn targets(&self, cluster: &mut Cluster, deadline: Duration) -> Result<Vec<Target>> {
        let mut find = |name: &str| self.find(cluster, name, deadline);
        if !self.providers.is_empty() {
            return self.providers.iter().map(|name| find(name)).collect();
        }
        let mut targets = vec![find("weft")?];
        let reaches = |&name: &&str| name != "weft_shm" || self.connect.is_none();
        for name in weft_names().skip(1).filter(reaches) {
            targets.extend(find(name).inspect_err(|why| eprintln!("weft: {why}")).ok());
        }
        Ok(targets)
    }

    /// Every pairing of host memory and the kinds asked for, then each kind without descriptors.
    pub fn placements(&self) -> Vec<Placement> {
        let mut kinds = vec![Memory::HOST];
        for &kind in &self.memory {
            if !kinds.contains(&kind) {
                kinds.push(kind);
            }
        }
        let place = |memory, descriptors| Placement { memory, descriptors, spread: self.spread };
        let pairs =
            kinds.iter().flat_map(|&even| kinds.iter().map(move |&odd| place([even, odd], true)));
        let bare = kinds[1..].iter().map(|&kind| place([kind; 2], false));
        pairs.chain(bare).collect()
    }
}
