//! The typed calls to a guest. They take no permit, so starting a sandbox can use them too.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, stream};
use holdover_guest::protocol::{
    self, Batch, FileRequest, Item, ProcessRequest, Reply, Request, TreeSource, WriteMode,
    is_valid_name,
};

use crate::guest::{Call, Incoming, Link, Pass};
use crate::model::{Command, Error, FileInfo, Input, Output, Result, WriteOptions, bytes_of};
use crate::settings::Template;
use crate::support::runtime::{Bridge, Io};

/// The most entries that one listing returns.
const MAX_LISTED: usize = 1_000_000;

/// Makes calls to one container, until its current turn is fenced.
#[derive(Clone)]
pub struct Client {
    link: Arc<Link>,
    pass: Pass,
    ephemeral: bool,
    /// Who makes its file calls, if not the sandbox's user.
    user: Option<String>,
    /// What its writes give their files.
    attributes: Option<protocol::Attributes>,
}

impl Client {
    pub fn new(link: Arc<Link>) -> Self {
        Self { pass: link.pass(), link, ephemeral: false, user: None, attributes: None }
    }

    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub fn pass(&self) -> Pass {
        self.pass
    }

    pub fn check_pass(&self) -> Result<()> {
        self.link.check_pass(self.pass)
    }

    /// The same client, for calls that go on when the lease's own are revoked.
    pub fn for_hold(&self) -> Self {
        Self { pass: self.pass.for_hold(), ..self.clone() }
    }

    /// The same client, allowed to change paths that no snapshot covers.
    pub fn ephemeral(&self) -> Self {
        Self { ephemeral: true, ..self.clone() }
    }

    /// The same client, with its file calls made as `user`.
    pub fn as_user(&self, user: String) -> Self {
        Self { user: Some(user), ..self.clone() }
    }

    pub fn with_attributes(&self, attributes: protocol::Attributes) -> Self {
        Self { attributes: Some(attributes), ..self.clone() }
    }

    pub async fn open(&self, request: Request) -> Result<Call> {
        self.link.open_in(self.pass, request).await
    }

    /// With `announce`, the first output is its process id.
    pub async fn run(
        &self,
        command: &Command,
        template: &Template,
        announce: bool,
    ) -> Result<Call> {
        let launch = command.launch()?;
        if launch.terminal.is_some() {
            return Err(Error::InvalidRequest(
                "a command with a terminal is a background process; use `open_terminal`".into(),
            ));
        }
        let timeout = command.timeout.unwrap_or(Some(template.exec_timeout));
        let timeout_ms = timeout.map(|limit| u64::try_from(limit.as_millis()).unwrap_or(u64::MAX));
        self.open(Request::Run { launch, timeout_ms, output_limit: command.max_output, announce })
            .await
    }

    pub async fn exec(&self, command: Command, template: &Template) -> Result<Output> {
        let limit = command.max_output.unwrap_or(template.max_output);
        let command = command.max_output(limit);
        let mut call = self.run(&command, template, false).await?;
        let input = call.input();
        let feed = async {
            match command.input {
                Some(Input::Bytes(bytes)) => input.send_all(stream::iter([Ok(bytes)])).await,
                Some(Input::Piped) => input.send_all(stream::empty()).await,
                None => Ok(()),
            }
        };
        let collect = async {
            let mut output = Output::default();
            loop {
                let (buffer, bytes) = match call.next().await? {
                    Incoming::Output(protocol::Output::Data { bytes }) => {
                        (&mut output.stdout, bytes)
                    }
                    Incoming::Output(protocol::Output::Stderr { bytes }) => {
                        (&mut output.stderr, bytes)
                    }
                    Incoming::Reply(Reply::Exited { exit }) => {
                        return Ok(Output { status: exit.into(), ..output });
                    }
                    _ => return Err(Error::unexpected_answer()),
                };
                if (buffer.len() + bytes.len()) as u64 > limit {
                    return Err(Error::unexpected_answer());
                }
                buffer.extend(bytes);
            }
        };
        Ok(tokio::try_join!(feed, collect)?.1)
    }

    pub async fn file(&self, request: FileRequest) -> Result<Call> {
        self.open(Request::File { request, ephemeral: self.ephemeral, user: self.user.clone() })
            .await
    }

    pub async fn change(&self, request: FileRequest) -> Result<()> {
        self.file(request).await?.done().await
    }

