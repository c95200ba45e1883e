//! Commands and terminals. Each runs on when its caller goes, and others can listen to it by its pid.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::connect::{self, Inside, frame};
use super::entry::State;
use super::failure::{Reply, failure, invalid, not_found, unsupported};
use super::header;
use super::session::{Session, User};
use crate::api::{ExecEvent, Keyboard, Lifetime, Process, Signaller, Stdin, TerminalEvent};
use crate::model::{Command, Error, ExitStatus, Result, TerminalSize};
use crate::server::sessions::{Request, Resource, parse_json};
use crate::support::runtime::{lock, random_id};

/// With these and the watches, a lease still has calls left for its files.
const MAX_PROCESSES: usize = 192;
const MAX_LISTENERS: usize = 16;
const SIGKILL: i32 = 9;
/// How long a kill waits, so that its caller finds the process gone.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

pub struct Table {
    running: Mutex<BTreeMap<u32, Arc<Running>>>,
    room: Arc<Semaphore>,
}

impl Default for Table {
    fn default() -> Self {
        Self { running: Mutex::default(), room: Arc::new(Semaphore::new(MAX_PROCESSES)) }
    }
}

struct Running {
    pid: u32,
    config: Config,
    tag: Option<String>,
    handle: Handle,
    /// `None` once it has ended. Output that nobody listens to is dropped.
    listeners: Mutex<Option<Vec<mpsc::Sender<Bytes>>>>,
    /// The last frame, which waits for no listener.
    end: OnceLock<Reply<Bytes>>,
    ended: CancellationToken,
}

enum Handle {
    Command(tokio::sync::Mutex<Option<Stdin>>, Signaller),
    Terminal(Keyboard, Process),
}

enum Event {
    Output(&'static str, Bytes),
    Exit(ExitStatus),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// The fields of every request. Each method reads its own.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message<P> {
    process: P,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
    input: Input,
    signal: Value,
}

#[derive(Default, Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { columns: size.cols, rows: size.rows }
    }
}

fn keepalive() -> Value {
    json!({"event": {"keepalive": {}}})
}

impl Table {
    fn find(&self, Selector { pid, tag }: &Selector) -> Reply<Arc<Running>> {
        let is_meant =
            |it: &&Arc<Running>| Some(it.pid) == *pid || (tag.is_some() && it.tag == *tag);
        lock(&self.running).values().find(is_meant).cloned().ok_or_else(|| not_found("the process"))
    }
}

impl Running {
    fn listen(self: &Arc<Self>) -> Reply<impl Stream<Item = Reply<Bytes>> + use<>> {
        let (sender, mut frames) = mpsc::channel(8);
        if let Some(listeners) = &mut *lock(&self.listeners) {
            listeners.retain(|listener| !listener.is_closed());
            if listeners.len() >= MAX_LISTENERS {
                return Err(Error::Exhausted(format!(
                    "a process has {MAX_LISTENERS} listeners at most; disconnect one"
                ))
                .into());
            }
            listeners.push(sender);
        }
        let (start, this) = (frame(&json!({"event": {"start": {"pid": self.pid}}})), self.clone());
        let output =
            stream::iter([start]).chain(stream::poll_fn(move |context| frames.poll_recv(context)));
        Ok(output.map(Ok).chain(stream::once(async move {
            this.end.get().cloned().unwrap_or(Err(Error::Closed.into()))
        })))
    }

    /// It runs no faster than its slowest listener reads.
    async fn relay(&self, events: &mut BoxStream<'static, Result<Event>>) -> Result<ExitStatus> {
        loop {
            let (stream, bytes) =
                match events.try_next().await?.ok_or_else(Error::unexpected_answer)? {
                    Event::Output(stream, bytes) => (stream, bytes),
                    Event::Exit(status) => return Ok(status),
                };
            let listeners = lock(&self.listeners).clone().unwrap_or_default();
            let output = frame(&json!({"event": {"data": {stream: STANDARD.encode(bytes)}}}));
            for listener in listeners {
                // One that has gone is forgotten when the next arrives.
                drop(listener.send(output.clone()).await);
            }
        }
    }

    async fn signal(&self, signal: i32) -> Result<()> {
        match &self.handle {
            Handle::Command(_, signaller) => signaller.signal(signal),
            Handle::Terminal(_, process) => process.signal(signal).await,
        }
    }

