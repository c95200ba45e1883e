//! Decides what a sandbox may connect to. Nothing here does any I/O.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use super::addresses::is_public;
use crate::model::Error;

/// An entry of a template's `allow`. It parses from `HOST` or `HOST:PORT`.
///
/// `HOST` is a name, `*.NAME` for every name under it, an address, or `*` for anything public.
/// `PORT` is a number or `*`. Without it, ports 80 and 443 are meant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allowed {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    Any,
    /// With its leading dot.
    Under(String),
    One(Host),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ports {
    Any,
    Web,
    One(u16),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    /// In lower case, with no final dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// Parses a host as it is written in a URL.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            return Some(Self::Address(IpAddr::V6(inner.parse().ok()?).to_canonical()));
        } else if let Ok(address) = text.parse() {
            return Some(Self::Address(IpAddr::V4(address)));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers treat a name such as 127.1 as an address.
        let is_numeric = name.rsplit('.').next().is_some_and(|last| {
            last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit())
        });
        (name.len() < 254 && name.split('.').all(is_label) && !is_numeric)
            .then_some(Self::Name(name))
    }
}

impl FromStr for Allowed {
    type Err = Error;

    fn from_str(entry: &str) -> Result<Self, Error> {
        let malformed =
            |why: &str| Error::settings(format!("the allowlist entry {entry:.300?} {why}"));
        let text = entry.trim();
        if text.contains('/') {
            return Err(malformed(
                "has a `/`; give only a host, such as example.org, with no scheme, path or range",
            ));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let hosts = match (host, host.strip_prefix("*.").map(Host::parse)) {
            ("*", _) => Some(Hosts::Any),
            (_, Some(Some(Host::Name(name)))) => Some(Hosts::Under(format!(".{name}"))),
            (_, Some(_)) => None,
            (_, None) => Host::parse(host).map(Hosts::One),
        };
        let hosts = hosts.ok_or_else(|| {
            malformed("needs a host such as example.org, *.github.com, 10.0.0.5 or [fd00::5]")
        })?;
        let ports = match port.map(|port| (port, port.parse())) {
            None => Ports::Web,
            Some(("*", _)) => Ports::Any,
            Some((_, Ok(port @ 1..))) => Ports::One(port),
            Some(_) => return Err(malformed("needs a port from 1 to 65535, or `*`")),
        };
        Ok(Self { hosts, ports })
    }
}

impl Allowed {
    fn has_port(&self, port: u16) -> bool {
        match self.ports {
            Ports::Any => true,
            Ports::Web => port == 80 || port == 443,
            Ports::One(one) => port == one,
        }
    }

    fn allows(&self, host: &Host, port: u16) -> bool {
        self.has_port(port)
            && match (&self.hosts, host) {
                (Hosts::Any, _) => true,
                (Hosts::Under(suffix), Host::Name(name)) => name.ends_with(suffix),
                _ => self.names(host),
            }
    }

