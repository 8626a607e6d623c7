//! Loops that tell a failure which iteration it happened in.

use std::cell::RefCell;
use std::fmt::Debug;

thread_local! {
    /// The current item of each enclosing [`each`], outermost first.
    static STEPS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Iterates over `items`. A failure inside the loop says which item it had reached.
pub fn each<T: Debug>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let (depth, mut items) = (STEPS.with_borrow(Vec::len), items.into_iter());
    std::iter::from_fn(move || {
        let item = items.next();
        STEPS.with_borrow_mut(|steps| {
            steps.truncate(depth);
            steps.extend(item.as_ref().map(|item| format!("{item:?}")));
        });
        item
    })
}

/// The current items of this thread's loops, as text to follow a file and line.
pub(super) fn current() -> String {
    STEPS.with_borrow(|steps| steps.iter().map(|step| format!(", with {step}")).collect())
}
