//! The ranks on this host.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process, waitid};

use super::protocol::{Action, Command, Directive, Event, Job, RankInfo, read_line, write_line};
use crate::api::is_weft;
use crate::provider_files;

/// How long a rank gets to clean up after `SIGTERM`. Some providers have files to remove.
const GRACE: Duration = Duration::from_millis(500);

/// The variables that keep Weft, and libfabric's own providers, on one interface.
const INTERFACE_SETTINGS: [&str; 5] =
    ["FI_WEFT_IFACE", "FI_TCP_IFACE", "FI_NET_IFACE", "FI_UDP_IFACE", "FI_SOCKETS_IFACE"];

/// Looks up the extra variables for one rank of a job. Each host does that itself, so that the
/// other host cannot set variables here.
pub type Environment = fn(&Job, usize) -> Vec<(&'static str, &'static str)>;

/// Starts and ends ranks. They are killed when the thread that started them ends.
pub struct LocalHost {
    processes: HashMap<usize, Process>,
    events: Sender<Event>,
    environment: Environment,
}

struct Process {
    child: Child,
    link: UnixStream,
    listener: JoinHandle<()>,
}

impl LocalHost {
    pub fn new(events: Sender<Event>, environment: Environment) -> LocalHost {
        LocalHost { processes: HashMap::new(), events, environment }
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Spawn(info) => {
                if let Err(error) = self.spawn(info) {
                    _ = self.events.send(Event::Broken(format!("cannot start a process: {error}")));
                }
            }
            // A message for a rank that has gone is dropped. Its exit is reported separately.
            Command::Deliver { to, directive } => {
                _ = self.processes.get(&to).map(|process| write_line(&process.link, &directive))
            }
            Command::Act { on, action, by } => {
                self.act(on, action);
                _ = self.events.send(Event::Acted { on, action, by });
            }
            Command::Clear => {
                self.clear();
                _ = self.events.send(Event::Cleared);
            }
        }
    }

    fn spawn(&mut self, info: Box<RankInfo>) -> io::Result<()> {
        let (link, theirs) = UnixStream::pair()?;
        link.set_write_timeout(Some(Duration::from_secs(5)))?;
        let (rank, mut reports) = (info.rank, BufReader::new(link.try_clone()?));
        let child = command_for(&info.job)?
            .envs((self.environment)(&info.job, rank))
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()?;
        _ = write_line(&link, &Directive::Start(info));

        let (events, pid) = (self.events.clone(), Pid::from_child(&child));
        let listener = thread::spawn(move || {
            while let Some(report) = read_line(&mut reports) {
                _ = events.send(Event::Report { from: rank, report });
            }
            let fault = await_state(pid, WaitIdOptions::empty()).and_then(describe_fault);
            _ = events.send(Event::Exited { rank, fault });
        });
        if let Some(earlier) = self.processes.insert(rank, Process { child, link, listener }) {
            earlier.end();
        }
        Ok(())
    }

    fn act(&mut self, rank: usize, action: Action) {
        let Some(process) = self.processes.get(&rank) else { return };
        match action {
            Action::Kill | Action::Restart => self.processes.remove(&rank).unwrap().end(),
            Action::Resume => process.signal(Signal::CONT),
            Action::Stop => {
                process.signal(Signal::STOP);
                await_state(Pid::from_child(&process.child), WaitIdOptions::STOPPED);
            }
        }
    }

    fn clear(&mut self) {
        for process in self.processes.values() {
            process.signal(Signal::TERM);
            process.signal(Signal::CONT);
        }
        let start = Instant::now();
        while start.elapsed() < GRACE
            && self.processes.values().any(|process| !process.listener.is_finished())
        {
            thread::sleep(Duration::from_micros(200));
        }
        self.processes.drain().for_each(|(_, process)| process.end());
    }
}

impl Drop for LocalHost {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Process {
    /// Only `end` reaps the child, so its id cannot have passed to another process.
    fn signal(&self, signal: Signal) {
        _ = kill_process(Pid::from_child(&self.child), signal);
    }

    fn end(mut self) {
        self.signal(Signal::KILL);
        _ = self.link.shutdown(Shutdown::Both);
        _ = self.listener.join();
        _ = self.child.wait();
    }
}

/// Waits until the child has exited or is in one of the `other` states, and leaves it unreaped.
fn await_state(pid: Pid, other: WaitIdOptions) -> Option<WaitIdStatus> {
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | other).ok()?
}

fn describe_fault(status: WaitIdStatus) -> Option<String> {
    match (status.exit_status(), status.terminating_signal()) {
        (Some(0) | None, None) => None,
        (Some(code), _) => Some(format!("exited with status {code}")),
        (None, Some(signal)) => Some(format!("was ended by signal {signal}")),
    }
}

fn command_for(job: &Job) -> io::Result<process::Command> {
    let mut command = process::Command::new(std::env::current_exe()?);
    command.arg("rank").env("FI_PROVIDER", &job.provider);
    if !job.two_hosts {
        command.envs(INTERFACE_SETTINGS.map(|name| (name, "lo")));
    }
    if is_weft(&job.provider) && std::env::var_os("FI_PROVIDER_PATH").is_none() {
        command.envs(provider_files::installed().map(|path| ("FI_PROVIDER_PATH", path)));
    }
    Ok(command)
}
