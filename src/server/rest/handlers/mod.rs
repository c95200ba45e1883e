//! The handlers. Each reads its request, makes a call of the library, and shapes the answer.

pub mod code;
pub mod exec;
pub mod files;
pub mod history;
pub mod leases;
pub mod operations;
pub mod oversight;
pub mod ports;
pub mod processes;
pub mod scopes;
pub mod terminals;
#[cfg(feature = "mcp")]
pub mod tools;

use actix_web::{HttpResponse, HttpResponseBuilder};
use serde::Serialize;

use crate::server::sessions::Answer;

fn ok(body: impl Serialize) -> Answer {
    Ok(HttpResponse::Ok().json(body))
}

fn no_content(done: crate::model::Result<()>) -> Answer {
    Ok(done.map(|()| HttpResponse::NoContent().finish())?)
}

/// A sandbox's bytes must never be taken for a page of this origin.
fn download(content_type: &'static str) -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.content_type(content_type).insert_header(("x-content-type-options", "nosniff"));
    response
}
