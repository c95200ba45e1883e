//! The code interpreter's routes, on notebook cells.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::{HttpResponse, web};
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Sandboxes;
use super::connect::Inside;
use super::entry::{Context, Entry, now};
use super::failure::{Reply, not_found};
use super::sandboxes::no_content;
use super::session::Session;
use crate::model::{Cell, CellError, CellEvent, CellStatus, Error, FileErrorKind, MimeBundle};
use crate::server::sessions::{Request, Resource, keep_until_sent};
use crate::settings::LONGEST;
use crate::support::runtime::random_id;

const DEFAULT_LANGUAGE: &str = "python";
const MAX_CONTEXTS: usize = 32;

/// The SDKs' name for each MIME type that they know.
const FORMATS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

/// The fields of every request. Each route reads its own.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
    cwd: Option<String>,
}

/// The context that a language has without being asked. Its id is that language.
async fn default_context(session: &Session, language: Option<&str>) -> Reply<Context> {
    let language = match language.unwrap_or(DEFAULT_LANGUAGE).to_lowercase().as_str() {
        "js" => "javascript".to_owned(),
        "ts" => "typescript".to_owned(),
        other => other.to_owned(),
    };
    let cwd = session.user(None).await?.path("").to_string_lossy().into_owned();
    Ok(Context { id: language.clone(), language, cwd, user: None })
}

async fn contexts(session: &Session) -> Reply<Vec<Context>> {
    Ok([&[default_context(session, None).await?], &session.entry().terms.contexts[..]].concat())
}

async fn find(session: &Session, id: &str) -> Reply<Context> {
    contexts(session)
        .await?
        .into_iter()
        .find(|context| context.id == id)
        .ok_or_else(|| not_found("the context"))
}

impl Context {
    fn kernel(&self) -> String {
        format!("e2b:{}", self.id)
    }

    /// Its kernel ends with the lease, and so never outlasts a narrowed network. The caller keeps the time.
    fn cell(&self, code: String) -> Cell {
        let cell = Cell::new(code).context(self.kernel()).language(&self.language).cwd(&self.cwd);
        self.user.iter().fold(cell, Cell::user).timeout(LONGEST).until_release()
    }

    fn describe(&self) -> Value {
        json!({"id": self.id, "language": self.language, "cwd": self.cwd})
    }

    async fn stop(&self, session: &Session) -> Reply<()> {
        match session.lease.kernel(&self.kernel()).stop().await {
            Ok(_) | Err(Error::ProcessNotFound(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

fn result(mut bundle: MimeBundle, is_main: bool) -> Value {
    let mut line = json!({"type": "result", "is_main_result": is_main});
    for (mime, name) in FORMATS {
        bundle.remove(mime).into_iter().for_each(|value| line[name] = value);
    }
    // E2B gives a string without the quotes of its `repr`.
    let unquoted = |quote| line.get("text")?.as_str()?.strip_prefix(quote)?.strip_suffix(quote);
    if let Some(text) = unquoted('\'').or(unquoted('"')).map(String::from) {
        line["text"] = text.into();
    }
    line["extra"] = bundle.into();
    line
}

fn lines(event: CellEvent) -> Vec<Value> {
    let printed =
        |stream, text: &str| json!({"type": stream, "text": text, "timestamp": now() * 1_000_000});
    match event {
        CellEvent::Stdout(text) => vec![printed("stdout", &text)],
        CellEvent::Stderr(text) => vec![printed("stderr", &text)],
        CellEvent::Result(bundle) => vec![result(bundle, false)],
        CellEvent::Value(bundle) => vec![result(bundle, true)],
        CellEvent::End(CellStatus { error, execution_count, truncated, .. }) => {
            let cut = truncated.then(|| {
                printed(
                    "stderr",
                    "holdover: some output was dropped, past the template's `max_output`\n",
                )
            });
            let error = error.map(|CellError { name, value, traceback }| {
                json!({"type": "error", "name": name, "value": value, "traceback": traceback})
            });
            let count = execution_count
                .map(|count| json!({"type": "number_of_executions", "execution_count": count}));
            [cut, error, count, Some(json!({"type": "end_of_execution"}))]
                .into_iter()
                .flatten()
                .collect()
        }
    }
}

/// A failure in mid-cell breaks the connection, by which the SDKs know of one.
pub async fn execute(session: Inside, request: Request, payload: web::Payload) -> Reply {
    let Message { code, context_id, language, env_vars, .. } = request.json(payload).await?;
    let context = match context_id {
        Some(id) => find(&session, &id).await?,
        None => default_context(&session, language.as_deref()).await?,
    };
    let cell = env_vars
        .into_iter()
        .flatten()
        .fold(context.cell(code), |cell, (name, value)| cell.env(name, value));
    let slot = request.take(Resource::Command, 1).await?;
    let running =
        session.lease.stream_code(cell).await.map_err(|error| session.explain(error.into()))?;
    let text =
        |event| Bytes::from(String::from_iter(lines(event).iter().map(|line| format!("{line}\n"))));
    let response =
        HttpResponse::Ok().content_type("application/x-ndjson").streaming(running.map_ok(text));
    Ok(keep_until_sent(crate::server::sessions::until(&session.closed, response), slot))
}

pub async fn list(session: Inside) -> Reply {
    Ok(HttpResponse::Ok()
        .json(Vec::from_iter(contexts(&session).await?.iter().map(Context::describe))))
}

async fn store(
    all: &Arc<Sandboxes>,
    session: &Session,
    change: impl FnOnce(&mut Vec<Context>) + Send + 'static,
) -> Reply<()> {
    let store = async move |all: Arc<Sandboxes>, mut entry: Entry| {
        all.store(&mut entry, |terms| change(&mut terms.contexts)).await
    };
    all.change(&session.entry().id, store).await
}

/// The kernel is started now, so that a language that the image lacks fails here.
pub async fn create(
    all: web::Data<Sandboxes>,
    session: Inside,
    request: Request,
    payload: web::Payload,
) -> Reply {
    let Message { language, cwd, .. } = request.json(payload).await?;
    if session.entry().terms.contexts.len() >= MAX_CONTEXTS {
        return Err(Error::Exhausted(format!(
            "a sandbox has {MAX_CONTEXTS} contexts at most; remove one"
        ))
        .into());
    }
    let cwd =
        session.user(None).await?.path(&cwd.unwrap_or_default()).to_string_lossy().into_owned();
    let mut context =
        Context { id: random_id(), cwd, ..default_context(&session, language.as_deref()).await? };
    match session.lease.run_code(context.cell(String::new())).await {
        // E2B's kernels are root's, so programs expect to get into any folder.
        Err(Error::File { kind: FileErrorKind::PermissionDenied, .. })
            if session.lease.lease.terms.sudo =>
        {
            context.user = Some("root".into());
            session.lease.run_code(context.cell(String::new())).await?
        }
        started => started?,
    };
    let described = context.describe();
    store(&all, &session, |contexts| contexts.push(context)).await?;
    Ok(HttpResponse::Ok().json(described))
}

pub async fn remove(all: web::Data<Sandboxes>, session: Inside, id: web::Path<String>) -> Reply {
    find(&session, &id).await?.stop(&session).await?;
    store(&all, &session, move |contexts| contexts.retain(|context| context.id != *id))
        .await
        .map(no_content)
}

pub async fn restart(session: Inside, id: web::Path<String>) -> Reply {
    find(&session, &id).await?.stop(&session).await.map(no_content)
}