    async fn write(&self, Input { stdin, pty }: Input) -> Reply<()> {
        let decode =
            |text: String| STANDARD.decode(text).map_err(|_| invalid("input is in base64"));
        let is_open = match (&self.handle, stdin, pty) {
            (Handle::Terminal(keyboard, _), None, Some(keys)) => {
                keyboard.write(decode(keys)?).await?
            }
            (Handle::Command(input, _), Some(bytes), None) => match &mut *input.lock().await {
                Some(input) => input.write(decode(bytes)?).await?,
                None => {
                    return Err(invalid("the command's input is not open; start it with `stdin`"));
                }
            },
            _ => {
                return Err(invalid("a terminal takes `pty`, and any other process takes `stdin`"));
            }
        };
        if is_open { Ok(()) } else { Err(not_found("the process")) }
    }
}

/// Ends once the sandbox has run for this long. The time for which it is paused does not count.
async fn run_for(session: &Session, limit: Option<Duration>) {
    let Some(mut left) = limit else { return std::future::pending().await };
    let mut entry = session.entry.subscribe();
    loop {
        let began = Instant::now();
        if tokio::time::timeout(left, entry.wait_for(|it| it.terms.state != State::Running))
            .await
            .is_err()
        {
            return;
        }
        left = left.saturating_sub(began.elapsed());
        // The session has the sender, and outlives this.
        drop(entry.wait_for(|it| it.terms.state == State::Running).await);
    }
}

fn command(session: &Session, user: &User, config: &Config) -> Command {
    let command = Command::argv([&config.cmd].into_iter().chain(&config.args)).timeout(None);
    let command = user
        .name
        .iter()
        .fold(command.cwd(user.path(config.cwd.as_deref().unwrap_or_default())), Command::user);
    let name = user.name.as_ref().or(session.lease.lease.terms.user.as_ref());
    let name = name.filter(|name| name.starts_with(char::is_alphabetic) && !name.contains(':'));
    let own =
        name.into_iter().flat_map(|name| ["USER", "LOGNAME"].map(|variable| (variable, name)));
    let entry = session.entry();
    let own = own.filter(|(variable, _)| !entry.terms.env.contains_key(*variable));
    own.chain(config.envs.iter().map(|(name, value)| (name.as_str(), value)))
        .fold(command, |it, (name, value)| it.env(name, value))
}

async fn launch(
    session: &Session,
    command: Command,
    pty: Option<Pty>,
) -> Result<(u32, Handle, BoxStream<'static, Result<Event>>)> {
    let Some(pty) = pty else {
        let mut execution = session.lease.stream(command).await?;
        let (pid, handle) = (
            execution.pid().await?,
            Handle::Command(execution.stdin().into(), execution.signaller()),
        );
        let events = execution.map_ok(|event| match event {
            ExecEvent::Stdout(bytes) => Event::Output("stdout", bytes),
            ExecEvent::Stderr(bytes) => Event::Output("stderr", bytes),
            ExecEvent::Exit(status) => Event::Exit(status),
        });
        return Ok((pid, handle, events.boxed()));
    };
    let name = format!("e2b-terminal-{:.8}", random_id());
    let started =
        session.lease.start_process(name, command.terminal(pty.into()), Lifetime::Lease).await?;
    let process = session.lease.process(started.name);
    let terminal = process.attach(0).await?;
    let handle = Handle::Terminal(terminal.keyboard(), process);
    let events = terminal.map_ok(|event| match event {
        TerminalEvent::Output(output) => Event::Output("pty", output.bytes),
        TerminalEvent::Exit(info) => Event::Exit(info.status.unwrap_or_default()),
    });
    Ok((started.pid, handle, events.boxed()))
}

fn end_event(status: ExitStatus) -> Bytes {
    let mut end = json!({"exitCode": status.code.unwrap_or(-1), "exited": status.code.is_some(), "status": status.to_string()});
    if !status.success() {
        end["error"] = status.to_string().into();
    }
    frame(&json!({"event": {"end": end}}))
}

