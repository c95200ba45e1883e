use actix_web::web;
use holdover_actors::Scope;

use super::ok;
use crate::server::mcp::Tools;
use crate::server::rest::extract::{Answer, Caller};
use crate::server::rest::wire;

pub async fn tools_of(caller: &Caller, scope: Scope, template: Option<String>) -> Answer<Tools> {
    let template = caller.template_for(&scope, template).await?;
    Ok(Tools { holdover: caller.state.holdover.clone(), scope, template })
}

pub async fn call(caller: Caller, payload: web::Payload) -> Answer {
    let wire::TemplateQuery { template } = caller.query()?;
    let tools = tools_of(&caller, caller.scope()?, template).await?;
    ok(tools.call(&caller.segment("tool"), caller.json(payload).await?).await?)
}
