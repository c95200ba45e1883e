//! The routes that create a sandbox, and change its life.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::entry::{Entry, Pause, State, Terms, now};
use super::failure::{Reply, failure, invalid, not_found};
use super::gate::reachable;
use super::lifecycle::DEFAULT_TIMEOUT_MS;
use super::network::{self, Network};
use super::{ENVD_VERSION, Sandboxes, header, snapshots};
use crate::model::{Error, check_variables};
use crate::server::previews;
use crate::server::sessions::Request;
use crate::support::runtime::random_id;

pub const SCOPE_KEY: &str = "holdover.scope";
const SANDBOX_PREFIX: &str = "e2b:";
pub const SNAPSHOT_PREFIX: &str = "e2b-snapshot:";
/// These mean the tenant's default template, unless the settings have them.
const STOCK_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];
const LONGEST_TIMEOUT_SECONDS: u32 = 30 * 86_400;
/// Of its metadata, its variables and its rules together.
const MAX_TERMS_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct New {
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Enabled>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<network::Asked>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Enabled {
    enabled: bool,
}

impl New {
    pub fn lasting_scope(&self) -> Option<&String> {
        self.metadata.as_ref()?.get(SCOPE_KEY)
    }
}

pub fn timeout_ms(seconds: Option<u32>) -> Reply<i64> {
    match seconds {
        Some(seconds) if seconds > LONGEST_TIMEOUT_SECONDS => {
            Err(invalid("a timeout is 30 days at most"))
        }
        _ => Ok(seconds.map_or(DEFAULT_TIMEOUT_MS, |seconds| i64::from(seconds) * 1000)),
    }
}

pub fn scope_name(id: &str) -> String {
    format!("{SANDBOX_PREFIX}{id}")
}

/// What an SDK needs in order to use a sandbox. Without `domain`, it would turn to E2B's own.
pub fn credentials(all: &Sandboxes, request: &Request, entry: &Entry) -> Reply<Value> {
    Ok(json!({
        "sandboxID": entry.id,
        "templateID": entry.terms.template_id,
        "alias": entry.terms.template,
        "clientID": "holdover",
        "envdVersion": ENVD_VERSION,
        "envdAccessToken": all.key.access_token(&entry.id),
        "trafficAccessToken": all.key.traffic_token(&entry.id),
        "domain": previews::domain(&all.holdover, &request.http)?.1,
    }))
}

pub async fn create(all: web::Data<Sandboxes>, request: Request, payload: web::Payload) -> Reply {
    let mut new: New = request.json(payload).await?;
    // Every sandbox is secured, and the SDK itself starts an MCP gateway.
    new.others.retain(|name, _| !matches!(name.as_str(), "secure" | "mcp"));
    network::refuse_others(&new.others)?;
    let key = header(request.http.headers(), "idempotency-key");
    let id = key.map_or_else(random_id, |key| all.key.id_of("sandbox", &request.grant.tenant, key));
    let lasting = new.lasting_scope().cloned();
    if lasting
        .as_ref()
        .is_some_and(|name| [SANDBOX_PREFIX, SNAPSHOT_PREFIX].iter().any(|it| name.starts_with(it)))
    {
        return Err(invalid(
            "that scope goes with its own sandbox or snapshot; fork it under a name of yours",
        ));
    }
    let scope = request.named_scope(lasting.as_ref().unwrap_or(&scope_name(&id)))?;

    let (settings, asked) = (all.holdover.current_settings(), new.template_id.as_str());
    let is_template = settings.template(asked).is_ok() && request.check_template(asked).is_ok();
    let is_stock = !is_template && STOCK_TEMPLATES.contains(&asked);
    let snapshot = if is_template || is_stock {
        None
    } else {
        snapshots::named(&all, &request, asked).await?
    };
    let asked = snapshot.as_ref().map_or(asked, |snapshot| &snapshot.terms.template);
    let asked = request.template_for(&scope, (!is_stock).then(|| asked.to_owned())).await?;
    let has = if lasting.is_some() { request.template_of(&scope).await? } else { None };
    let template =
        settings.choose_template(scope.tenant(), has.as_deref(), asked.as_deref())?.0.to_owned();

    let mut env = snapshot.as_ref().map(|snapshot| snapshot.terms.env.clone()).unwrap_or_default();
    env.extend(new.env_vars.unwrap_or_default());
    check_variables(&Vec::from_iter(env.clone()))?;
    let (network, created_at) = (new.network.unwrap_or_default().checked()?, now());
    let terms = Terms {
        ends_at: created_at + timeout_ms(new.timeout)?,
        template,
        template_id: new.template_id,
        is_lasting: lasting.is_some(),
        source: snapshot.map(|snapshot| (snapshot.scope.name().into(), None)),
        metadata: new.metadata.unwrap_or_default(),
        env,
        network: Network {
            allow_internet_access: new.allow_internet_access.or(network.allow_internet_access),
            ..network
        },
        auto_pause: (new.auto_pause == Some(true)).then(|| Pause::keeping(new.auto_pause_memory)),
        auto_resume: new.auto_resume.is_some_and(|it| it.enabled),
        retention_seconds: new.paused_retention_seconds,
        ..Terms::default()
    };
    if json!(terms).to_string().len() > MAX_TERMS_BYTES {
        return Err(invalid(
            "a sandbox's metadata, variables and network have 256 KiB at most; write larger data to a file",
        ));
    }
    // With a key, the retry is to find the sandbox. Without one, nobody could learn its id.
    let abandoned = CancellationToken::new();
    let _if_the_client_goes = key.is_none().then(|| abandoned.clone().drop_guard());
    let entry = all.create(Entry { id, scope, created_at, version: 0, terms }, abandoned).await?;
    Ok(HttpResponse::Created().json(credentials(&all, &request, &entry)?))
}

/// Makes a change to the sandbox that the path names.
pub async fn change<T: Send + 'static, F: Future<Output = Reply<T>> + Send>(
    all: &web::Data<Sandboxes>,
    request: &Request,
    work: impl FnOnce(Arc<Sandboxes>, Entry) -> F + Send + 'static,
) -> Reply<T> {
    let id = request.http.match_info().query("id");
    all.change(&reachable(all, request, id).await?.id, work).await
}