    pub async fn write(
        &self,
        path: &Path,
        content: impl Stream<Item = Result<Bytes>>,
        options: WriteOptions,
    ) -> Result<()> {
        let how = if options.append { WriteMode::Append } else { WriteMode::Replace };
        if options.mode.is_some_and(|mode| mode > 0o7777) {
            return Err(Error::InvalidRequest("a mode is at most 7777, in octal".into()));
        }
        let request = FileRequest::Write {
            path: bytes_of(path)?,
            how,
            mode: options.mode,
            modified: options.modified.map(Into::into),
            attributes: self.attributes.clone(),
        };
        if self.file(request).await?.feed(content).await? == Reply::Done {
            Ok(())
        } else {
            Err(Error::unexpected_answer())
        }
    }

    /// Writes a tree at `path` in one call. `produce` runs on a blocking thread, and gives the items
    /// that [`FileRequest::Unpack`] takes. If it fails, the entries that it completed are written.
    pub async fn unpack(
        &self,
        io: &Io,
        path: &Path,
        source: TreeSource,
        produce: impl FnOnce(&Bridge, &mut dyn FnMut(Item) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut call = self.file(FileRequest::Unpack { path: bytes_of(path)?, source }).await?;
        let input = call.input();
        let send = io.blocking(move |bridge| {
            // If the call has ended, its reply says why, and dropping this work fails the next wait.
            let send = |items| bridge.wait(input.send(protocol::Input::Items { items })).map(drop);
            let mut batch = Batch::default();
            let produced = produce(bridge, &mut |item| batch.push(item).map_or(Ok(()), send));
            send(batch.finish())?;
            input.end();
            Ok(produced)
        });
        tokio::try_join!(call.done(), send)?.1
    }

    /// The file's description, and the call on which its bytes follow.
    pub async fn read(
        &self,
        path: &Path,
        offset: u64,
        length: Option<u64>,
    ) -> Result<(FileInfo, Call)> {
        let mut call =
            self.file(FileRequest::Read { path: bytes_of(path)?, offset, length }).await?;
        let file = call.next_files().await?.and_then(|mut files| files.pop());
        Ok((file.ok_or_else(Error::unexpected_answer)?.into(), call))
    }

    /// Makes a request whose reply describes one file.
    pub async fn describe(&self, request: FileRequest) -> Result<protocol::FileInfo> {
        match self.file(request).await?.reply().await? {
            Reply::File { file } => Ok(file),
            _ => Err(Error::unexpected_answer()),
        }
    }

    pub async fn stat(&self, path: &Path) -> Result<FileInfo> {
        Ok(self.describe(FileRequest::Stat { path: bytes_of(path)? }).await?.into())
    }

    pub async fn list(&self, path: &Path) -> Result<Vec<FileInfo>> {
        let mut call = self.file(FileRequest::List { path: bytes_of(path)? }).await?;
        let mut all = Vec::new();
        while let Some(files) = call.next_files().await? {
            if !files.iter().all(|file| is_valid_name(&file.name)) {
                return Err(Error::unexpected_answer());
            }
            all.extend(files.into_iter().map(FileInfo::from));
            if all.len() > MAX_LISTED {
                return Err(Error::InvalidRequest(format!(
                    "{path:?} has more than {MAX_LISTED} entries; list it with a command"
                )));
            }
        }
        Ok(all)
    }

    pub async fn processes(&self, request: ProcessRequest) -> Result<Vec<protocol::ProcessInfo>> {
        match self.open(Request::Process { request }).await?.reply().await? {
            Reply::Processes { processes } => Ok(processes),
            _ => Err(Error::unexpected_answer()),
        }
    }
}

impl Call {
    /// The next entries of a listing or a walk, or `None` at its end.
    pub async fn next_files(&mut self) -> Result<Option<Vec<protocol::FileInfo>>> {
        let is_sound = |file: &protocol::FileInfo| {
            file.name.len() < 4096 && file.target.as_ref().is_none_or(|target| target.len() < 4096)
        };
        match self.next().await? {
            Incoming::Output(protocol::Output::Files { files }) if files.iter().all(is_sound) => {
                Ok(Some(files))
            }
            Incoming::Reply(_) => Ok(None),
            Incoming::Output(_) => Err(Error::unexpected_answer()),
        }
    }
}
