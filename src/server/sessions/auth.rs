//! Works out whose request this is.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use actix_web::http::{StatusCode, header};
use actix_web::{HttpMessage, HttpRequest};
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

use super::{Access, Caller, Sessions, denied};
use crate::model::Result;
use crate::server::problem::Problem;
use crate::settings::{Secret, Settings};
use crate::support::data_dir;
use crate::support::runtime::{lock, random_id};

/// Bearer tokens, each with its access. Clones share them, so that one can [`replace`](Self::replace) them.
#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<Vec<Token>>>);

#[derive(Clone)]
struct Token {
    hash: blake3::Hash,
    access: Access,
    revoked: CancellationToken,
}

/// Left in a request by its token, and cancelled when that is taken away.
pub struct Revocation(pub CancellationToken);

impl Tokens {
    /// The tenants' tokens, and the operator's. If the settings have none for the operator, it is
    /// read from the file `token` in the data directory, which is made the first time.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let operators = [operator_token(settings)?].into_iter().chain(settings.tokens.clone());
        Ok(operators
            .fold(Self::of_tenants(settings), |all, token| all.with(&token, Access::operator())))
    }

    pub(crate) fn of_tenants(settings: &Settings) -> Self {
        let each = settings
            .tenants
            .iter()
            .flat_map(|(name, it)| it.all_tokens().map(move |token| (name, token)));
        each.fold(Self::default(), |all, (name, token)| all.with(token, Access::tenant(name)))
    }

    /// These tokens and one more. Clones that were made before do not get it.
    #[must_use]
    pub fn with(self, token: &Secret, access: Access) -> Self {
        let mut all = Arc::try_unwrap(self.0)
            .map_or_else(|shared| lock(&shared).clone(), |own| std::mem::take(&mut *lock(&own)));
        let hash = blake3::hash(token.expose().as_bytes());
        all.push(Token { hash, access, revoked: CancellationToken::new() });
        Self(Arc::new(all.into()))
    }

    /// Puts other tokens in the place of these. Each that goes, or gets another access, has its open
    /// requests, streams and WebSockets ended.
    pub fn replace(&self, others: &Self) {
        let mut new = lock(&others.0).clone();
        let mut current = lock(&self.0);
        let mut old: HashMap<_, _> =
            current.drain(..).map(|token| ((token.hash, token.access.0), token.revoked)).collect();
        for token in &mut new {
            token.revoked = old.remove(&(token.hash, token.access.0.clone())).unwrap_or_default();
        }
        *current = new;
        old.values().for_each(CancellationToken::cancel);
    }

    /// Hashes are compared, all of them, so that the time taken tells nothing of any token.
    pub(crate) fn access_of(&self, request: &HttpRequest) -> Result<Access, Problem> {
        let refused = |why| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
        let given = request.headers().get(header::AUTHORIZATION);
        let (_, token) = given
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refused("send the header `Authorization: Bearer TOKEN`"))?;
        let (offered, mut found) = (blake3::hash(token.trim().as_bytes()), None);
        for known in lock(&self.0).iter() {
            if known.hash.as_bytes().ct_eq(offered.as_bytes()).into() {
                found = Some(known.clone());
            }
        }
        let found = found.ok_or_else(|| {
            refused("the token is not one of this server's; check HOLDOVER_TOKEN")
        })?;
        request.extensions_mut().insert(Revocation(found.revoked));
        Ok(found.access)
    }
}

fn operator_token(settings: &Settings) -> Result<Secret> {
    if let Some(token) = &settings.token {
        return Ok(token.clone());
    }
    data_dir::prepare(&settings.data_dir)?;
    data_dir::kept_line(&settings.data_dir.join("token"), || random_id() + &random_id())
        .map(Secret::new)
}

impl Sessions {
    /// The caller for whom another replica vouches, or else the one that the gateway's function names.
    pub fn identify(self: Arc<Self>, request: &HttpRequest) -> actix_web::Result<Caller> {
        let traceparent =
            request.headers().get("traceparent").and_then(|it| it.to_str().ok()).map(Into::into);
        #[cfg(feature = "postgres")]
        if let Some(grant) = super::forward::vouched_grant(&self.holdover, request) {
            return Ok(Caller {
                sessions: self,
                grant: Arc::new(grant),
                is_forwarded: true,
                traceparent,
            });
        }
        let Access(grant) = (self.authenticate)(request)?;
        let detail = "your tenant's name is not valid; the server must give one of 1 to 256 bytes with no control characters";
        let grant = Arc::new(grant.admitted().ok_or_else(|| denied(detail))?);
        Ok(Caller { sessions: self, grant, is_forwarded: false, traceparent })
    }

    /// Whoever has a preview's link. A tenant's visitors have one share between them, and reach no scope.
    pub fn visitor(self: Arc<Self>, scope: &holdover_actors::Scope) -> Caller {
        let Access(grant) = Access::tenant(scope.tenant()).scopes([""; 0]);
        Caller { sessions: self, grant: Arc::new(grant), is_forwarded: false, traceparent: None }
    }

    /// Whoever has shown a token of the scope's own sandbox. They draw on its tenant's shares.
    #[cfg(feature = "e2b")]
    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    pub fn delegate(
        self: Arc<Self>,
        scope: &holdover_actors::Scope,
        request: &HttpRequest,
    ) -> Caller {
        #[cfg(feature = "postgres")]
        let is_forwarded = super::forward::vouched_grant(&self.holdover, request).is_some();
        #[cfg(not(feature = "postgres"))]
        let is_forwarded = false;
        let Access(grant) = Access::tenant(scope.tenant());
        Caller { sessions: self, grant: Arc::new(grant), is_forwarded, traceparent: None }
    }
}
