//! The one table of routes, from which both the router and the OpenAPI document are made.

use actix_web::dev::HttpServiceFactory;
use actix_web::http::{Method, StatusCode, header};
use actix_web::middleware::from_fn;
use actix_web::{HttpRequest, Responder, ResponseError, Scope, web};
use holdover_actors::Receipt;

use super::handlers::{
    code, exec, files, history, leases, operations, oversight, ports, processes, scopes, terminals,
};
use super::openapi::Operation;
use crate::api::{FileEvent, Lines, ProcessInfo};
use crate::model::{
    CellOutput, CommandRecord, Event, FileDetails, FileInfo, GcReport, Preview, Reloaded,
    Resources, RunningProcess, ScopeStatus, Snapshot, TurnRecord, Usage, VerifyReport,
};
use crate::server::problem::Problem;
use crate::server::sessions::{Resource, transfers};
use crate::store::snapshot::Change;

#[cfg(feature = "mcp")]
use super::handlers::tools;
use super::wire::*;

macro_rules! route {
    ($method:ident $path:expr, $module:ident::$handler:ident, $summary:literal) => {
        Operation::new(
            Method::$method,
            $path,
            stringify!($module),
            stringify!($handler),
            $summary,
            || web::method(Method::$method).to($module::$handler),
        )
    };
}

