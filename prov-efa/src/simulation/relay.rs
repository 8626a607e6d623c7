//! UDP devices joined by sockets that lose, repeat and reorder datagrams.

use std::net::{SocketAddr, UdpSocket};

use zerocopy::{FromBytes, IntoBytes};

use crate::device::udp::Udp;
use crate::device::udp::wire::{Header, Introduction};
use crate::device::{Device, Path, Route};

/// Stands before each device, and passes on what is sent to it.
pub struct Relay {
    /// For each device: the socket before it, and its own address.
    sockets: Vec<(UdpSocket, SocketAddr)>,
    /// What each device has told each peer.
    introductions: Vec<Vec<Introduction>>,
    held: Vec<(usize, Vec<u8>)>,
    buffer: Vec<u8>,
    /// The percentage of datagrams that each mishap befalls.
    fault_percent: u8,
    random: fastrand::Rng,
}

impl Relay {
    /// `count` devices, each with a link to every one, which has that one's number.
    pub fn new(
        count: usize,
        mtu: usize,
        fault_percent: u8,
        seed: u64,
    ) -> (Self, Vec<(Udp, Vec<Path>)>) {
        let anywhere = SocketAddr::from(([127, 0, 0, 1], 0));
        let route = Route { peer: anywhere, mtu };
        let mut devices: Vec<_> =
            (0..count).map(|_| Udp::open(anywhere).expect("there is loopback")).collect();
        let introduce = |device: &mut Udp, link| {
            Introduction::read_from_bytes(&device.introduce(link, route).ok()?).ok()
        };
        let introductions: Vec<Vec<_>> = devices
            .iter_mut()
            .map(|device| (0..count as u32).filter_map(|link| introduce(device, link)).collect())
            .collect();
        let acceptor = |introductions: &Vec<Introduction>| {
            let socket = UdpSocket::bind(anywhere).expect("there is loopback");
            socket.set_nonblocking(true).expect("it is a socket");
            (socket, SocketAddr::new(anywhere.ip(), introductions[0].port.get()))
        };
        let sockets: Vec<_> = introductions.iter().map(acceptor).collect();
        let connect = |node: usize, device: &mut Udp, peer: usize| {
            let port = sockets[peer].0.local_addr().expect("it is bound").port().into();
            let introduction = Introduction { port, ..introductions[peer][node] };
            device
                .connect(peer as u32, route, introduction.as_bytes())
                .expect("they suit each other")
        };
        let devices = devices.into_iter().enumerate().map(|(node, mut device)| {
            let paths = (0..count).map(|peer| connect(node, &mut device, peer)).collect();
            (device, paths)
        });
        let devices = devices.collect();
        let (buffer, random) = (vec![0; 1 << 16], fastrand::Rng::with_seed(seed));
        (Self { sockets, introductions, held: Vec::new(), buffer, fault_percent, random }, devices)
    }

    /// Passes on what has come, more or less.
    pub fn step(&mut self) {
        let (buffer, held) = (&mut self.buffer, std::mem::take(&mut self.held));
        for (node, (socket, socket_addr)) in self.sockets.iter().enumerate() {
            while let Ok(len) = socket.recv(buffer) {
                let [is_lost, is_late, is_repeated] =
                    [(); 3].map(|()| self.random.u8(..100) < self.fault_percent);
                if !is_lost && (is_late || is_repeated) {
                    self.held.push((node, buffer[..len].into()));
                }
                if !is_lost && !is_late {
                    pass_on(&self.sockets, *socket_addr, &buffer[..len]);
                }
            }
        }
        held.into_iter().for_each(|(node, datagram)| self.deliver(node, &datagram));
    }

    pub fn deliver(&self, to: usize, datagram: &[u8]) {
        pass_on(&self.sockets, self.sockets[to].1, datagram);
    }

    /// Makes `datagram` one that `from` could have sent to `to`.
    pub fn sign(&self, from: usize, to: usize, datagram: &mut [u8]) {
        if let Ok((header, _)) = Header::mut_from_prefix(datagram) {
            let Introduction { link, secret, version, .. } = self.introductions[to][from];
            (header.version, header.link, header.secret) = (version, link, secret);
        }
    }
}

/// Sends `datagram` from the socket before its sender, since that is where the answers will go.
fn pass_on(sockets: &[(UdpSocket, SocketAddr)], to: SocketAddr, datagram: &[u8]) {
    let sender =
        Header::ref_from_prefix(datagram).map_or(0, |(header, _)| header.link.get() as usize);
    let _ = sockets[sender % sockets.len()].0.send_to(datagram, to);
}
