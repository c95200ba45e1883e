//! Runs commands, through a lease or as a whole turn, buffered or streamed.

use actix_web::http::StatusCode;
use actix_web::web;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};

use super::leases::Terms;
use super::no_content;
use crate::api::{ExecEvent, Sandbox};
use crate::model::{Command, Error, Output};
use crate::server::problem::Problem;
use crate::server::rest::extract::upload;
use crate::server::rest::sse::{self, Transcoder};
use crate::server::rest::wire::{self, Encoding};
use crate::server::sessions::idempotency::{Admission, Outcome, Ticket, outcome};
use crate::server::sessions::ids::command_ended;
use crate::server::sessions::turn::{Finished, Turn};
use crate::server::sessions::{Answer, Request, Resource, invalid, keep_until_sent, parse_json};

pub async fn exec(request: Request, payload: web::Payload) -> Answer {
    let (body, is_streamed) = (request.body(payload).await?, request.wants_stream());
    let (command, encoding) = parse_json::<wire::ExecRequest>(&body)?.take_exec(is_streamed)?;
    let mut ticket = match request.admit(&request.handle_id(), &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let (sandbox, slot) = (request.sandbox()?, request.take(Resource::Command, 1).await?);
    ticket.commit(&sandbox);
    let response = if is_streamed {
        sse::respond(events(&request, &sandbox, command, encoding, ticket).await?)
    } else {
        let slot = slot.clone();
        let run = async move {
            let _kept_if_the_client_goes = slot;
            outcome(StatusCode::OK, &wire::ExecAnswer::new(sandbox.exec(command).await?, encoding))
        };
        ticket.answer(run).await?
    };
    Ok(keep_until_sent(response, slot))
}

pub async fn turn(request: Request, payload: web::Payload) -> Answer {
    let (body, is_streamed) = (request.body(payload).await?, request.wants_stream());
    let mut asked: wire::TurnRequest = parse_json(&body)?;
    let ((command, encoding), scope) = (asked.take_exec(is_streamed)?, request.scope()?);
    let wire::TurnRequest { template, wait_ms, label, allow, max_defer_ms, credentials, .. } =
        asked;
    let template = request.template_for(&scope, template).await?;
    let terms = Terms { template, wait_ms, label, allow, max_defer_ms, credentials };
    let acquire = terms.apply(request.holdover().acquire(scope.clone()))?;
    let mut ticket = match request.admit(scope.name(), &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let turn = Turn::begin(acquire, &mut ticket).await?;
    if is_streamed {
        let output = events(&request, &turn.lease, command, encoding, ticket).await?;
        let saved = turn.save().map(|saved| sse::event_or_failure("receipt", saved));
        return Ok(sse::respond(output.chain(stream::once(saved))));
    }
    let slot = turn.slot.clone();
    let run = turn.run(async move |sandbox| sandbox.exec(command).await);
    let response = ticket.answer(run.map(move |finished| report(finished, encoding))).await?;
    Ok(keep_until_sent(response, slot))
}

fn report(finished: Finished<Output>, encoding: Encoding) -> Outcome {
    match finished {
        Finished::Saved(output, receipt) => {
            let exec = wire::ExecAnswer::new(output, encoding);
            outcome(StatusCode::OK, &wire::TurnAnswer { exec, receipt })
        }
        Finished::Failed(error) => Err(error.into()),
        Finished::Unsaved(Ok(output), unsaved) => {
            let status = output.status;
            let detail =
                format!("the command ran and {status}, but its changes are not saved: {unsaved}");
            let result = serde_json::json!(wire::ExecAnswer::new(output, encoding));
            Err(Problem { detail, result: Some(Box::new(result)), ..unsaved })
        }
        Finished::Unsaved(Err(error), unsaved) => {
            let detail = format!("{error}; also, the sandbox could not be saved: {unsaved}");
            Err(Problem { detail, ..error.into() })
        }
    }
}

/// `started`, then `stdout` and `stderr`, then `exit` or `error`.
async fn events(
    request: &Request,
    sandbox: &Sandbox,
    command: Command,
    encoding: Encoding,
    ticket: Ticket,
) -> Answer<impl Stream<Item = Bytes> + use<>> {
    let mut execution = sandbox.stream(command).await?;
    let registered = request.add_command(sandbox, &mut execution);
    let started = sse::event("started", &wire::Id { id: registered.id.clone() });
    let (mut stdout, mut stderr) = (Transcoder::default(), Transcoder::default());
    let chunk = |name, data: String| {
        if data.is_empty() { Bytes::new() } else { sse::event(name, &wire::Chunk { data }) }
    };
    let output = execution.take_until(ticket.cancellation()).map(move |event| {
        let _kept_while_it_streams = (&registered, &ticket);
        let last = match event {
            Ok(ExecEvent::Stdout(bytes)) => return chunk("stdout", stdout.push(encoding, &bytes)),
            Ok(ExecEvent::Stderr(bytes)) => return chunk("stderr", stderr.push(encoding, &bytes)),
            Ok(ExecEvent::Exit(status)) => sse::event("exit", &status),
            Err(error) => sse::failure(error.into()),
        };
        [chunk("stdout", stdout.finish(encoding)), chunk("stderr", stderr.finish(encoding)), last]
            .concat()
            .into()
    });
    Ok(stream::iter([started]).chain(output))
}

pub async fn stdin(request: Request, payload: web::Payload) -> Answer {
    let wire::StdinQuery { close } = request.query()?;
    let running = request.command(&request.segment("command"))?;
    let mut slot = running.stdin.lock().await;
    let stdin = slot
        .as_mut()
        .ok_or_else(|| invalid("the command's input is closed; start it with `stdin_open`"))?;
    let mut body = std::pin::pin!(upload(payload));
    while let Some(bytes) = body.try_next().await.map_err(Error::from_io)? {
        if !stdin.write(bytes).await? {
            return Err(command_ended());
        }
    }
    slot.take_if(|_| close);
    no_content(Ok(()))
}

pub async fn signal(request: Request, payload: web::Payload) -> Answer {
    let wire::SignalRequest { signal } = request.json(payload).await?;
    no_content(request.command(&request.segment("command"))?.signaller.signal(signal))
}
