//! Hosts made of network namespaces, on a switch whose cables can be pulled.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::{io, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::process::{set_variable, unshare};

/// The name of each host's interface.
pub const INTERFACE: &str = "weft0";

/// The namespaces. They are joined to nothing else, and vanish with their processes.
pub struct Network {
    switch: File,
    hosts: Vec<File>,
}

/// Where other processes find a host, for as long as its [`Network`] lives.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host(String);

impl Host {
    /// Moves a rank there before it loads its provider, and has Weft use the host's interface.
    pub fn enter(&self) {
        enter(&File::open(&self.0).unwrap()).unwrap();
        set_variable("FI_WEFT_IFACE", INTERFACE);
    }
}

impl Network {
    /// Needs root, and the `ip` command.
    pub fn new(hosts: usize) -> io::Result<Network> {
        let namespace = || {
            aside(|| {
                unshare(UnshareFlags::NEWNET).and_then(|()| File::open("/proc/thread-self/ns/net"))
            })
        };
        let hosts = (0..hosts).map(|_| namespace()).collect::<io::Result<_>>()?;
        let network = Network { switch: namespace()?, hosts };
        ip_in(&network.switch, &["link add switch up type bridge"])?;
        for (index, namespace) in network.hosts.iter().enumerate() {
            let Host(path) = network.host(index);
            let far_end = format!("peer name {INTERFACE} netns {path}");
            let cable = format!("link add port{index} up master switch type veth {far_end}");
            ip_in(&network.switch, &[&cable])?;
            let address = format!("address add 192.0.2.{}/24 dev {INTERFACE}", index + 1);
            ip_in(namespace, &[&address, &format!("link set {INTERFACE} up"), "link set lo up"])?;
        }
        Ok(network)
    }

    /// One of the hosts.
    pub fn host(&self, index: usize) -> Host {
        Host(format!("/proc/{}/fd/{}", std::process::id(), self.hosts[index].as_raw_fd()))
    }

    /// Drops every packet to and from a host, and tells nobody.
    pub fn cut(&self, index: usize) {
        ip_in(&self.switch, &[&format!("link set port{index} nomaster")]).unwrap();
    }

    /// Undoes [`Network::cut`].
    pub fn mend(&self, index: usize) {
        ip_in(&self.switch, &[&format!("link set port{index} master switch")]).unwrap();
    }
}

/// Runs `ip` commands on the [`Host`] that this thread has entered.
pub fn ip(commands: &[&str]) -> io::Result<()> {
    for command in commands {
        let output = Command::new("ip").args(command.split(' ')).output();
        let output = output.map_err(|error| io::Error::other(format!("ip: {error}")))?;
        if !output.status.success() {
            let why = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!("ip {command}: {}", why.trim())));
        }
    }
    Ok(())
}

fn ip_in(namespace: &File, commands: &[&str]) -> io::Result<()> {
    aside(|| enter(namespace).and_then(|()| ip(commands)))
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Runs `work` on another thread, so that this one stays in its namespace.
fn aside<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}
