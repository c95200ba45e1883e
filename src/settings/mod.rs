//! Holdover's settings, and their validation.

mod credentials;
mod kubernetes;
mod load;
mod previews;
mod reload;
mod template;
#[cfg(test)]
mod tests;
mod units;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use holdover_actors::Scope;
use serde::Deserialize;

use crate::model::{Error, Result};
pub use credentials::Credential;
pub(crate) use credentials::Injection;
pub use kubernetes::{EngineKind, Kubernetes, PodOptions, Toleration, VolumeClaim};
pub(crate) use previews::PreviewDomain;
pub(crate) use reload::CurrentSettings;
pub use template::{Copied, Coverage, ImageChange, Mount, Network, SeedScope, Template};
pub(crate) use units::LONGEST;

/// The name of the template in `[sandbox]`.
pub const DEFAULT_TEMPLATE: &str = "default";

/// How one instance of Holdover behaves. `config/default.toml` gives each default.
///
/// Start from [`Settings::load`] or [`Settings::default`], and change fields as you like.
/// [`Holdover::start`](crate::Holdover::start) checks them.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Where the catalog, the snapshots and the server's token are kept.
    #[serde(default = "default_data_dir")]
    pub data_dir: PathBuf,
    /// The catalog, as `postgres://…` or `sqlite://PATH`, if not in the data directory.
    pub catalog_url: Option<Secret>,
    /// The snapshot store, as `s3://BUCKET/PREFIX` or `file://PATH`, if not in the data directory.
    pub store_url: Option<String>,
    /// The most bytes of an S3 store's packs that are kept in the data directory.
    #[serde(deserialize_with = "units::size")]
    pub cache_size: u64,
    /// With PostgreSQL: how long a replica that is out of touch keeps its scopes.
    #[serde(deserialize_with = "units::duration")]
    pub ownership_ttl: Duration,
    /// With PostgreSQL: this machine's name, if not the one kept in the data directory.
    pub replica: Option<String>,
    /// With PostgreSQL: where other replicas reach this one's HTTP API.
    pub advertise_url: Option<String>,
    /// What runs the sandboxes.
    pub engine: EngineKind,
    /// With Kubernetes: where and how pods are made.
    pub kubernetes: Kubernetes,
    /// With Docker: the engine, if not the one that `DOCKER_HOST` or Docker's context names.
    pub docker_host: Option<String>,
    /// Where the server listens.
    pub listen: String,
    /// The server's token, if not a generated one.
    pub token: Option<Secret>,
    /// Further tokens that count as that one.
    pub tokens: Vec<Secret>,
    /// The domain under which previews are served, with a scheme and a port if not the server's.
    pub preview_domain: String,
    /// The most sandboxes that run at once.
    pub max_sandboxes: usize,
    /// The most containers that are kept parked.
    pub max_parked: usize,
    /// The most callers that may wait for one scope.
    pub max_waiters_per_scope: usize,
    /// The most callers that may wait for all of one tenant's scopes.
    pub max_waiters: usize,
    /// How long an acquire waits for its turn, unless it says otherwise.
    #[serde(deserialize_with = "units::duration")]
    pub acquire_timeout: Duration,
    /// How long the engine may take to answer. A guest may be silent for half of it.
    #[serde(deserialize_with = "units::duration")]
    pub engine_timeout: Duration,
    /// How long the store or the catalog may take to answer.
    #[serde(deserialize_with = "units::duration")]
    pub store_timeout: Duration,
    /// The longest that closing takes. Leases and holds get at most half of it.
    #[serde(deserialize_with = "units::duration")]
    pub shutdown_timeout: Duration,
    /// How often abandoned containers are recovered and old snapshots collected. Zero is never.
    #[serde(deserialize_with = "units::duration")]
    pub gc_interval: Duration,
    /// The default template.
    pub sandbox: Template,
    /// Further templates. In a file, each starts as a copy of `[sandbox]`.
    #[serde(default)]
    pub templates: BTreeMap<String, Template>,
    /// Further users of the server.
    #[serde(default)]
    pub tenants: BTreeMap<String, Tenant>,
}

