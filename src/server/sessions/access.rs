//! What a caller of the API is allowed to reach.

use std::collections::BTreeSet;
use std::fmt::Display;

use actix_web::http::StatusCode;
use holdover_actors::Scope;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, denied};
use crate::api::Sandbox;
use crate::model::Error;
use crate::server::problem::Problem;
use crate::settings::{DEFAULT_TEMPLATE, Settings};

/// What one caller of the HTTP API may reach. The function given to [`Api::new`](crate::http::Api::new)
/// returns it.
///
/// ```
/// use holdover::Scope;
/// use holdover::http::Access;
///
/// // Every scope of a customer, on two templates.
/// let customer = Access::tenant("acme").templates(["default", "browser"]);
/// // Only the scope that the gateway's own handlers use for this user.
/// let user = Access::tenant(Scope::DEFAULT_TENANT).scopes([Scope::user("alice")]);
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Access(pub(super) Grant);

/// The content of an [`Access`]. It is a separate type so that the public one cannot be
/// deserialized: only replicas, which sign a grant, read one from text.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub tenant: String,
    /// Whether it began as [`Access::operator`]. It may have been narrowed since.
    from_operator: bool,
    /// `None` is all of the tenant's.
    pub scopes: Option<BTreeSet<String>>,
    /// `None` leaves it to the settings.
    templates: Option<Vec<String>>,
}

impl Access {
    /// Every scope of one tenant, with the templates that `[tenants.NAME]` lists. A tenant that
    /// the settings lack gets only the default template.
    ///
    /// The name may be one that a user chose. No name makes the caller an operator, or gives it the
    /// scopes that your own code makes: those of [`Scope::DEFAULT_TENANT`] are granted only one by
    /// one, with [`Self::scopes`]. Without that, the name stands for a tenant of its own.
    pub fn tenant(name: impl Into<String>) -> Self {
        Self(Grant { tenant: name.into(), from_operator: false, scopes: None, templates: None })
    }

    /// The tenant [`Scope::DEFAULT_TENANT`] with every template, maintenance of every tenant's
    /// data, and commands in any container on the engine. Narrowing it gives up the last two.
    pub fn operator() -> Self {
        Self(Grant { from_operator: true, ..Self::tenant(Scope::DEFAULT_TENANT).0 })
    }

    /// Allows only the tenant's scopes with these names, given as text or as [`Scope`]s. A second
    /// call narrows it further.
    ///
    /// A scope that exists can be used with the template that it has, unless [`Self::templates`]
    /// or the tenant's settings leave that out.
    pub fn scopes(self, names: impl IntoIterator<Item = impl Display>) -> Self {
        let names = names.into_iter().map(|name| name.to_string());
        let scopes = names.filter(|name| self.0.includes(name)).collect();
        Self(Grant { scopes: Some(scopes), ..self.0 })
    }

    /// Allows only these templates. The first is for a new scope that names none. A second call
    /// narrows it further, and none can add to the list in `[tenants.NAME]`.
    pub fn templates(self, names: impl IntoIterator<Item = impl Display>) -> Self {
        let earlier = self.0.templates.as_ref();
        let names = names.into_iter().map(|name| name.to_string());
        let templates = names.filter(|name| earlier.is_none_or(|all| all.contains(name))).collect();
        Self(Grant { templates: Some(templates), ..self.0 })
    }
}

/// Stands in for a tenant that a caller named `default`, which must not get the gateway's scopes.
const OTHER_DEFAULT: &str = "default (a caller's own)";

impl Grant {
    /// The grant as it is used, or `None` if its tenant's name cannot be a caller's.
    pub fn admitted(mut self) -> Option<Self> {
        if self.tenant == OTHER_DEFAULT || Scope::new(&self.tenant).validate().is_err() {
            return None;
        } else if self.tenant == Scope::DEFAULT_TENANT
            && !self.from_operator
            && self.scopes.is_none()
        {
            self.tenant = OTHER_DEFAULT.into();
        }
        Some(self)
    }

    pub fn is_operator(&self) -> bool {
        self.from_operator && self.scopes.is_none() && self.templates.is_none()
    }

    /// Whether it includes the tenant's scope of this name.
    pub fn includes(&self, name: &str) -> bool {
        self.scopes.as_ref().is_none_or(|names| names.contains(name))
    }

    /// Whether the library's own rules for the tenant already allow exactly its templates.
    fn leaves_templates_to(&self, settings: &Settings) -> bool {
        self.templates.is_none()
            && (self.from_operator || settings.tenants.contains_key(&self.tenant))
    }

    /// Whether a scope may be given this template.
    fn grants(&self, settings: &Settings, template: &str) -> bool {
        let lists = |names: &[String]| names.iter().any(|name| name == template);
        match (settings.tenants.get(&self.tenant), &self.templates) {
            (Some(tenant), own) => lists(&tenant.templates) && own.as_deref().is_none_or(lists),
            (None, Some(own)) => lists(own),
            (None, None) => self.from_operator || template == DEFAULT_TEMPLATE,
        }
    }

    /// Whether one of its scopes that already has this template may be run.
    fn may_run(&self, settings: &Settings, template: &str) -> bool {
        self.grants(settings, template) || (self.scopes.is_some() && self.templates.is_none())
    }

    fn first_template(&self, settings: &Settings) -> Option<&str> {
        match &self.templates {
            Some(names) => {
                names.iter().map(String::as_str).find(|name| self.grants(settings, name))
            }
            None => Some(DEFAULT_TEMPLATE),
        }
    }
}

/// The sandbox that an id or a stored answer belongs to. It is kept after the lease has ended.
#[derive(Clone)]
pub struct Target {
    scope: Scope,
    template: String,
    /// Whether it is a container of the operator's own.
    is_borrowed: bool,
}