pub fn no_content((): ()) -> HttpResponse {
    HttpResponse::NoContent().finish()
}

pub async fn kill(all: web::Data<Sandboxes>, request: Request) -> Reply {
    change(&all, &request, async |all, mut entry| all.kill(&mut entry).await).await.map(no_content)
}

#[derive(Deserialize)]
struct Options {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

pub async fn connect(all: web::Data<Sandboxes>, request: Request, payload: web::Payload) -> Reply {
    let Options { timeout, memory, others } = request.json(payload).await?;
    network::refuse_others(&others)?;
    let timeout_ms = timeout_ms(timeout)?;
    let resume = async move |all: Arc<Sandboxes>, mut entry: Entry| {
        let was_paused = entry.terms.state == State::Paused;
        if was_paused && Pause::keeping(memory) == Pause::EndProcesses {
            all.close(&entry.id).await?;
        }
        all.resume(&mut entry, timeout_ms).await.map(|_| (entry, was_paused))
    };
    let (entry, was_paused) = change(&all, &request, resume).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok(HttpResponse::build(status).json(credentials(&all, &request, &entry)?))
}

pub async fn pause(all: web::Data<Sandboxes>, request: Request, payload: web::Payload) -> Reply {
    let Options { memory, .. } = request.json(payload).await?;
    let pause = async move |all: Arc<Sandboxes>, mut entry: Entry| match entry.terms.state {
        State::Running => {
            all.pause(&mut entry, Pause::keeping(memory)).await.map_err(|mut failure| {
                // The SDKs take a 409 to say that it is paused.
                failure.0.status = failure.0.status.max(500);
                failure
            })
        }
        _ => Err(failure(StatusCode::CONFLICT, "conflict", "the sandbox is paused already")),
    };
    change(&all, &request, pause).await.map(no_content)
}

pub async fn set_timeout(
    all: web::Data<Sandboxes>,
    request: Request,
    payload: web::Payload,
) -> Reply {
    let Options { timeout, .. } = request.json(payload).await?;
    let timeout_ms =
        timeout_ms(Some(timeout.ok_or_else(|| invalid("give a `timeout`, in seconds"))?))?;
    let set = async move |all: Arc<Sandboxes>, mut entry: Entry| match entry.terms.state {
        State::Running => all.store(&mut entry, |terms| terms.ends_at = now() + timeout_ms).await,
        _ => Err(not_found("a running sandbox of this id")),
    };
    change(&all, &request, set).await.map(no_content)
}

pub async fn set_retention(
    all: web::Data<Sandboxes>,
    request: Request,
    payload: web::Payload,
) -> Reply {
    #[derive(Deserialize)]
    struct Retention {
        #[serde(rename = "pausedRetentionSeconds")]
        seconds: Option<u32>,
    }
    let Retention { seconds } = request.json(payload).await?;
    let set = async move |all: Arc<Sandboxes>, mut entry: Entry| {
        all.store(&mut entry, |terms| terms.retention_seconds = seconds).await
    };
    change(&all, &request, set).await.map(no_content)
}

pub async fn set_network(
    all: web::Data<Sandboxes>,
    request: Request,
    payload: web::Payload,
) -> Reply {
    let asked = request.json::<network::Asked>(payload).await?.checked()?;
    let set = async move |all: Arc<Sandboxes>, mut entry: Entry| {
        let (list, settings) = (asked.narrowing()?, all.holdover.current_settings());
        if list.is_some()
            && settings.template(&entry.terms.template)?.network == crate::settings::Network::Open
        {
            return Err(Error::CannotNarrow("a sandbox whose network is `open`").into());
        }
        let allow_public_traffic = entry.terms.network.allow_public_traffic;
        all.store(&mut entry, |terms| terms.network = Network { allow_public_traffic, ..asked })
            .await?;
        match all.session(&entry.id) {
            // The next lease begins with the stored rules.
            Some(session) if session.lease.set_allow(list.as_deref()).await.is_err() => {
                all.close(&entry.id).await
            }
            _ => Ok(()),
        }
    };
    change(&all, &request, set).await.map(no_content)
}
