//! Lists scopes, and acts on one as a whole.

use actix_web::web;
use holdover_actors::Scope;

use super::{no_content, ok};
use crate::model::Error;
use crate::server::rest::wire;
use crate::server::sessions::{Answer, Request, invalid};

pub async fn list(request: Request) -> Answer {
    let wire::ScopesQuery { after, limit } = request.query()?;
    let limit = Some(limit.unwrap_or(1000))
        .filter(|limit| (1..=10_000).contains(limit))
        .ok_or_else(|| invalid("`limit` must be between 1 and 10000"))?;
    let (holdover, tenant) = (request.holdover(), &request.grant.tenant);
    let Some(names) = &request.grant.scopes else {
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

pub async fn get(request: Request) -> Answer {
    ok(request.holdover().status(&request.scope()?).await?)
}

pub async fn release(request: Request) -> Answer {
    let (holdover, scope) = (request.holdover(), request.scope()?);
    holdover.status(&scope).await?;
    ok(wire::Released { released: holdover.release(&scope).await? })
}

pub async fn set_template(request: Request, payload: web::Payload) -> Answer {
    let (wire::TemplateRequest { template }, scope) =
        (request.json(payload).await?, request.scope()?);
    request.check_move(&scope, &template).await?;
    request.holdover().set_template(&scope, &template).await?;
    get(request).await
}

pub async fn stop(request: Request) -> Answer {
    no_content(request.holdover().stop(&request.scope()?).await)
}

pub async fn discard(request: Request) -> Answer {
    no_content(request.holdover().discard(&request.scope()?).await)
}

pub async fn delete(request: Request) -> Answer {
    no_content(request.holdover().delete(&request.scope()?).await)
}
