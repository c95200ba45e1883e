//! `ls`, `events`, `release`, `stop`, `discard`, `set-template` and `rm`.

use reqwest::Method;

use super::args::Format;
use super::client::{Client, Fetch, scope_path};
use super::output::{self, or_dash, size};
use super::progress::Progress;
use super::{Failure, Outcome, say};
use crate::model::printable;
use crate::server::rest::wire;

const PAGE: usize = 1000;

pub async fn list(client: &Client, format: Format) -> Outcome {
    let mut scopes: Vec<wire::Scope> = Vec::new();
    loop {
        let after = scopes.last().map(|last| last.scope.clone()).unwrap_or_default();
        let page: Vec<wire::Scope> = client
            .get("/v1/scopes")
            .query(&wire::ScopesQuery { after, limit: Some(PAGE) })
            .answer()
            .await?;
        let is_last = page.len() < PAGE;
        scopes.extend(page);
        if is_last {
            break;
        }
    }
    let row = |scope: &wire::Scope| {
        let used = or_dash(scope.used_at.as_deref().map(output::time));
        [
            scope.scope.clone(),
            scope.state.clone(),
            or_dash(scope.snapshot),
            size(scope.stored_bytes),
            scope.waiting.to_string(),
            used,
            or_dash(Some(scope.holds.join(", "))),
        ]
    };
    format.show(
        &scopes,
        Some(["SCOPE", "STATE", "SNAPSHOT", "STORED", "WAITING", "USED", "HOLDS"]),
        scopes.iter().map(row),
    )?;
    for scope in scopes.iter().filter(|_| !format.json) {
        scope
            .save_error
            .iter()
            .for_each(|error| say(format_args!("{} is unsaved: {error}", scope.scope)));
    }
    Ok(())
}

pub async fn events(client: &Client, scope: Option<String>, format: Format) -> Outcome {
    let mut events = client
        .get("/v1/events")
        .query(&wire::EventsQuery { scope, progress: false })
        .events()
        .await?;
    loop {
        let event = match events.next().await {
            Err(failure) if failure.code() == "closed" => return Ok(()),
            event => event?,
        };
        let mut fields: serde_json::Map<String, serde_json::Value> = event.parse()?;
        let line = if format.json {
            event.data
        } else {
            let [at, scope, kind] = ["at", "scope", "type"]
                .map(|name| or_dash(fields.remove(name).as_ref().and_then(|value| value.as_str())));
            printable(&format!(
                "{at}  {scope}  {kind}{}",
                fields.iter().map(|(name, value)| format!(" {name}={value}")).collect::<String>()
            ))
        };
        output::print(line + "\n")?;
    }
}

pub async fn release(client: &Client, scope: &str) -> Outcome {
    if client.post(&scope_path(scope, "/release")?).answer::<wire::Released>().await?.released {
        return Ok(());
    }
    match client.get(&scope_path(scope, "")?).answer::<wire::Scope>().await?.state.as_str() {
        "detached" => Err(Failure::Other(format!(
            "{scope} has no lease here; if another process holds it, interrupt that process"
        ))),
        state => {
            say(format_args!("{scope} has no lease; it is {state}"));
            Ok(())
        }
    }
}

pub async fn act(client: &Client, scope: &str, action: &str) -> Outcome {
    let path = scope_path(scope, &format!("/{action}"))?;
    let _progress = Progress::follow(client, scope).await?;
    client.post(&path).fetch().await.map(drop)
}

pub async fn set_template(client: &Client, scope: &str, template: String) -> Outcome {
    let request = client.request(Method::PUT, &scope_path(scope, "/template")?);
    request.json(&wire::TemplateRequest { template }).fetch().await.map(drop)
}

pub async fn delete(client: &Client, scope: &str) -> Outcome {
    client.request(Method::DELETE, &scope_path(scope, "")?).fetch().await.map(drop)
}