    pub(crate) fn names(&self, host: &Host) -> bool {
        matches!(&self.hosts, Hosts::One(one) if one == host)
    }
}

/// The names by which a sandbox reaches itself. Loopback is its own, unless the list names the host's.
pub fn own_loopback(list: &[Allowed]) -> String {
    let is_own = |name: &&str| {
        let host = name.parse().map_or_else(|_| Host::Name(name.to_string()), Host::Address);
        !list.iter().any(|entry| entry.names(&host))
    };
    Vec::from_iter(["localhost", "sandbox", "127.0.0.1", "::1"].into_iter().filter(is_own))
        .join(",")
}

/// Checked before a name is resolved, since even a DNS lookup can carry data out.
pub fn allows_host(list: &[Allowed], host: &Host, port: u16) -> bool {
    list.iter().any(|entry| entry.allows(host, port))
}

/// Checked for each address that an allowed host resolves to.
pub fn allows_address(list: &[Allowed], address: SocketAddr) -> bool {
    let itself = Host::Address(address.ip().to_canonical());
    is_public(address.ip())
        || list.iter().any(|entry| entry.has_port(address.port()) && entry.names(&itself))
}

/// The most entries that one lease may give.
const MAX_NARROWING: usize = 1024;

/// Reads the `allow` of a lease.
pub fn parse_narrowing(entries: &[String]) -> Result<Arc<[Allowed]>, Error> {
    if entries.len() > MAX_NARROWING {
        return Err(Error::InvalidRequest(format!(
            "`allow` takes at most {MAX_NARROWING} entries"
        )));
    }
    let parsed = entries.iter().map(|entry| entry.parse()).collect::<Result<_, Error>>();
    parsed.map_err(|error| Error::InvalidRequest(error.to_string()))
}

/// Whether a lease's list keeps a connection that the template's allows. It need not repeat the
/// address of a host that it names, but its `*` still means only public hosts.
pub fn keeps(list: &[Allowed], host: &Host, address: SocketAddr) -> bool {
    let is_named =
        |entry: &Allowed| entry.hosts != Hosts::Any && entry.allows(host, address.port());
    list.iter().any(is_named)
        || (allows_host(list, host, address.port()) && allows_address(list, address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(entries: &str) -> Vec<Allowed> {
        entries.split(' ').map(|entry| entry.parse().unwrap()).collect()
    }

    #[test]
    fn a_host_matches_by_whole_labels_and_by_port() {
        let list =
            list("Example.org *.github.com db.example:5432 any.example:* [::ffff:10.0.0.5]:22");
        let allows =
            |host, port| Host::parse(host).is_some_and(|host| allows_host(&list, &host, port));
        for (host, port) in [
            ("example.org", 443),
            ("EXAMPLE.ORG.", 80),
            ("a.b.github.com", 443),
            ("db.example", 5432),
            ("any.example", 9),
            ("10.0.0.5", 22),
        ] {
            assert!(allows(host, port), "{host}:{port}");
        }
        for (host, port) in [
            ("example.org", 22),
            ("a.example.org", 443),
            ("example.org.evil.test", 443),
            ("github.com", 443),
            ("notgithub.com", 443),
            ("db.example", 443),
            ("10.0.0.5", 80),
            ("10.5", 22),
        ] {
            assert!(!allows(host, port), "{host}:{port}");
        }
    }

    #[test]
    fn an_inner_address_needs_an_entry_of_its_own() {
        let list = list("*:* localhost:* 10.0.0.5:5432 [::1]");
        let allows = |address: &str| allows_address(&list, address.parse().unwrap());
        for address in ["1.1.1.1:22", "10.0.0.5:5432", "[::ffff:10.0.0.5]:5432", "[::1]:80"] {
            assert!(allows(address), "{address}");
        }
        for address in
            ["127.0.0.1:80", "10.0.0.5:22", "10.0.0.6:5432", "169.254.169.254:80", "[::1]:22"]
        {
            assert!(!allows(address), "{address}");
        }
    }

    #[test]
    fn a_leases_list_keeps_an_inner_host_only_by_name() {
        let git = Host::parse("git.internal").unwrap();
        for (entries, address, expected) in [
            ("git.internal", "10.0.0.5:443", true),
            ("*.internal", "10.0.0.5:443", true),
            ("git.internal:22", "10.0.0.5:443", false),
            ("10.0.0.5", "10.0.0.5:443", false),
            ("*", "10.0.0.5:443", false),
            ("*", "1.1.1.1:443", true),
        ] {
            assert_eq!(
                keeps(&list(entries), &git, address.parse().unwrap()),
                expected,
                "{entries} {address}"
            );
        }
    }

    #[test]
    fn a_malformed_entry_is_named() {
        for entry in [
            "",
            "https://example.org",
            "10.0.0.0/8",
            "a b",
            "*example.org",
            "a.*.org",
            "*.10.0.0.1",
            "::1",
            "a:0",
            "a:65536",
            "a:",
            "127.1",
            "é.org",
        ] {
            let error = entry.parse::<Allowed>().unwrap_err().to_string();
            assert!(error.contains(&format!("{entry:?}")), "{error}");
        }
    }
}
