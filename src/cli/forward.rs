//! `holdover forward`: carries each local connection to a sandbox's port through a tunnel.

use std::net::Ipv4Addr;

use futures_util::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::ReaderStream;

use super::client::{Client, Fetch};
use super::{Outcome, Signals, say};

/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 128;

pub async fn forward(
    client: &Client,
    scope: &str,
    port: u16,
    local: Option<u16>,
    signals: &mut Signals,
) -> Outcome {
    client.scope(scope)?.get("").done().await?;
    let tunnel = client.scope(scope)?.at("tunnels", &port.to_string())?;
    let local = local.unwrap_or(port);
    let failed = |error| {
        failure!("cannot listen on port {local}: {error}; choose another with --local-port")
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(failed)?;
    say!("forwarding http://{} to port {port} of {scope}", listener.local_addr().map_err(failed)?);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(carry(tunnel.clone(), accepted.map_err(failed)?.0));
            }
            Some(ended) = connections.join_next() => ended.map_err(crate::model::Error::from)?.unwrap_or_else(say),
            _ = signals.next() => return Ok(()),
        }
    }
}

type Carried = Result<(), Box<dyn std::error::Error + Send + Sync>>;

async fn carry(tunnel: Client, mut local: TcpStream) -> Outcome {
    let (mut sink, mut messages) = tunnel.socket("").await?.split();
    let carried: Carried = async {
        local.set_nodelay(true)?;
        let (from_local, mut to_local) = local.split();
        let up = async {
            let mut chunks = ReaderStream::with_capacity(from_local, 64 << 10);
            while let Some(chunk) = chunks.try_next().await? {
                sink.send(Message::Binary(chunk)).await?;
            }
            Carried::Ok(sink.send(Message::binary(Vec::new())).await?)
        };
        let down = async {
            loop {
                match messages.try_next().await? {
                    Some(Message::Binary(bytes)) if bytes.is_empty() => {
                        return Ok(to_local.shutdown().await?);
                    }
                    Some(Message::Binary(bytes)) => to_local.write_all(&bytes).await?,
                    Some(Message::Close(_)) | None => return Err("the tunnel was closed".into()),
                    Some(_) => {}
                }
            }
        };
        tokio::try_join!(up, down)?;
        Ok(sink.close().await?)
    }
    .await;
    if let Err(error) = carried {
        tracing::debug!(%error, "a forwarded connection broke");
        // A reset, so that the local program does not take a part for the whole.
        local.set_zero_linger().map_err(|error| failure!("cannot reset a connection: {error}"))?;
    }
    Ok(())
}
