//! E2B's protocol, so that its SDKs run on Holdover unchanged. docs/e2b.md has the mapping.
//!
//! An E2B sandbox is an [`entry`] in the catalog and a scope. While it is in use it has a [`session`],
//! which is a lease that saves itself. [`lifecycle`] makes every change to those, [`gate`] decides who
//! may ask and on which replica, and the other modules translate one group of routes each.

mod connect;
mod entry;
mod failure;
mod files;
mod filesystem;
mod gate;
mod interpreter;
mod lifecycle;
mod listing;
mod network;
mod processes;
mod sandboxes;
mod session;
mod snapshots;
mod tokens;
mod traffic;
mod watches;

use std::sync::Arc;

use actix_web::dev::{HttpServiceFactory, RequestHead};
use actix_web::http::header::HeaderMap;
use actix_web::middleware::from_fn;
use actix_web::{HttpRequest, guard, web};

use super::previews;
use super::sessions::{Sessions, drain_unread};
use crate::api::Holdover;
use failure::{Reply, unsupported};
pub use lifecycle::Sandboxes;
#[cfg(feature = "cli")]
pub use tokens::api_key;

/// The version of E2B's agent whose features these routes have.
const ENVD_VERSION: &str = "0.6.4";

/// The ports of that agent, and of the code interpreter.
const OWN_PORTS: [u16; 2] = [49983, 49999];

#[derive(PartialEq)]
enum Plane {
    /// Sandboxes' lives, with an API key.
    Control,
    /// Commands, files and cells, with one sandbox's access token.
    Inside,
    /// A server in a sandbox.
    Traffic,
}

/// The port and the sandbox that a host of the form `PORT-ID.DOMAIN` names.
fn addressed(holdover: &Holdover, head: &RequestHead) -> Option<(u16, String)> {
    let name = previews::name_in(holdover, head)?;
    name.split_once('-').and_then(|(port, id)| Some((port.parse().ok()?, id.to_owned())))
}

fn plane_of(holdover: &Holdover, head: &RequestHead) -> Option<Plane> {
    if previews::name_in(holdover, head).is_some() {
        let (port, _) = addressed(holdover, head)?;
        return Some(if OWN_PORTS.contains(&port) { Plane::Inside } else { Plane::Traffic });
    }
    match head.uri.path().split('/').nth(1)? {
        "sandboxes" | "snapshots" | "templates" | "default-templates" | "volumes"
        | "volumecontent" | "secrets" | "teams" | "api-keys" | "access-tokens" | "unstable"
        | "v2" | "v3" => Some(Plane::Control),
        "health"
        | "files"
        | "execute"
        | "contexts"
        | "process.Process"
        | "filesystem.Filesystem" => Some(Plane::Inside),
        _ => None,
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

async fn not_built(request: HttpRequest) -> Reply {
    Err(unsupported(format_args!("{:.20} {:.200}", request.method().as_str(), request.path())))
}

/// It takes only the requests that are E2B's.
pub fn service(
    sessions: web::Data<Sessions>,
    all: Option<Arc<Sandboxes>>,
) -> impl HttpServiceFactory {
    let plane = |wanted: Plane| {
        let (holdover, is_served) = (sessions.holdover.clone(), all.is_some());
        let is_wanted = guard::fn_guard(move |request| {
            is_served && plane_of(&holdover, request.head()).as_ref() == Some(&wanted)
        });
        let scope = web::scope("").guard(is_wanted).app_data(sessions.clone());
        all.iter().fold(scope, |scope, all| scope.app_data(web::Data::from(all.clone())))
    };
    let control = plane(Plane::Control)
        .route("/sandboxes", web::post().to(sandboxes::create))
        .route("/v2/sandboxes", web::post().to(sandboxes::create))
        .route("/sandboxes", web::get().to(listing::running))
        .route("/v2/sandboxes", web::get().to(listing::sandboxes))
        .route("/sandboxes/metrics", web::get().to(not_built))
        .route("/sandboxes/{id}", web::get().to(listing::info))
        .route("/sandboxes/{id}", web::delete().to(sandboxes::kill))
        .route("/sandboxes/{id}/connect", web::post().to(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", web::post().to(sandboxes::connect))
        .route("/sandboxes/{id}/resume", web::post().to(sandboxes::connect))
        .route("/sandboxes/{id}/pause", web::post().to(sandboxes::pause))
        .route("/sandboxes/{id}/timeout", web::post().to(sandboxes::set_timeout))
        .route("/sandboxes/{id}/paused-retention", web::put().to(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", web::put().to(sandboxes::set_network))
        .route("/sandboxes/{id}/metrics", web::get().to(listing::metrics))
        .route("/sandboxes/{id}/fork", web::post().to(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", web::post().to(snapshots::create))
        .route("/snapshots", web::get().to(snapshots::list))
        .route("/templates/{id}", web::delete().to(snapshots::delete))
        .default_service(web::to(not_built))
        .wrap(from_fn(gate::control))
        .wrap(from_fn(drain_unread));
    let inside = plane(Plane::Inside)
        .route("/files", web::get().to(files::read))
        .route("/files", web::post().to(files::write))
        .route("/process.Process/Start", web::post().to(processes::start))
        .route("/process.Process/Connect", web::post().to(processes::connect))
        .route("/process.Process/StreamInput", web::post().to(processes::stream_input))
        .route("/process.Process/{method}", web::post().to(processes::unary))
        .route("/filesystem.Filesystem/WatchDir", web::post().to(watches::stream))
        .route("/filesystem.Filesystem/{method}", web::post().to(filesystem::unary))
        .route("/execute", web::post().to(interpreter::execute))
        .route("/contexts", web::get().to(interpreter::list))
        .route("/contexts", web::post().to(interpreter::create))
        .route("/contexts/{id}", web::delete().to(interpreter::remove))
        .route("/contexts/{id}/restart", web::post().to(interpreter::restart))
        .default_service(web::to(not_built))
        .wrap(from_fn(gate::inside))
        .wrap(from_fn(drain_unread));
    let traffic = plane(Plane::Traffic).default_service(web::to(traffic::serve));
    (control, inside, traffic.wrap(from_fn(drain_unread)))
}
