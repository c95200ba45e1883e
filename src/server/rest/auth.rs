//! Works out whose request this is.

use std::sync::Arc;

use actix_web::body::MessageBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::{StatusCode, header};
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpRequest, web};
use subtle::ConstantTimeEq;

use super::State;
use super::access::{Access, Grant, denied};
use super::extract::invalid;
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
    pub(super) fn access_of(&self, request: &HttpRequest) -> Result<Access, Problem> {
        let refused = |why| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
        let credentials = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, token) = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refused("send the header `Authorization: Bearer TOKEN`"))?;
        let offered = blake3::hash(token.trim().as_bytes());
        let matching = |found, (known, access): &(blake3::Hash, Access)| {
            if known.as_bytes().ct_eq(offered.as_bytes()).into() {
                Some(access.clone())
            } else {
                found
            }
        };
        self.0
            .iter()
            .fold(None, matching)
            .ok_or_else(|| refused("the token is not one of this server's; check HOLDOVER_TOKEN"))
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

/// The middleware in front of every route but `/healthz`. It leaves the caller's [`Grant`] in the
/// request, or gives the answer of the replica to which the request belongs.
pub async fn guard(
    state: web::Data<State>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> actix_web::Result<ServiceResponse> {
    #[cfg(feature = "postgres")]
    if let Some(grant) = super::forward::vouched_grant(&state.holdover, request.request()) {
        request.extensions_mut().insert(Arc::new(grant));
        return Ok(next.call(request).await?.map_into_boxed_body());
    }
    let grant = match admit(&state, request.request()) {
        Ok(grant) => Arc::new(grant),
        Err(error) => return Ok(request.error_response(error)),
    };
    #[cfg(feature = "postgres")]
    let request = {
        let mut request = request;
        let caller = super::extract::Caller {
            state: state.into_inner(),
            grant: grant.clone(),
            request: request.request().clone(),
        };
        match super::forward::elsewhere(caller, &mut request).await {
            Ok(None) => request,
            Ok(Some(answer)) => return Ok(request.into_response(answer)),
            Err(problem) => return Ok(request.error_response(problem)),
        }
    };
    request.extensions_mut().insert(grant);
    Ok(next.call(request).await?.map_into_boxed_body())
}

/// The checks that only the replica that the client called can make.
fn admit(state: &State, request: &HttpRequest) -> actix_web::Result<Grant> {
    let Access(grant) = (state.authenticate)(request)?;
    let Some(grant) = grant.admitted() else {
        let detail = "your tenant's name is not valid; the server must give one of 1 to 256 bytes with no control characters";
        return Err(denied(detail).into());
    };
    // A sandbox's page has this origin, and a browser may add the user's credentials by itself.
    let is_proxied = request.match_info().unprocessed().split('/').nth(4) == Some("ports");
    if !is_proxied && request.headers().get(header::ORIGIN).is_some_and(|origin| origin == "null") {
        return Err(denied("a page with no origin of its own cannot use the API").into());
    }
    #[cfg(feature = "mcp")]
    if request.match_info().unprocessed() == "/mcp" {
        super::handlers::mcp::check_origin(request)?;
    }
    // Otherwise it would be decoded lossily, and different names would become the same.
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    percent_encoding::percent_decode_str(target)
        .decode_utf8()
        .map_err(|_| invalid("the URL is not UTF-8 once decoded"))?;
    Ok(grant)
}
