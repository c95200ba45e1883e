//! `ls`, `events`, `release`, `stop` and `discard`.

use holdover_actors::ScopeState;

use super::Outcome;
use super::args::Format;
use super::client::{Client, Fetch};
use super::output::{self, or_dash, size};
use super::progress::Progress;
use crate::model::{ScopeStatus, printable};
use crate::server::rest::wire;

const PAGE: usize = 1000;

pub async fn all(client: &Client) -> Outcome<Vec<ScopeStatus>> {
    let (mut scopes, mut has_more) = (Vec::<ScopeStatus>::new(), true);
    while has_more {
        let after = scopes.last().map(|last| last.scope.to_string()).unwrap_or_default();
        let query = wire::ScopesQuery { after, limit: Some(PAGE) };
        let page: Vec<ScopeStatus> = client.get("/v1/scopes").query(&query).answer().await?;
        has_more = page.len() >= PAGE;
        scopes.extend(page);
    }
    Ok(scopes)
}

pub async fn list(client: &Client, format: Format) -> Outcome {
    let scopes = all(client).await?;
    let header = ["SCOPE", "STATE", "SNAPSHOT", "STORED", "WAITING", "USED", "HOLDS", "LABEL"];
    let row = |status: &ScopeStatus| {
        [
            status.scope.to_string(),
            status.state.to_string(),
            or_dash(status.snapshot),
            size(status.stored_bytes),
            status.waiting.to_string(),
            or_dash(status.used_at.map(output::time)),
            or_dash(Some(status.holds.join(", "))),
            or_dash(status.label.as_ref()),
        ]
    };
    format.show(&scopes, Some(header), scopes.iter().map(row))?;
    for ScopeStatus { scope, save_error, .. } in scopes.iter().filter(|_| !format.json) {
        save_error.iter().for_each(|error| say!("{scope} is unsaved: {error}"));
    }
    Ok(())
}

pub async fn events(client: &Client, scope: Option<String>, format: Format) -> Outcome {
    let query = wire::EventsQuery { scope, progress: false };
    let mut events = client.get("/v1/events").query(&query).events().await?;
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
            let rest: String =
                fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
            printable(&format!("{at}  {scope}  {kind}{rest}"))
        };
        output::print(line + "\n")?;
    }
}

pub async fn release(client: &Client, scope: &str) -> Outcome {
    let client = client.scope(scope)?;
    if !client.post("/release").answer::<wire::Released>().await?.released {
        let ScopeStatus { state, .. } = client.get("").answer().await?;
        if state == ScopeState::Detached {
            return Err(failure!(
                "{scope} has no lease here; if another process holds it, interrupt that process"
            ));
        }
        say!("{scope} has no lease; it is {state}");
    }
    Ok(())
}

pub async fn act(client: &Client, scope: &str, action: &str) -> Outcome {
    let request = client.scope(scope)?.post(action);
    let _progress = Progress::follow(client, scope).await?;
    request.done().await
}