/// A user of the server, with its own token and its own scopes.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tenant {
    /// Its bearer token. It may be empty if there are `tokens`.
    #[serde(default)]
    pub token: Secret,
    /// Further tokens that count as that one.
    #[serde(default)]
    pub tokens: Vec<Secret>,
    /// The templates that it may use. The first is used when it names none.
    #[serde(default = "only_the_default_template")]
    pub templates: Vec<String>,
    /// The most sandboxes that it may have at once.
    pub max_sandboxes: Option<usize>,
    /// With this many scopes, it gets no new one.
    pub max_scopes: Option<u64>,
    /// With this many bytes in the store, it gets no new scope. Its turns are still saved.
    #[serde(default, deserialize_with = "units::some_size")]
    pub max_stored_bytes: Option<u64>,
}

impl Tenant {
    /// A tenant with the default template and no cap of its own.
    pub fn new(token: impl Into<String>) -> Self {
        Self {
            token: Secret::new(token),
            tokens: Vec::new(),
            templates: only_the_default_template(),
            max_sandboxes: None,
            max_scopes: None,
            max_stored_bytes: None,
        }
    }

    pub(crate) fn all_tokens(&self) -> impl Iterator<Item = &Secret> {
        let has_first = self.tokens.is_empty() || !self.token.0.is_empty();
        has_first.then_some(&self.token).into_iter().chain(&self.tokens)
    }
}

/// Text that is left out of `Debug` output.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// Wraps the text.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The text.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[secret]")
    }
}

fn default_data_dir() -> PathBuf {
    dirs::data_local_dir().map(|dir| dir.join("holdover")).unwrap_or_default()
}

fn only_the_default_template() -> Vec<String> {
    vec![DEFAULT_TEMPLATE.to_owned()]
}

/// Checks rows of `"key": condition => "rule";`, and returns an error for the first that fails.
/// The key and the rule are format strings.
macro_rules! require {
    ($($key:literal: $holds:expr => $rule:literal;)*) => {$(
        let holds: bool = $holds;
        if !holds {
            let (key, rule) = (format_args!($key), format_args!($rule));
            return Err(Error::settings(format!("the setting `{key}` {rule}")));
        }
    )*};
}
use require;

/// Tenants and replicas are named by the same rule as scopes.
fn is_name(name: &str) -> bool {
    Scope::new(name).validate().is_ok()
}

impl Settings {
    /// The template of this name.
    pub fn template(&self, name: &str) -> Result<&Template> {
        match name {
            DEFAULT_TEMPLATE => Ok(&self.sandbox),
            _ => self.templates.get(name).ok_or_else(|| Error::UnknownTemplate(name.to_owned())),
        }
    }

    /// Every template, with its name.
    pub fn all_templates(&self) -> impl Iterator<Item = (&str, &Template)> {
        let named = self.templates.iter().map(|(name, template)| (name.as_str(), template));
        [(DEFAULT_TEMPLATE, &self.sandbox)].into_iter().chain(named)
    }

