//! Background processes and services.

use actix_web::{HttpResponse, web};
use futures_util::{StreamExt, stream};

use super::{no_content, ok};
use crate::api::Process;
use crate::server::rest::extract::millis;
use crate::server::rest::sse::{self, Transcoder};
use crate::server::rest::wire;
use crate::server::sessions::{Answer, Request};

fn named(request: &Request) -> Answer<Process> {
    Ok(request.sandbox()?.process(request.segment("name")))
}

pub async fn start(request: Request, payload: web::Payload) -> Answer {
    let (name, command, lifetime) =
        request.json::<wire::ProcessRequest>(payload).await?.into_parts()?;
    let started = request.sandbox()?.start_process(name, command, lifetime).await?;
    Ok(HttpResponse::Created().json(started))
}

pub async fn list(request: Request) -> Answer {
    ok(request.sandbox()?.processes().await?)
}

pub async fn get(request: Request) -> Answer {
    ok(named(&request)?.info().await?)
}

pub async fn stop(request: Request) -> Answer {
    no_content(named(&request)?.stop().await.map(drop))
}

pub async fn output(request: Request) -> Answer {
    let wire::OutputQuery { offset, encoding } = request.query()?;
    let process = named(&request)?;
    let running = process.info().await?.running;
    if !request.wants_stream() {
        let output = process.output(offset).await?;
        // The rest of a character may still come, and the next read then begins with all of it.
        let whole = if running { encoding.whole_length(&output.bytes) } else { output.bytes.len() };
        let (offset, data) = (output.offset, encoding.encode(&output.bytes[..whole]));
        let next_offset = offset.saturating_add(whole as u64);
        return ok(wire::ProcessOutput { offset, next_offset, data });
    }
    let mut transcoder = Transcoder::default();
    let pieces = process.follow(offset).await?.map(move |piece| {
        let output = piece.map(|piece| {
            let offset = piece.offset.saturating_sub(transcoder.pending() as u64);
            let data = transcoder.push(encoding, &piece.bytes);
            let next_offset = piece.end().saturating_sub(transcoder.pending() as u64);
            wire::ProcessOutput { offset, next_offset, data }
        });
        sse::event_or_failure("output", output)
    });
    let end = async move { sse::event_or_failure("exit", process.info().await) };
    Ok(sse::respond(pieces.chain(stream::once(end))))
}

pub async fn stdin(request: Request, payload: web::Payload) -> Answer {
    let wire::StdinQuery { close } = request.query()?;
    let process = named(&request)?;
    process.write_stdin(request.body(payload).await?).await?;
    no_content(if close { process.close_stdin().await } else { Ok(()) })
}

pub async fn signal(request: Request, payload: web::Payload) -> Answer {
    let wire::SignalRequest { signal } = request.json(payload).await?;
    no_content(named(&request)?.signal(signal).await)
}

pub async fn wait(request: Request, payload: web::Payload) -> Answer {
    let wire::WaitRequest { timeout_ms } = request.json(payload).await?;
    ok(named(&request)?.wait(millis("timeout_ms", timeout_ms, 0)?).await?)
}
