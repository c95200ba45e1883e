use actix_web::web;
use holdover_actors::Scope;

use super::{no_content, ok};
use crate::model::Error;
use crate::server::rest::extract::{Answer, Caller, invalid};
use crate::server::rest::wire;

pub async fn list(caller: Caller) -> Answer {
    let wire::ScopesQuery { after, limit } = caller.query()?;
    let limit = Some(limit.unwrap_or(1000))
        .filter(|limit| (1..=10_000).contains(limit))
        .ok_or_else(|| invalid("`limit` must be between 1 and 10000"))?;
    let (holdover, tenant) = (&caller.state.holdover, &caller.grant.tenant);
    let Some(names) = &caller.grant.scopes else {
        return ok(holdover.scopes(tenant, &after, limit).await?);
    };
    let mut found = Vec::new();
    for name in names.iter().filter(|name| **name > after) {
        match holdover.status(&Scope::new(name).in_tenant(tenant)).await {
            Err(Error::ScopeNotFound(_) | Error::InvalidScope(_)) => {}
            status => found.push(status?),
        }
        if found.len() == limit {
            break;
        }
    }
    ok(found)
}

pub async fn get(caller: Caller) -> Answer {
    ok(caller.state.holdover.status(&caller.scope()?).await?)
}

pub async fn release(caller: Caller) -> Answer {
    let (holdover, scope) = (&caller.state.holdover, caller.scope()?);
    holdover.status(&scope).await?;
    ok(wire::Released { released: holdover.release(&scope).await? })
}

pub async fn set_template(caller: Caller, payload: web::Payload) -> Answer {
    let (wire::TemplateRequest { template }, scope) =
        (caller.json(payload).await?, caller.scope()?);
    caller.check_move(&scope, &template).await?;
    caller.state.holdover.set_template(&scope, &template).await?;
    get(caller).await
}

pub async fn stop(caller: Caller) -> Answer {
    no_content(caller.state.holdover.stop(&caller.scope()?).await)
}

pub async fn discard(caller: Caller) -> Answer {
    no_content(caller.state.holdover.discard(&caller.scope()?).await)
}

pub async fn delete(caller: Caller) -> Answer {
    no_content(caller.state.holdover.delete(&caller.scope()?).await)
}