    /// The template that a scope of `tenant` gets, given what it has and what was asked for.
    pub(crate) fn choose_template<'a>(
        &'a self,
        tenant: &str,
        has: Option<&'a str>,
        asked: Option<&'a str>,
    ) -> Result<(&'a str, &'a Template)> {
        let granted = self.tenants.get(tenant).map(|tenant| &tenant.templates);
        let name = asked
            .or(has)
            .or(granted.and_then(|names| Some(names.first()?.as_str())))
            .unwrap_or(DEFAULT_TEMPLATE);
        // The same error as for one that does not exist, so that a tenant learns of no other's.
        let is_available = |name: &str| {
            granted.is_none_or(|names| names.iter().any(|granted| granted == name))
                && self.template(name).is_ok()
        };
        if let Some(has) = has.filter(|has| !is_available(has)) {
            return Err(Error::TemplateRemoved(has.to_owned()));
        } else if !is_available(name) {
            return Err(Error::UnknownTemplate(name.to_owned()));
        }
        let template = self.template(name)?;
        match has.filter(|has| *has != name) {
            Some(has) => {
                Err(Error::TemplateMismatch { has: has.to_owned(), asked: name.to_owned() })
            }
            None => Ok((name, template)),
        }
    }

    /// Checks that the values make sense, and names the first that does not.
    pub fn validate(&self) -> Result<()> {
        let is_address =
            |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
        require! {
            "data_dir": !self.data_dir.as_os_str().is_empty()
                => "must name a folder; set HOLDOVER_DATA_DIR";
            "listen": self.listen.rsplit_once(':').is_some_and(is_address)
                => "must be an address and a port, such as 127.0.0.1:7878";
            "max_sandboxes": self.max_sandboxes > 0 => "must be at least 1";
            "max_waiters_per_scope": self.max_waiters_per_scope > 0 => "must be at least 1";
            "max_waiters": self.max_waiters > 0 => "must be at least 1";
        }
        for (key, time) in [
            ("engine_timeout", self.engine_timeout),
            ("store_timeout", self.store_timeout),
            ("shutdown_timeout", self.shutdown_timeout),
        ] {
            require! {
                "{key}": !time.is_zero() && time <= LONGEST
                    => "must be more than 0 and at most 10 years";
            }
        }
        let ttls = Duration::from_secs(1)..=Duration::from_secs(3600);
        let is_url = |url: hyper::Uri| url.scheme_str() == Some("http") && url.query().is_none();
        require! {
            "ownership_ttl": ttls.contains(&self.ownership_ttl) => "must be between 1s and 1h";
            "replica": self.replica.as_deref().is_none_or(is_name)
                => "needs 1 to 256 bytes with no control characters";
            "advertise_url": self.advertise_url.iter().all(|url| url.parse().is_ok_and(is_url))
                => "must look like http://10.0.0.5:7878";
            "preview_domain": PreviewDomain::parse(&self.preview_domain).is_some()
                => "must look like localhost, preview.example.com:8080 or https://preview.example.com";
            "gc_interval": self.gc_interval <= LONGEST => "must be at most 10 years";
            "templates.default": !self.templates.contains_key(DEFAULT_TEMPLATE)
                => "is `[sandbox]`; move its keys there";
        }
        self.validate_engine()?;
        self.sandbox.validate("sandbox", self.engine)?;
        for (name, template) in &self.templates {
            template.validate(&format!("templates.{name}"), self.engine)?;
        }
        self.validate_tenants()
    }

    /// Whether the catalog is one that several machines can share.
    pub(crate) fn is_cluster(&self) -> bool {
        let url = self.catalog_url.as_ref().map_or("", Secret::expose);
        url.starts_with("postgres://") || url.starts_with("postgresql://")
    }

    fn validate_tenants(&self) -> Result<()> {
        let mut tokens = HashSet::new();
        let mut check_token = |key: &str, Secret(token): &Secret| {
            require! {
                "{key}": !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic())
                    => "must be printable ASCII with no spaces, and not empty";
                "{key}": tokens.insert(token.clone())
                    => "is also another's token; give each tenant its own";
            }
            Ok(())
        };
        self.token.iter().try_for_each(|token| check_token("token", token))?;
        self.tokens.iter().try_for_each(|token| check_token("tokens", token))?;
        for (name, tenant) in &self.tenants {
            let key = format!("tenants.{name}");
            require! {
                "{key}": name != Scope::DEFAULT_TENANT
                    => "is the tenant of the top-level `token`; choose another name";
                "{key}": is_name(name)
                    => "needs a name of 1 to 256 bytes with no control characters";
            }
            tenant
                .all_tokens()
                .try_for_each(|token| check_token(&format!("{key}.token"), token))?;
            require! {
                "{key}.max_sandboxes": tenant.max_sandboxes != Some(0) => "must be at least 1";
                "{key}.templates": !tenant.templates.is_empty()
                    => "must name at least one template";
            }
            for template in &tenant.templates {
                require! {
                    "{key}.templates": self.template(template).is_ok()
                        => "names {template:?}, which is no template";
                }
            }
        }
        Ok(())
    }
}
