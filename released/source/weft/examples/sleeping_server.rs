//! A server that sleeps in `poll` on its endpoint's descriptor and on a pipe, and three clients.
//!
//! A request is the client's address and a text. The reply is the text in capitals. Name a program,
//! such as the one built from `client.c`, to have that be the clients.

use std::env;
use std::error::Error;
use std::io::{PipeReader, pipe};
use std::process::Command;

use rustix::event::{PollFd, PollFlags, poll};
use weft::{Address, Endpoint, Filter};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const REQUEST: u64 = 1;
const REPLY: u64 = 2;

fn main() -> Result {
    let program = match &env::args().collect::<Vec<_>>()[1..] {
        [text, server] => return ask(server.parse()?, text),
        [program] => program.into(),
        _ => env::current_exe()?,
    };
    let mut endpoint = Endpoint::open()?;

    // The pipe hangs up when the last client has exited.
    let (clients_gone, alive) = pipe()?;
    let mut clients = Vec::new();
    for text in ["warp", "weft", "loom"] {
        let mut client = Command::new(&program);
        client.args([text, &endpoint.address().to_string()]).stdin(alive.try_clone()?);
        clients.push(client.spawn()?);
    }
    drop(alive);

    serve(&mut endpoint, &clients_gone)?;
    for mut client in clients {
        assert!(client.wait()?.success());
    }
    Ok(())
}

fn serve(endpoint: &mut Endpoint, stop: &PipeReader) -> Result {
    let mut next = endpoint.receive(Filter::tag(REQUEST), vec![0; 1024])?;
    loop {
        if endpoint.is_done(&next) {
            let (request, message) = endpoint.wait(next)?;
            answer(endpoint, &request[..message.len])?;
            next = endpoint.receive(Filter::tag(REQUEST), request)?;
        } else if endpoint.prepare_to_sleep()? {
            let mut sources =
                [PollFd::new(endpoint, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
            if !sources[1].revents().is_empty() {
                return Ok(());
            }
        }
    }
}

fn answer(endpoint: &mut Endpoint, request: &[u8]) -> Result {
    let (address, text) = request.split_at_checked(Address::LEN).ok_or("a short request")?;
    let client = endpoint.add_peer(Address::from_bytes(address)?)?;
    // A send goes on when its handle is dropped, so a slow client holds nobody up.
    drop(endpoint.send(client, REPLY, text.to_ascii_uppercase())?);
    Ok(())
}

fn ask(server: Address, text: &str) -> Result {
    let mut endpoint = Endpoint::open()?;
    let server = endpoint.add_peer(server)?;
    let request = [&endpoint.address().to_bytes(), text.as_bytes()].concat();
    let sending = endpoint.send(server, REQUEST, request)?;
    let receiving = endpoint.receive(Filter::tag(REPLY).from(server), vec![0u8; text.len()])?;
    endpoint.wait(sending)?;
    let (reply, _) = endpoint.wait(receiving)?;
    println!("{}: {}", endpoint.provider().name(), reply.escape_ascii());
    Ok(())
}