impl Target {
    pub fn of(sandbox: &Sandbox) -> Self {
        let (scope, template) = (sandbox.scope().clone(), sandbox.lease.template.clone());
        Self { scope, template, is_borrowed: sandbox.lease.is_borrowed }
    }
}

/// Every check of a caller's access.
impl Caller {
    fn settings(&self) -> std::sync::Arc<Settings> {
        self.holdover().current_settings()
    }

    /// The refusal is the same whether or not the scope exists.
    pub fn named_scope(&self, name: &str) -> Answer<Scope> {
        let scope = name.parse::<Scope>().map_err(Error::from)?.in_tenant(&self.grant.tenant);
        if self.grant.includes(name) {
            return Ok(scope);
        }
        Err(denied(format!(
            "your access does not include the scope {name:?}; use one of those that it names"
        )))
    }

    pub fn may_reach(&self, target: &Target) -> bool {
        if target.is_borrowed {
            return self.grant.is_operator();
        }
        self.may_use(&target.scope, &target.template)
    }

    pub fn may_use(&self, scope: &Scope, template: &str) -> bool {
        scope.tenant() == self.grant.tenant
            && self.grant.includes(scope.name())
            && self.grant.may_run(&self.settings(), template)
    }

    /// Fails unless the caller may give a scope this template. The error is the same as for one
    /// that does not exist, so that nobody learns of another's.
    pub fn check_template(&self, name: &str) -> Answer<()> {
        let is_granted = self.grant.grants(&self.settings(), name);
        if is_granted { Ok(()) } else { Err(Error::UnknownTemplate(name.to_owned()).into()) }
    }

    /// The template to name when the scope is started or made, given the one that was asked for.
    /// The library then refuses the call if the scope gets another in the meantime.
    pub async fn template_for(
        &self,
        scope: &Scope,
        asked: Option<String>,
    ) -> Answer<Option<String>> {
        if self.grant.leaves_templates_to(&self.settings()) {
            return Ok(asked);
        }
        let has = self.template_of(scope).await?;
        match (has, asked) {
            (has, Some(asked)) if has.as_ref() != Some(&asked) => {
                self.check_template(&asked).map(|()| Some(asked))
            }
            (Some(has), _) if self.grant.may_run(&self.settings(), &has) => Ok(Some(has)),
            (Some(has), _) => Err(lacks_template(&has)),
            (None, _) => match self.grant.first_template(&self.settings()) {
                Some(first) => Ok(Some(first.to_owned())),
                None => Err(denied("your access includes no template; ask the operator for one")),
            },
        }
    }

    /// A scope's template may be what confines it, so only a caller who may use it can replace it.
    pub async fn check_move(&self, scope: &Scope, to: &str) -> Answer<()> {
        self.check_template(to)?;
        let is_left_to_library = self.grant.leaves_templates_to(&self.settings());
        match self.template_of(scope).await? {
            Some(has) if !is_left_to_library && self.settings().template(&has).is_ok() => {
                self.check_template(&has).map_err(|_| lacks_template(&has))
            }
            _ => Ok(()),
        }
    }

    /// A fork makes the scope `to`, and gives it the template of `from`.
    pub async fn check_fork(&self, from: &Scope, to: &str) -> Answer<()> {
        self.named_scope(to)?;
        match self.template_of(from).await? {
            Some(template) if !self.grant.is_operator() => {
                self.check_template(&template).map_err(|_| lacks_template(&template))
            }
            _ => Ok(()),
        }
    }

    pub async fn template_of(&self, scope: &Scope) -> crate::model::Result<Option<String>> {
        let scope = scope.clone();
        let stored = self.holdover().with_core(async move |core| core.catalog.scope(&scope).await);
        Ok(stored.await?.map(|stored| stored.template))
    }

    pub fn require_operator(&self) -> Answer<()> {
        if self.grant.is_operator() {
            return Ok(());
        }
        let detail = "this reaches beyond one tenant, so it needs the operator's token";
        Err(Problem::new(StatusCode::FORBIDDEN, "operator_only", detail))
    }

    /// Metrics count every tenant's work. A tenant in the settings may read them, so that a
    /// scraper does not need the operator's token.
    pub fn require_metrics(&self) -> Answer<()> {
        if self.grant.scopes.is_none() && self.settings().tenants.contains_key(&self.grant.tenant) {
            return Ok(());
        }
        self.require_operator()
    }
}

fn lacks_template(name: &str) -> Problem {
    denied(format!(
        "the scope has the template {name:?}, which your access does not include; use another scope, or ask the operator for that template"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrowing_never_widens() {
        let Access(twice) = Access::tenant("t").scopes(["a", "b"]).scopes(["b", "c"]);
        assert_eq!(["a", "b", "c"].map(|name| twice.includes(name)), [false, true, false]);
        assert!(!Access::operator().scopes(["a"]).0.is_operator());
        assert!(!Access::operator().templates(["a"]).0.is_operator());

        let mut settings = Settings::default();
        settings.tenants.insert("listed".into(), crate::settings::Tenant::new("token"));
        let granted =
            |Access(grant)| ["default", "big"].map(|name| Grant::grants(&grant, &settings, name));
        assert_eq!(granted(Access::tenant("default")), [true, false]);
        assert_eq!(granted(Access::tenant("t").templates(["big"])), [false, true]);
        assert_eq!(
            granted(Access::tenant("t").templates(["big"]).templates(["default"])),
            [false; 2]
        );
        assert_eq!(granted(Access::tenant("listed").templates(["big", "default"])), [true, false]);
        assert_eq!(granted(Access::operator()), [true; 2]);
    }
}
