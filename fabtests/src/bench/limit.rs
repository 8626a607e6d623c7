//! What the hardware does with no provider in the way.

use std::hint::black_box;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use crossbeam_utils::CachePadded;
use serde::{Deserialize, Serialize};

use super::measurement::pin;
use super::side::{WINDOW, spin};
use super::{Kind, Measurement};
use crate::api::pattern;
use crate::text::KIB;

/// A hardware limit to compare a measurement with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    /// One cache line passing between two cores.
    CacheLine,
    /// One core copying memory.
    Memcpy,
    /// A polled TCP connection on loopback, with one call per message.
    Socket,
}

impl Limit {
    /// The limit that suits `provider` on one host, if one does.
    pub fn of(provider: &str, measurement: &Measurement) -> Option<Limit> {
        let shares_memory = provider == "weft" || provider.contains("shm");
        match measurement.kind {
            Kind::MatchPosted | Kind::MatchUnexpected | Kind::WriteBoth | Kind::ReadBoth => None,
            _ if measurement.threads > 1 => None,
            _ if provider.contains("tcp") => Some(Limit::Socket),
            _ if !shares_memory => None,
            Kind::Latency if measurement.size < 16 * KIB => Some(Limit::CacheLine),
            _ => (measurement.size >= 4 * KIB).then_some(Limit::Memcpy),
        }
    }

    /// What to call it.
    pub fn name(self) -> &'static str {
        match self {
            Limit::CacheLine => "cache line",
            Limit::Memcpy => "memcpy, one core",
            Limit::Socket => "bare socket",
        }
    }

    /// The seconds that one operation of `measurement` takes on the bare hardware.
    pub fn run(self, measurement: &Measurement) -> f64 {
        match self {
            Limit::CacheLine => cache_line(measurement),
            Limit::Memcpy => memcpy(measurement),
            Limit::Socket => socket(measurement),
        }
    }
}

/// Runs `initiator` and `responder` on a core each, and returns the seconds of one repeat.
fn time_pair(
    measurement: &Measurement,
    mut initiator: impl FnMut(),
    mut responder: impl FnMut() + Send,
) -> f64 {
    let (batches, orders) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            pin(measurement.core(1, 0));
            orders.iter().for_each(|repeats| (0..=repeats).for_each(|_| responder()));
        });
        pin(measurement.core(0, 0));
        measurement.time_batches(move |repeats| {
            batches.send(repeats).unwrap();
            // The first repeat wakes the other thread.
            initiator();
            let start = Instant::now();
            (0..repeats).for_each(|_| initiator());
            start.elapsed()
        })
    })
}

fn cache_line(measurement: &Measurement) -> f64 {
    let line = &CachePadded::new(AtomicU64::new(0));
    let wait_for = move |value| spin(|| line.load(Ordering::Acquire) == value);
    let initiator = || {
        line.store(1, Ordering::Release);
        wait_for(0);
    };
    let responder = || {
        wait_for(1);
        line.store(0, Ordering::Release);
    };
    time_pair(measurement, initiator, responder) / 2.0
}

fn memcpy(measurement: &Measurement) -> f64 {
    pin(measurement.core(0, 0));
    let (source, mut sink) = (pattern(1, measurement.size), vec![0; measurement.size]);
    measurement.time_batches(|repeats| {
        let start = Instant::now();
        (0..repeats).for_each(|_| black_box(&mut sink).copy_from_slice(black_box(&source)));
        start.elapsed()
    })
}

fn socket(measurement: &Measurement) -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let [mut near, mut far] = [near, listener.accept().unwrap().0].map(|stream| {
        stream.set_nodelay(true).and(stream.set_nonblocking(true)).unwrap();
        Socket { stream, buffer: pattern(1, measurement.size.max(1)) }
    });
    let size = near.buffer.len();
    let (messages, reply, operations) =
        if measurement.kind == Kind::Latency { (1, size, 2) } else { (WINDOW, 1, WINDOW) };
    let initiator = || {
        (0..messages).for_each(|_| near.transfer(size, |stream, bytes| stream.write(bytes)));
        near.transfer(reply, TcpStream::read);
    };
    let responder = || {
        (0..messages).for_each(|_| far.transfer(size, TcpStream::read));
        far.transfer(reply, |stream, bytes| stream.write(bytes));
    };
    time_pair(measurement, initiator, responder) / operations as f64
}

struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Socket {
    fn transfer(
        &mut self,
        len: usize,
        call: impl Fn(&mut TcpStream, &mut [u8]) -> std::io::Result<usize>,
    ) {
        let mut done = 0;
        spin(|| {
            match call(&mut self.stream, &mut self.buffer[done..len]) {
                Ok(count) => done += count,
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            done == len
        });
    }
}
