//! What happens to a request before its route: authentication, and forwarding in a cluster.

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::{StatusCode, header};
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use percent_encoding::percent_decode_str;

use crate::server::problem::Problem;
use crate::server::sessions::{
    Answer, Caller, Revocation, Sessions, cut_off, denied, invalid, until,
};
#[cfg(feature = "postgres")]
use crate::server::sessions::{Request, forward, forward::Subject};

/// The middleware in front of every route but `/healthz` and the page. It leaves the caller in the
/// request, or gives the answer of the replica to which the request belongs.
pub async fn guard(
    sessions: web::Data<Sessions>,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let caller = match sessions.into_inner().identify(request.request()) {
        Ok(caller) => caller,
        Err(error) => return Ok(request.error_response(error)),
    };
    let revocation = request.extensions_mut().remove::<Revocation>();
    let Some(Revocation(revoked)) = revocation else { return admit(caller, request, next).await };
    let served = cut_off(&revoked, request.take_payload(), async |payload| {
        request.set_payload(payload);
        let (request, response) = admit(caller, request, next).await?.into_parts();
        Ok(ServiceResponse::new(request, until(&revoked, response)))
    });
    let revoked =
        || Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", "the token has been revoked");
    served.await.ok_or_else(revoked)?
}

#[cfg_attr(not(feature = "postgres"), allow(unused_mut))]
async fn admit(
    caller: Caller,
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let admit = async {
        request.extensions_mut().insert(caller.clone());
        if !caller.is_forwarded {
            check(request.request())?;
            #[cfg(feature = "postgres")]
            return elsewhere(&mut request).await;
        }
        actix_web::Result::<Option<HttpResponse>>::Ok(None)
    };
    match admit.await {
        Ok(None) => next.call(request).await,
        Ok(Some(answer)) => Ok(request.into_response(answer)),
        Err(error) => Ok(request.error_response(error)),
    }
}

/// The checks that only the replica that the client called can make.
fn check(request: &HttpRequest) -> Answer<()> {
    // A sandbox's page has this origin, and a browser may add the user's credentials by itself.
    let is_proxied = request.match_info().unprocessed().split('/').nth(4) == Some("ports");
    if !is_proxied && request.headers().get(header::ORIGIN).is_some_and(|origin| origin == "null") {
        return Err(denied("a page with no origin of its own cannot use the API"));
    }
    #[cfg(feature = "mcp")]
    if request.match_info().unprocessed() == "/mcp" {
        crate::server::mcp::http::check_origin(request)?;
    }
    // Otherwise it would be decoded lossily, and different names would become the same.
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let decoded = percent_decode_str(target).decode_utf8();
    decoded.map(drop).map_err(|_| invalid("the URL is not UTF-8 once decoded"))
}

/// Another replica's answer, or `None` if the request is to be served here. One that names no
/// scope properly is left for its handler to refuse.
#[cfg(feature = "postgres")]
async fn elsewhere(service: &mut ServiceRequest) -> actix_web::Result<Option<HttpResponse>> {
    #[derive(serde::Deserialize)]
    struct Named {
        scope: String,
    }

    let request = service.extract::<Request>().await?;
    let Some(cluster) = forward::cluster_of(request.holdover()) else { return Ok(None) };
    let steps: Vec<&str> = forward::own_path(&request.http).split('/').skip(1).collect();
    let is_post = request.http.method() == "POST";
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut read_body = async || {
        let body = request.body(service.take_payload()).await;
        body.inspect(|body| service.set_payload(body.clone().into()))
    };
    let subject = match steps[..] {
        ["v1", "leases"] if is_post => {
            let body = read_body().await?;
            let Ok(Named { scope }) = serde_json::from_slice(&body) else { return Ok(None) };
            Subject::Acquire(scope, body)
        }
        ["v1", "leases" | "holds" | "commands", id, ..] => Subject::Id(id.into()),
        // Any replica can serve these.
        ["v1", "scopes", _, "snapshots" | "diff" | "names" | "previews", ..] => return Ok(None),
        ["v1", "scopes", scope, "exec"] if is_post => {
            Subject::Turn(decoded(scope), read_body().await?)
        }
        ["v1", "scopes", scope, ..] => Subject::Scope(decoded(scope)),
        #[cfg(feature = "mcp")]
        ["mcp"] => match request.query() {
            Ok(crate::server::mcp::http::Query { scope, .. }) => Subject::Scope(scope),
            Err(_) => return Ok(None),
        },
        _ => return Ok(None),
    };
    Ok(forward::Route { request: &request, cluster, subject }.follow(service.parts_mut().1).await?)
}
