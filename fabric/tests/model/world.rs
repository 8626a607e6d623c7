//! The endpoint and its model, side by side. Each method does one step to both.

use std::collections::HashMap;

use proptest::sample::Index;
use weft_fabric::transport::{Envelope, Origin, TransferId};
use weft_fabric::*;

use crate::mock::{Stage, link};

pub const PEERS: usize = 3;
const UNTOUCHED: u8 = 0xff;
const LOST: Cause = Cause::Disconnected;

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub from: Option<usize>,
    pub tag: Option<u64>,
    pub ignore: u64,
}

impl Selection {
    fn accepts(self, message: &Message) -> bool {
        let bits = |tag: Option<u64>| tag.map(|tag| tag | self.ignore);
        self.from.is_none_or(|from| from == message.peer) && bits(self.tag) == bits(message.tag)
    }

    fn selector(self) -> Selector {
        let from = self.from.map_or(Addr::UNSPECIFIED, |peer| Addr(peer as u64));
        Selector { from, tag: self.tag, ignore: self.ignore }
    }
}

/// Its number is its place in [`World::messages`], and travels as its data.
struct Message {
    peer: usize,
    tag: Option<u64>,
    bytes: Vec<u8>,
    /// While the transport holds it: the transfer, the bytes stored, and those that may be.
    coming: Option<(TransferId, usize, usize)>,
    is_broken: bool,
    /// The context of its receive.
    receive: Option<usize>,
}

struct Send {
    context: usize,
    peer: usize,
    fence: bool,
    transfer: Option<TransferId>,
}

/// A context, why it failed, and for a message its number, the length reported and the excess.
type Outcome = (usize, Option<Cause>, Option<(usize, usize, usize)>);

pub struct World {
    /// First, so that the endpoint closes before its buffers are freed.
    stage: Stage,
    buffers: HashMap<usize, Vec<u8>>,
    contexts: usize,
    messages: Vec<Message>,
    waiting: Vec<usize>,
    claimed: Vec<(usize, usize)>,
    posted: Vec<(usize, Selection)>,
    sends: Vec<Send>,
    lost: [bool; PEERS],
    expected: Vec<Outcome>,
    expected_resumes: Vec<u64>,
    pub bytes_checked: usize,
}

impl World {
    pub fn new() -> Self {
        Self {
            stage: Stage::new(PEERS),
            buffers: HashMap::new(),
            contexts: 0,
            messages: Vec::new(),
            waiting: Vec::new(),
            claimed: Vec::new(),
            posted: Vec::new(),
            sends: Vec::new(),
            lost: [false; PEERS],
            expected: Vec::new(),
            expected_resumes: Vec::new(),
            bytes_checked: 0,
        }
    }

    fn context(&mut self) -> usize {
        self.contexts += 1;
        self.contexts
    }

    fn receive(&mut self, context: usize, len: usize) -> Receive {
        let memory = self.buffers.entry(context).or_insert(vec![UNTOUCHED; len]);
        // SAFETY: the memory is left alone until the receive completes, and outlives the endpoint.
        let buffer = unsafe { Buffer::host(memory.as_mut_ptr(), len) };
        Receive { buffer, context, flags: OpFlags::REPORT }
    }

    /// Gives a message its receive, or with `None` discards it.
    fn pair(&mut self, number: usize, receive: Option<usize>, has_waited: bool) {
        let message = &mut self.messages[number];
        message.receive = receive;
        if let Some((_, _, allowed)) = &mut message.coming {
            *allowed = message.bytes.len();
            self.expected_resumes.extend(has_waited.then_some(number as u64));
        }
        self.expect_if_over(number);
    }

    fn expect_if_over(&mut self, number: usize) {
        let message = &self.messages[number];
        let (None, Some(context)) = (message.coming, message.receive) else { return };
        let len = message.bytes.len().min(self.buffers[&context].len());
        self.expected.push(match message.bytes.len() - len {
            _ if message.is_broken => (context, Some(LOST), None),
            excess => {
                (context, (excess > 0).then_some(Cause::Truncated), Some((number, len, excess)))
            }
        });
    }

