//! Operations with `FI_TRIGGER`, whose context says when they are to start.

use std::ffi::c_void;

use libfabric_sys::*;
use weft::Router;
use weft_fabric::handle::{CounterHandle, Trigger};
use weft_fabric::{OpFlags, Task};

use super::flags::UNREPORTED;
use super::state::{Endpoint, Role, op_flags};
use crate::boundary::{Result, given, refuse, require};
use crate::cntr::Cntr;
use crate::domain::Parent;
use crate::object::expect;

/// The context under which deferred work passes through the endpoint's own calls.
#[repr(C)]
pub struct QueuedWork {
    /// Always [`Self::EVENT`].
    pub event_type: fi_trigger_event,
    pub trigger: Option<Trigger<Router>>,
    /// What the work has as its context and its flags.
    pub context: *mut c_void,
    pub flags: u64,
}

impl QueuedWork {
    pub const EVENT: fi_trigger_event = u32::from_be_bytes(*b"WEFT");
}

/// # Safety
///
/// `handle` must be null or an open object.
pub unsafe fn counter_in(parent: &Parent, handle: *mut fid_cntr) -> Result<CounterHandle<Router>> {
    // SAFETY: the caller vouches for it.
    let (cntr, _) = unsafe { expect::<Cntr, _>(handle) }?;
    parent.require_same(&cntr.parent)?;
    Ok(cntr.counter.clone())
}

impl Endpoint {
    /// Has an operation with these `flags`, which takes those in `taken`, wait for its trigger. It
    /// is made by `task`, from its context and its flags.
    ///
    /// # Safety
    ///
    /// On an endpoint with `FI_TRIGGER`, `context` must be null or a `fi_triggered_context`.
    #[cold]
    pub(super) unsafe fn defer(
        &self,
        (flags, taken): (u64, u64),
        context: *mut c_void,
        task: impl FnOnce(usize, OpFlags) -> Task,
    ) -> Result {
        require(
            self.caps & FI_TRIGGER != 0,
            FI_ENOSYS,
            "the FI_TRIGGER flag needs the FI_TRIGGER capability",
        )?;
        let is_shared = matches!(self.role, Role::SharedReceive(_));
        require(!is_shared, FI_ENOSYS, "a shared receive context takes no triggered receives")?;
        // SAFETY: the caller vouches for it, and only `FI_QUEUE_WORK` knows the second kind.
        let (trigger, context, flags) = unsafe {
            match *given(context.cast::<fi_trigger_event>())? {
                FI_TRIGGER_THRESHOLD => {
                    let trigger = &raw const (*context.cast::<fi_triggered_context>()).trigger;
                    let fi_trigger_threshold { cntr, threshold } = *trigger.cast();
                    let counter = counter_in(&self.parent, cntr)?;
                    (
                        Some(Trigger { counter, threshold: threshold as u64, work: None }),
                        context,
                        flags,
                    )
                }
                QueuedWork::EVENT => {
                    // It reports only on request, and so needs no queue.
                    let work = &mut *context.cast::<QueuedWork>();
                    let implied = (FI_COMPLETION & !work.flags) | UNREPORTED;
                    (work.trigger.take(), work.context, flags & !implied)
                }
                _ => (None, context, flags),
            }
        };
        let trigger =
            trigger.ok_or_else(|| refuse(FI_ENOSYS, "only FI_TRIGGER_THRESHOLD is supported"))?;
        let core = self.core_for(flags, taken | FI_TRIGGER)?;
        Ok(trigger.start(core, task(context.expose_provenance(), op_flags(flags)))?)
    }
}
