//! The second host: `--listen` there, `--connect` here.
//!
//! The connection is neither authenticated nor encrypted. All that it can ask for is one of this
//! program's own tasks.

use std::io::BufReader;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::local::{Environment, LocalHost};
use super::protocol::{Command, Event, VERSION_LINE, read_line, write_line};
use crate::Result;

/// How long to wait for the other host to start listening, or to send its version.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A host that listens.
pub struct RemoteHost(TcpStream);

impl RemoteHost {
    pub fn connect(address: &str, events: Sender<Event>) -> Result<RemoteHost> {
        let start = Instant::now();
        let stream = loop {
            match TcpStream::connect(address) {
                Ok(stream) => break stream,
                Err(error)
                    if error.kind() == std::io::ErrorKind::ConnectionRefused
                        && start.elapsed() < CONNECT_TIMEOUT =>
                {
                    thread::sleep(Duration::from_millis(50))
                }
                Err(error) => Err(format!("cannot connect to {address}: {error}"))?,
            }
        };
        let mut incoming = handshake(&stream)?;
        thread::spawn(move || {
            while let Some(event) = read_line(&mut incoming) {
                _ = events.send(event);
            }
            _ = events.send(Event::Broken("the second host has gone".into()));
        });
        Ok(RemoteHost(stream))
    }

    /// A broken connection is reported by the thread that reads it.
    pub fn execute(&mut self, command: Command) {
        _ = write_line(&self.0, &command);
    }
}

impl Drop for RemoteHost {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Runs ranks for the first host that connects to `address`, until it leaves.
pub fn serve(address: &str, environment: Environment) -> Result<()> {
    let listener = TcpListener::bind(address)
        .map_err(|error| format!("cannot listen at {address}: {error}"))?;
    eprintln!("Listening at {}", listener.local_addr()?);
    let (stream, mut incoming) = loop {
        let (stream, from) = listener.accept()?;
        match handshake(&stream) {
            Ok(incoming) => break (stream, incoming),
            Err(error) => eprintln!("Ignoring {from}: {error}"),
        }
    };
    drop(listener);
    eprintln!("Running for {}, which prints the results", stream.peer_addr()?);

    let (events, outgoing) = mpsc::channel();
    thread::spawn(move || outgoing.iter().try_for_each(|event| write_line(&stream, &event)));
    let mut host = LocalHost::new(events, environment);
    while let Some(command) = read_line(&mut incoming) {
        host.execute(command);
    }
    Ok(())
}

fn handshake(stream: &TcpStream) -> Result<BufReader<TcpStream>> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    write_line(stream, &VERSION_LINE)?;
    let mut incoming = BufReader::new(stream.try_clone()?);
    let theirs: String = read_line(&mut incoming).ok_or("the other end is not weft")?;
    if theirs != VERSION_LINE {
        Err(format!("the other host runs {theirs:?}, and this one {VERSION_LINE:?}"))?;
    }
    stream.set_read_timeout(None)?;
    Ok(incoming)
}