#[rustfmt::skip]
pub fn all() -> Vec<Operation> {
    let mut table = vec![
        route!(POST "/v1/leases", leases::acquire, "Take a scope's sandbox").idempotent().body::<AcquireRequest>().gives::<Lease>(201),
        route!(POST "/v1/leases/{lease}/renew", leases::renew, "Put off a lease's expiry").gives::<Id>(200),
        route!(POST "/v1/leases/{lease}/release", leases::release, "Release a lease").query::<ReleaseQuery>().gives::<Receipt>(200).gives::<Id>(202),
        route!(POST "/v1/leases/{lease}/discard", leases::discard, "End a lease, and save nothing").gives_nothing(),
        route!(POST "/v1/leases/{lease}/pause", leases::pause, "Freeze a lease's processes, and save").gives::<Receipt>(200),
        route!(POST "/v1/leases/{lease}/resume", leases::resume, "Let a paused lease's processes run on").gives_nothing(),
        route!(PUT "/v1/leases/{lease}/allow", leases::set_allow, "Replace a lease's own allowlist").body::<AllowRequest>().gives_nothing(),
        route!(GET "/v1/holds/{hold}", leases::watch_hold, "Get a hold's state, or wait until it is wanted or ends").query::<HoldQuery>().gives::<HoldStatus>(200),
        route!(DELETE "/v1/holds/{hold}", leases::write_done, "End a hold").query::<EndHoldQuery>().gives_nothing(),
        route!(POST "/v1/commands/{command}/stdin", exec::stdin, "Feed a streamed command").query::<StdinQuery>().raw_body().gives_nothing(),
        route!(POST "/v1/commands/{command}/signal", exec::signal, "Signal a streamed command").body::<SignalRequest>().gives_nothing(),
    ];
    table.extend(["/v1/leases/{lease}", "/v1/holds/{hold}"].into_iter().flat_map(through));
    table.extend([
        route!(GET "/v1/scopes", scopes::list, "List scopes, in order of name").query::<ScopesQuery>().gives_list::<ScopeStatus>(),
        route!(GET "/v1/scopes/{scope}", scopes::get, "Get a scope's status").gives::<ScopeStatus>(200),
        route!(DELETE "/v1/scopes/{scope}", scopes::delete, "Delete a scope's container and all its data").gives_nothing(),
        route!(POST "/v1/scopes/{scope}/exec", exec::turn, "Acquire, run a command, and save").idempotent().body::<TurnRequest>().gives::<TurnAnswer>(200).streams::<Chunk>(),
        route!(POST "/v1/scopes/{scope}/cancel", leases::cancel_turn, "Stop the turn, or release the lease, that has this Idempotency-Key").idempotent().gives_nothing(),
        route!(POST "/v1/scopes/{scope}/release", scopes::release, "End a stuck lease").gives::<Released>(200),
        route!(POST "/v1/scopes/{scope}/stop", scopes::stop, "Save a scope and remove its container").gives_nothing(),
        route!(POST "/v1/scopes/{scope}/discard", scopes::discard, "Remove a scope's container without saving it").gives_nothing(),
        route!(PUT "/v1/scopes/{scope}/template", scopes::set_template, "Give a scope another template").body::<TemplateRequest>().gives::<ScopeStatus>(200),
        route!(GET "/v1/scopes/{scope}/snapshots", history::log, "List snapshots, newest first").gives_list::<Snapshot>(),
        route!(GET "/v1/scopes/{scope}/snapshots/{snapshot}/files", history::read, "Read a snapshot's file").limited(Resource::History).query::<PathQuery>().gives_bytes(),
        route!(GET "/v1/scopes/{scope}/snapshots/{snapshot}/files/list", history::list, "List a snapshot's folder").limited(Resource::History).query::<FolderQuery>().gives_list::<FileInfo>(),
        route!(GET "/v1/scopes/{scope}/snapshots/{snapshot}/tar", history::export, "Export a snapshot's folder").limited(Resource::Export).query::<FolderQuery>().gives_tar(),
        route!(GET "/v1/scopes/{scope}/diff", history::diff, "List what differs between two snapshots").limited(Resource::History).query::<DiffQuery>().gives_list::<Change>(),
        route!(GET "/v1/scopes/{scope}/patch", history::patch, "Get what differs as a patch for git").limited(Resource::Export).query::<DiffQuery>().gives_bytes(),
        route!(PUT "/v1/scopes/{scope}/names/{name}", history::name, "Name a snapshot, which keeps it").body::<SnapshotRequest>().gives::<SnapshotName>(200),
        route!(DELETE "/v1/scopes/{scope}/names/{name}", history::remove_name, "Take a name off its snapshot").gives_nothing(),
        route!(POST "/v1/scopes/{scope}/rollback", history::rollback, "Make an old snapshot current, as a new one").limited(Resource::Rewrite).body::<SnapshotRequest>().gives::<Snapshot>(200),
        route!(POST "/v1/scopes/{scope}/fork", history::fork, "Make a new scope out of a snapshot").limited(Resource::Rewrite).body::<ForkRequest>().gives::<Snapshot>(201),
        route!(POST "/v1/scopes/{scope}/upgrade", history::upgrade, "Move a scope to its template's image").optional_body::<UpgradeRequest>().gives::<Snapshot>(200),
        route!(POST "/v1/scopes/{scope}/import", history::import, "Replace the workspace with a tar").limited(Resource::Import).query::<TemplateQuery>().raw_body().gives::<Snapshot>(201),
        route!(GET "/v1/scopes/{scope}/processes", oversight::processes, "List every process that runs now").gives_list::<RunningProcess>(),
        route!(GET "/v1/scopes/{scope}/turns", oversight::turns, "List the latest turns with their phases, newest first").gives_list::<TurnRecord>(),
        route!(GET "/v1/scopes/{scope}/commands", oversight::commands, "Read the audit trail, newest first").limited(Resource::History).query::<CommandsQuery>().gives_list::<CommandRecord>(),
        route!(POST "/v1/scopes/{scope}/previews", oversight::create_preview, "Make a link to a port").body::<PreviewRequest>().gives::<NewPreview>(201),
        route!(GET "/v1/scopes/{scope}/previews", oversight::list_previews, "List the links that still work").gives_list::<Preview>(),
        route!(DELETE "/v1/scopes/{scope}/previews/{preview}", oversight::revoke_preview, "Revoke a link").gives_nothing(),
        route!(GET "/v1/usage", oversight::usage, "Get the tenant's usage, or for the operator every tenant's").gives_list::<Usage>(),
        route!(POST "/v1/reload", oversight::reload, "Read the settings again").gives::<Reloaded>(200),
        route!(GET "/v1/events", operations::events, "Follow the lifecycle's events").query::<EventsQuery>().streams::<Event>(),
        route!(POST "/v1/gc", operations::gc, "Remove what nothing needs").optional_body::<GcRequest>().gives::<GcReport>(200),
        route!(POST "/v1/verify", operations::verify, "Check stored data").limited(Resource::History).optional_body::<VerifyRequest>().gives::<VerifyReport>(200),
        route!(GET "/v1/doctor", operations::doctor, "Check the engine, the store and the catalog").gives::<Diagnosis>(200),
        route!(POST "/v1/doctor", operations::try_sandboxes, "Check those, and try a sandbox from its start to its restore").gives::<Diagnosis>(200),
        route!(GET "/metrics", operations::metrics, "Get the Prometheus metrics").gives_text("application/openmetrics-text"),
        route!(GET "/openapi.json", operations::spec, "Get this document").gives_any_json(),
    ]);
    #[cfg(feature = "mcp")]
    table.push(route!(POST "/v1/scopes/{scope}/tools/{tool}", tools::call, "Call one of the MCP tools, as a whole turn").query::<TemplateQuery>().any_json_body().gives::<crate::server::mcp::ToolAnswer>(200));
    table
}