pub async fn start(session: Inside, request: Request, payload: web::Payload) -> HttpResponse {
    let (session, limit) =
        (session.into_inner(), header(request.http.headers(), "connect-timeout-ms"));
    let limit = limit.and_then(|millis| millis.parse::<u32>().ok()).filter(|millis| *millis > 0);
    let start = async |Message { process: config, pty, tag, stdin, .. }: Message<Config>| {
        let full = |_| {
            Error::Exhausted(format!(
                "a sandbox runs {MAX_PROCESSES} commands at most; wait for one, or kill it"
            ))
        };
        let room = (
            session.processes.room.clone().try_acquire_owned().map_err(full)?,
            request.take(Resource::Command, 1).await?,
        );
        let command = command(&session, &connect::user(&session, &request).await?, &config);
        let command = if stdin == Some(false) { command } else { command.piped_stdin() };
        let (pid, handle, mut events) =
            launch(&session, command, pty).await.map_err(|error| match error {
                // It is the working folder, where the SDKs would take it for a process.
                Error::File { .. } => invalid(error.to_string()),
                other => session.explain(other.into()),
            })?;
        let (listeners, end, ended) =
            (Some(Vec::new()).into(), OnceLock::new(), CancellationToken::new());
        let running = Arc::new(Running { pid, config, tag, handle, listeners, end, ended });
        lock(&session.processes.running).insert(pid, running.clone());
        let (frames, session) = (running.listen(), session.clone());
        actix_web::rt::spawn(async move {
            let end = tokio::select! {
                biased;
                status = running.relay(&mut events) => status.map(end_event).map_err(|error| session.explain(error.into())),
                failure = session.ended() => Err(failure),
                () = run_for(&session, limit.map(|millis| Duration::from_millis(millis.into()))) => {
                    let killed = running.signal(SIGKILL).await.map_err(Into::into);
                    killed.and(Err(failure(StatusCode::GATEWAY_TIMEOUT, "timed_out", "the command timed out, and was killed")))
                }
            };
            drop((events, room));
            lock(&session.processes.running).retain(|_, other| !Arc::ptr_eq(other, &running));
            running.end.get_or_init(|| end);
            lock(&running.listeners).take();
            running.ended.cancel();
        });
        frames
    };
    connect::streaming(&request, payload, &keepalive(), start).await
}

pub async fn connect(session: Inside, request: Request, payload: web::Payload) -> HttpResponse {
    let listen =
        async |message: Message<Selector>| session.processes.find(&message.process)?.listen();
    connect::streaming(&request, payload, &keepalive(), listen).await
}

pub async fn stream_input(
    session: Inside,
    request: Request,
    payload: web::Payload,
) -> HttpResponse {
    #[derive(Deserialize)]
    struct Part {
        start: Option<Message<Selector>>,
        data: Option<Message<Selector>>,
    }
    // A failure of the stream itself is the outer one, and gets a status.
    let feed = async {
        let (_slot, mut running) = (request.take(Resource::File, 1).await?, None);
        let mut parts = std::pin::pin!(connect::messages::<Part>(&request, payload)?);
        while let Some(Part { start, data }) = parts.try_next().await? {
            match (start, data, &running) {
                (Some(start), ..) => match session.processes.find(&start.process) {
                    Ok(found) => running = Some(found),
                    Err(failure) => return Ok(Err(failure)),
                },
                (_, Some(data), Some(running)) => {
                    if let Err(failure) = running.write(data.input).await {
                        return Ok(Err(session.explain(failure)));
                    }
                }
                (_, Some(_), None) => return Err(invalid("a stream of input begins with `start`")),
                _ => {}
            }
        }
        Ok(Ok(frame(&json!({}))))
    };
    match feed.await {
        Ok(outcome) => connect::respond(&request, &keepalive(), stream::iter([outcome])),
        Err(failure) => connect::refusal(&failure),
    }
}

pub async fn unary(session: Inside, request: Request, payload: web::Payload) -> HttpResponse {
    let call = async |method: &str, body: &[u8]| {
        let (table, message) = (&session.processes, parse_json::<Message<Selector>>(body)?);
        let running = || table.find(&message.process);
        match method {
            "List" => {
                let describe =
                    |it: &Arc<Running>| json!({"pid": it.pid, "config": it.config, "tag": it.tag});
                return Ok(
                    json!({"processes": Vec::from_iter(lock(&table.running).values().map(describe))}),
                );
            }
            "SendInput" => running()?.write(message.input).await?,
            "CloseStdin" => match &running()?.handle {
                Handle::Command(input, _) => drop(input.lock().await.take()),
                Handle::Terminal(..) => return Err(invalid("a terminal's input ends with Ctrl-D")),
            },
            "Update" => match (&running()?.handle, message.pty) {
                (Handle::Terminal(keyboard, _), Some(pty)) => keyboard
                    .resize(pty.into())
                    .await?
                    .then_some(())
                    .ok_or_else(|| not_found("the process"))?,
                _ => return Err(invalid("only a terminal has a size")),
            },
            "SendSignal" => {
                let named = [("SIGNAL_SIGKILL", SIGKILL), ("SIGNAL_SIGTERM", 15)];
                let signal = named
                    .iter()
                    .find(|(name, number)| message.signal == *name || message.signal == *number);
                let (running, (_, signal)) = (
                    running()?,
                    signal.ok_or_else(|| invalid("the signal is SIGKILL or SIGTERM"))?,
                );
                running.signal(*signal).await?;
                if *signal == SIGKILL {
                    // A listener that does not read can delay the news, and not the kill.
                    drop(tokio::time::timeout(KILL_PATIENCE, running.ended.cancelled()).await);
                }
            }
            _ => return Err(unsupported(format_args!("the method {method:.64?}"))),
        }
        Ok(json!({}))
    };
    connect::unary(&session, &request, payload, call).await
}
