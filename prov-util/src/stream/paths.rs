//! Which of an endpoint's addresses is to call which of a peer's.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

/// One of an endpoint's own addresses.
#[derive(Clone, Copy, Debug)]
pub struct Rail {
    /// With its scope, and without a port.
    pub source: SocketAddr,
    pub subnet: IpNet,
}

/// One way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Where connections come from, unless the kernel is to choose.
    pub source: Option<SocketAddr>,
    /// Where they go.
    pub destination: SocketAddr,
    /// Whether the peer is known to be there. Otherwise a refusal says nothing about it.
    pub is_proven: bool,
}

/// Pairs the addresses of each subnet that both sides have, and then those that are left over. Where
/// one side has fewer, its addresses are used more than once.
pub fn pair(rails: &[Rail], hosts: &[IpAddr]) -> Vec<(SocketAddr, IpAddr)> {
    let (mut pairs, mut hosts) = (Vec::new(), hosts.to_vec());
    let (mut rails, mut left_over) = (rails.to_vec(), Vec::new());
    let mut join = |near: &[Rail], far: &[IpAddr]| {
        let count = near.len().max(far.len());
        let joined = near.iter().cycle().zip(far.iter().cycle()).take(count);
        let usable = joined.filter(|(rail, host)| rail.source.is_ipv4() == host.is_ipv4());
        pairs.extend(usable.map(|(rail, &host)| (rail.source, host)));
    };
    while let Some(&Rail { subnet, .. }) = rails.first() {
        let near: Vec<_> = rails.extract_if(.., |rail| rail.subnet == subnet).collect();
        let far: Vec<_> = hosts.extract_if(.., |host| subnet.contains(&*host)).collect();
        if far.is_empty() { left_over.extend(near) } else { join(&near, &far) }
    }
    join(&left_over, &hosts);
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(near: &str, far: &str) -> String {
        let rail = |text: &str| {
            let subnet: IpNet = text.parse().unwrap();
            Rail { source: (subnet.addr(), 0).into(), subnet: subnet.trunc() }
        };
        let rails: Vec<_> = near.split(' ').map(rail).collect();
        let hosts: Vec<_> = far.split(' ').map(|host| host.parse().unwrap()).collect();
        let pairs = pair(&rails, &hosts).into_iter();
        pairs.map(|(source, host)| format!("{}>{host}", source.ip())).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn addresses_pair_by_subnet_and_otherwise_in_order() {
        for (near, far, expected) in [
            ("1.0.0.1/8 2.0.0.1/8", "2.0.0.2 1.0.0.2", "1.0.0.1>1.0.0.2 2.0.0.1>2.0.0.2"),
            ("1.0.0.1/8 1.0.0.2/8", "1.0.0.8 1.0.0.9", "1.0.0.1>1.0.0.8 1.0.0.2>1.0.0.9"),
            ("1.0.0.1/8 1.0.0.2/8", "1.0.0.9", "1.0.0.1>1.0.0.9 1.0.0.2>1.0.0.9"),
            ("1.0.0.1/8 2.0.0.1/8", "2.0.0.2", "2.0.0.1>2.0.0.2"),
            ("1.0.0.1/8 2.0.0.1/8", "3.0.0.1 4.0.0.1", "1.0.0.1>3.0.0.1 2.0.0.1>4.0.0.1"),
            ("1.0.0.1/8", "fd00::1", ""),
        ] {
            assert_eq!(paired(near, far), expected);
        }
    }
}
