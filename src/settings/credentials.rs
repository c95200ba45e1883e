//! Headers that the egress proxy adds to a sandbox's requests.

use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;

use super::{Secret, Template};
use crate::model::Error;
use crate::model::allowlist::Host;

/// A header for one origin, which a sandbox can use and never sees.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Credential {
    /// Such as `https://api.example.com`. Only an `http://` origin gets the header in the clear.
    pub origin: String,
    /// Such as `Authorization`. It replaces any that the request has.
    pub header: String,
    /// The header's whole value.
    pub value: Option<Secret>,
    /// The variable of Holdover's own that has the value instead.
    pub value_env: Option<String>,
}

/// A credential that has been checked.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Injection {
    pub is_tls: bool,
    pub host: Host,
    pub port: u16,
    pub name: HeaderName,
    pub value: HeaderValue,
}

impl Credential {
    /// One with its value given.
    pub fn new(
        origin: impl Into<String>,
        header: impl Into<String>,
        value: impl Into<String>,
    ) -> Self {
        let value = Some(Secret::new(value));
        Self { origin: origin.into(), header: header.into(), value, value_env: None }
    }

    /// The error says what is wrong with it, and never shows its value.
    pub(crate) fn check(&self) -> Result<Injection, String> {
        self.check_with(|name| std::env::var(name).ok())
    }

    /// All but whether its variable is set. A server's clients read its settings, and lack its secrets.
    pub(super) fn check_form(&self) -> Result<(), String> {
        self.check_with(|_| Some("any".into())).map(drop)
    }

    fn check_with(&self, read: fn(&str) -> Option<String>) -> Result<Injection, String> {
        if !cfg!(feature = "credentials") {
            return Err("needs Holdover's feature `credentials`".into());
        }
        let (is_tls, host, port) = self.parse_origin().ok_or(
            "needs an `origin` such as https://api.example.com, with no path and no wildcard",
        )?;
        let frames_the_request = |name: &HeaderName| {
            matches!(name.as_str(), "host" | "content-length")
                || crate::model::is_hop_by_hop(name.as_str())
        };
        let name = self.header.parse().ok().filter(|name| !frames_the_request(name));
        let name = name.ok_or("needs a `header` such as Authorization")?;
        let value = match (&self.value, &self.value_env) {
            (Some(value), None) => value.expose().to_owned(),
            (None, Some(variable)) => read(variable)
                .ok_or_else(|| format!("names the variable {variable:.100?}, which is not set"))?,
            _ => return Err("needs either `value` or `value_env`".into()),
        };
        let value = HeaderValue::try_from(value.trim()).ok().filter(|value| !value.is_empty());
        let mut value = value.ok_or("needs a value of one line that is not empty")?;
        value.set_sensitive(true);
        Ok(Injection { is_tls, host, port, name, value })
    }

    fn parse_origin(&self) -> Option<(bool, Host, u16)> {
        let url = url::Url::parse(&self.origin).ok()?;
        let is_bare = url.as_str() == url.origin().ascii_serialization() + "/";
        let is_tls = url.scheme() == "https";
        (is_bare && (is_tls || url.scheme() == "http")).then_some(())?;
        Some((is_tls, Host::parse(url.host_str()?)?, url.port_or_known_default()?))
    }
}

impl Template {
    /// Fails if this process lacks the value of one of its credentials.
    pub(crate) fn require_credentials(&self) -> crate::model::Result<()> {
        let problem = self.credentials.iter().find_map(|credential| credential.check().err());
        problem.map_or(Ok(()), |why| Err(Error::settings(format!("one of `credentials` {why}"))))
    }
}
