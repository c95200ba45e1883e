//! MCP's tools, as plain requests.

use actix_web::web;

use super::ok;
use crate::server::mcp::Tools;
use crate::server::rest::wire;
use crate::server::sessions::{Answer, Request};

pub async fn call(request: Request, payload: web::Payload) -> Answer {
    let wire::TemplateQuery { template } = request.query()?;
    let tools = Tools::new(&request, request.scope()?, template).await?;
    ok(tools.call(&request.segment("tool"), request.json(payload).await?).await?)
}
