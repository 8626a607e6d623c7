//! The grammar of `FI_WEFT_IFACE`.
//!
//! It is a list of names, patterns, addresses and subnets. A `^` excludes its item and all that
//! follow, and a name that no interface has is a prefix unless a `=` has come before it. So
//! `^lo,docker` and `=eth0` mean what they do to NCCL.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

enum Item {
    Name(WildMatch),
    Prefix(String),
    Subnet(IpNet),
}

#[derive(Default)]
pub struct Filter {
    included: Vec<Item>,
    excluded: Vec<Item>,
}

impl Filter {
    /// Reads `text` on a host whose interfaces have `names`. The error is the item that is no subnet.
    pub fn parse<'a>(text: &'a str, names: &[&str]) -> Result<Self, &'a str> {
        let (mut filter, mut excludes, mut is_exact) = (Self::default(), false, false);
        for word in text.split([',', ' ', '\t']) {
            excludes |= word.starts_with('^');
            let word = word.trim_start_matches('^');
            is_exact |= word.starts_with('=');
            let word = word.trim_start_matches('=');
            let item = match (word.parse::<IpNet>(), word.parse::<IpAddr>()) {
                _ if word.is_empty() => continue,
                (Ok(subnet), _) => Item::Subnet(subnet),
                (_, Ok(ip)) => Item::Subnet(ip.into()),
                _ if word.contains('/') => return Err(word),
                // Interfaces may differ in case alone.
                _ if names.contains(&word) => Item::Name(WildMatch::new(word)),
                _ if is_exact || word.contains(['*', '?']) => {
                    Item::Name(WildMatch::new_case_insensitive(word))
                }
                _ => Item::Prefix(word.to_ascii_lowercase()),
            };
            if excludes { &mut filter.excluded } else { &mut filter.included }.push(item);
        }
        Ok(filter)
    }

    /// The place in the list of the first item that admits this address, if any does.
    pub fn position(&self, name: &str, ip: IpAddr) -> Option<usize> {
        let matches = |item: &Item| match item {
            Item::Name(pattern) => pattern.matches(name),
            Item::Prefix(prefix) => has_prefix(&name.to_ascii_lowercase(), prefix),
            Item::Subnet(subnet) => subnet.contains(&ip),
        };
        if self.excluded.iter().any(matches) {
            return None;
        }
        if self.included.is_empty() { Some(0) } else { self.included.iter().position(matches) }
    }
}

/// A number is never cut short, so a host without `eth1` does not take `eth10` for it.
fn has_prefix(name: &str, prefix: &str) -> bool {
    let is_digit = |letter: char| letter.is_ascii_digit();
    name.strip_prefix(prefix)
        .is_some_and(|rest| !(prefix.ends_with(is_digit) && rest.starts_with(is_digit)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: [(&str, &str); 6] = [
        ("eth0", "10.0.0.5"),
        ("eth1", "10.1.0.5"),
        ("ETH1", "10.2.0.5"),
        ("ib0", "fd00::5"),
        ("docker0", "172.17.0.1"),
        ("lo", "127.0.0.1"),
    ];

    fn admitted(text: &str) -> String {
        let filter = Filter::parse(text, &HOST.map(|(name, _)| name)).unwrap();
        let place = |&(name, ip): &(&'static str, &str)| {
            Some((filter.position(name, ip.parse().unwrap())?, name))
        };
        let mut found: Vec<_> = HOST.iter().filter_map(place).collect();
        found.sort_by_key(|&(position, _)| position);
        found.into_iter().map(|(_, name)| name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_form_admits_what_it_says() {
        for (text, expected) in [
            ("eth1", "eth1"),
            ("IB0", "ib0"),
            ("eth", "eth0 eth1 ETH1"),
            ("=eth,ib,ib0", "ib0"),
            ("^docker", "eth0 eth1 ETH1 ib0 lo"),
            ("^=docker,lo", "eth0 eth1 ETH1 ib0 docker0"),
            ("ib0,eth0", "ib0 eth0"),
            ("ib0, absent ,eth0,", "ib0 eth0"),
            ("10.1.0.5", "eth1"),
            ("10.0.0.0/15", "eth0 eth1"),
            ("fd00::/8,10.2.3.4/16", "ib0 ETH1"),
            ("eth*", "eth0 eth1 ETH1"),
            ("??0", "ib0"),
            ("^lo,docker*", "eth0 eth1 ETH1 ib0"),
            ("^lo,^10.0.0.0/8", "ib0 docker0"),
            ("eth*,^eth1", "eth0 ETH1"),
        ] {
            assert_eq!(admitted(text), expected, "{text}");
        }
    }

    #[test]
    fn a_prefix_does_not_end_within_a_number() {
        assert!(has_prefix("enp1s0", "enp1") && !has_prefix("enp10s0", "enp1"));
    }

    #[test]
    fn a_mistyped_subnet_is_named() {
        assert_eq!(Filter::parse("eth0,10.0.0.0/33", &[]).err(), Some("10.0.0.0/33"));
    }
}
