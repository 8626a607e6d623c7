//! The trials behind `weft info`. Each runs in processes of its own, which may crash or hang.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{self, Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use clap::Subcommand;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft::{Endpoint, Filter};

use crate::api::Provider;
use crate::provider_files::MAIN_FILE;
use crate::text::MIB;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The length of the message that is tried.
pub const MESSAGE: usize = MIB;

/// What a trial found, or why it failed.
pub type Finding<T> = Result<T, String>;

/// One process of a trial. It prints each finding as a line of JSON.
#[derive(Subcommand)]
pub enum Role {
    /// Load libfabric, and ask it for Weft
    Load,
    /// Print an address, and receive a message there
    Receive,
    /// Send a message
    Send {
        /// Where to
        address: String,
    },
}

/// The libfabric that a program would load.
#[derive(Serialize, Deserialize)]
pub struct Libfabric {
    /// Its name and version.
    pub version: String,
    /// Its file.
    pub file: String,
    /// The file from which it took Weft, if it offers that.
    pub plugin: Option<String>,
}

/// Loads libfabric, with `provider_path` in place of the present one if it is given.
pub fn libfabric(provider_path: Option<&OsStr>) -> Finding<Libfabric> {
    let path = provider_path.map(|path| ("FI_PROVIDER_PATH", path));
    Process::start(command(&["load"], "weft").envs(path))?.finding()
}

/// Sends a message between two processes that are siblings, as the ranks of a job are. Gives the
/// receiver's counters.
pub fn transfer(provider: &str) -> Finding<BTreeMap<String, u64>> {
    let mut receiver = Process::start(&mut command(&["receive"], provider))?;
    let address: String = receiver.finding()?;
    let mut sender = Process::start(&mut command(&["send", &address], provider))?;
    sender.finding::<()>()?;
    receiver.finding()
}

fn command(role: &[&str], provider: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap_or_default());
    command.arg("probe").args(role).env("FI_PROVIDER", provider).env_remove("FI_WEFT_STATS");
    command
}

struct Process {
    child: Child,
    output: BufReader<process::ChildStdout>,
}

impl Process {
    fn start(command: &mut Command) -> Finding<Self> {
        let started = command.stdout(Stdio::piped()).spawn();
        let mut child = started.map_err(|error| format!("cannot start a process: {error}"))?;
        Ok(Self { output: BufReader::new(child.stdout.take().expect("it is piped")), child })
    }

    fn finding<T: DeserializeOwned>(&mut self) -> Finding<T> {
        // Libraries may print things of their own.
        let mut lines = (&mut self.output).lines().map_while(Result::ok);
        lines.find_map(|line| serde_json::from_str(&line).ok()).unwrap_or_else(|| {
            let status = self.child.wait().map_or_else(|e| e.to_string(), |s| s.to_string());
            Err(format!("the trial ended early ({status})"))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Plays `role`.
pub fn run(role: &Role) -> ExitCode {
    thread::spawn(|| {
        thread::sleep(TIMEOUT);
        print_finding::<()>(Err(format!("nothing happened for {} s", TIMEOUT.as_secs()).into()));
        process::exit(1);
    });
    match role {
        Role::Load => print_finding(load()),
        Role::Receive => print_finding(receive()),
        Role::Send { address } => print_finding(send(address)),
    }
    ExitCode::SUCCESS
}

fn print_finding<T: Serialize>(finding: crate::Result<T>) {
    let finding = finding.map_err(|error| error.to_string());
    println!("{}", serde_json::to_string(&finding).expect("findings are plain data"));
}

fn load() -> crate::Result<Libfabric> {
    let libfabric = Provider::in_libfabric(c"weft".into())?;
    let (version, is_offered) = (libfabric.to_string(), libfabric.offered().is_ok());
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mapped = |name: &str| {
        let line = maps.lines().find(|line| line.contains(&format!("/{name}")));
        line.and_then(|line| Some(&line[line.find('/')?..])).unwrap_or(name).to_owned()
    };
    let plugin = is_offered.then(|| mapped(MAIN_FILE));
    Ok(Libfabric { version, file: mapped("libfabric.so"), plugin })
}

fn message() -> Vec<u32> {
    (0..(MESSAGE / size_of::<u32>()) as u32).collect()
}

fn receive() -> crate::Result<BTreeMap<&'static str, u64>> {
    let mut endpoint = Endpoint::open()?;
    print_finding(Ok(endpoint.address().to_string()));
    let receiving = endpoint.receive(Filter::ANY, vec![0; message().len()])?;
    if endpoint.wait::<Vec<u32>, _>(receiving)?.0 != message() {
        return Err("the message arrived changed".into());
    }
    Ok(endpoint.counters()?.into_iter().collect())
}

fn send(address: &str) -> crate::Result<()> {
    let mut endpoint = Endpoint::open()?;
    let peer = endpoint.add_peer(address.parse()?)?;
    let sending = endpoint.send(peer, 0, message())?;
    endpoint.wait(sending)?;
    Ok(())
}
