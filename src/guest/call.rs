//! One call to the guest.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use holdover_guest::protocol::{CHUNK, Consumed, Input, Output, Reply, ToGuest, WINDOW};
use tokio::sync::{mpsc, watch};

use super::connection::Connection;
use crate::model::{Error, Result};

/// What the guest says on a call.
pub enum Incoming {
    Output(Output),
    /// The end of the call. A failure is given as an error instead.
    Reply(Reply),
}

/// The receiving half of a call. Dropping it before the reply cancels the call.
pub struct Call {
    input: CallInput,
    /// Bounded by the call's window, which the connection enforces.
    incoming: mpsc::UnboundedReceiver<Result<(Incoming, i64)>>,
    consumed: Consumed,
    ended: bool,
}

/// The sending half of a call.
#[derive(Clone)]
pub struct CallInput {
    connection: Arc<Connection>,
    id: u32,
    /// Its sender is dropped when the call ends.
    intake: watch::Receiver<Intake>,
}

#[derive(Default)]
pub(super) struct Intake {
    /// How much of the window is in use.
    pub spent: i64,
    /// For a sender, since the receiver hears of it only after all the output.
    pub failure: Option<Error>,
}

impl Call {
    pub(super) fn new(
        connection: Arc<Connection>,
        id: u32,
        intake: watch::Receiver<Intake>,
        incoming: mpsc::UnboundedReceiver<Result<(Incoming, i64)>>,
    ) -> Self {
        Self {
            input: CallInput { connection, id, intake },
            incoming,
            consumed: Consumed::default(),
            ended: false,
        }
    }

    /// The boot of the guest that serves it.
    pub fn boot(&self) -> &str {
        &self.input.connection.identity.boot
    }

    pub fn input(&self) -> CallInput {
        self.input.clone()
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Incoming>> {
        let next = ready!(self.incoming.poll_recv(context)).unwrap_or(Err(Error::Closed));
        self.ended = !matches!(next, Ok((Incoming::Output(_), _)));
        let (incoming, cost) = next?;
        if let Some(bytes) = self.consumed.add(cost) {
            self.input.connection.grant(self.input.id, bytes);
        }
        Poll::Ready(match incoming {
            Incoming::Reply(Reply::Failed { fault }) => Err(fault.into()),
            other => Ok(other),
        })
    }

    pub async fn next(&mut self) -> Result<Incoming> {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    /// The next piece of a file, or `None` at its end.
    pub fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>>> {
        Poll::Ready(match ready!(self.poll_next(context))? {
            Incoming::Output(Output::Data { bytes }) => Ok(Some(bytes.into())),
            Incoming::Reply(Reply::Done) => Ok(None),
            _ => Err(Error::unexpected_answer()),
        })
    }

    /// The reply of a call that has no other output.
    pub async fn reply(&mut self) -> Result<Reply> {
        match self.next().await? {
            Incoming::Reply(reply) => Ok(reply),
            Incoming::Output(_) => Err(Error::unexpected_answer()),
        }
    }

    /// Lets a connection deliver what was sent, instead of cancelling it.
    pub fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.ended, true) {
            self.input.signal(1);
        }
    }

    pub async fn connected(&mut self) -> Result<()> {
        match self.next().await? {
            Incoming::Output(Output::Connected) => Ok(()),
            _ => Err(Error::unexpected_answer()),
        }
    }

    pub async fn done(&mut self) -> Result<()> {
        if self.reply().await? == Reply::Done { Ok(()) } else { Err(Error::unexpected_answer()) }
    }

    /// Sends all of `source` and gives the reply, which may come first if the call fails.
    pub async fn feed(&mut self, source: impl Stream<Item = Result<Bytes>>) -> Result<Reply> {
        let input = self.input();
        tokio::select! {
            biased;
            reply = self.reply() => return reply,
            sent = input.send_all(source) => sent?,
        }
        self.reply().await
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.ended {
            self.input.connection.tell(&ToGuest::Cancel { call: self.input.id });
        }
    }
}

impl CallInput {
    /// Waits for room in the window. Gives `false` if the call has ended, and its reply says why.
    pub async fn send(&self, input: Input) -> Result<bool> {
        if self.room().await { self.send_now(input) } else { Ok(false) }
    }

    pub fn room(&self) -> impl Future<Output = bool> + use<> {
        let mut intake = self.intake.clone();
        async move { intake.wait_for(|intake| intake.spent < WINDOW).await.is_ok() }
    }

    /// Why the call has ended, if it failed.
    pub fn failure(&self) -> Option<Error> {
        self.intake.borrow().failure.clone()
    }

    /// For a caller that has waited for room.
    pub fn send_now(&self, input: Input) -> Result<bool> {
        self.connection.feed(self.id, input)
    }

    pub async fn send_bytes(&self, bytes: &[u8]) -> Result<bool> {
        for chunk in bytes.chunks(CHUNK) {
            if !self.send(Input::Data { bytes: chunk.to_vec() }).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Sends a stream and its end, or as much of it as the call lasts for.
    pub async fn send_all(&self, source: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let mut source = std::pin::pin!(source);
        while let Some(chunk) = source.next().await {
            if !self.send_bytes(&chunk?).await? {
                return Ok(());
            }
        }
        self.send(Input::End).await.map(drop)
    }

    /// Ends the input without waiting for room, which so small a message does not need.
    pub fn end(&self) {
        self.connection.tell(&ToGuest::Input { call: self.id, input: Input::End });
    }

    /// Whether the call has ended, or is a connection whose process was gone at a stop.
    pub fn is_abandoned(&self) -> bool {
        self.connection.is_abandoned(self.id)
    }

    pub fn signal(&self, signal: i32) {
        self.connection.tell(&ToGuest::Signal { call: self.id, signal });
    }
}