    pub fn arrive(&mut self, peer: usize, tag: Option<u64>, len: usize, early: Option<usize>) {
        if self.lost[peer] {
            return;
        }
        let (number, early) = (self.messages.len(), early.map(|early| early.min(len)));
        let bytes: Vec<u8> = (0..len).map(|at| ((number * 7 + at) % 251) as u8).collect();
        let header = Header { tag, data: Some(number as u64) };
        let (envelope, payload) =
            (Envelope { peer: self.stage.peers[peer], header, len }, bytes.clone());
        let origin = Origin { link: link(peer), handle: number as u64 };
        let arrival = self.stage.as_transport(move |core| {
            if early.is_none() {
                core.receive_eager(envelope.peer, header, &payload);
            }
            early.map(|early| core.receive_rts(envelope, early, origin))
        });
        let coming = arrival.zip(early).map(|(arrival, early)| (arrival.transfer, 0, early));
        let message = Message { peer, tag, bytes, coming, is_broken: false, receive: None };
        let receive =
            self.posted.extract_if(.., |(_, selection)| selection.accepts(&message)).next();
        assert!(arrival.is_none_or(|arrival| arrival.matched == receive.is_some()));
        self.messages.push(message);
        match receive {
            Some((context, _)) => self.pair(number, Some(context), false),
            None => self.waiting.push(number),
        }
    }

    pub fn feed(&mut self, which: Index, len: usize) {
        let coming =
            (0..self.messages.len()).filter(|&number| self.messages[number].coming.is_some());
        let Some(number) = pick(which, &mut coming.collect()) else { return };
        let message = &mut self.messages[number];
        let (transfer, start, allowed) = message.coming.unwrap();
        let end = allowed.min(start + len);
        let (part, is_last) = (message.bytes[start..end].to_vec(), end == message.bytes.len());
        message.coming = (!is_last).then_some((transfer, end, allowed));
        self.stage.as_transport(move |core| {
            core.store(transfer, start, &part);
            if is_last {
                core.finish(transfer, Ok(()));
            }
        });
        self.expect_if_over(number);
    }

    fn oldest_waiting(&self, selection: Selection) -> Option<usize> {
        self.waiting.iter().position(|&number| selection.accepts(&self.messages[number]))
    }

    fn is_in_vain(&self, selection: Selection) -> bool {
        selection.from.is_some_and(|peer| self.lost[peer])
    }

    pub fn post(&mut self, selection: Selection, len: usize) {
        let context = self.context();
        let receive = self.receive(context, len);
        self.stage.endpoint.receive(selection.selector(), receive).unwrap();
        match self.oldest_waiting(selection).map(|position| self.waiting.remove(position)) {
            Some(number) => self.pair(number, Some(context), true),
            None if self.is_in_vain(selection) => self.expected.push((context, Some(LOST), None)),
            None => self.posted.push((context, selection)),
        }
    }

    pub fn probe(&mut self, selection: Selection, probe: Probe) {
        let context = self.context();
        self.stage.endpoint.probe(selection.selector(), probe, context).unwrap();
        let Some(position) = self.oldest_waiting(selection) else {
            let cause = if self.is_in_vain(selection) { LOST } else { Cause::NoMessage };
            return self.expected.push((context, Some(cause), None));
        };
        let number = self.waiting[position];
        self.expected.push((context, None, Some((number, self.messages[number].bytes.len(), 0))));
        match probe {
            Probe::Peek => return,
            Probe::Claim => self.claimed.push((context, number)),
            Probe::Discard => self.pair(number, None, true),
        }
        self.waiting.remove(position);
    }

    pub fn receive_claimed(&mut self, which: Index, len: usize) {
        let Some((context, number)) = pick(which, &mut self.claimed) else { return };
        let receive = self.receive(context, len);
        self.stage.endpoint.receive_claimed(receive).unwrap();
        self.pair(number, Some(context), true);
    }

    /// Any of the last few operations, whatever has become of it.
    pub fn cancel(&mut self, which: Index) {
        let context = self.contexts.saturating_sub(which.index(8));
        let was_posted = self.posted.extract_if(.., |(posted, _)| *posted == context).count() > 0;
        let is_waiting = |send: &mut Send| send.context == context && send.transfer.is_none();
        let was_posted = was_posted || self.sends.extract_if(.., is_waiting).count() > 0;
        assert_eq!(self.stage.endpoint.cancel(context).is_ok(), was_posted);
        self.expected.extend(was_posted.then_some((context, Some(Cause::Canceled), None)));
    }

    pub fn send(&mut self, peer: usize, fence: bool) {
        let context = self.context();
        let (to, header) = (Addr(peer as u64), Header { tag: None, data: Some(context as u64) });
        let flags = if fence { OpFlags::REPORT | OpFlags::FENCE } else { OpFlags::REPORT };
        let buffer = Buffer::default();
        self.stage
            .endpoint
            .send(to, header, CompletionLevel::Inject, buffer, context, flags)
            .unwrap();
        match self.lost[peer] {
            true => self.expected.push((context, Some(LOST), None)),
            false => self.sends.push(Send { context, peer, fence, transfer: None }),
        }
    }

