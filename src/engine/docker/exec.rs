//! Runs the guest's program in a container, with its standard streams attached.

use bollard::container::LogOutput;
use bollard::exec::{CreateExecOptions, StartExecResults};
use futures_util::StreamExt;

use super::DockerEngine;
use crate::guest::Streams;
use crate::model::{Cause, Error, Result, brief};

impl DockerEngine {
    /// It runs as `user`, or else as the container's own.
    pub async fn exec(
        &self,
        name: &str,
        command: [&str; 2],
        user: Option<&str>,
    ) -> Result<Streams> {
        let (docker, doing) = (self.docker().await?, "connecting to the guest");
        let gone = || Error::ConnectionLost("the container is not running".into());
        let options = CreateExecOptions {
            cmd: Some(command.into()),
            user,
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let created = self.ask_unless(&[404, 409], doing, docker.create_exec(name, options));
        let id = created.await?.ok_or_else(gone)?.id;
        match self.ask_unless(&[404, 409], doing, docker.start_exec(&id, None)).await? {
            Some(StartExecResults::Attached { output, input }) => {
                Ok(Streams { output: output.map(standard_output).boxed(), input })
            }
            _ => Err(gone()),
        }
    }
}

fn standard_output(chunk: Result<LogOutput, bollard::errors::Error>) -> Result<bytes::Bytes> {
    match chunk {
        Ok(LogOutput::StdOut { message }) => Ok(message),
        // The program writes there only as it gives up.
        Ok(LogOutput::StdErr { message }) => {
            Err(Error::Guest(brief(String::from_utf8_lossy(&message).trim())))
        }
        // A frame that was cut short shows up as console output.
        Ok(_) => Err(Error::ConnectionLost("the stream ended in the middle of a frame".into())),
        Err(error) => Err(Error::ConnectionLost(Cause::of(error))),
    }
}
