//! A TCP connection whose other end is in a sandbox.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_guest::protocol::{CHUNK, Input, Output, Reply};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::guest::{Call, CallInput, Incoming};
use crate::model::{Error, Result};

/// A connection to a port in a sandbox. Its I/O errors wrap an [`Error`]. What was written before
/// it is dropped is still delivered.
pub struct Tunnel {
    call: Call,
    unread: Bytes,
    read_to_end: bool,
    shut_down: bool,
    room: Option<BoxFuture<'static, bool>>,
    on_traffic: Box<dyn FnMut() + Send>,
}

impl Tunnel {
    /// Waits for the guest to make the connection.
    pub(crate) async fn over(mut call: Call) -> Result<Self> {
        call.connected().await?;
        Ok(Self {
            call,
            unread: Bytes::new(),
            read_to_end: false,
            shut_down: false,
            room: None,
            on_traffic: Box::new(|| {}),
        })
    }

    pub(super) fn input(&self) -> CallInput {
        self.call.input()
    }

    /// The tunnel keeps `listener`, and whatever that owns, for as long as it lives.
    pub(crate) fn on_traffic(mut self, listener: impl FnMut() + Send + 'static) -> Self {
        self.on_traffic = Box::new(listener);
        self
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.call.hang_up();
    }
}

impl std::fmt::Debug for Tunnel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Tunnel").finish_non_exhaustive()
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.read_to_end {
            match ready!(self.call.poll_next(context)).map_err(io::Error::other)? {
                Incoming::Output(Output::Data { bytes }) => self.unread = bytes.into(),
                Incoming::Output(Output::End) | Incoming::Reply(Reply::Done) => {
                    self.read_to_end = true
                }
                _ => return Poll::Ready(Err(io::Error::other(Error::unexpected_answer()))),
            }
            (self.on_traffic)();
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let tunnel = self.get_mut();
        let input = tunnel.call.input();
        let is_open =
            ready!(tunnel.room.get_or_insert_with(|| input.room().boxed()).poll_unpin(context));
        tunnel.room = None;
        let bytes = &bytes[..bytes.len().min(CHUNK)];
        if tunnel.shut_down
            || !is_open
            || !input.send_now(Input::Data { bytes: bytes.to_vec() }).map_err(io::Error::other)?
        {
            let closed = || Error::PortFailed("it has been closed for writing".into());
            let why = input.failure().unwrap_or_else(closed);
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, why)));
        }
        (tunnel.on_traffic)();
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.shut_down, true) {
            self.call.input().end();
        }
        Poll::Ready(Ok(()))
    }
}
