//! Choosing what kind of endpoint to open.

use libfabric_sys::*;

use crate::api::{Hints, Info, Result, socket_address};
use crate::job::Rank;

/// What stands for a node's endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shape {
    /// An endpoint of the type in the hints.
    #[default]
    Plain,
    /// One end of a connection between two ranks.
    Connected,
    /// The last pair of contexts of a scalable endpoint.
    Contexts,
    /// An endpoint with shared contexts.
    Shared,
}

impl Shape {
    /// The index of the contexts that are used, and the bits that name it.
    pub const CONTEXT: (usize, i32) = (2, 3);
}

/// How to open a [`Node`](super::Node). A set of capabilities converts into one.
#[derive(Clone)]
pub struct Setup {
    /// For `fi_getinfo`.
    pub hints: Hints,
    /// The registration modes to offer. Unless set, others are offered the usual ones, and Weft only
    /// `FI_MR_ALLOCATED`, which it takes on an EFA card.
    pub mr_mode: Option<i32>,
    /// Whether it asks for `FI_HMEM` if the job has device buffers.
    pub asks_for_hmem: bool,
    /// Of the completion queue.
    pub format: fi_cq_format,
    /// Of the completion queue.
    pub wait_obj: fi_wait_obj,
    /// Of the completion queue.
    pub cq_size: usize,
    /// Whether receives get a completion queue of their own.
    pub separate_cqs: bool,
    /// Whether only operations with `FI_COMPLETION` report success.
    pub selective: bool,
    /// The flags to bind each counter with.
    pub counters: Vec<u64>,
    /// What stands for the endpoint.
    pub shape: Shape,
}

impl Setup {
    /// One thread, manual progress, ordered sends, and one tagged queue that cannot be slept on.
    pub fn new(caps: u64) -> Setup {
        let mut hints = Hints::new(caps);
        hints.domain.threading = FI_THREAD_DOMAIN;
        hints.domain.data_progress = FI_PROGRESS_MANUAL;
        (hints.tx.msg_order, hints.rx.msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
        Setup {
            hints,
            mr_mode: None,
            asks_for_hmem: true,
            format: FI_CQ_FORMAT_TAGGED,
            wait_obj: FI_WAIT_NONE,
            cq_size: 0,
            separate_cqs: false,
            selective: false,
            counters: Vec::new(),
            shape: Shape::Plain,
        }
    }

    /// Asks for what `shape` needs.
    pub fn shaped(self, shape: Shape) -> Setup {
        Setup { shape, ..self }.hint(|Hints { ep, caps, .. }| match shape {
            Shape::Plain => {}
            Shape::Connected => ep.type_ = FI_EP_MSG,
            Shape::Contexts => {
                (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (Shape::CONTEXT.0 + 1, Shape::CONTEXT.0 + 1);
                *caps |= FI_NAMED_RX_CTX;
            }
            Shape::Shared => {
                (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (FI_SHARED_CONTEXT, FI_SHARED_CONTEXT)
            }
        })
    }

    /// Changes the hints.
    pub fn hint(mut self, change: impl FnOnce(&mut Hints)) -> Setup {
        change(&mut self.hints);
        self
    }

    /// Asks for these orderings too.
    pub fn ordered(mut self, order: u64) -> Setup {
        self.hints.tx.msg_order |= order;
        self.hints.rx.msg_order |= order;
        self
    }

    /// Has every operation complete only once its target holds the bytes.
    pub fn delivered(self) -> Setup {
        self.hint(|hints| hints.tx.op_flags |= FI_DELIVERY_COMPLETE)
    }

    /// Gives the completion queue this wait object.
    pub fn waiting(self, wait_obj: fi_wait_obj) -> Setup {
        Setup { wait_obj, ..self }
    }

    /// Asks for this threading model.
    pub fn threading(self, threading: fi_threading) -> Setup {
        self.hint(|hints| hints.domain.threading = threading)
    }

    /// Lets threads share the endpoint.
    pub fn thread_safe(self) -> Setup {
        self.threading(FI_THREAD_SAFE)
    }

    /// The provider's first answer that suits the job: on one host, one that stays on loopback.
    pub fn info(&self, rank: Rank) -> Result<Info> {
        let (mut hints, placement) = (self.hints.clone(), rank.job().placement);
        let modes = if rank.on_weft() { Hints::new(0) } else { Hints::undemanding(0) };
        hints.mode |= modes.mode;
        hints.domain.mr_mode = self.mr_mode.unwrap_or(modes.domain.mr_mode | FI_MR_ALLOCATED);
        if placement.uses_devices() && self.asks_for_hmem {
            hints.caps |= FI_HMEM;
            hints.domain.mr_mode |= if placement.descriptors { FI_MR_HMEM } else { 0 };
        }
        let stays_here = |info: &Info| {
            let is_ip = matches!(info.addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
            !is_ip
                || socket_address(&info.source()).is_none_or(|address| address.ip().is_loopback())
        };
        let answers = rank.provider().getinfo(&hints)?;
        let suitable = answers.into_iter().find(|info| rank.job().two_hosts || stays_here(info));
        Ok(suitable.unwrap_or_else(|| rank.lacks("a loopback address; use two hosts")))
    }
}

impl From<u64> for Setup {
    fn from(caps: u64) -> Setup {
        Setup::new(caps)
    }
}
