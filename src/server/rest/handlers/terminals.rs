//! Attaches a WebSocket to a background process.

use actix_web::web;
use actix_ws::{AggregatedMessage, Session};
use futures_util::TryStreamExt;

use crate::api::{Keyboard, Terminal, TerminalEvent};
use crate::model::{Error, Result};
use crate::server::rest::socket::{Messages, Socket};
use crate::server::rest::wire::{self, TerminalNews};
use crate::server::sessions::{Answer, Request};

pub async fn attach(request: Request, payload: web::Payload) -> Answer {
    let wire::AttachQuery { offset } = request.query()?;
    let process = request.sandbox()?.process(request.segment("name"));
    let socket = Socket::accept(&request, payload)?;
    let terminal = process.attach(offset).await?;
    Ok(socket.serve(async move |mut session, messages| {
        let keyboard = terminal.keyboard();
        let ended = tokio::select! {
            shown = show(terminal, &mut session, offset) => shown,
            typed = type_in(messages, keyboard) => typed,
        };
        if let Err(error) = &ended {
            tell(&mut session, TerminalNews::Error(error.into())).await;
        }
        ended
    }))
}

/// Sending fails only if the client has gone.
async fn tell(session: &mut Session, news: TerminalNews) {
    drop(session.text(serde_json::json!(news).to_string()).await);
}

async fn show(mut terminal: Terminal, session: &mut Session, mut expected: u64) -> Result<()> {
    while let Some(event) = terminal.try_next().await? {
        match event {
            TerminalEvent::Exit(process) => tell(session, TerminalNews::Exit(process)).await,
            TerminalEvent::Output(output) => {
                if std::mem::replace(&mut expected, output.end()) != output.offset {
                    tell(session, TerminalNews::Skipped { offset: output.offset }).await;
                }
                if session.binary(output.bytes).await.is_err() {
                    break;
                }
            }
        }
    }
    Ok(())
}

async fn type_in(mut messages: Messages, keyboard: Keyboard) -> Result<()> {
    let bad = |error| {
        Error::InvalidRequest(format!(
            "keys go in binary messages, and a text message is a size, such as {{\"columns\": 80, \"rows\": 24}}: {error}"
        ))
    };
    while let Some(message) = messages.next().await {
        match message {
            AggregatedMessage::Text(text) => {
                keyboard.resize(serde_json::from_str(&text).map_err(bad)?).await?
            }
            AggregatedMessage::Binary(bytes) => keyboard.write(bytes).await?,
            _ => continue,
        };
    }
    Ok(())
}
