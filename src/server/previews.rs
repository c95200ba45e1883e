//! Serves previews: links that need no token, each to one port of one sandbox, on an origin of its own.
//!
//! A preview is chosen by the request's host, before any route. It never passes through the API, on
//! this replica or on another, so it has no tenant's authority.

use std::time::Duration;

use actix_web::dev::{HttpServiceFactory, Payload, RequestHead};
use actix_web::http::header::{self, HeaderValue};
use actix_web::middleware::from_fn;
use actix_web::{HttpRequest, HttpResponse, guard, web};
use holdover_actors::Scope;
use tokio_util::sync::CancellationToken;

#[cfg(feature = "postgres")]
use super::sessions::forward;
use super::sessions::{
    Answer, Resource, Sessions, cut_off, drain_unread, keep_until_sent, relay, until,
};
use crate::api::Holdover;
use crate::model::{Error, Preview, Result, root_cause};
use crate::network::Tunnel;
use crate::settings::PreviewDomain;
use crate::support::runtime::random_id;

const NAME_LENGTH: usize = 32;
/// How soon an open connection notices that its link is gone, whichever replica revoked it.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// From another replica: the preview's name, and a signature. That alone then says what the request is.
#[cfg(feature = "postgres")]
const PASSED_ON: &str = "holdover-preview";

fn id_of(name: &str) -> String {
    blake3::hash(name.as_bytes()).to_hex()[..NAME_LENGTH].to_owned()
}

/// Makes a preview, and gives its URL. `api` is the request that asked for it.
pub async fn create(
    holdover: &Holdover,
    scope: &Scope,
    port: u16,
    ttl: Duration,
    api: &HttpRequest,
) -> Result<(Preview, String)> {
    // A random id has 122 bits, and a few of its digits are fixed.
    let (name, scope_id) = (id_of(&(random_id() + &random_id())), holdover.scope_id(scope).await?);
    let id = id_of(&name);
    let preview = holdover
        .with_core(async move |core| core.catalog.add_preview(&scope_id, &id, port, ttl).await)
        .await?;
    let (scheme, domain) = domain(holdover, api)?;
    Ok((preview, format!("{scheme}://{name}.{domain}/")))
}

/// The scheme of previews, and their domain with its port, for a client that made the request `api`.
pub fn domain(holdover: &Holdover, api: &HttpRequest) -> Result<(&'static str, String)> {
    let domain = PreviewDomain::parse(&holdover.current_settings().preview_domain);
    let domain = domain.ok_or_else(|| Error::settings("`preview_domain` is not valid"))?;
    let own = api.connection_info();
    let own_port =
        || own.host().rsplit_once(':')?.1.parse().ok().filter(|_| domain.scheme.is_none());
    let port =
        domain.port.or_else(own_port).map(|port: u16| format!(":{port}")).unwrap_or_default();
    let scheme = domain.scheme.unwrap_or(if own.scheme() == "https" { "https" } else { "http" });
    Ok((scheme, domain.name + &port))
}

/// The name of the preview that a request is for, whether or not there is one of that name.
pub fn name_in(holdover: &Holdover, head: &RequestHead) -> Option<String> {
    #[cfg(feature = "postgres")]
    if let Some(name) = passed_on(holdover, head) {
        return Some(name.to_owned());
    }
    let hosts = head.headers.get_all(header::HOST).filter_map(|host| host.to_str().ok());
    hosts.chain(head.uri.host()).filter(|host| host.len() > NAME_LENGTH).find_map(|host| {
        let domain = PreviewDomain::parse(&holdover.current_settings().preview_domain)?.name;
        let host = host.split(':').next()?.trim_end_matches('.').to_ascii_lowercase();
        let labels = host.strip_suffix(&domain)?.strip_suffix('.')?;
        let last = labels.rsplit(['.', '-']).next()?;
        (last.len() == NAME_LENGTH && last.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| labels.to_owned())
    })
}

/// Takes every request that is for a preview.
pub fn service(sessions: web::Data<Sessions>) -> impl HttpServiceFactory {
    let holdover = sessions.holdover.clone();
    let is_preview = guard::fn_guard(move |request| name_in(&holdover, request.head()).is_some());
    web::scope("")
        .guard(is_preview)
        .app_data(sessions)
        .default_service(web::to(serve))
        .wrap(from_fn(drain_unread))
}

async fn target(holdover: &Holdover, name: &str) -> Result<(Scope, u16)> {
    let id = id_of(name);
    holdover
        .with_core(async move |core| core.catalog.preview_target(&id).await)
        .await?
        .ok_or(Error::PreviewNotFound)
}

