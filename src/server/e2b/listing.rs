//! The routes that list and describe sandboxes.

use actix_web::{HttpResponse, web};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entry::{Entry, State, now, timestamp};
use super::failure::{Reply, invalid};
use super::gate::{may_use, reachable};
use super::{ENVD_VERSION, Sandboxes, sandboxes};
use crate::model::Resources;
use crate::server::sessions::Request;
use crate::support::runtime::lock;

const MAX_PAGE: usize = 100;
const SCANNED_AT_ONCE: u64 = 256;
const MAX_SAMPLES: usize = 720;
const SAMPLE_INTERVAL_MS: i64 = 1000;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    order: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

/// The page that the query asks for, of the caller's entries that `show` gives a form.
pub async fn page(
    all: &Sandboxes,
    request: &Request,
    show: impl Fn(&Entry) -> Option<Value>,
) -> Reply {
    let Page { order, next_token, limit } = request.query_with_lists()?;
    let (limit, is_ascending) =
        (limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE), order.as_deref() == Some("asc"));
    let parse = |token: &str| {
        let (time, id) = token
            .split_once('-')
            .filter(|(_, id)| id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
        Some((time.parse().ok()?, id.to_owned()))
    };
    let after = next_token.map(|token| {
        parse(&token).ok_or_else(|| invalid("`nextToken` is not one that was given out"))
    });
    let (mut after, mut shown, mut last) = (after.transpose()?, Vec::new(), String::new());
    loop {
        let (tenant, from) = (request.grant.tenant.clone(), after.clone());
        let rows = all.holdover.with_core(async move |core| {
            core.catalog.e2b_rows(&tenant, from, is_ascending, SCANNED_AT_ONCE).await
        });
        let rows: Vec<Entry> = rows.await?;
        for (entry, form) in rows
            .iter()
            .filter(|entry| may_use(request, entry))
            .filter_map(|entry| Some((entry, show(entry)?)))
        {
            if shown.len() == limit {
                return Ok(HttpResponse::Ok().insert_header(("x-next-token", last)).json(shown));
            }
            shown.push(form);
            last = format!("{}-{}", entry.created_at, entry.id);
        }
        match rows.last().filter(|_| rows.len() as u64 == SCANNED_AT_ONCE) {
            Some(row) => after = Some((row.created_at, row.id.clone())),
            None => return Ok(HttpResponse::Ok().json(shown)),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    metadata: Option<String>,
    #[serde(default)]
    state: Vec<String>,
    started_after: Option<String>,
    template: Option<String>,
}

pub async fn sandboxes(all: web::Data<Sandboxes>, request: Request) -> Reply {
    matching(&all, &request, request.query_with_lists()?).await
}

pub async fn running(all: web::Data<Sandboxes>, request: Request) -> Reply {
    matching(
        &all,
        &request,
        Filter { state: vec!["running".into()], ..request.query_with_lists()? },
    )
    .await
}

async fn matching(all: &Sandboxes, request: &Request, filter: Filter) -> Reply {
    // The SDKs escape each key and value, and then encode them as a query.
    let unescape =
        |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs =
        url::form_urlencoded::parse(filter.metadata.as_deref().unwrap_or_default().as_bytes());
    let metadata = Vec::from_iter(pairs.map(|(key, value)| (unescape(&key), unescape(&value))));
    let since =
        filter.started_after.as_deref().map(chrono::DateTime::parse_from_rfc3339).transpose();
    let since =
        since.map_err(|_| invalid("`startedAfter` is a time such as 2030-01-01T00:00:00Z"))?;
    let states = Vec::from_iter(filter.state.iter().flat_map(|list| list.split(',')));
    let show = |entry: &Entry| {
        let terms = &entry.terms;
        let is_wanted = terms.is_alive()
            && (states.is_empty() || states.contains(&state_of(entry)))
            && since.is_none_or(|since| entry.created_at >= since.timestamp_millis())
            && filter
                .template
                .as_ref()
                .is_none_or(|name| [&terms.template, &terms.template_id].contains(&name))
            && metadata.iter().all(|(key, value)| terms.metadata.get(key) == Some(value));
        is_wanted.then(|| describe(all, entry))
    };
    page(all, request, show).await
}

fn state_of(entry: &Entry) -> &'static str {
    if entry.terms.is_running() { "running" } else { "paused" }
}

fn describe(all: &Sandboxes, entry: &Entry) -> Value {
    let (settings, terms) = (all.holdover.current_settings(), &entry.terms);
    let template = settings.template(&terms.template).unwrap_or(&settings.sandbox);
    let every_processor = || std::thread::available_parallelism().map_or(1, usize::from);
    json!({
        "sandboxID": entry.id,
        "templateID": terms.template_id,
        "alias": terms.template,
        "clientID": "holdover",
        "envdVersion": ENVD_VERSION,
        "state": state_of(entry),
        "startedAt": timestamp(entry.created_at),
        "endAt": timestamp(terms.ends_at),
        "expiresAt": terms.expires_at().filter(|_| !terms.is_running()).map(timestamp),
        "pausedRetentionSeconds": terms.retention_seconds,
        "cpuCount": template.cpus.map_or_else(every_processor, |cpus| cpus.ceil() as usize),
        "memoryMB": template.memory >> 20,
        "diskSizeMB": template.disk >> 20,
        "metadata": terms.metadata,
        "network": terms.network,
        "allowInternetAccess": terms.network.allow_internet_access,
        "lifecycle": {"autoResume": terms.auto_resume, "onTimeout": if terms.auto_pause.is_some() { "pause" } else { "kill" }},
    })
}

pub async fn info(all: web::Data<Sandboxes>, request: Request, id: web::Path<String>) -> Reply {
    let entry = reachable(&all, &request, &id).await?;
    let (mut described, mut credentials) =
        (describe(&all, &entry), sandboxes::credentials(&all, &request, &entry)?);
    for field in ["envdAccessToken", "domain"] {
        described[field] = credentials[field].take();
    }
    Ok(HttpResponse::Ok().json(described))
}

pub struct Sample {
    at: i64,
    used: Resources,
    cpu_percent: f64,
}

/// A sample is taken only when somebody asks, so that an idle sandbox costs nothing.
pub async fn metrics(all: web::Data<Sandboxes>, request: Request, id: web::Path<String>) -> Reply {
    #[derive(Deserialize)]
    struct Range {
        start: Option<i64>,
        end: Option<i64>,
    }
    let (Range { start, end }, entry) = (request.query()?, reachable(&all, &request, &id).await?);
    let is_running = *entry.terms.state_at(now()) == State::Running;
    let Some(session) = (if is_running { Some(all.enter(&id).await?) } else { all.session(&id) })
    else {
        return Ok(HttpResponse::Ok().json([0; 0]));
    };
    let latest = lock(&session.samples).back().map(|sample| (sample.at, sample.used.cpu_ms));
    if is_running && latest.is_none_or(|(at, _)| now() - at >= SAMPLE_INTERVAL_MS) {
        let (used, at) = (session.lease.resources().await?, now());
        let (since, before) = latest.unwrap_or((entry.created_at, 0));
        let share = used.cpu_ms.saturating_sub(before) as f64
            / (at - since).max(1) as f64
            / f64::from(used.cpus.max(1));
        let mut samples = lock(&session.samples);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { at, used, cpu_percent: (share * 100.0).min(100.0) });
    }
    let (template, range) =
        (&session.lease.lease.terms, start.unwrap_or(0)..=end.unwrap_or(i64::MAX));
    let show = |Sample { at, used, cpu_percent }: &Sample| {
        json!({
            "timestamp": timestamp(*at),
            "timestampUnix": at / 1000,
            "cpuCount": used.cpus,
            "cpuUsedPct": cpu_percent,
            "memUsed": used.memory_bytes.saturating_sub(used.cache_bytes),
            "memCache": used.cache_bytes,
            "memTotal": template.memory,
            "diskUsed": used.disk_bytes,
            "diskTotal": template.disk,
        })
    };
    let samples = lock(&session.samples);
    Ok(HttpResponse::Ok().json(Vec::from_iter(
        samples.iter().filter(|it| range.contains(&(it.at / 1000))).map(show),
    )))
}
