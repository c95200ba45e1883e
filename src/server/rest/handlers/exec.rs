use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::web;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::leases::{acquiring, receipt, refuse_unstarted};
use super::no_content;
use crate::api::{ExecEvent, Sandbox};
use crate::model::{Command, Error};
use crate::server::problem::Problem;
use crate::server::rest::State;
use crate::server::rest::access::Target;
use crate::server::rest::extract::{Answer, Caller, invalid, parse_json, upload};
use crate::server::rest::idempotency::{self, Admission, Outcome, Ticket};
use crate::server::rest::ids::{Ids, Running, command_ended};
use crate::server::rest::sse::{self, Transcoder};
use crate::server::rest::wire::{self, Encoding};

pub async fn exec(caller: Caller, payload: web::Payload) -> Answer {
    let body = caller.body(payload).await?;
    let (command, encoding) =
        parse_json::<wire::ExecRequest>(&body)?.take_exec(caller.wants_stream())?;
    let id = caller.segment("lease") + &caller.segment("hold");
    let mut ticket = match caller.state.idempotency.admit(&caller, &id, &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let sandbox = caller.sandbox()?;
    if let Some(ticket) = &mut ticket {
        ticket.bind(&sandbox);
        ticket.commit();
    }
    if caller.wants_stream() {
        return Ok(sse::respond(events(&caller.state, &sandbox, command, encoding, ticket).await?));
    }
    let run = async move {
        idempotency::outcome(
            StatusCode::OK,
            &wire::ExecAnswer::new(sandbox.exec(command).await?, encoding),
        )
    };
    buffered(&caller.state, ticket, run).await
}

pub async fn turn(caller: Caller, payload: web::Payload) -> Answer {
    let body = caller.body(payload).await?;
    let mut request: wire::TurnRequest = parse_json(&body)?;
    let (command, encoding) = request.take_exec(caller.wants_stream())?;
    let scope = caller.scope()?;
    let template = caller.template_for(&scope, request.template).await?;
    let acquire =
        acquiring(caller.state.holdover.acquire(scope.clone()), template, request.wait_ms)?;
    let mut ticket = match caller.state.idempotency.admit(&caller, scope.name(), &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let lease = match acquire.await {
        Ok(lease) => lease,
        Err(error) => return refuse_unstarted(&caller, scope.name(), error).await,
    };
    if let Some(ticket) = &mut ticket {
        ticket.bind(&lease);
        ticket.commit_durably(&caller).await?;
    }
    if caller.wants_stream() {
        let output = events(&caller.state, &lease, command, encoding, ticket).await?;
        let saved = async move {
            receipt(lease.release().await)
                .map_or_else(sse::failure, |receipt| sse::event("receipt", &receipt))
        };
        return Ok(sse::respond(output.chain(stream::once(saved))));
    }
    let run = async move {
        let output = lease.exec(command).await?;
        let (status, exec) = (output.status, wire::ExecAnswer::new(output, encoding));
        match receipt(lease.release().await) {
            Ok(receipt) => {
                idempotency::outcome(StatusCode::OK, &wire::TurnAnswer { exec, receipt })
            }
            Err(unsaved) => Err(Problem {
                detail: format!(
                    "the command ran and {status}, but its changes are not saved: {unsaved}"
                ),
                result: Some(Box::new(serde_json::json!(exec))),
                ..unsaved
            }),
        }
    };
    buffered(&caller.state, ticket, run).await
}

/// Without a key, a client that goes takes its command with it. With one, it means to come back.
async fn buffered(
    state: &State,
    ticket: Option<Ticket>,
    run: impl Future<Output = Outcome> + Send + 'static,
) -> Answer {
    let Some(ticket) = ticket else { return idempotency::respond(run.await) };
    let recorded = state.holdover.io().detach(async move {
        let outcome = run.await;
        ticket.finish(&outcome);
        outcome
    });
    idempotency::respond(recorded.await.map_err(Error::from)?)
}

/// `started`, then `stdout` and `stderr`, then `exit` or `error`.
async fn events(
    state: &Arc<State>,
    sandbox: &Sandbox,
    command: Command,
    encoding: Encoding,
    ticket: Option<Ticket>,
) -> Answer<impl Stream<Item = Bytes> + use<>> {
    let mut execution = sandbox.stream(command).await?;
    let registered = Ids::add_execution(
        state,
        sandbox,
        Running {
            stdin: execution.stdin().into(),
            signaller: execution.signaller(),
            target: Target::of(sandbox),
        },
    );
    let started = sse::event("started", &wire::Id { id: registered.id.clone() });
    let (mut stdout, mut stderr) = (Transcoder::default(), Transcoder::default());
    let chunk = |name, data: String| {
        if data.is_empty() { Bytes::new() } else { sse::event(name, &wire::Chunk { data }) }
    };
    let output = execution.map(move |event| {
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

pub async fn stdin(caller: Caller, payload: web::Payload) -> Answer {
    let wire::StdinQuery { close } = caller.query()?;
    let running = caller.state.ids.execution(&caller, &caller.segment("command"))?;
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

pub async fn signal(caller: Caller, payload: web::Payload) -> Answer {
    let wire::SignalRequest { signal } = caller.json(payload).await?;
    no_content(
        caller.state.ids.execution(&caller, &caller.segment("command"))?.signaller.signal(signal),
    )
}
