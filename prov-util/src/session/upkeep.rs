//! Keeping one main connection open, until the peer is gone or an outage has outlasted the timeout.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::address::Address;
use weft_os::Poller;

use crate::stream::{
    Config, Connector, Established, Health, Loss, Outage, Path, Stream, Survey, Ticket, last_chance,
};

/// How long a peer that cannot be called has to call again, after its end has closed a connection.
const CALL_BACK: Duration = Duration::from_millis(600);

/// The connections of one link, over time.
pub struct Session {
    ticket: Ticket,
    peer: Address,
    /// The ways to the peer. There are none if it is behind NAT.
    paths: Vec<Path>,
    survey: Survey,
    lanes_per_path: usize,
    main: Option<Main>,
    /// The highest rank of any main connection so far.
    rank: u64,
    /// The path to try first.
    path: usize,
    outage: Option<Outage>,
    connector: Option<Box<Connector>>,
    token: u64,
    is_closing: bool,
}

struct Main {
    stream: Arc<Stream>,
    rank: u64,
    health: Health,
}

impl Session {
    /// A session without a connection, which is to [adopt](Self::adopt) `first`. Its attempts to
    /// connect will be watched under `token`.
    pub fn new(first: &Established, config: &Config, token: u64) -> Self {
        let paths = first.is_callable.then(|| config.paths(first.peer.socket_addr(), &first.hosts));
        let (mut paths, mut survey) = (paths.unwrap_or_default(), Survey::default());
        survey.advance(&mut paths, &first.peer, config);
        Self {
            ticket: first.ticket.clone(),
            peer: first.peer,
            paths,
            survey,
            lanes_per_path: first.lanes,
            main: None,
            rank: 0,
            path: 0,
            outage: None,
            connector: None,
            token,
            is_closing: false,
        }
    }

    /// What admits its connections.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// The highest rank of any main connection so far.
    pub fn rank(&self) -> u64 {
        self.rank
    }

    /// Whether it has had a main connection before.
    pub fn is_resumed(&self) -> bool {
        self.main.is_some() || self.outage.is_some()
    }

    /// The main connection.
    #[inline]
    pub fn stream(&self) -> Option<&Arc<Stream>> {
        self.main.as_ref().map(|main| &main.stream)
    }

    /// How many ways there are to the peer, and how many lanes each is to have.
    pub fn lane_plan(&self) -> (usize, usize) {
        (self.paths.len(), self.lanes_per_path)
    }

    /// An attempt to open the lane with `number`. Lanes take the paths in turn.
    pub fn connect_lane(&self, config: &Config, number: u8, token: u64) -> Box<Connector> {
        let path = self.paths[usize::from(number - 1) % self.paths.len()];
        Connector::lane(config, (self.peer, self.ticket.clone()), (number, path), token)
    }

    /// Whether it is without a connection that works.
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.outage.is_some() || self.connector.is_some()
    }

    /// Whether a new connection is to be the main one.
    pub fn prefers(&self, established: &Established) -> bool {
        self.main.as_ref().is_none_or(|main| established.rank > main.rank)
    }

    /// Makes a connection that it [prefers](Self::prefers) the main one.
    pub fn adopt(&mut self, Established { stream, rank, .. }: Established) -> Arc<Stream> {
        self.path = self.prove_path(&stream).unwrap_or(self.path);
        (self.rank, self.outage) = (self.rank.max(rank), None);
        self.drop_main();
        self.main
            .insert(Main { stream: Arc::new(stream), rank, health: Health::default() })
            .stream
            .clone()
    }

    /// Notes that the peer is at the far end of `stream`, and returns the path if that is one.
    pub fn prove_path(&mut self, stream: &Stream) -> Option<usize> {
        let far = socket2::SockRef::from(stream.socket()).peer_addr().ok()?.as_socket()?;
        let leads_there = |path: &Path| path.destination.ip() == far.ip().to_canonical();
        self.paths
            .iter_mut()
            .filter(|path| leads_there(path))
            .for_each(|path| path.is_proven = true);
        self.paths.iter().position(leads_there)
    }

    fn drop_main(&mut self) {
        self.main.take().inspect(|main| main.stream.reset_on_close());
    }

    /// The main connection has ended. Call [`Self::advance`] next.
    pub fn lose(&mut self, loss: Loss) {
        self.drop_main();
        let began = self.outage.map_or_else(Instant::now, |outage| outage.began);
        self.outage = Some(Outage { began, was_closed: loss == Loss::Closed });
    }

    /// Call it at least every [`keepalive_period`](crate::stream::keepalive_period), and then
    /// [`Self::advance`]. A silent connection is kept until another has been made.
    pub fn check(&mut self, config: &Config) {
        self.survey.advance(&mut self.paths, &self.peer, config);
        if let Some(main) = &mut self.main {
            let began = main.health.check(main.stream.socket(), config.timeout);
            if began.is_some() && self.outage.is_none() {
                self.path += 1;
            }
            self.outage = began.map(|began| Outage { began, was_closed: false });
        }
    }

    /// The endpoint is closing, and only delivers what it has sent.
    pub fn stop_receiving(&mut self) {
        self.is_closing = true;
    }

    /// Goes on replacing the main connection, if there is need. Call it when the token is ready and
    /// at every alarm, or without a `poller` again and again. After an error the session is over.
    pub fn advance(
        &mut self,
        poller: Option<&mut Poller>,
        config: &Config,
    ) -> Result<Option<Box<Established>>, Cause> {
        match self.outage {
            // The peer may have accepted that attempt, and dropped the connection that we have.
            None => drop(self.connector.take_if(|connector| !connector.is_handshaking())),
            Some(outage) if self.paths.is_empty() => return await_call(outage, poller, config),
            Some(outage) if self.connector.is_none() => self.connect(outage, config),
            Some(_) => {}
        }
        let Some(connector) = &mut self.connector else { return Ok(None) };
        if self.is_closing {
            connector.stop_receiving();
        }
        let advanced = connector.advance(poller, config);
        if !matches!(advanced, Ok(None)) {
            self.connector = None;
        }
        match advanced {
            Ok(Some(established)) if !self.prefers(&established) => {
                established.stream.reset_on_close();
                Ok(None)
            }
            Err(cause) => {
                self.check(config);
                if self.outage.is_some() { Err(cause) } else { Ok(None) }
            }
            advanced => advanced,
        }
    }

    #[inline(never)]
    fn connect(&mut self, outage: Outage, config: &Config) {
        self.survey.advance(&mut self.paths, &self.peer, config);
        let mut paths = self.paths.clone();
        paths.rotate_left(self.path % self.paths.len());
        let session = (self.peer, self.ticket.clone(), self.rank);
        self.connector = Some(Connector::resume(config, session, paths, outage, self.token));
    }
}

fn await_call<T>(
    outage: Outage,
    poller: Option<&mut Poller>,
    config: &Config,
) -> Result<Option<T>, Cause> {
    // The peer may notice the outage later than we do, and counts from then.
    let (limit, cause) = match outage.was_closed {
        true => (CALL_BACK, Cause::Disconnected),
        false => (config.timeout + 2 * last_chance(config.timeout), Cause::TimedOut),
    };
    let left = limit.checked_sub(outage.began.elapsed()).ok_or(cause)?;
    poller.into_iter().for_each(|poller| poller.set_alarm(left));
    Ok(None)
}
