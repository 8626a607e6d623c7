//! Weft in the place of one of libfabric's providers: `weft run --as NAME weft test -p NAME alias/`.

use weft_fabric::settings::Alias;

use super::fault::*;

pub const CASES: &[Case] =
    &[case!(its_hints_are_accepted).one_host(), case!(only_the_best_interface_is_shown).ranks(1)];

fn alias(rank: Rank) -> Alias {
    let alias = Alias::from_env().filter(|alias| alias.name() == rank.job().provider);
    alias.unwrap_or_else(|| rank.skip("it is about `weft run --as`"))
}

fn its_hints_are_accepted(rank: Rank) {
    let (protocol, format, is_name): (_, _, fn(&[u8]) -> bool) = match alias(rank) {
        Alias::Tcp => (FI_PROTO_XNET, FI_SOCKADDR_IN, |name| socket_address(name).is_some()),
        Alias::Shm => (FI_PROTO_SHM, FI_ADDR_STR, |name| name.starts_with(b"fi_shm://")),
        Alias::Efa => (FI_PROTO_EFA, FI_ADDR_EFA, |name| name.len() == 32),
    };
    let setup = Setup::new(FI_TAGGED);
    let own =
        setup.clone().hint(|hints| (hints.ep.protocol, hints.addr_format) = (protocol, format));
    // Joining would only skip the case.
    assert_eq!(code(own.info(rank)), FI_SUCCESS);
    let node = rank.join(own);
    assert_eq!((node.info.ep().protocol, node.info.addr_format), (protocol, format));
    assert!(is_name(&node.ep.name()), "{:?}", node.ep.name());
    trade_few_sizes(&node);
    let carried = statistic(&node, "shm_operations") + statistic(&node, "efa_operations");
    assert!(carried > 0, "Weft did not carry it");

    let other = setup.hint(|hints| hints.ep.protocol = FI_PROTO_RXM);
    assert_eq!(code(other.info(rank)), FI_ENODATA);
}

/// NIXL sends through every domain that it is shown, and Mercury picks one by its core.
fn only_the_best_interface_is_shown(rank: Rank) {
    if alias(rank) == Alias::Shm {
        rank.skip("shared memory has no interface");
    }
    permitted(rank, os::enter_empty_network());
    let commands = [
        "link set lo up",
        "link add main up type veth peer name spare",
        "link set spare up",
        "address add 192.0.2.1/24 dev main",
    ];
    permitted(rank, os::ip(&commands));
    let listed = |hints: Hints| -> Vec<_> {
        let answers = rank.provider().getinfo(&hints).unwrap();
        answers.iter().map(|info| info.names()[1].clone().unwrap()).collect()
    };
    rank.until("the link to come up", || {
        (listed(Hints::new(FI_MSG)) == [c"main".to_owned()]).then_some(())
    });
    for name in [c"lo", c"weft"] {
        let hints = Hints { domain_name: Some(name.into()), ..Hints::new(FI_MSG) };
        assert_eq!(listed(hints), [name.to_owned()]);
    }
}
