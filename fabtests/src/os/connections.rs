//! Injecting faults into this process's own TCP connections.
#![allow(unsafe_code)]

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::net::{self, ipproto, sockopt};

/// Resets each connection of the provider's, and drops what waits in it. Returns how many there were.
pub fn reset_connections() -> usize {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let reset = |number| {
        // SAFETY: a copy is ours alone, and stays the same socket whatever becomes of the number.
        let socket = unsafe {
            let copy = libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0);
            (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))?
        };
        let is_the_providers = sockopt::socket_protocol(&socket) == Ok(Some(ipproto::TCP))
            && sockopt::socket_keepalive(&socket) == Ok(true)
            && net::getpeername(&socket).is_ok();
        is_the_providers.then(|| net::connect_unspec(&socket).ok())?
    };
    numbers.collect::<Vec<_>>().into_iter().filter_map(reset).count()
}

/// Passes connections on loopback on to one place, until the process ends.
pub struct Relay {
    /// Where it listens.
    pub socket_addr: SocketAddr,
    capture: Arc<Mutex<Vec<u8>>>,
}

impl Relay {
    /// `tamper` may change each piece that a caller sends. It is told how much has passed before.
    pub fn new(target: SocketAddr, tamper: fn(usize, &mut Vec<u8>)) -> Relay {
        let (listener, capture) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
        let relay = Relay { socket_addr: listener.local_addr().unwrap(), capture: capture.clone() };
        let pass =
            move |mut from: TcpStream, mut to: TcpStream, tamper: fn(usize, &mut Vec<u8>)| {
                let capture = capture.clone();
                thread::spawn(move || {
                    let mut buffer = vec![0; 16 << 10];
                    while let Ok(len @ 1..) = from.read(&mut buffer) {
                        let mut piece = buffer[..len].to_vec();
                        let mut capture = capture.lock().unwrap();
                        tamper(capture.len(), &mut piece);
                        capture.extend(&buffer[..len]);
                        drop(capture);
                        if to.write_all(&piece).is_err() {
                            break;
                        }
                    }
                    _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                });
            };
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Ok(callee) = TcpStream::connect(target) else { continue };
                _ = (caller.set_nodelay(true), callee.set_nodelay(true));
                pass(caller.try_clone().unwrap(), callee.try_clone().unwrap(), tamper);
                pass(callee, caller, |_, _| ());
            }
        });
        relay
    }

    /// All that it has been sent, from either side.
    pub fn capture(&self) -> Vec<u8> {
        self.capture.lock().unwrap().clone()
    }
}
