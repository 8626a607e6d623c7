//! A domain for each interface, and the hardware behind it (`fi_nic(3)`).

use std::ffi::CString;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(one_for_each_interface).weft_only().network().ranks(1),
    case!(the_nic_is_true).weft_only().network().ranks(1),
    case!(a_name_picks_the_interface).weft_only().network().ranks(1),
    case!(addresses_and_settings_narrow_the_list).weft_only().network().ranks(1),
    case!(a_rank_is_shown_only_the_first).weft_only().network().ranks(1),
    case!(each_is_referred_to_by_itself).weft_only().network().ranks(1),
];

/// Moves the rank to a host with three interfaces. `main` has the default route, and `dark` no link.
fn enter_host(rank: Rank) {
    permitted(rank, os::enter_empty_network());
    os::set_variable("FI_WEFT_EFA_DEVICE", "udp");
    let commands = [
        "link set lo up",
        "link add extra address 02:00:00:00:00:0a mtu 9000 up type veth peer name main",
        "link add dark up type veth peer name unplugged",
        "link set main up",
        "address add 192.0.2.1/24 dev main",
        "address add 198.51.100.1/24 dev extra",
        "address add 203.0.113.1/24 dev dark",
        "route add default via 192.0.2.2",
    ];
    permitted(rank, os::ip(&commands));
    let has_links = || listed(rank, |_| {}) == [&rank.job().provider, "main", "extra", "lo"];
    rank.until("the links to come up", || has_links().then_some(()));
}

fn ask(rank: Rank, change: impl FnOnce(&mut Hints)) -> Result<Vec<Info>> {
    let mut hints = Hints::new(FI_TAGGED);
    change(&mut hints);
    rank.provider().getinfo(&hints)
}

fn domain_of(info: &Info) -> String {
    info.names()[1].clone().unwrap().into_string().unwrap()
}

fn listed(rank: Rank, change: impl FnOnce(&mut Hints)) -> Vec<String> {
    ask(rank, change).iter().flatten().map(domain_of).collect()
}

fn named(name: &str) -> impl FnOnce(&mut Hints) {
    let name = CString::new(name).ok();
    |hints| hints.domain_name = name
}

fn host_of(name: &[u8]) -> String {
    Address::from_bytes(name).unwrap().socket_addr().ip().to_string()
}

fn one_for_each_interface(rank: Rank) {
    enter_host(rank);
    let answers = ask(rank, |_| {}).unwrap();
    let hosts: Vec<_> = answers.iter().map(|info| host_of(&info.source())).collect();
    assert_eq!(hosts, ["192.0.2.1", "192.0.2.1", "198.51.100.1", "127.0.0.1"]);

    let own = CString::new(rank.job().provider.as_str()).ok();
    assert_eq!(answers[0].names(), [own.clone(), own.clone()]);
    for info in &answers[1..] {
        assert_ne!(info.names()[0], own, "NCCL's plugin would send through this interface");
    }
    for info in &answers {
        let [fabric, domain] = info.names();
        let only = [domain_of(info)];
        assert_eq!(listed(rank, |hints| hints.domain_name = domain.clone()), only);
        for fabric in [&fabric, &own] {
            let both = |hints: &mut Hints| {
                (hints.fabric_name, hints.domain_name) = (fabric.clone(), domain.clone())
            };
            assert_eq!(ask(rank, both).unwrap()[0].names(), [fabric.clone(), domain.clone()]);
        }
    }
    let fabric = answers[2].names()[0].clone();
    assert_eq!(listed(rank, |hints| hints.fabric_name = fabric.clone()), ["extra"]);
    let crossed =
        |hints: &mut Hints| (hints.fabric_name, hints.domain_name) = (fabric, Some(c"main".into()));
    assert_eq!(code(ask(rank, crossed)), FI_ENODATA);
}

