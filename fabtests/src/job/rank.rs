//! One process of a job, seen from inside.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::protocol::{Action, Directive, Job, RankInfo, Report, Verdict, read_line, write_line};
use super::step;
use crate::api::{Memory, Provider, is_weft};
use crate::os;

/// How long a wait spins before it sleeps between polls, so that other ranks get a core.
const SPIN: Duration = Duration::from_micros(50);

/// A wait for another rank lasts this much longer than one for the provider, so that the rank
/// that is really stuck is the one that reports.
const PEER_WAIT_GRACE: Duration = Duration::from_secs(1);

/// This process, as one rank of its job.
///
/// A panic on any thread fails the job. The waits here poll every endpoint given to
/// [`Rank::keep_polling`], except for [`Rank::barrier_without_polling`].
#[derive(Clone, Copy)]
pub struct Rank(&'static Shared);

/// An endpoint that needs polling while its rank waits for another.
pub trait Progress: Send + Sync {
    /// Reads its completion queues once.
    fn progress(&self);
    /// Makes the last checks before it closes.
    fn finish(&self);
}

struct Shared {
    info: RankInfo,
    deadline: Instant,
    outbox: Mutex<UnixStream>,
    inbox: Mutex<Inbox>,
    provider: OnceLock<Provider>,
    joined: Mutex<Vec<Arc<dyn Progress>>>,
}

struct Inbox {
    link: BufReader<UnixStream>,
    unread: VecDeque<Directive>,
}

impl Inbox {
    /// Reads one directive, if it comes within `timeout`.
    fn read_one(&mut self, timeout: &Timespec) -> bool {
        let link = PollFd::new(self.link.get_ref(), PollFlags::IN);
        let has_come = !self.link.buffer().is_empty() || poll(&mut [link], Some(timeout)) == Ok(1);
        if has_come {
            self.unread.push_back(read_line(&mut self.link).unwrap_or_else(|| process::exit(2)));
        }
        has_come
    }
}

/// Runs `task` for the job that arrives on standard input, which is a socket to the cluster.
pub fn run_rank(task: impl FnOnce(Rank) -> Value) -> crate::Result<()> {
    os::die_with_parent();
    let outbox = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut link = BufReader::new(outbox.try_clone()?);
    let Some(Directive::Start(info)) = read_line(&mut link) else {
        return Err("only weft test and weft bench start ranks".into());
    };
    let rank = Rank(Box::leak(Box::new(Shared {
        deadline: Instant::now() + info.job.deadline,
        info: *info,
        outbox: Mutex::new(outbox),
        inbox: Mutex::new(Inbox { link, unread: VecDeque::new() }),
        provider: OnceLock::new(),
        joined: Mutex::default(),
    })));
    panic::set_hook(Box::new(move |panic| {
        let place =
            panic.location().map(|at| format!("{}:{}", at.file(), at.line())).unwrap_or_default();
        let what = panic.payload_as_str().unwrap_or("panicked");
        rank.abort(Verdict::Failed(format!("{what}\nat {place}{}", step::current())));
    }));

    let _contexts = match rank.job().placement.spread {
        true => rank.memory().spread_from(rank.index()),
        false => Vec::from_iter(rank.memory().gpu()),
    };
    if rank.on_weft() {
        os::restore_sigpipe();
    }
    let result = task(rank);
    rank.report(Report::Verdict(Verdict::Passed(result)));
    rank.await_directive(true, |directive| matches!(directive, Directive::Release));
    rank.close_endpoints();
    Ok(())
}

impl Rank {
    /// What is being run.
    pub fn job(self) -> &'static Job {
        &self.0.info.job
    }

    /// This rank's number, from 0.
    pub fn index(self) -> usize {
        self.0.info.rank
    }

    /// Whether this is rank `index`.
    pub fn is(self, index: usize) -> bool {
        self.index() == index
    }

    /// The rank after this one, in a ring. Of two ranks, it is the other.
    pub fn next(self) -> usize {
        (self.index() + 1) % self.job().ranks
    }

    /// Every other rank.
    pub fn others(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.job().ranks).filter(move |&other| !self.is(other))
    }

    /// Where this rank's buffers live.
    pub fn memory(self) -> Memory {
        self.job().placement.memory[self.index() % 2]
    }

    /// The provider under test.
    pub fn provider(self) -> &'static Provider {
        self.0.provider.get_or_init(|| {
            Provider::load(&self.job().provider, self.job().builtin)
                .unwrap_or_else(|why| self.abort(Verdict::Failed(why)))
        })
    }

    /// Whether the provider is Weft, which promises more than libfabric demands.
    pub fn on_weft(self) -> bool {
        is_weft(&self.job().provider)
    }

    /// Ends the job as skipped.
    pub fn skip(self, why: impl Display) -> ! {
        self.abort(Verdict::Skipped(why.to_string()))
    }

    /// Ends the job because a feature is missing: a failure on Weft, and a skip on any other provider.
    #[track_caller]
    pub fn lacks(self, what: impl Display) -> ! {
        assert!(!self.on_weft(), "the provider lacks {what}");
        self.skip(format_args!("lacks {what}"))
    }

    /// Goes on only if `present`; see [`Rank::lacks`].
    #[track_caller]
    pub fn require(self, present: bool, what: &str) {
        if !present {
            self.lacks(what);
        }
    }

    /// Forks a child that speaks for this rank until it ends. What the other ranks have said so far
    /// is the child's to hear, so the parent forgets what it has read ahead.
    pub fn continue_in_child(self, body: impl FnOnce()) -> os::Child {
        let child = os::Child::fork(|| {
            os::die_with_parent();
            body();
        });
        let Inbox { link, unread } = &mut *self.0.inbox.lock().unwrap();
        link.consume(link.buffer().len());
        unread.clear();
        child
    }

    /// Sends `value` to another rank, out of band.
    pub fn tell(self, to: usize, value: impl Serialize) {
        self.report(Report::Message { to, value: serde_json::to_value(value).unwrap() });
    }

    /// Waits for the next value that rank `from` tells this one.
    #[track_caller]
    pub fn hear<T: DeserializeOwned>(self, from: usize) -> T {
        self.hear_while(true, from)
    }

    /// The same, if it has come. It neither waits nor polls.
    #[track_caller]
    pub fn try_hear<T: DeserializeOwned>(self, from: usize) -> Option<T> {
        let mut inbox = self.0.inbox.lock().unwrap();
        while inbox.read_one(&Timespec::default()) {}
        let has_come = inbox.unread.iter().any(|directive| directive.is_message_from(from));
        drop(inbox);
        has_come.then(|| self.hear_while(false, from))
    }

    /// Gives `value` to every rank, and returns what each gave.
    #[track_caller]
    pub fn exchange<T: Serialize + DeserializeOwned>(self, value: T) -> Vec<T> {
        self.exchange_while(true, value)
    }

    /// Waits until every rank has got here.
    #[track_caller]
    pub fn barrier(self) {
        self.exchange(());
    }

    /// The same, without a single call into the provider.
    #[track_caller]
    pub fn barrier_without_polling(self) {
        self.exchange_while(false, ());
    }

    /// Kills, stops, resumes or restarts another rank, and waits until that is done.
    #[track_caller]
    pub fn act(self, action: Action, on: usize) {
        self.report(Report::Act { on, action });
        self.await_directive(true, |directive| matches!(directive, Directive::Acted));
    }

    /// Ends this process with `_exit`, which runs no handler. Another rank must restart it.
    pub fn exit_at_once(self) -> ! {
        self.report(Report::Exiting);
        os::exit_at_once()
    }

    /// Calls `attempt` until it yields something, and fails at the job's deadline.
    #[track_caller]
    pub fn until<T>(self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = attempt() {
                return value;
            }
            let now = Instant::now();
            assert!(now < self.0.deadline, "timed out waiting for {what}");
            if now - start > SPIN {
                thread::sleep(Duration::from_micros(10));
            }
        }
    }

    /// Closes the endpoints that this rank has joined, once every rank has got here.
    #[track_caller]
    pub fn leave(self) {
        self.barrier();
        self.close_endpoints();
    }

    /// Polls `endpoint` during every later wait, and keeps it open until all ranks have finished.
    pub fn keep_polling(self, endpoint: Arc<dyn Progress>) {
        self.0.joined.lock().unwrap().push(endpoint);
    }

    fn close_endpoints(self) {
        let joined = std::mem::take(&mut *self.0.joined.lock().unwrap());
        joined.iter().for_each(|endpoint| endpoint.finish());
    }

    #[track_caller]
    fn exchange_while<T: Serialize + DeserializeOwned>(self, polling: bool, value: T) -> Vec<T> {
        self.others().for_each(|other| self.tell(other, &value));
        let mut values = Vec::new();
        for other in self.others() {
            values.push(self.hear_while(polling, other));
        }
        values.insert(self.index(), value);
        values
    }

    #[track_caller]
    fn hear_while<T: DeserializeOwned>(self, polling: bool, sender: usize) -> T {
        let wanted = |directive: &Directive| directive.is_message_from(sender);
        let Directive::Message { value, .. } = self.await_directive(polling, wanted) else {
            unreachable!()
        };
        serde_json::from_value(value).expect("the ranks are out of step")
    }

    #[track_caller]
    fn await_directive(self, polling: bool, wanted: impl Fn(&Directive) -> bool) -> Directive {
        let mut inbox = self.0.inbox.lock().unwrap();
        let timeout = Timespec { tv_sec: 0, tv_nsec: if polling { 10_000 } else { 100_000_000 } };
        loop {
            if let Some(found) = inbox.unread.iter().position(&wanted) {
                return inbox.unread.remove(found).unwrap();
            }
            assert!(
                Instant::now() < self.0.deadline + PEER_WAIT_GRACE,
                "timed out waiting for another rank"
            );
            if polling {
                self.0.joined.lock().unwrap().iter().for_each(|endpoint| endpoint.progress());
            }
            inbox.read_one(&timeout);
        }
    }

    fn report(self, report: Report) {
        if write_line(&*self.0.outbox.lock().unwrap(), &report).is_err() {
            process::exit(2);
        }
    }

    /// Reports and waits to be ended. Unwinding would close objects in whatever state they are in,
    /// and the other ranks might report that first.
    fn abort(self, verdict: Verdict) -> ! {
        self.report(Report::Verdict(verdict));
        loop {
            thread::park();
        }
    }
}
