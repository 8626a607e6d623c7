//! The attributes and flags of a registration, and who may reach the region (`fi_mr(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(auth_key_of_a_region).weft_only(),
    case!(auth_key_of_its_domain).weft_only(),
    case!(single_use).weft_only().any_memory(),
    case!(sub_region).weft_only().any_memory(),
    case!(endpoint_is_no_target).weft_only(),
    case!(counting_changes_no_mode).weft_only(),
    case!(iface_is_ignored_without_hmem).weft_only().ranks(1),
    case!(reserved_values_are_refused).weft_only().ranks(1),
];

const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

/// The next rank's counterpart of `region`.
fn remote(rank: Rank, region: &Region) -> Window {
    rank.exchange(region.window)[rank.next()]
}

/// The errors with which a write, a read and an atomic end.
#[track_caller]
fn outcomes(node: &Node, window: Window) -> [i32; 3] {
    let (word, window) = (node.filled(8, 1), window.slice(0, 8));
    [
        write(&word, window),
        read(&node.buffer(8), window),
        atomic(FI_ATOMIC_WRITE, FI_UINT64, &word, window),
    ]
    .map(|transfer| node.outcome(&node.post(transfer)).err)
}

fn with_key(key: &[u8]) -> Setup {
    Setup::new(FI_RMA | FI_ATOMIC).hint(|hints| hints.auth_key = Some(key.into()))
}

fn auth_key_of_a_region(rank: Rank) {
    let node = rank.join(with_key(b"ours"));
    for (key, error) in
        each([(&b"ours"[..], FI_SUCCESS), (b"theirs", FI_EACCES), (b"", FI_SUCCESS)])
    {
        let buffer = node.buffer(8);
        let keyed = |attr: &mut fi_mr_attr| {
            (attr.auth_key, attr.auth_key_size) = (key.as_ptr().cast_mut(), key.len())
        };
        let region = node.domain.register_changed(&buffer, (REMOTE, 1, 0), keyed).unwrap();
        assert_eq!(outcomes(&node, remote(rank, &region)), [error; 3]);
        rank.barrier();
        if error == FI_SUCCESS { buffer.check(1) } else { buffer.check_untouched() }
    }
}

fn auth_key_of_its_domain(rank: Rank) {
    for (endpoint_key, error) in each([(&b""[..], FI_SUCCESS), (b"other", FI_EACCES)]) {
        let node = rank.join(
            with_key(endpoint_key).hint(|hints| hints.domain_auth_key = Some(b"domain".into())),
        );
        let target = node.expose(node.buffer(8));
        assert_eq!(outcomes(&node, target.remote), [error; 3]);
        rank.barrier();
    }
}

/// An access that is refused does not use the region up.
fn single_use(rank: Rank) {
    let node = rank.join(FI_RMA | FI_ATOMIC);
    for size in each([8, 12_001, MIB + 5]) {
        for is_read in each([false, true]) {
            let (buffer, local) = (node.filled(size, 2), node.filled(size, 3));
            let region = node
                .domain
                .register_changed(&buffer, (REMOTE, 1, FI_MR_SINGLE_USE), |_| {})
                .unwrap();
            let window = remote(rank, &region);
            node.wait_error(&node.post(write(&local, window.slice(1, size))), FI_EACCES);
            node.run(if is_read { read(&local, window) } else { write(&local, window) });
            assert_eq!(outcomes(&node, window), [FI_EACCES; 3]);
            rank.barrier();
            [buffer, local].iter().for_each(|both| both.check(if is_read { 2 } else { 3 }));
        }
    }
}

