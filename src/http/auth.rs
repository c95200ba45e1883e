//! Works out whose request this is.

use actix_web::body::MessageBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::{StatusCode, header};
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpRequest, web};
use subtle::ConstantTimeEq;

use super::State;
use super::extract::invalid;
use crate::runtime::random_id;
use crate::web::Problem;
use crate::{Result, Scope, Secret, Settings, data_dir};

/// Bearer tokens, each with its tenant.
#[derive(Clone, Default)]
pub struct Tokens(Vec<(blake3::Hash, String)>);

impl Tokens {
    /// The tenants' tokens, and the operator's. If the settings have none for the operator, it is
    /// read from the file `token` in the data directory, which is made the first time.
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        Ok(Self::of_tenants(settings).with(&operator_token(settings)?, Scope::DEFAULT_TENANT))
    }

    pub(crate) fn of_tenants(settings: &Settings) -> Self {
        settings
            .tenants
            .iter()
            .fold(Self::default(), |tokens, (name, tenant)| tokens.with(&tenant.token, name))
    }

    /// Adds a token.
    #[must_use]
    pub fn with(mut self, token: &Secret, tenant: &str) -> Self {
        self.0.push((blake3::hash(token.expose().as_bytes()), tenant.to_owned()));
        self
    }

    /// Hashes are compared, all of them, so that the time taken tells nothing of any token.
    pub(super) fn tenant_of(&self, request: &HttpRequest) -> Result<String, Problem> {
        let refused = |why| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", why);
        let credentials = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, token) = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refused("send the header `Authorization: Bearer TOKEN`"))?;
        let offered = blake3::hash(token.trim().as_bytes());
        let matching = |found, (known, tenant): &(blake3::Hash, String)| {
            if known.as_bytes().ct_eq(offered.as_bytes()).into() {
                Some(tenant.clone())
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

/// The tenant of an authenticated request.
#[derive(Clone)]
pub struct Tenant(pub String);

pub async fn guard(
    state: web::Data<State>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> actix_web::Result<ServiceResponse> {
    #[cfg(feature = "postgres")]
    if let Some(tenant) = super::forward::vouched_tenant(&state.holdover, request.request()) {
        request.extensions_mut().insert(Tenant(tenant));
        return Ok(next.call(request).await?.map_into_boxed_body());
    }
    let admit = || -> actix_web::Result<Tenant> {
        let tenant = (state.authenticate)(request.request())?;
        // A sandbox's page has this origin, and a browser may add the user's credentials by itself.
        let is_proxied = request.match_info().unprocessed().split('/').nth(4) == Some("ports");
        if !is_proxied
            && request.headers().get(header::ORIGIN).is_some_and(|origin| origin == "null")
        {
            return Err(Problem::new(
                StatusCode::FORBIDDEN,
                "permission_denied",
                "a page with no origin of its own cannot use the API",
            )
            .into());
        }
        // Otherwise it would be decoded lossily, and different names would become the same.
        let target = request.uri().path_and_query().map_or("", |target| target.as_str());
        percent_encoding::percent_decode_str(target)
            .decode_utf8()
            .map_err(|_| invalid("the URL is not UTF-8 once decoded"))?;
        Ok(Tenant(tenant))
    };
    match admit() {
        Ok(tenant) => {
            #[cfg(feature = "postgres")]
            let request = {
                let mut request = request;
                let caller = super::extract::Caller {
                    state: state.into_inner(),
                    tenant: tenant.0.clone(),
                    request: request.request().clone(),
                };
                match super::forward::elsewhere(caller, &mut request).await {
                    Ok(None) => request,
                    Ok(Some(answer)) => return Ok(request.into_response(answer)),
                    Err(problem) => return Ok(request.error_response(problem)),
                }
            };
            request.extensions_mut().insert(tenant);
            Ok(next.call(request).await?.map_into_boxed_body())
        }
        Err(error) => Ok(request.error_response(error)),
    }
}
