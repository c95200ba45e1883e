//! Reaches a guest's standard input and output.

use std::pin::Pin;

use bollard::container::LogOutput;
use bollard::exec::{CreateExecOptions, StartExecResults};
use bollard::query_parameters::AttachContainerOptions;
use futures_util::{Stream, StreamExt};
use holdover_guest::protocol::{GUEST_PATH, SIDE_DOOR};
use tokio::io::AsyncWrite;

use super::Engine;
use crate::model::{Error, Result, printable, root_cause};
use crate::support::runtime::ByteStream;

pub struct Attachment {
    pub output: ByteStream,
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
}

fn gone() -> Error {
    Error::ConnectionLost("the container has gone".into())
}

impl Engine {
    pub async fn attach(&self, name: &str) -> Result<Attachment> {
        let options = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attach = self.docker().await?.attach_container(name, Some(options));
        let attached = self
            .ask_unless(&[404], "attaching to the container", attach)
            .await?
            .ok_or_else(gone)?;
        Ok(Attachment { output: standard_output(attached.output), input: attached.input })
    }

    /// Gives the guest new streams, which ends the sandbox's processes and keeps its files.
    pub async fn attach_by_side_door(&self, name: &str) -> Result<Attachment> {
        self.exec_attached(name, [GUEST_PATH, SIDE_DOOR], "opening a second way to the guest").await
    }

    pub(super) async fn exec_attached(
        &self,
        name: &str,
        command: [&str; 2],
        doing: &'static str,
    ) -> Result<Attachment> {
        let docker = self.docker().await?;
        let options = CreateExecOptions {
            cmd: Some(command.into()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            ..Default::default()
        };
        let exec = self
            .ask_unless(&[404, 409], doing, docker.create_exec(name, options))
            .await?
            .ok_or_else(gone)?;
        match self.ask(doing, docker.start_exec(&exec.id, None)).await? {
            StartExecResults::Attached { output, input } => {
                Ok(Attachment { output: standard_output(output), input })
            }
            StartExecResults::Detached => Err(gone()),
        }
    }
}

fn standard_output(
    chunks: impl Stream<Item = Result<LogOutput, bollard::errors::Error>> + Send + 'static,
) -> ByteStream {
    let pick = |chunk| match chunk {
        Ok(LogOutput::StdOut { message }) => Some(Ok(message)),
        Ok(LogOutput::StdErr { message }) => {
            let text = String::from_utf8_lossy(&message[..message.len().min(1024)]);
            tracing::warn!(text = printable(text.trim()), "the guest complained");
            None
        }
        // A frame that was cut short shows up as console output.
        Ok(_) => {
            Some(Err(Error::ConnectionLost("the stream ended in the middle of a frame".into())))
        }
        Err(error) => Some(Err(Error::ConnectionLost(root_cause(&error).into()))),
    };
    chunks.filter_map(move |chunk| std::future::ready(pick(chunk))).boxed()
}