fn the_nic_is_true(rank: Rank) {
    enter_host(rank);
    let nic_of = |name: &str| ask(rank, named(name)).unwrap()[0].nic();
    let Nic { name, driver, address, bus, link } = nic_of("extra").unwrap();
    assert_eq!([name, driver, address].map(Option::unwrap), ["extra", "veth", "02:00:00:00:00:0a"]);
    assert_eq!((link.mtu, link.speed, link.state), (9000, 10_000_000_000, FI_LINK_UP));
    assert_eq!(bus.bus_type, FI_BUS_UNKNOWN);
    assert_eq!(nic_of("dark").unwrap().link.state, FI_LINK_DOWN);
    assert_eq!(nic_of("lo").unwrap().link.state, FI_LINK_UP);

    assert_eq!(nic_of(&rank.job().provider).unwrap().name.unwrap(), "main");
    os::set_variable("FI_WEFT_IFACE", "dark");
    assert!(nic_of(&rank.job().provider).is_none(), "MPICH would refuse to run on one host");
}

fn a_name_picks_the_interface(rank: Rank) {
    enter_host(rank);
    let node = rank.open(Setup::new(FI_TAGGED).hint(named("extra")));
    assert_eq!(host_of(&node.ep.name()), "198.51.100.1");
    let other = rank
        .open(Setup::new(FI_TAGGED).hint(|hints| hints.domain.data_progress = FI_PROGRESS_AUTO));
    assert_eq!(send_delivered(&node, insert(&node, address_of(&other)), 1).err, FI_SUCCESS);
    other.take(8, 1);

    // The domain decides, even if the endpoint's attributes have no address.
    let open = |change: &dyn Fn(&mut fi_info)| {
        node.domain.queueless_endpoint(&node.av, &node.cq, &node.cq, |info, _| change(info))
    };
    let unplaced = open(&|info| (info.src_addr, info.src_addrlen) = (std::ptr::null_mut(), 0));
    assert_eq!(host_of(&unplaced.unwrap().name()), "198.51.100.1");
    assert_eq!(code(open(&|info| info.domain_attr = other.info.domain_attr)), FI_ENOSYS);

    assert_eq!(code(ask(rank, named("nowhere"))), FI_ENODATA);
    os::ip(&["address flush dev extra"]).unwrap();
    assert_eq!(code(node.fabric.domain(&node.info)), FI_ENOSYS);
}

fn addresses_and_settings_narrow_the_list(rank: Rank) {
    enter_host(rank);
    let own = rank.job().provider.as_str();
    let at = |host: &'static std::ffi::CStr, flags| {
        move |hints: &mut Hints| (hints.node, hints.flags) = (Some(host.into()), flags)
    };
    assert_eq!(listed(rank, at(c"198.51.100.1", FI_SOURCE)), [own, "extra"]);
    assert_eq!(listed(rank, at(c"127.0.0.1", 0)), [own, "lo"]);
    let anywhere = ask(rank, at(c"0.0.0.0", FI_SOURCE)).unwrap();
    assert_eq!([0, 2].map(|at| host_of(&anywhere[at].source())), ["0.0.0.0", "198.51.100.1"]);

    os::set_variable("FI_WEFT_IFACE", "extra");
    assert_eq!(listed(rank, |_| {}), [own, "extra"]);
    assert_eq!(code(ask(rank, named("main"))), FI_ENODATA);
}

/// MPI libraries would put some of their ranks on each interface, loopback included.
fn a_rank_is_shown_only_the_first(rank: Rank) {
    enter_host(rank);
    os::set_variable("PMIX_RANK", "1");
    assert_eq!(listed(rank, |_| {}), [rank.job().provider.as_str()]);
    assert_eq!(listed(rank, named("extra")), ["extra"]);
    assert_eq!(listed(rank, |hints| hints.caps = 0).len(), 4);
}

fn each_is_referred_to_by_itself(rank: Rank) {
    enter_host(rank);
    let info = &ask(rank, named("extra")).unwrap()[0];
    let fabric = Fabric::open(info).unwrap();
    let domain = fabric.domain(info).unwrap();
    for answer in ask(rank, |_| {}).unwrap() {
        let is_open = domain_of(&answer) == "extra";
        let (its_fabric, its_domain) = answer.instances();
        assert_eq!([its_fabric == fabric.as_ptr(), its_domain == domain.as_ptr()], [is_open; 2]);
    }
    assert_eq!(listed(rank, |hints| hints.domain.domain = domain.as_ptr()), ["extra"]);
}
