//! Runs the guest's program in a pod, over a WebSocket. Unlike PID 1's, its output reaches no log.
//!
//! kube's own `exec` does not read while it writes, which could stall a full channel.

use std::io;
use std::pin::Pin;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use holdover_guest::protocol::GUEST_PATH;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::AttachParams;
use tokio::io::AsyncWrite;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::io::{CopyToBytes, SinkWriter};

use super::cluster::{Cluster, FORBIDDEN};
use super::manifest::SANDBOX;
use crate::guest::Streams;
use crate::model::{Cause, Error, Result, brief};
use crate::support::runtime::within;

/// The first byte of each message names its stream.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;

const MAX_OUTPUT: usize = 1 << 20;

pub struct Exec {
    input: Pin<Box<dyn AsyncWrite + Send>>,
    output: BoxStream<'static, Result<Output>>,
}

enum Output {
    Data(Bytes),
    Exit(i32),
}

fn shown(text: &str) -> String {
    brief(text.trim())
}

fn decode(message: Result<Message, tungstenite::Error>) -> Option<Result<Output>> {
    let bytes = match message {
        Ok(Message::Binary(bytes)) if bytes.len() > 1 => bytes,
        Ok(_) => return None,
        Err(error) => return Some(Err(Error::ConnectionLost(Cause::of(error)))),
    };
    match bytes[0] {
        STDOUT => Some(Ok(Output::Data(bytes.slice(1..)))),
        // The program writes there only as it gives up.
        STDERR => Some(Err(Error::Guest(shown(&String::from_utf8_lossy(&bytes[1..]))))),
        STATUS => Some(exit(&bytes[1..]).map(Output::Exit)),
        _ => None,
    }
}

fn exit(status: &[u8]) -> Result<i32> {
    let status: Status =
        serde_json::from_slice(status).map_err(|error| Error::ConnectionLost(Cause::of(error)))?;
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status.details.and_then(|details| details.causes).into_iter().flatten();
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    code.and_then(|code| code.message?.parse().ok())
        .ok_or_else(|| Error::ConnectionLost(shown(&status.message.unwrap_or_default()).into()))
}

impl Exec {
    /// They end with the program, or when `cut` does.
    pub fn into_streams(self, cut: impl Future<Output = ()> + Send + 'static) -> Streams {
        let data = |output| match output {
            Output::Data(bytes) => future::ok(bytes),
            Output::Exit(_) => future::err(Error::ConnectionLost("the stream ended".into())),
        };
        Streams { input: self.input, output: self.output.and_then(data).take_until(cut).boxed() }
    }
}

impl Cluster {
    pub async fn exec(&self, name: &str, arguments: &[&str]) -> Result<Exec> {
        let (api, streams) =
            (self.connection().await?, AttachParams::default().stdin(true).container(SANDBOX));
        let connect = || async {
            let request =
                api.pods().exec(name, [GUEST_PATH].iter().chain(arguments).copied(), &streams);
            api.client.connect(request.map_err(kube::Error::BuildRequest)?).await
        };
        let (sink, messages) = match self.retry("connecting to the guest", connect).await? {
            Ok(connection) => connection.into_stream().split(),
            Err(refusal) if refusal.status.code == FORBIDDEN => return Err(refusal.into()),
            Err(refusal) => {
                return Err(Error::ConnectionLost(shown(&refusal.status.message).into()));
            }
        };
        let framed = |bytes: Bytes| {
            future::ok::<_, io::Error>(Message::binary([&[STDIN], &*bytes].concat()))
        };
        let input =
            SinkWriter::new(CopyToBytes::new(sink.sink_map_err(io::Error::other).with(framed)));
        let output = messages.filter_map(|message| future::ready(decode(message)));
        Ok(Exec { input: Box::pin(input), output: output.boxed() })
    }

    /// Gives the program's status and its output.
    pub async fn run(&self, name: &str, arguments: &[&str]) -> Result<(i32, Vec<u8>)> {
        let (mut exec, mut all) = (self.exec(name, arguments).await?, Vec::new());
        let read = async {
            loop {
                match exec.output.try_next().await? {
                    Some(Output::Data(bytes)) if all.len() < MAX_OUTPUT => all.extend(bytes),
                    Some(Output::Data(_)) => return Err(Error::unexpected_answer()),
                    Some(Output::Exit(status)) => return Ok((status, all)),
                    None => return Err(Error::ConnectionLost("the stream ended".into())),
                }
            }
        };
        within(self.timeout, "asking a helper pod", read).await
    }
}
