//! Hosts made of network namespaces, on a bridge that can disconnect each of them.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::{io, mem, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::process::{set_variable, unshare};

/// The name of each host's interface.
pub const INTERFACE: &str = "weft0";

/// The name of the interface that [`Network::add_cable`] adds.
pub const SECOND_INTERFACE: &str = "weft1";

/// The interface index of the first host's port on the switch.
const FIRST_PORT: usize = 100;

/// From `linux/sockios.h`.
const SIOCBRADDIF: u16 = 0x89a2;
const SIOCBRDELIF: u16 = 0x89a3;

/// The namespaces. They are joined to nothing else, and vanish with their processes.
pub struct Network {
    /// A socket in the switch's namespace, which keeps that alive.
    switch: UnixDatagram,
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
            on_another_thread(|| {
                unshare(UnshareFlags::NEWNET).and_then(|()| File::open("/proc/thread-self/ns/net"))
            })
        };
        let hosts = (0..hosts).map(|_| namespace()).collect::<io::Result<_>>()?;
        let switch_namespace = namespace()?;
        let switch =
            on_another_thread(|| enter(&switch_namespace).and_then(|()| UnixDatagram::unbound()))?;
        let network = Network { switch, hosts };
        ip_in(&switch_namespace, &["link add switch up type bridge"])?;
        for (index, namespace) in network.hosts.iter().enumerate() {
            let Host(path) = network.host(index);
            let peer = format!("peer name {INTERFACE} netns {path}");
            let port = FIRST_PORT + index;
            let veth =
                format!("link add port{port} index {port} up master switch type veth {peer}");
            ip_in(&switch_namespace, &[&veth])?;
            let address = format!("address add 192.0.2.{}/24 dev {INTERFACE}", index + 1);
            ip_in(namespace, &[&address, &format!("link set {INTERFACE} up"), "link set lo up"])?;
        }
        Ok(network)
    }

    /// One of the hosts.
    pub fn host(&self, index: usize) -> Host {
        Host(format!("/proc/{}/fd/{}", std::process::id(), self.hosts[index].as_raw_fd()))
    }

    /// Joins the first two hosts directly too, in a subnet of their own.
    pub fn add_cable(&self) -> io::Result<()> {
        let (Host(path), name) = (self.host(1), SECOND_INTERFACE);
        ip_in(
            &self.hosts[0],
            &[&format!("link add {name} type veth peer name {name} netns {path}")],
        )?;
        (0..2).try_for_each(|index| {
            let address = format!("address add 203.0.113.{}/24 dev {name}", index + 1);
            ip_in(&self.hosts[index], &[&address, &format!("link set {name} up")])
        })
    }

    /// Drops every packet to and from a host, and tells nobody.
    pub fn cut(&self, index: usize) {
        self.change_port(index, SIOCBRDELIF);
    }

    /// Undoes [`Network::cut`].
    pub fn reconnect(&self, index: usize) {
        self.change_port(index, SIOCBRADDIF);
    }

    /// Starting `ip` could take so long on a busy machine that a short cut became a long one.
    fn change_port(&self, index: usize, change: u16) {
        // SAFETY: the request is plain data, and has the layout that both changes read.
        let status = unsafe {
            let mut request: libc::ifreq = mem::zeroed();
            request.ifr_name[..6].copy_from_slice(&b"switch".map(|letter| letter as _));
            request.ifr_ifru.ifru_ifindex = (FIRST_PORT + index) as _;
            libc::ioctl(self.switch.as_raw_fd(), change.into(), &request)
        };
        assert!(status == 0, "changing a port: {}", io::Error::last_os_error());
    }
}

/// Moves a rank to a host without any network, where even loopback is down.
pub fn enter_empty_network() -> io::Result<()> {
    unshare(UnshareFlags::NEWNET)?;
    set_variable("FI_WEFT_IFACE", "");
    Ok(())
}

/// Runs `ip` commands on the [`Host`] that this thread has entered.
pub fn ip(commands: &[&str]) -> io::Result<()> {
    commands.iter().try_for_each(|command| run("ip", command))
}

/// Has all that leaves the [`Host`] that this thread has entered seem to come from `address`.
pub fn translate_source(address: &str) -> io::Result<()> {
    let chain = "add chain ip nat leaving { type nat hook postrouting priority srcnat ; }";
    let rule = format!("add rule ip nat leaving oifname {INTERFACE} snat to {address}");
    ["add table ip nat", chain, &rule].into_iter().try_for_each(|command| run("nft", command))
}

/// Replaces the rules for what arrives at the [`Host`] that this thread has entered.
pub fn filter_input(rules: &[&str]) -> io::Result<()> {
    let chain = "add chain ip wall arriving { type filter hook input priority 0 ; }";
    let rules: String =
        rules.iter().map(|rule| format!(" ; add rule ip wall arriving {rule}")).collect();
    run("nft", &format!("add table ip wall ; {chain} ; flush chain ip wall arriving{rules}"))
}

/// How many bytes have left by an interface of the [`Host`] that this thread has entered.
pub fn bytes_sent(interface: &str) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row =
        table.lines().find_map(|row| row.trim_start().strip_prefix(interface)?.strip_prefix(':'));
    row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
}

fn run(program: &str, command: &str) -> io::Result<()> {
    let output = Command::new(program).args(command.split(' ')).output();
    let output = output.map_err(|error| io::Error::other(format!("{program}: {error}")))?;
    if !output.status.success() {
        let why = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{program} {command}: {}", why.trim())));
    }
    Ok(())
}

fn ip_in(namespace: &File, commands: &[&str]) -> io::Result<()> {
    on_another_thread(|| enter(namespace).and_then(|()| ip(commands)))
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Runs `work` on another thread, so that this one stays in its namespace.
fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}
