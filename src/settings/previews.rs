//! The domain under which previews are served.

use crate::model::allowlist::Host;

#[cfg_attr(not(feature = "server"), expect(dead_code))]
pub(crate) struct PreviewDomain {
    /// With a scheme, the port is that scheme's own unless one is given.
    pub scheme: Option<&'static str>,
    pub name: String,
    pub port: Option<u16>,
}

impl PreviewDomain {
    pub fn parse(text: &str) -> Option<Self> {
        let under = |scheme| Some((Some(scheme), text.strip_prefix(scheme)?.strip_prefix("://")?));
        let (scheme, rest) = under("https").or(under("http")).unwrap_or((None, text));
        let rest = rest.trim_end_matches('/');
        let (name, port) = match rest.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (rest, None),
        };
        let Host::Name(name) = Host::parse(name)? else { return None };
        Some(Self { scheme, name, port })
    }
}
