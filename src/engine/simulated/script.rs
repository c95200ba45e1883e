//! A simulated process: a script, with its input, its output and its end.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdover_actors::Scope;
use holdover_guest::protocol::{CHUNK, Exit, Launch, Program};
use tokio::sync::watch;

use super::Machine;
use super::files::absolute;
use super::guest::{Guest, cancelled};
use super::machine::Container;
use super::tree::{self, Follow, Node};
use crate::model::Result;

/// Gives the exit code.
pub type Script = Arc<dyn Fn(Run) -> BoxFuture<'static, i32> + Send + Sync>;

pub const SIGKILL: i32 = 9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Default)]
pub struct Life {
    /// Once it has this, it does nothing more.
    pub exit: Option<Exit>,
    pub output: Vec<(Stream, Vec<u8>)>,
    input: Vec<u8>,
    has_all_input: bool,
}

#[derive(Clone, Default)]
pub struct Process(pub watch::Sender<Life>);

impl Process {
    /// Runs the script for `launch`, on a task of its own.
    pub fn start(
        guest: &Guest,
        container: &Container,
        Launch { command, stdin, .. }: Launch,
    ) -> tree::Result<Self> {
        let (cwd, _) = container.files.find(&absolute(&command.cwd).join(""), Follow::Yes)?;
        let text = match command.program {
            Program::Shell { text, .. } => text,
            Program::Argv { argv } => argv.join(&b' '),
        };
        let process = Self(watch::Sender::new(Life { has_all_input: !stdin, ..Life::default() }));
        let run = Run {
            text: String::from_utf8_lossy(&text).into_owned(),
            env: guest.setup().env.iter().cloned().chain(command.env).collect(),
            cwd,
            scope: container.scope.clone().unwrap_or_else(|| Scope::new("")),
            process: process.clone(),
            machine: guest.machine.clone(),
            container: guest.container.clone(),
        };
        let (script, own) = (guest.machine.script_for(&run), process.clone());
        let unscripted = |run: Run| {
            run.stderr(format!("holdover: the fake has no script for {:?}\n", run.text));
            127
        };
        let code = async move {
            match script {
                Some(script) => script(run).await,
                None => unscripted(run),
            }
        };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = own.until(|life| life.exit) => {}
                // As with a Rust program that panics.
                code = AssertUnwindSafe(code).catch_unwind() => own.end(Exit { code: Some(code.unwrap_or(101)), ..Exit::default() }),
            }
        });
        Ok(process)
    }

    pub fn exit(&self) -> Option<Exit> {
        self.0.borrow().exit
    }

    pub fn end(&self, exit: Exit) {
        self.0.send_modify(|life| life.exit = life.exit.or(Some(exit)));
    }

    /// A script has no handlers, so any signal ends it.
    pub fn kill(&self, signal: i32) {
        self.end(Exit { signal: Some(signal), ..Exit::default() });
    }

    /// `None` is the end of the input.
    pub fn feed(&self, bytes: Option<Vec<u8>>) {
        self.0.send_modify(|life| match bytes {
            Some(bytes) => life.input.extend(bytes),
            None => life.has_all_input = true,
        });
    }

    /// Waits until `look` finds something.
    pub async fn until<T>(&self, look: impl Fn(&Life) -> Option<T>) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // It cannot fail while `self` is a sender.
            drop(changes.changed().await);
        }
    }
}

/// One run of a scripted command. Once the command has been killed, its calls have no effect.
pub struct Run {
    text: String,
    env: BTreeMap<String, String>,
    cwd: PathBuf,
    scope: Scope,
    process: Process,
    machine: Arc<Machine>,
    container: String,
}

impl Run {
    /// Its shell text, or its arguments with spaces between them.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The scope that it runs in.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Its working folder.
    pub fn cwd(&self) -> &Path {
        &self.cwd
    }

    /// One of its variables.
    pub fn env(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str)
    }

    /// Waits for the end of its standard input, and gives all that is unread.
    pub async fn stdin(&self) -> Vec<u8> {
        self.take_input(|life| life.has_all_input.then_some(life.input.len())).await
    }

    /// The next line of its standard input, with its ending. It is empty at the end.
    pub async fn read_line(&self) -> Vec<u8> {
        self.take_input(|life| {
            let end = memchr::memchr2(b'\n', b'\r', &life.input)
                .map(|at| at + 1 + usize::from(life.input[at..].starts_with(b"\r\n")));
            end.or(life.has_all_input.then_some(life.input.len()))
        })
        .await
    }

    async fn take_input(&self, length: impl Fn(&Life) -> Option<usize>) -> Vec<u8> {
        let (length, mut taken) = (self.process.until(length).await, Vec::new());
        self.process
            .0
            .send_modify(|life| taken.extend(life.input.drain(..length.min(life.input.len()))));
        taken
    }

    /// Writes to its standard output. A caller that streams gets this at once.
    pub fn stdout(&self, bytes: impl AsRef<[u8]>) {
        self.print(Stream::Stdout, bytes.as_ref());
    }

    /// Writes to its standard error.
    pub fn stderr(&self, bytes: impl AsRef<[u8]>) {
        self.print(Stream::Stderr, bytes.as_ref());
    }

    fn print(&self, stream: Stream, bytes: &[u8]) {
        self.process.0.send_modify(|life| {
            let chunks = bytes.chunks(CHUNK).filter(|_| life.exit.is_none());
            life.output.extend(chunks.map(|chunk| (stream, chunk.to_vec())));
        });
    }

    /// Reads a file of its sandbox.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.at(path.as_ref(), |root, path| Ok(root.get(path)?.bytes(path)?.to_vec()))
    }

    /// The names in a folder of its sandbox, in order.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        self.at(path.as_ref(), |root, path| {
            let names = root.find(&path.join(""), Follow::Yes)?.1.entries().into_iter().flatten();
            Ok(names.map(|(name, _)| String::from_utf8_lossy(name).into()).collect())
        })
    }

    /// Replaces a file's content, and makes its folders.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.at(path.as_ref(), |root, path| root.write(path, |_| Ok(content.as_ref().into())))
    }

    /// Removes a path and everything under it.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.at(path.as_ref(), Node::remove)
    }

    fn at<T>(
        &self,
        path: &Path,
        work: impl FnOnce(&mut Node, &Path) -> tree::Result<T>,
    ) -> Result<T> {
        let outcome = self.machine.while_running(&self.container, |Container { files, .. }, _| {
            let real = files.resolve(&self.cwd.join(path), Follow::Yes);
            self.process.exit().is_none().then(|| work(files, &real?))
        });
        Ok(outcome.flatten().unwrap_or_else(|| Err(cancelled()))?)
    }
}
