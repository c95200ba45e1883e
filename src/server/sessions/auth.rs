//! Works out whose request this is.

use std::sync::Arc;

use actix_web::HttpRequest;
use actix_web::http::{StatusCode, header};
use subtle::ConstantTimeEq;

use super::{Access, Caller, Sessions, denied};
use crate::model::Result;
use crate::server::problem::Problem;
use crate::settings::{Secret, Settings};
use crate::support::data_dir;
use crate::support::runtime::random_id;

/// Bearer tokens, each with its access.
#[derive(Clone, Default)]
pub struct Tokens(Vec<(blake3::Hash, Access)>);

impl Tokens {
    /// The tenants' tokens, and the operator's. If the settings have none for the operator, it is
    /// read from the file `token` in the data directory, which is made the first time.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        Ok(Self::of_tenants(settings).with(&operator_token(settings)?, Access::operator()))
    }

    pub(crate) fn of_tenants(settings: &Settings) -> Self {
        settings.tenants.iter().fold(Self::default(), |tokens, (name, tenant)| {
            tokens.with(&tenant.token, Access::tenant(name))
        })
    }

    /// Adds a token.
    #[must_use]
    pub fn with(mut self, token: &Secret, access: Access) -> Self {
        self.0.push((blake3::hash(token.expose().as_bytes()), access));
        self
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
        for (known, access) in &self.0 {
            if known.as_bytes().ct_eq(offered.as_bytes()).into() {
                found = Some(access.clone());
            }
        }
        found.ok_or_else(|| refused("the token is not one of this server's; check HOLDOVER_TOKEN"))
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
        #[cfg(feature = "postgres")]
        if let Some(grant) = super::forward::vouched_grant(&self.holdover, request) {
            return Ok(Caller { sessions: self, grant: Arc::new(grant), is_forwarded: true });
        }
        let Access(grant) = (self.authenticate)(request)?;
        let detail = "your tenant's name is not valid; the server must give one of 1 to 256 bytes with no control characters";
        let grant = Arc::new(grant.admitted().ok_or_else(|| denied(detail))?);
        Ok(Caller { sessions: self, grant, is_forwarded: false })
    }
}
