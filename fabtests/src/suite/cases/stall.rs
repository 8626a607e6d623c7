//! A thread that is held up inside a call does not hold up another endpoint of its domain.

use std::thread;

use super::prelude::*;
use crate::os::PageTrap;

pub const CASES: &[Case] =
    &[case!(under_thread_completion).ranks(1), case!(under_thread_safe).ranks(1).weft_only()];

fn under_thread_completion(rank: Rank) {
    hold_up_calls(rank, FI_THREAD_COMPLETION);
}

fn under_thread_safe(rank: Rank) {
    hold_up_calls(rank, FI_THREAD_SAFE);
}

/// Each of the two endpoints has its own queue, and sends to itself.
fn hold_up_calls(rank: Rank, threading: fi_threading) {
    let held = rank.open(Setup::new(FI_TAGGED).threading(threading));
    let other = held.sibling_with_own_queue(FI_WAIT_NONE);
    for node in [&held, &other] {
        node.exchange_addresses();
        node.trade(8, 0);
    }
    let page = PageTrap::page_in(&held.buffer(2 * rustix::param::page_size()));
    let message = page.slice(0, 32);

    // An inject must copy its buffer before it returns.
    message.fill(1);
    hold_up(&page, &other, || _ = held.post(send(&message).tag(1).form(Form::Inject)));
    held.take(message.len(), 1);

    // A message that has already arrived is copied by its receive, or by the poll after that.
    held.wait(&held.give(message.len(), 2));
    flush(&held);
    hold_up(&page, &other, || _ = held.run(recv(&message).tag(2)));
    message.check(2);
}

/// Holds up `call` when it touches `page`, until `other` has traded messages of every size.
#[track_caller]
fn hold_up(page: &Buffer, other: &Node, call: impl FnOnce() + Send) {
    let trap = PageTrap::set(page);
    thread::scope(|scope| {
        scope.spawn(call);
        other.rank.until("the call to touch its buffer", || trap.has_caught().then_some(()));
        let trader = scope.spawn(|| trade_few_sizes(other));
        other.rank.until("the other thread to go on", || trader.is_finished().then_some(()));
        drop(trap);
    });
}