/// What can be done through a lease, and equally through a hold.
#[rustfmt::skip]
fn through(handle: &str) -> Vec<Operation> {
    let at = |rest: &str| format!("{handle}/{rest}");
    vec![
        route!(POST at("holds"), leases::hold, "Keep the sandbox writable after the release").idempotent().body::<HoldRequest>().gives::<Id>(201),
        route!(POST at("children"), leases::child, "Take a hold with its own variables, whose processes end with it").idempotent().body::<ChildRequest>().gives::<Id>(201),
        route!(POST at("checkpoint"), leases::checkpoint, "Save now, and go on").gives::<Receipt>(200),
        route!(GET at("resources"), leases::resources, "Get what the sandbox uses").gives::<Resources>(200),
        route!(POST at("exec"), exec::exec, "Run a command").idempotent().body::<ExecRequest>().gives::<ExecAnswer>(200).streams::<Chunk>(),
        route!(POST at("code"), code::run, "Run a notebook cell").idempotent().body::<CodeRequest>().gives::<CellOutput>(200).streams::<Chunk>(),
        route!(POST at("cancel"), leases::cancel_call, "Stop the command or the cell, or give up the hold, that has this Idempotency-Key").idempotent().gives_nothing(),
        route!(GET at("files"), files::read, "Read a file").limited(Resource::File).query::<ReadQuery>().gives_bytes(),
        route!(PUT at("files"), files::write, "Write a file atomically").limited(Resource::File).query::<WriteQuery>().raw_body().gives_nothing(),
        route!(DELETE at("files"), files::remove, "Remove a file or a folder").query::<RemoveQuery>().gives_nothing(),
        route!(GET at("files/stat"), files::stat, "Describe a path").query::<PathQuery>().gives::<FileInfo>(200),
        route!(GET at("files/describe"), files::describe, "Describe a path or a folder's tree in full").limited(Resource::Search).query::<DescribeQuery>().gives_list::<FileDetails>(),
        route!(GET at("files/list"), files::list, "List a folder").query::<FolderQuery>().gives_list::<FileInfo>(),
        route!(GET at("files/watch"), files::watch, "Follow the changes under a folder").query::<WatchQuery>().streams::<FileEvent>(),
        route!(POST at("files/mkdir"), files::mkdir, "Make a folder and its parents").query::<ChangeFolderQuery>().gives_nothing(),
        route!(POST at("files/rename"), files::rename, "Move a file or a folder").body::<RenameRequest>().gives_nothing(),
        route!(GET at("files/lines"), files::lines, "Read some of a file's lines").query::<LinesQuery>().gives::<Lines>(200),
        route!(POST at("files/edit"), files::edit, "Replace text that a file has exactly once").body::<EditRequest>().gives_nothing(),
        route!(GET at("files/glob"), files::glob, "Find paths").limited(Resource::Search).query::<GlobQuery>().gives::<Paths>(200),
        route!(POST at("files/search"), files::search, "Find lines").limited(Resource::Search).body::<SearchRequest>().gives::<Matches>(200),
        route!(GET at("tar"), files::get_tar, "Download a folder").limited(Resource::Tar).query::<TarQuery>().gives_tar(),
        route!(PUT at("tar"), files::put_tar, "Unpack a tar into a folder").limited(Resource::Tar).query::<ChangeFolderQuery>().raw_body().gives_nothing(),
        route!(POST at("processes"), processes::start, "Start a background process").body::<ProcessRequest>().gives::<ProcessInfo>(201),
        route!(GET at("processes"), processes::list, "List background processes").gives_list::<ProcessInfo>(),
        route!(GET at("processes/{name}"), processes::get, "Get a process's state").gives::<ProcessInfo>(200),
        route!(DELETE at("processes/{name}"), processes::stop, "Stop a process and forget it").gives_nothing(),
        route!(GET at("processes/{name}/output"), processes::output, "Read or follow a process's output").query::<OutputQuery>().gives::<ProcessOutput>(200).streams::<ProcessOutput>(),
        route!(GET at("processes/{name}/attach"), terminals::attach, "Attach to a process, over a WebSocket").query::<AttachQuery>().upgrades(),
        route!(POST at("processes/{name}/stdin"), processes::stdin, "Feed a process").query::<StdinQuery>().raw_body().gives_nothing(),
        route!(POST at("processes/{name}/signal"), processes::signal, "Signal a process").body::<SignalRequest>().gives_nothing(),
        route!(POST at("processes/{name}/wait"), processes::wait, "Wait for a process to end").optional_body::<WaitRequest>().gives::<ProcessInfo>(200),
    ]
}