async fn serve(
    sessions: web::Data<Sessions>,
    request: HttpRequest,
    payload: web::Payload,
) -> Answer {
    let holdover = sessions.holdover.clone();
    let name = name_in(&holdover, request.head()).ok_or(Error::PreviewNotFound)?;
    let (scope, port) = target(&holdover, &name).await?;
    let link = sessions.links.get_or(name.clone(), || {
        let gone = CancellationToken::new();
        let (watched, cut, name) = (holdover.clone(), gone.clone(), name.clone());
        let watch = async move {
            // A link that cannot be checked does not count either.
            loop {
                tokio::time::sleep(CHECK_INTERVAL).await;
                if target(&watched, &name).await.is_err() {
                    return cut.cancel();
                }
            }
        };
        (gone, holdover.io().spawn(watch))
    });
    let (gone, slot) =
        (link.0.clone(), sessions.into_inner().visitor(&scope).take(Resource::Request, 1).await?);
    let visit = Visit { holdover: &holdover, scope: &scope, port, name: &name, request: &request };
    let connect = async { Ok(holdover.connect(&scope, port).await?) };
    let served = cut_off(&gone, payload.into_inner(), async |payload| {
        visit.pass_on(payload, connect, &[]).await
    });
    Ok(until(&gone, keep_until_sent(served.await.ok_or(Error::PreviewNotFound)??, (slot, link))))
}

/// One request to a preview.
pub struct Visit<'a> {
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub holdover: &'a Holdover,
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub scope: &'a Scope,
    pub port: u16,
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub name: &'a str,
    pub request: &'a HttpRequest,
}

impl Visit<'_> {
    /// Sends it to the replica that has the scope, or else through `connect`, without the `private` headers.
    pub async fn pass_on(
        &self,
        payload: Payload,
        connect: impl Future<Output = Answer<Tunnel>>,
        private: &[&str],
    ) -> Answer {
        let (request, failed) =
            (self.request, |error: relay::Failure| Error::PortFailed(root_cause(&*error)));
        let head = |left_out: &[&str]| {
            let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
            let head = relay::head(request, target, |name| {
                !name.starts_with("holdover-") && !left_out.contains(&name)
            });
            // HTTP/2 has no such header.
            let host =
                request.uri().authority().filter(|_| !request.headers().contains_key(header::HOST));
            host.into_iter().fold(head, |head, host| head.header("host", host.as_str()))
        };
        // If the owner cannot be reached, this replica waits for the scope, as it does for any request.
        #[cfg(feature = "postgres")]
        if let Some(cluster) = forward::cluster_of(self.holdover)
            && passed_on(self.holdover, request.head()).is_none()
            && let Some(peer) = forward::owner_of(self.holdover, self.scope).await?
            && let Ok((stream, _)) = forward::connect(self.holdover, cluster, &peer).await
        {
            let head = head(&[])
                .header(PASSED_ON, format!("{} {}", self.name, signature(cluster, self.name)));
            let relayed = relay::send(stream, head, request, payload).await;
            return Ok(relayed.map_err(failed)?.respond(|_| true).await.map_err(failed)?);
        }
        let relayed = relay::send(connect.await?, head(private), request, payload).await;
        let mut response = relayed.map_err(failed)?.respond(is_confined).await.map_err(failed)?;
        confine(&mut response, self.port);
        Ok(response)
    }
}

#[cfg(feature = "postgres")]
fn signature(cluster: &crate::store::catalog::Cluster, name: &str) -> blake3::Hash {
    let key = blake3::derive_key("holdover previews 1", cluster.secret.expose().as_bytes());
    blake3::keyed_hash(&key, name.as_bytes())
}

/// The name of the preview, if another replica has passed the request on.
#[cfg(feature = "postgres")]
fn passed_on<'a>(holdover: &Holdover, head: &'a RequestHead) -> Option<&'a str> {
    let (name, signed) = head.headers.get(PASSED_ON)?.to_str().ok()?.split_once(' ')?;
    // Hashes compare in constant time.
    (blake3::Hash::from_hex(signed).ok()? == signature(forward::cluster_of(holdover)?, name))
        .then_some(name)
}

/// Whether a header of the answer acts only on the preview's own origin.
fn is_confined(name: &str) -> bool {
    !matches!(name, "clear-site-data" | "set-cookie2" | "alt-svc" | "x-sendfile")
        && !name.starts_with("x-accel-")
        && !name.starts_with("holdover-")
}

fn confine(response: &mut HttpResponse, port: u16) {
    let headers = response.headers_mut();
    // Without a domain, a cookie is for this host alone.
    for cookie in headers.remove(header::SET_COOKIE) {
        let is_domain = |attribute: &[u8]| {
            let name = attribute.split(|byte| *byte == b'=').next().unwrap_or_default();
            name.trim_ascii().eq_ignore_ascii_case(b"domain")
        };
        let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
        let kept = Vec::from_iter(
            parts.filter(|(at, part)| *at == 0 || !is_domain(part)).map(|(_, part)| part),
        );
        HeaderValue::from_bytes(&kept.join(&b';'))
            .into_iter()
            .for_each(|cookie| headers.append(header::SET_COOKIE, cookie));
    }
    let location =
        headers.get(header::LOCATION).and_then(|to| url::Url::parse(to.to_str().ok()?).ok());
    let own =
        location.filter(|to| super::is_loopback(to) && to.port_or_known_default() == Some(port));
    if let Some(Ok(path)) = own
        .map(|to| format!("/{}", to[url::Position::BeforePath..].trim_start_matches('/')).parse())
    {
        headers.insert(header::LOCATION, path);
    }
    // The link is the key, so other sites are not told of it.
    if !headers.contains_key(header::REFERRER_POLICY) {
        headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("same-origin"));
    }
}