    pub fn acknowledge(&mut self, which: Index) {
        let started = (0..self.sends.len()).filter(|&at| self.sends[at].transfer.is_some());
        let Some(position) = pick(which, &mut started.collect()) else { return };
        let Send { context, transfer, .. } = self.sends.remove(position);
        self.stage.as_transport(move |core| core.finish(transfer.unwrap(), Ok(())));
        self.expected.push((context, None, None));
    }

    pub fn set_busy(&mut self, is_busy: bool) {
        self.stage.mock_state().is_busy = is_busy;
    }

    pub fn lose(&mut self, peer: usize) {
        if std::mem::replace(&mut self.lost[peer], true) {
            return;
        }
        let mut transfers = Vec::new();
        for number in 0..self.messages.len() {
            let message = &mut self.messages[number];
            if let Some((transfer, ..)) = message.coming.take_if(|_| message.peer == peer) {
                message.is_broken = true;
                transfers.push(transfer);
                self.expect_if_over(number);
            }
        }
        self.waiting.retain(|&number| !self.messages[number].is_broken);
        for send in self.sends.extract_if(.., |send| send.peer == peer) {
            transfers.extend(send.transfer);
            self.expected.push((send.context, Some(LOST), None));
        }
        let directed = self.posted.extract_if(.., |(_, selection)| selection.from == Some(peer));
        self.expected.extend(directed.map(|(context, _)| (context, Some(LOST), None)));
        let id = self.stage.peers[peer];
        self.stage.as_transport(move |core| {
            transfers.into_iter().for_each(|transfer| core.finish(transfer, Err(LOST)));
            core.link_closed(id, link(peer), LOST);
        });
    }

    /// Fails unless the endpoint has done just what the model has since the last call.
    pub fn compare(&mut self) {
        let (mut entries, mut expected) =
            (self.stage.entries(), std::mem::take(&mut self.expected));
        entries.sort_by_key(|(completion, ..)| completion.context);
        expected.sort_by_key(|&(context, ..)| context);
        assert_eq!(entries.len(), expected.len(), "{entries:?} against {expected:?}");
        for ((done, cause, excess), (context, expected_cause, message)) in
            entries.into_iter().zip(expected)
        {
            assert_eq!((done.context, cause), (context, expected_cause));
            let memory = self.buffers.remove(&context);
            let Some((number, len, expected_excess)) = message else { continue };
            let Message { peer, tag, bytes, .. } = &self.messages[number];
            assert_eq!((done.data, done.len, excess), (number as u64, len, expected_excess));
            assert_eq!((done.source, done.tag), (Addr(*peer as u64), tag.unwrap_or(0)));
            if let Some(memory) = memory {
                assert!(
                    memory[..len] == bytes[..len] && memory[len..].iter().all(|&b| b == UNTOUCHED)
                );
                self.bytes_checked += len;
            }
        }
        let resumed = std::mem::take(&mut self.stage.mock_state().resumed);
        assert_eq!(resumed, std::mem::take(&mut self.expected_resumes));
        self.compare_sends();
        let is_empty = self.stage.as_transport(|core| core.unexpected_usage().0 == 0);
        assert_eq!(is_empty, self.waiting.is_empty() && self.claimed.is_empty());
    }

    /// Sends start in order, as soon as there is room and no fence has an earlier send before it.
    fn compare_sends(&mut self) {
        let mut mock_state = self.stage.mock_state();
        for peer in 0..PEERS {
            let sends = self.sends.iter_mut().filter(|send| send.peer == peer).enumerate();
            let free = sends.take_while(|(position, send)| *position == 0 || !send.fence);
            let mut last = 0;
            for (_, send) in free.filter(|(_, send)| send.transfer.is_none()) {
                let found =
                    mock_state.started.iter().position(|&(data, _)| data == send.context as u64);
                assert_eq!(found.is_none(), mock_state.is_busy);
                let Some(position) = found else { break };
                assert!(std::mem::replace(&mut last, position) <= position, "sends were reordered");
                send.transfer = Some(mock_state.started.remove(position).1);
            }
        }
        assert!(mock_state.started.is_empty(), "a send passed a fence");
    }
}

fn pick<T>(which: Index, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(which.index(items.len())))
}
