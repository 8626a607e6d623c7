//! Running one job at a time, from its first process to its verdict.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::local::{Environment, LocalHost};
use super::protocol::{Action, Command, Directive, Event, Job, RankInfo, Report, Verdict};
use super::remote::RemoteHost;
use crate::Result;

/// Ranks watch the deadline themselves, because they know what they were waiting for. This much
/// later, one that has not reported is stuck inside a call.
const DEADLINE_GRACE: Duration = Duration::from_secs(3);

/// This host, and perhaps a second.
pub struct Cluster {
    local: LocalHost,
    remote: Option<RemoteHost>,
    events: Receiver<Event>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// Its script has ended, and it keeps polling for the others.
    Finished,
    Released,
    /// Another rank has asked to have it killed, or it has said that it will exit.
    Killing,
    Gone,
}

impl Cluster {
    /// Connects to the host that listens at `second_host`, if there is one.
    pub fn new(second_host: Option<&str>, environment: Environment) -> Result<Cluster> {
        let (sender, events) = mpsc::channel();
        let remote =
            second_host.map(|address| RemoteHost::connect(address, sender.clone())).transpose()?;
        Ok(Cluster { local: LocalHost::new(sender, environment), remote, events })
    }

    /// Runs `job`. None of its processes is left afterwards.
    pub fn run(&mut self, mut job: Job) -> Result<Verdict> {
        job.two_hosts &= self.remote.is_some();
        let verdict = self.supervise(&job)?;
        for rank in 0..if job.two_hosts { 2 } else { 1 } {
            self.command(&job, rank, Command::Clear);
            let limit = Instant::now() + Duration::from_secs(30);
            while !matches!(
                self.next_event(limit)?.ok_or("a host has stopped answering")?,
                Event::Cleared
            ) {}
        }
        Ok(verdict)
    }

    fn supervise(&mut self, job: &Job) -> Result<Verdict> {
        let limit = Instant::now() + job.deadline + DEADLINE_GRACE;
        let mut states = vec![State::Running; job.ranks];
        let mut result = Value::Null;
        (0..job.ranks).for_each(|rank| self.spawn(job, rank));

        while states.iter().any(|&state| state != State::Gone) {
            let Some(event) = self.next_event(limit)? else {
                let stuck =
                    |&rank: &usize| matches!(states[rank], State::Running | State::Released);
                let stuck: Vec<_> = (0..job.ranks).filter(stuck).collect();
                return Ok(Verdict::Failed(format!(
                    "timed out, with ranks {stuck:?} inside a call"
                )));
            };
            match event {
                Event::Report { from, report } => match report {
                    Report::Message { to, value } => {
                        self.deliver(job, to, Directive::Message { from, value })
                    }
                    Report::Act { on, action } => {
                        if matches!(action, Action::Kill | Action::Restart) {
                            states[on] = State::Killing;
                        }
                        self.command(job, on, Command::Act { on, action, by: from });
                    }
                    Report::Exiting => states[from] = State::Killing,
                    Report::Verdict(Verdict::Passed(value)) => {
                        if states[from] == State::Running {
                            states[from] = State::Finished;
                        }
                        if from == 0 {
                            result = value;
                        }
                    }
                    Report::Verdict(Verdict::Failed(why)) => {
                        return Ok(Verdict::Failed(format!("rank {from}: {why}")));
                    }
                    Report::Verdict(skipped) => return Ok(skipped),
                },
                Event::Exited { rank, fault } => match (states[rank], fault) {
                    (State::Killing, _) => {}
                    (State::Released, None) => states[rank] = State::Gone,
                    (_, fault) => {
                        return Ok(Verdict::Failed(format!(
                            "rank {rank} {}",
                            fault.unwrap_or("left early".into())
                        )));
                    }
                },
                Event::Acted { on, action, by } => {
                    match action {
                        Action::Kill => states[on] = State::Gone,
                        Action::Restart => {
                            states[on] = State::Running;
                            self.spawn(job, on);
                        }
                        Action::Stop | Action::Resume => {}
                    }
                    self.deliver(job, by, Directive::Acted);
                }
                Event::Cleared | Event::Broken(_) => {}
            }
            if states.iter().all(|state| matches!(state, State::Finished | State::Gone)) {
                for (rank, state) in
                    states.iter_mut().enumerate().filter(|(_, state)| **state == State::Finished)
                {
                    *state = State::Released;
                    self.deliver(job, rank, Directive::Release);
                }
            }
        }
        Ok(Verdict::Passed(result))
    }

    /// The next event, or nothing if none comes before `limit`.
    fn next_event(&self, limit: Instant) -> Result<Option<Event>> {
        match self.events.recv_timeout(limit.saturating_duration_since(Instant::now())) {
            Ok(Event::Broken(why)) => Err(why.into()),
            event => Ok(event.ok()),
        }
    }

    fn spawn(&mut self, job: &Job, rank: usize) {
        self.command(job, rank, Command::Spawn(Box::new(RankInfo { job: job.clone(), rank })));
    }

    fn deliver(&mut self, job: &Job, to: usize, directive: Directive) {
        self.command(job, to, Command::Deliver { to, directive });
    }

    /// Gives `command` to the host of `rank`.
    fn command(&mut self, job: &Job, rank: usize, command: Command) {
        match &mut self.remote {
            Some(remote) if job.two_hosts && rank % 2 == 1 => remote.execute(command),
            _ => self.local.execute(command),
        }
    }
}
