//! Bounces a message between two processes, and prints the latency of one hop.
//!
//! `cargo run --release --example ping_pong -- [BYTES] [ROUNDS]`

use std::env;
use std::error::Error;
use std::process::Command;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use weft::{Address, Endpoint, Filter, Peer};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const HELLO: u64 = 0;
const BALL: u64 = 1;

fn main() -> Result {
    let number = |position, default| env::args().nth(position).map_or(Ok(default), |n| n.parse());
    let (bytes, rounds) = (number(1, 8)?, number(2, 100_000)?);
    let warm_up = rounds / 10 + 1;
    let mut endpoint = Endpoint::open()?;

    // The first process starts the second, which answers with its own address.
    if let Ok(address) = env::var("PING_PONG_PEER") {
        let peer = endpoint.add_peer(address.parse()?)?;
        let hello = endpoint.send(peer, HELLO, endpoint.address().to_bytes().to_vec())?;
        endpoint.wait(hello)?;
        stay_on_core(1)?;
        return pong(&mut endpoint, peer, bytes, warm_up + rounds);
    }
    let mut second = Command::new(env::current_exe()?)
        .args(env::args().skip(1))
        .env("PING_PONG_PEER", endpoint.address().to_string())
        .spawn()?;
    let hello = endpoint.receive(Filter::tag(HELLO), vec![0; Address::LEN])?;
    let (address, _) = endpoint.wait(hello)?;
    let peer = endpoint.add_peer(Address::from_bytes(&address)?)?;
    stay_on_core(0)?;

    let ball: Vec<u8> = (0..bytes).map(|index| index as u8 ^ 0x5a).collect();
    let buffers = ping(&mut endpoint, peer, [ball.clone(), vec![0; bytes]], warm_up)?;
    let start = Instant::now();
    let [_, echo] = ping(&mut endpoint, peer, buffers, rounds)?;
    let hop = start.elapsed().as_secs_f64() / rounds.max(1) as f64 / 2.0;

    assert!(echo == ball && second.wait()?.success());
    println!("{}: {bytes} B in {:.3} µs", endpoint.provider().name(), hop * 1e6);
    Ok(())
}

fn ping(
    endpoint: &mut Endpoint,
    peer: Peer,
    [mut ball, mut echo]: [Vec<u8>; 2],
    rounds: usize,
) -> Result<[Vec<u8>; 2]> {
    for _ in 0..rounds {
        let sending = endpoint.send(peer, BALL, ball)?;
        let receiving = endpoint.receive(Filter::tag(BALL).from(peer), echo)?;
        ball = endpoint.wait(sending)?;
        (echo, _) = endpoint.wait(receiving)?;
    }
    Ok([ball, echo])
}

fn pong(endpoint: &mut Endpoint, peer: Peer, bytes: usize, rounds: usize) -> Result {
    let mut ball = vec![0u8; bytes];
    for _ in 0..rounds {
        let receiving = endpoint.receive(Filter::tag(BALL).from(peer), ball)?;
        (ball, _) = endpoint.wait(receiving)?;
        let sending = endpoint.send(peer, BALL, ball)?;
        ball = endpoint.wait(sending)?;
    }
    Ok(())
}

/// Pins this thread to the `nth` core that it may use, if there is one.
fn stay_on_core(nth: usize) -> Result {
    let (allowed, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    if let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth) {
        only.set(core);
        sched_setaffinity(None, &only)?;
    }
    Ok(())
}
