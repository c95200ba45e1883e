//! Runs notebook cells, buffered or streamed.

use actix_web::http::StatusCode;
use actix_web::web;
use futures_util::StreamExt;

use crate::model::CellEvent;
use crate::server::rest::{sse, wire};
use crate::server::sessions::idempotency::{Admission, outcome};
use crate::server::sessions::{Answer, Request, Resource, keep_until_sent, parse_json};

pub async fn run(request: Request, payload: web::Payload) -> Answer {
    let body = request.body(payload).await?;
    let cell = parse_json::<wire::CodeRequest>(&body)?.into_cell()?;
    let mut ticket = match request.admit(&request.handle_id(), &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let (sandbox, slot) = (request.sandbox()?, request.take(Resource::Command, 1).await?);
    ticket.commit(&sandbox);
    let response = if request.wants_stream() {
        sse::respond(sandbox.stream_code(cell).await?.take_until(ticket.cancellation()).map(
            move |event| {
                let _kept_while_it_streams = &ticket;
                match event {
                    Ok(CellEvent::Stdout(data)) => sse::event("stdout", &wire::Chunk { data }),
                    Ok(CellEvent::Stderr(data)) => sse::event("stderr", &wire::Chunk { data }),
                    Ok(CellEvent::Result(result) | CellEvent::Value(result)) => {
                        sse::event("result", &result)
                    }
                    Ok(CellEvent::End(status)) => sse::event("end", &status),
                    Err(error) => sse::failure(error.into()),
                }
            },
        ))
    } else {
        let slot = slot.clone();
        let run = async move {
            let _kept_if_the_client_goes = slot;
            outcome(StatusCode::OK, &sandbox.run_code(cell).await?)
        };
        ticket.answer(run).await?
    };
    Ok(keep_until_sent(response, slot))
}