/// The one route that needs no authentication.
pub fn health() -> Operation {
    route!(GET "/healthz", operations::healthz, "Say whether Holdover can work")
        .unauthenticated()
        .gives::<Health>(200)
        .gives::<Health>(503)
}

pub fn open() -> impl HttpServiceFactory {
    resource(&[health()])
}

/// These carry other protocols, which the OpenAPI document does not describe.
pub fn register_ports(scope: Scope) -> Scope {
    let proxied = ["/v1/scopes/{scope}/ports/{port}", "/v1/scopes/{scope}/ports/{port}/{rest:.*}"];
    scope
        .service(web::resource(proxied).to(ports::proxy))
        .service(web::resource("/v1/scopes/{scope}/tunnels/{port}").get(ports::tunnel))
}

pub fn register(scope: Scope) -> Scope {
    let table = all();
    let paths = table.chunk_by(|a, b| a.path == b.path).map(resource);
    paths.fold(scope, Scope::service).default_service(web::to(async || {
        let detail =
            "there is no such route; /openapi.json lists them, and a `/` in a name is written %2F";
        Problem::new(StatusCode::NOT_FOUND, "route_not_found", detail).error_response()
    }))
}

/// The operations of one path.
fn resource(operations: &[Operation]) -> actix_web::Resource {
    let allowed =
        operations.iter().map(|operation| operation.method.as_str()).collect::<Vec<_>>().join(", ");
    let refuse = move |request: HttpRequest| {
        let detail = format!("this route takes {allowed}, not {:.20}", request.method().as_str());
        let problem = Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", detail);
        let response =
            problem.error_response().customize().insert_header((header::ALLOW, &*allowed));
        std::future::ready(response)
    };
    let resource = web::resource(operations[0].path.as_str()).default_service(web::to(refuse));
    operations.iter().fold(resource, |resource, operation| resource.route(route(operation)))
}

fn route(operation: &Operation) -> actix_web::Route {
    let route = (operation.route)();
    match operation.resource {
        Some(kind) => {
            route.wrap(from_fn(move |request, next| transfers::limit(kind, request, next)))
        }
        None => route,
    }
}
