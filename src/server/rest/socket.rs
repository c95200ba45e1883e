//! Accepts WebSockets, keeps them alive, and closes them with a reason.

use std::time::Duration;

use actix_web::{HttpResponse, web};
use actix_ws::{AggregatedMessage, AggregatedMessageStream, CloseCode, CloseReason, Session};

use crate::server::sessions::{Answer, Request, invalid};

/// Often enough that no proxy takes a quiet connection for a dead one.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const MAX_MESSAGE: usize = 1 << 20;

/// The client's messages, with pings answered.
pub struct Messages(AggregatedMessageStream, Session);

impl Messages {
    /// A text or a binary message, or `None` once the client has gone.
    pub async fn next(&mut self) -> Option<AggregatedMessage> {
        loop {
            match self.0.recv().await?.ok()? {
                AggregatedMessage::Ping(bytes) => self.1.pong(&bytes).await.ok()?,
                AggregatedMessage::Pong(_) => {}
                AggregatedMessage::Close(_) => return None,
                message => return Some(message),
            }
        }
    }
}

pub struct Socket {
    response: HttpResponse,
    session: Session,
    messages: Messages,
}

impl Socket {
    pub fn accept(request: &Request, payload: web::Payload) -> Answer<Self> {
        let (response, session, messages) = actix_ws::handle(&request.http, payload)
            .map_err(|error| invalid(format!("this route takes a WebSocket: {error}")))?;
        let messages = messages.max_frame_size(MAX_MESSAGE).aggregate_continuations();
        let messages = messages.max_continuation_size(MAX_MESSAGE);
        Ok(Self { response, messages: Messages(messages, session.clone()), session })
    }

    /// Runs `talk`, and then closes the socket, with its error's code if it fails.
    pub fn serve<F: Future<Output = crate::model::Result<()>> + 'static>(
        self,
        talk: impl FnOnce(Session, Messages) -> F,
    ) -> HttpResponse {
        let Self { response, mut session, messages } = self;
        let talk = talk(session.clone(), messages);
        actix_web::rt::spawn(async move {
            let ping = async {
                loop {
                    tokio::time::sleep(PING_INTERVAL).await;
                    if session.ping(b"").await.is_err() {
                        return Ok(());
                    }
                }
            };
            let reason = match tokio::select! { ended = talk => ended, gone = ping => gone } {
                Ok(()) => CloseCode::Normal.into(),
                Err(error) => {
                    CloseReason { code: CloseCode::Error, description: Some(error.code().into()) }
                }
            };
            // It fails if the client has gone already.
            drop(session.close(Some(reason)).await);
        });
        response
    }
}