fn sub_region(rank: Rank) {
    let node = rank.join(FI_RMA);
    if rank.provider().api_version() < FI_VERSION(2, 0) {
        rank.skip("sub-regions came with libfabric 2.0");
    }
    let whole = node.buffer(300);
    let base = node.domain.register(&whole.slice(0, 200), FI_SEND).unwrap();
    let part_of = |buffer: &Buffer| {
        node.domain.register_changed(buffer, (FI_REMOTE_WRITE, 1, 0), |attr| {
            (attr.base_mr, attr.iface) = (base.as_ptr(), FI_HMEM_ZE)
        })
    };
    assert_eq!(code(part_of(&whole.slice(100, 101))), FI_EINVAL);
    let part = part_of(&whole.slice(100, 100)).unwrap();
    base.assert_busy();
    node.run(write(&node.filled(100, 1), remote(rank, &part)));
    rank.barrier();
    whole.check_bytes(&[vec![POISON; 100], pattern(1, 100)].concat());
}

/// NCCL's plugin reads its own memory through an endpoint that has `FI_READ` alone.
fn endpoint_is_no_target(rank: Rank) {
    let (ok, denied) = (FI_SUCCESS, FI_EACCES);
    for (sides, receive_sides, expected) in each([
        (FI_READ, 0, [denied, ok, denied]),
        (FI_REMOTE_WRITE, 0, [ok, denied, ok]),
        (FI_READ | FI_REMOTE_WRITE, 0, [ok, denied, ok]),
        (0, FI_REMOTE_READ, [denied, ok, denied]),
    ]) {
        let (sides, receive_sides) = if rank.is(0) { (0, 0) } else { (sides, receive_sides) };
        let setup = Setup::new(FI_RMA | FI_ATOMIC | sides);
        let node = rank.join(setup.hint(|hints| hints.rx.caps = receive_sides));
        let target = node.expose(node.buffer(8));
        if rank.is(0) {
            assert_eq!(outcomes(&node, target.remote), expected);
        }
        rank.barrier();
    }
}

/// Only the target asks for `FI_RMA_EVENT`. libfabric's own tests also go on to ignore the modes.
fn counting_changes_no_mode(rank: Rank) {
    let modes = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
    let caps = FI_RMA | if rank.is(0) { 0 } else { FI_RMA_EVENT };
    let node = rank.join(Setup { mr_mode: Some(modes), ..Setup::new(caps) });
    assert_eq!(node.info.domain().mr_mode, modes);
    let buffer = node.buffer(16);
    let regions = [(); 2].map(|()| node.domain.register_as(&buffer, REMOTE, 7).unwrap());
    let (exchanged, assumed) = (remote(rank, &regions[1]), Window { addr: 8, len: 8, key: 7 });
    let word = node.filled(8, 1);
    if rank.is(0) {
        node.run(write(&word, exchanged.slice(0, 8)));
        node.run(write(&word, assumed));
    } else {
        node.wait_error(
            &node.post(write(&word, Window { key: exchanged.key, ..assumed })),
            FI_EACCES,
        );
    }
    rank.barrier();
    buffer.check_bytes(&pattern(1, 8).repeat(2 * rank.index()));
}

fn iface_is_ignored_without_hmem(rank: Rank) {
    let node = rank.open(FI_RMA);
    for iface in each([FI_HMEM_CUDA, FI_HMEM_ZE]) {
        node.domain
            .register_changed(&node.buffer(8), (REMOTE, 1, 0), |attr| attr.iface = iface)
            .unwrap();
    }
}

fn reserved_values_are_refused(rank: Rank) {
    let node = rank.open(FI_RMA);
    let refusal = |arguments, offset| {
        code(node.domain.register_changed(&node.buffer(8), arguments, |attr| attr.offset = offset))
    };
    assert_eq!(refusal((REMOTE, 1, 0), 8), FI_EINVAL);
    assert_eq!(refusal((REMOTE | FI_TRIGGER, 1, 0), 0), FI_EINVAL);
    assert_eq!(refusal((REMOTE, FI_KEY_NOTAVAIL, 0), 0), FI_EKEYREJECTED);
    assert_eq!(refusal((REMOTE, 1, FI_RMA_PMEM), 0), FI_EBADFLAGS);
}
