//! Describing an operation, as in `send(&buffer).tag(7).data(1)`.

use libfabric_sys::*;

use super::{Buffer, Counter, Op, Window};

/// Which of an operation's calls carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Such as `fi_send` or `fi_senddata`.
    Plain,
    /// Such as `fi_sendv`.
    Vector,
    /// Such as `fi_sendmsg`.
    Msg,
    /// Such as `fi_inject` or `fi_injectdata`.
    Inject,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Send,
    Recv,
    Write,
    Read,
    Atomic { op: fi_op, datatype: fi_datatype, size: usize },
}

/// An operation that is ready to post.
#[derive(Clone)]
#[must_use]
pub struct Transfer {
    pub(super) verb: Verb,
    pub(super) buffer: Buffer,
    pub(super) peer: Option<fi_addr_t>,
    pub(super) tag: Option<u64>,
    pub(super) ignore: u64,
    pub(super) data: Option<u64>,
    pub(super) flags: u64,
    pub(super) windows: Vec<Window>,
    pub(super) result: Option<Buffer>,
    pub(super) compare: Option<Buffer>,
    pub(super) context: Option<Op>,
    form: Option<Form>,
}

/// Sends `buffer`.
pub fn send(buffer: &Buffer) -> Transfer {
    Transfer::new(Verb::Send, buffer)
}

/// Receives into `buffer`.
pub fn recv(buffer: &Buffer) -> Transfer {
    Transfer::new(Verb::Recv, buffer)
}

/// Looks for a message without taking it.
pub fn peek(tag: u64) -> Transfer {
    recv(&Buffer::default()).tag(tag).flags(FI_PEEK)
}

/// Receives the message that `peek` claimed.
pub fn claim(peek: &Op, buffer: &Buffer) -> Transfer {
    Transfer { context: Some(peek.clone()), ..recv(buffer).tag(0).flags(FI_CLAIM) }
}

/// Drops the message that `peek` claimed.
pub fn discard(peek: &Op) -> Transfer {
    claim(peek, &Buffer::default()).flags(FI_DISCARD)
}

/// Writes `buffer` into `window`.
pub fn write(buffer: &Buffer, window: Window) -> Transfer {
    Transfer::new(Verb::Write, buffer).and(window)
}

/// Reads `window` into `buffer`.
pub fn read(buffer: &Buffer, window: Window) -> Transfer {
    Transfer::new(Verb::Read, buffer).and(window)
}

/// Applies `op` to `window`, with the elements of `operands`.
pub fn atomic(op: fi_op, datatype: fi_datatype, operands: &Buffer, window: Window) -> Transfer {
    let size = match datatype {
        FI_INT8 | FI_UINT8 | FI_FLOAT8_E4M3 | FI_FLOAT8_E5M2 => 1,
        FI_INT16 | FI_UINT16 | FI_FLOAT16 | FI_BFLOAT16 => 2,
        FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
        FI_INT64 | FI_UINT64 | FI_DOUBLE | FI_FLOAT_COMPLEX => 8,
        FI_INT128 | FI_UINT128 | FI_LONG_DOUBLE | FI_DOUBLE_COMPLEX => 16,
        _ => 32,
    };
    Transfer::new(Verb::Atomic { op, datatype, size }, operands).and(window)
}

impl Transfer {
    fn new(verb: Verb, buffer: &Buffer) -> Transfer {
        Transfer {
            verb,
            buffer: buffer.clone(),
            peer: None,
            tag: None,
            ignore: 0,
            data: None,
            flags: 0,
            windows: Vec::new(),
            result: None,
            compare: None,
            context: None,
            form: None,
        }
    }

    /// Aims it at `peer`, or receives only from `peer`.
    pub fn peer(self, peer: fi_addr_t) -> Transfer {
        Transfer { peer: Some(peer), ..self }
    }

    /// Aims it at `peer`, unless it has one or is a receive.
    pub fn or_to(self, peer: impl FnOnce() -> fi_addr_t) -> Transfer {
        if self.peer.is_some() || self.verb == Verb::Recv { self } else { self.peer(peer()) }
    }

    /// Makes it tagged.
    pub fn tag(self, tag: impl Into<Option<u64>>) -> Transfer {
        Transfer { tag: tag.into(), ..self }
    }

    /// Leaves these bits of the tag out of matching.
    pub fn ignore(self, ignore: u64) -> Transfer {
        Transfer { ignore, ..self }
    }

    /// Adds data for the peer's completion.
    pub fn data(self, data: impl Into<Option<u64>>) -> Transfer {
        Transfer { data: data.into(), ..self }
    }

    /// Adds flags, which only [`Form::Msg`] takes.
    pub fn flags(self, flags: u64) -> Transfer {
        Transfer { flags: self.flags | flags, ..self.form(Form::Msg) }
    }

    /// Gives it the context with which `FI_TRIGGER` has it wait for `counter` to reach `threshold`.
    pub fn when(self, counter: &Counter, threshold: usize) -> Transfer {
        Transfer { context: Some(Op::triggered(counter.0.raw(), threshold)), ..self }
    }

    /// Chooses the call. Otherwise it is the simplest that can carry the operation.
    pub fn form(self, form: Form) -> Transfer {
        Transfer { form: Some(form), ..self }
    }

    /// Continues in another window.
    pub fn and(mut self, window: Window) -> Transfer {
        self.windows.push(window);
        self
    }

    /// Has an atomic return the old elements.
    pub fn fetch(self, result: &Buffer) -> Transfer {
        Transfer { result: Some(result.clone()), ..self }
    }

    /// Gives a fetching atomic its elements to compare with.
    pub fn compare(self, compare: &Buffer) -> Transfer {
        Transfer { compare: Some(compare.clone()), ..self }
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        [&self.buffer].into_iter().chain(&self.result).chain(&self.compare)
    }

    pub(super) fn chosen_form(&self) -> Form {
        let scattered = self.buffers().any(|buffer| buffer.pieces() > 1);
        let simplest = match scattered {
            _ if self.windows.len() > 1 => Form::Msg,
            true if self.data.is_some() => Form::Msg,
            true => Form::Vector,
            false => Form::Plain,
        };
        let form = self.form.unwrap_or(simplest);
        let fits = match form {
            Form::Plain | Form::Inject => simplest == Form::Plain,
            Form::Vector => simplest != Form::Msg && self.data.is_none(),
            Form::Msg => true,
        };
        assert!(fits, "{form:?} cannot carry this operation");
        form
    }
}
