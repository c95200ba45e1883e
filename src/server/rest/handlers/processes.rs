use actix_web::{HttpResponse, web};
use futures_util::{StreamExt, stream};

use super::{no_content, ok};
use crate::api::Process;
use crate::server::rest::extract::{Answer, Caller, millis};
use crate::server::rest::sse::{self, Transcoder};
use crate::server::rest::wire;

fn named(caller: &Caller) -> Answer<Process> {
    Ok(caller.sandbox()?.process(caller.segment("name")))
}

pub async fn start(caller: Caller, payload: web::Payload) -> Answer {
    let (name, command, lifetime) =
        caller.json::<wire::ProcessRequest>(payload).await?.into_parts()?;
    Ok(HttpResponse::Created()
        .json(caller.sandbox()?.start_process(name, command, lifetime).await?))
}

pub async fn list(caller: Caller) -> Answer {
    ok(caller.sandbox()?.processes().await?)
}

pub async fn get(caller: Caller) -> Answer {
    ok(named(&caller)?.info().await?)
}

pub async fn stop(caller: Caller) -> Answer {
    no_content(named(&caller)?.stop().await.map(drop))
}

pub async fn output(caller: Caller) -> Answer {
    let wire::OutputQuery { offset, encoding } = caller.query()?;
    let process = named(&caller)?;
    let running = process.info().await?.running;
    if !caller.wants_stream() {
        let output = process.output(offset).await?;
        // The rest of a character may still come, and the next read then begins with all of it.
        let whole = if running { encoding.whole_length(&output.bytes) } else { output.bytes.len() };
        let next_offset = output.offset.saturating_add(whole as u64);
        return ok(wire::ProcessOutput {
            offset: output.offset,
            next_offset,
            data: encoding.encode(&output.bytes[..whole]),
        });
    }
    let mut transcoder = Transcoder::default();
    let pieces = process.follow(offset).await?.map(move |piece| match piece {
        Ok(piece) => {
            let offset = piece.offset.saturating_sub(transcoder.pending() as u64);
            let data = transcoder.push(encoding, &piece.bytes);
            sse::event(
                "output",
                &wire::ProcessOutput {
                    offset,
                    next_offset: piece.end().saturating_sub(transcoder.pending() as u64),
                    data,
                },
            )
        }
        Err(error) => sse::failure(error.into()),
    });
    let end = async move {
        process
            .info()
            .await
            .map_or_else(|error| sse::failure(error.into()), |info| sse::event("exit", &info))
    };
    Ok(sse::respond(pieces.chain(stream::once(end))))
}

pub async fn stdin(caller: Caller, payload: web::Payload) -> Answer {
    let wire::StdinQuery { close } = caller.query()?;
    let process = named(&caller)?;
    process.write_stdin(caller.body(payload).await?).await?;
    no_content(if close { process.close_stdin().await } else { Ok(()) })
}

pub async fn signal(caller: Caller, payload: web::Payload) -> Answer {
    let wire::SignalRequest { signal } = caller.json(payload).await?;
    no_content(named(&caller)?.signal(signal).await)
}

pub async fn wait(caller: Caller, payload: web::Payload) -> Answer {
    let wire::WaitRequest { timeout_ms } = caller.json(payload).await?;
    ok(named(&caller)?.wait(millis("timeout_ms", timeout_ms, 0)?).await?)
}
