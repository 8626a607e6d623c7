//! Calls whose arguments make no sense are refused, and change nothing.

use super::prelude::*;

pub const CASES: &[Case] = &[case!(beyond_the_limits).weft_only(), case!(claims).weft_only()];

fn beyond_the_limits(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA | FI_ATOMIC);
    let target = node.expose(node.buffer(8 * KIB));
    let (bytes, window) = (|len| node.filled(len, 1), |len| target.remote.slice(0, len));
    let (iovecs, windows) = (node.info.tx().iov_limit + 1, node.info.tx().rma_iov_limit + 1);
    let many_windows =
        (1..windows).fold(write(&bytes(8 * windows), window(8)), |write, _| write.and(window(8)));
    let sum = |len, window| atomic(FI_SUM, FI_UINT64, &bytes(len), window);
    for (what, transfer, expected) in [
        ("an iovec too many", send(&node.scattered(20 * iovecs, iovecs)), FI_EINVAL),
        ("a window too many", many_windows, FI_EINVAL),
        ("a window that is too short", write(&bytes(16), window(8)).form(Form::Msg), FI_EINVAL),
        ("an atomic on fewer elements", sum(16, window(8)).form(Form::Msg), FI_EINVAL),
        ("an atomic that is too long", sum(4 * KIB + 8, window(4 * KIB + 8)), FI_EMSGSIZE),
        (
            "an inject that is too long",
            write(&bytes(4 * KIB + 1), window(4 * KIB + 1)).form(Form::Inject),
            FI_EMSGSIZE,
        ),
    ] {
        assert_eq!(code(node.try_post(transfer)), expected, "{what}");
    }
    flush(&node);
    target.buffer.check_untouched();
}

fn claims(rank: Rank) {
    let node = rank.join(FI_TAGGED);
    let sends = [1, 2].map(|tag| node.give(8, tag));
    flush(&node);
    let (claimed, buffer) = (node.post(peek(1).flags(FI_CLAIM)), node.buffer(8));
    node.wait(&claimed);
    let second = claim(&claimed, &Buffer::default()).tag(2).flags(FI_PEEK);
    assert_eq!(code(node.try_post(second)), FI_EINVAL, "a context that holds a message");
    assert_eq!(
        code(node.try_post(claim(&Op::default(), &buffer))),
        FI_EINVAL,
        "one that holds none"
    );
    node.arrives(&(node.post(claim(&claimed, &buffer)), buffer), 1);
    node.take(8, 2);
    node.wait_all(&sends);
}
