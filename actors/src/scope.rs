//! Scopes, which say who shares files, and how a gateway derives one from a call's ids.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// Says who shares files, such as `user:alice`, within a tenant. A scope has at most one sandbox.
///
/// A name is any text of 1 to 256 bytes without control characters, other than `.` and `..`.
/// Parsing checks that at once. The other constructors cannot fail; a call that is given a bad
/// scope refuses it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scope {
    tenant: Arc<str>,
    name: Arc<str>,
}

/// Text that cannot name a scope.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidScope {
    /// It is empty, `.` or `..`.
    #[error("a scope cannot be empty, `.` or `..`; use a name such as `user:alice`")]
    Reserved,
    /// It has this many bytes.
    #[error("a scope has at most {max} bytes and this one has {0}; use a shorter id or a hash of it", max = Scope::MAX_BYTES)]
    TooLong(usize),
    /// It holds this control character.
    #[error("a scope cannot hold the control character {0:?}; remove it")]
    Control(char),
    /// The call lacks the id that its [`Isolation`] needs.
    #[error("this isolation needs {0}, and the call has none")]
    MissingId(&'static str),
}

impl Scope {
    /// The most bytes in a name.
    pub const MAX_BYTES: usize = 256;

    /// The tenant of a scope that was not put in another.
    pub const DEFAULT_TENANT: &str = "default";

    /// The scope with exactly this name.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self { tenant: Self::DEFAULT_TENANT.into(), name: name.as_ref().into() }
    }

    /// The scope `user:ID`.
    pub fn user(id: impl fmt::Display) -> Self {
        Self::new(format!("user:{id}"))
    }

    /// The scope `session:ID`.
    pub fn session(id: impl fmt::Display) -> Self {
        Self::new(format!("session:{id}"))
    }

    /// The same name within another tenant, which is an unrelated scope.
    #[must_use]
    pub fn in_tenant(self, tenant: impl AsRef<str>) -> Self {
        Self { tenant: tenant.as_ref().into(), ..self }
    }

    /// Its name within its tenant.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A span that puts this scope on the lines logged within it, whatever their level.
    #[doc(hidden)]
    pub fn span(&self) -> tracing::Span {
        tracing::error_span!(target: "holdover", "scope", scope = %self, tenant = self.tenant())
    }

    /// The same, for work that outlives whoever began it.
    #[doc(hidden)]
    pub fn root_span(&self) -> tracing::Span {
        tracing::error_span!(target: "holdover", parent: None, "scope", scope = %self, tenant = self.tenant())
    }

    /// The tenant that it belongs to.
    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    /// Checks the name and the tenant, which follow the same rule.
    pub fn validate(&self) -> Result<(), InvalidScope> {
        for text in [&*self.name, &*self.tenant] {
            if matches!(text, "" | "." | "..") {
                return Err(InvalidScope::Reserved);
            } else if text.len() > Self::MAX_BYTES {
                return Err(InvalidScope::TooLong(text.len()));
            } else if let Some(control) = text.chars().find(|character| character.is_control()) {
                return Err(InvalidScope::Control(control));
            }
        }
        Ok(())
    }
}

impl FromStr for Scope {
    type Err = InvalidScope;

    fn from_str(name: &str) -> Result<Self, InvalidScope> {
        let scope = Self::new(name);
        scope.validate().map(|()| scope)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// The ids that a gateway knows about one call. An empty id counts as none.
#[derive(Debug, Clone, Copy, Default)]
pub struct CallIds<'a> {
    /// The agent that answers.
    pub agent: &'a str,
    /// The user who asks.
    pub user: Option<&'a str>,
    /// The conversation.
    pub session: Option<&'a str>,
}

/// How widely an agent's files are shared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Isolation {
    /// Among one user's sessions with one agent. A call with no user is isolated by session.
    #[default]
    User,
    /// Within one session with one agent.
    Session,
    /// Among all of one agent's users.
    Agent,
    /// Among everybody.
    Global,
}

impl Isolation {
    /// The scope of a call, such as `agent:coder/user:alice`.
    ///
    /// `/` and `%` in an id are escaped, so calls that this isolation keeps apart never meet.
    pub fn resolve(self, call: CallIds<'_>) -> Result<Scope, InvalidScope> {
        let part = |kind: &str, id: Option<&str>| {
            let id = id.filter(|id| !id.is_empty())?;
            Some(format!("{kind}:{}", id.replace('%', "%25").replace('/', "%2F")))
        };
        let agent =
            || part("agent", Some(call.agent)).ok_or(InvalidScope::MissingId("an agent id"));
        let within_agent = |part: Option<String>, needed| {
            Ok(format!("{}/{}", agent()?, part.ok_or(InvalidScope::MissingId(needed))?))
        };
        let session = part("session", call.session);
        match self {
            Self::User => {
                within_agent(part("user", call.user).or(session), "a user id or a session id")?
            }
            Self::Session => within_agent(session, "a session id")?,
            Self::Agent => agent()?,
            Self::Global => "global".to_owned(),
        }
        .parse()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn bad_names_say_what_is_wrong() {
        let parse = |name: &str| name.parse::<Scope>().map(drop);
        assert_eq!(parse(""), Err(InvalidScope::Reserved));
        assert_eq!(parse(".."), Err(InvalidScope::Reserved));
        assert_eq!(parse("a\nb"), Err(InvalidScope::Control('\n')));
        assert_eq!(parse("a\u{9b}b"), Err(InvalidScope::Control('\u{9b}')));
        assert_eq!(parse(&"é".repeat(129)), Err(InvalidScope::TooLong(258)));
        assert_eq!(parse(&"é".repeat(128)), Ok(()));
        assert_eq!(parse("../a b/%"), Ok(()));
    }

    #[test]
    fn user_isolation_falls_back_to_the_session_and_then_fails() {
        let resolve = |user, session| {
            Isolation::User
                .resolve(CallIds { agent: "coder", user, session })
                .map(|scope| scope.to_string())
        };
        assert_eq!(resolve(Some("al"), Some("s1")).unwrap(), "agent:coder/user:al");
        assert_eq!(resolve(Some(""), Some("s1")).unwrap(), "agent:coder/session:s1");
        assert!(matches!(resolve(None, None), Err(InvalidScope::MissingId(_))));
    }

    #[test]
    fn different_ids_never_share_a_scope() {
        let ids = [
            "a",
            "b",
            "a/user:b",
            "a%2Fuser:b",
            "b/session:a",
            "user:a",
            "%",
            "/",
            "%2F",
            "global",
        ];
        let mut seen = HashMap::new();
        for agent in ids {
            let mut cases = vec![(Isolation::Agent, None)];
            cases
                .extend(ids.iter().flat_map(|id| {
                    [(Isolation::User, Some(*id)), (Isolation::Session, Some(*id))]
                }));
            for (isolation, id) in cases {
                let scope = isolation.resolve(CallIds { agent, user: id, session: id }).unwrap();
                assert_eq!(seen.insert(scope, (agent, isolation, id)), None);
            }
        }
    }
}
