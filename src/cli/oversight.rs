//! `ps`, `log --commands`, `usage`, `reload`, `preview`, `ui` and `e2b env`.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Outcome;
use super::args::{Format, Global};
use super::client::{Client, Fetch, millis};
use super::connect::{self, Needs};
use super::output::{self, or_dash, size};
use crate::model::{CommandRecord, Preview, Reloaded, RunningProcess, Usage};
use crate::server::e2b;
use crate::server::rest::wire;
use crate::settings::PreviewDomain;

fn duration(millis: u64) -> String {
    let shown = if millis < 1000 { millis } else { millis / 1000 * 1000 };
    humantime::format_duration(Duration::from_millis(shown)).to_string().replace(' ', "")
}

pub async fn processes(client: &Client, scope: &str, format: Format) -> Outcome {
    let all: Vec<RunningProcess> = client.scope(scope)?.get("/processes").answer().await?;
    let header = ["PID", "PARENT", "UID", "STATE", "ELAPSED", "CPU", "MEMORY", "NAME", "COMMAND"];
    let row = |it: &RunningProcess| {
        let [pid, parent, uid] = [it.pid, it.parent, it.uid].map(|number| number.to_string());
        let (elapsed, cpu, name) =
            (duration(it.elapsed_ms), duration(it.cpu_ms), or_dash(it.name.as_ref()));
        [
            pid,
            parent,
            uid,
            it.state.clone(),
            elapsed,
            cpu,
            size(it.memory_bytes),
            name,
            it.command.clone(),
        ]
    };
    format.show(&all, Some(header), all.iter().map(row))
}

pub async fn commands(client: &Client, scope: &str, format: Format) -> Outcome {
    let mut all = Vec::<CommandRecord>::new();
    loop {
        let query = wire::CommandsQuery { before: all.last().map(|last| last.id), limit: None };
        let page: Vec<CommandRecord> =
            client.scope(scope)?.get("/commands").query(&query).answer().await?;
        if page.is_empty() {
            break;
        }
        all.extend(page);
    }
    if all.is_empty() && !format.json {
        say!("nothing is recorded; a template records commands only with `audit = true`");
    }
    let row = |it: &CommandRecord| {
        let (took, result) = (or_dash(it.duration_ms.map(duration)), or_dash(it.result.as_ref()));
        [
            output::time(it.at),
            or_dash(it.label.as_ref()),
            it.kind.clone(),
            took,
            result,
            it.command.clone(),
        ]
    };
    format.show(
        &all,
        Some(["TIME", "LABEL", "KIND", "TOOK", "RESULT", "COMMAND"]),
        all.iter().map(row),
    )
}

pub async fn usage(client: &Client, format: Format) -> Outcome {
    let all: Vec<Usage> = client.get("/v1/usage").answer().await?;
    let row = |it: &Usage| {
        let (stored, quota) = (size(it.stored_bytes), or_dash(it.max_stored_bytes.map(size)));
        [
            it.tenant.clone(),
            it.sandboxes.to_string(),
            it.scopes.to_string(),
            or_dash(it.max_scopes),
            stored,
            quota,
        ]
    };
    format.show(
        &all,
        Some(["TENANT", "SANDBOXES", "SCOPES", "QUOTA", "STORED", "QUOTA"]),
        all.iter().map(row),
    )
}

pub async fn reload(client: &Client) -> Outcome {
    let Reloaded { needs_restart } = client.post("/v1/reload").answer().await?;
    match needs_restart.join(", ") {
        keys if keys.is_empty() => output::print("reloaded\n"),
        keys => output::print(format!(
            "reloaded, but these keep their old values until a restart: {keys}\n"
        )),
    }
}

pub async fn preview(
    client: &Client,
    scope: &str,
    port: u16,
    ttl: Option<Duration>,
    format: Format,
) -> Outcome {
    let body = wire::PreviewRequest { port, ttl_ms: ttl.map(millis) };
    let made: wire::NewPreview =
        client.scope(scope)?.post("/previews").json(&body).answer().await?;
    if !format.json {
        say!(
            "it works until {}; `--revoke {}` ends it sooner",
            output::time(made.preview.expires_at),
            made.preview.id
        );
    }
    format.show(&made, None, [[made.url.clone()]])
}

pub async fn previews(client: &Client, scope: &str, format: Format) -> Outcome {
    let all: Vec<Preview> = client.scope(scope)?.get("/previews").answer().await?;
    let row = |it: &Preview| [it.id.clone(), it.port.to_string(), output::time(it.expires_at)];
    format.show(&all, Some(["ID", "PORT", "EXPIRES"]), all.iter().map(row))
}

/// The token is in the fragment, which a browser sends to no server.
pub async fn page(global: &Global) -> Outcome {
    let server = connect::connect(global, Needs::RunningServer).await?.server;
    let token = utf8_percent_encode(&server.token, NON_ALPHANUMERIC);
    output::print(format!("{}/ui/#token={token}\n", server.url.trim_end_matches('/')))
}

/// The key is a token that outlasts a restart of the server. Without a domain, some calls would go to E2B.
pub async fn e2b_variables(global: &Global) -> Outcome {
    let (server, settings) =
        (connect::connect(global, Needs::RunningServer).await?.server, connect::settings(global)?);
    let token = connect::lasting_token(global, &settings, &server.url)?;
    let (url, domain) =
        (server.url.trim_end_matches('/'), PreviewDomain::parse(&settings.preview_domain));
    let variables = [
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_DOMAIN", domain.as_ref().map_or("localhost", |domain| &domain.name)),
        ("E2B_API_KEY", &e2b::api_key(token.expose())),
    ];
    output::print(
        variables
            .map(|(name, value)| format!("export {name}='{}'\n", value.replace('\'', r"'\''")))
            .concat(),
    )
}
