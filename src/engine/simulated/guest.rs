//! A simulated guest: serves one connection, on the files and processes of its container.

use std::collections::HashMap;
use std::sync::Arc;

use holdover_guest::protocol::frame::{self, Decoder};
use holdover_guest::protocol::{
    BLOCK, Captured, Confinement, Fault, FaultKind, FileInfo, FileRequest, Identity, Input, Item,
    Leaf, Lifetime, Listing, Meta, Output, ProcessInfo, ProcessRequest, ProcessState, Reply,
    Request, SYSTEM_ROOT, ToGuest, ToHost, VERSION, WORKSPACE_ROOT, WriteMode, pages_with_data,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Machine;
use super::machine::{Boot, Container, Files, Filesystem};
use crate::support::runtime::lock;
use crate::support::testing::{self, Boundary, Hook, Outcome};

const ROOTS: [&[u8]; 2] = [SYSTEM_ROOT, WORKSPACE_ROOT];

/// A call that waits for more input.
enum Open {
    Write { path: Vec<u8>, how: WriteMode, content: Vec<u8> },
    Restore { tag: Vec<u8>, items: Vec<Item> },
    Capture([Files; 2]),
    Prepare,
}

struct Session {
    started: Instant,
    ended: CancellationToken,
    /// The filesystems that are saved.
    saved: std::ops::Range<usize>,
    open: HashMap<u32, Open>,
    answers: Vec<ToHost>,
}

pub async fn serve(
    machine: Arc<Machine>,
    name: String,
    mut stream: DuplexStream,
    faults: Hook,
) -> Option<()> {
    let ended = CancellationToken::new();
    let mut session = Session {
        started: Instant::now(),
        ended: ended.clone(),
        saved: 0..2,
        open: HashMap::new(),
        answers: Vec::new(),
    };
    let serving = async {
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; 4096]);
        loop {
            let Some((message, _)) = decoder.take().unwrap() else {
                let length = stream.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
                decoder.push(&buffer[..length]);
                continue;
            };
            let mut outcome = Outcome::Works;
            if let (
                ToGuest::Hello { .. } | ToGuest::Open { .. } | ToGuest::Input { .. },
                Some(hook),
            ) = (&message, &faults)
            {
                testing::delay(&faults, Boundary::Guest).await;
                outcome = hook.outcome(Boundary::Guest);
            }
            match (outcome, message) {
                (Outcome::Fails, ToGuest::Open { call, .. }) => {
                    session.reply(call, failed(FaultKind::Other))
                }
                (Outcome::Fails, _) => return None,
                (_, message) => {
                    let mut state = lock(&machine.state);
                    let Container { filesystems, epoch, boot, .. } =
                        state.containers.get_mut(&name).filter(|_| !ended.is_cancelled())?;
                    session.handle(message, filesystems, epoch, boot.as_mut().ok()?);
                }
            }
            if outcome == Outcome::LosesAnswer {
                return None;
            }
            for answer in std::mem::take(&mut session.answers) {
                stream.write_all(&frame::encode(&answer).unwrap()).await.ok()?;
                if let ToHost::Superseded { .. } = answer {
                    return None;
                }
            }
        }
    };
    ended.run_until_cancelled(serving).await?
}

fn failed(kind: FaultKind) -> Reply {
    Reply::Failed { fault: Fault::new(kind, format!("{kind:?} in the simulated guest")) }
}

/// Which filesystem has a path, and the file's name there.
fn locate(path: &[u8]) -> (usize, Vec<u8>) {
    let name = path.strip_prefix(b"/workspace/").unwrap_or(path);
    name.strip_prefix(b"/").map_or((1, name.to_vec()), |name| (0, name.to_vec()))
}

impl Session {
    fn reply(&mut self, call: u32, reply: Reply) {
        self.answers.push(ToHost::Reply { call, reply });
    }

    fn output(&mut self, call: u32, output: Output) {
        self.answers.push(ToHost::Output { call, output });
    }

    fn identity(&self, disks: &[Filesystem; 2], boot: &Boot) -> Identity {
        let filled = self
            .saved
            .clone()
            .filter(|index| disks[*index].is_marked)
            .map(|index| ROOTS[index].to_vec());
        Identity {
            boot: boot.id.clone(),
            machine_boot: boot.machine.clone(),
            filled: filled.collect(),
            loses_root: boot.has_own_kernel,
            // Its processes are only names, and use nothing.
            confinement: Confinement {
                memory: Some(0),
                pids: Some(0),
                millicpus: Some(0),
                has_network: false,
            },
        }
    }

    fn handle(
        &mut self,
        message: ToGuest,
        disks: &mut [Filesystem; 2],
        latest: &mut i64,
        boot: &mut Boot,
    ) {
        let clock_ms = self.started.elapsed().as_millis() as u64;
        match message {
            ToGuest::Hello { epoch, .. } if epoch < *latest => {
                self.answers.push(ToHost::Superseded { epoch: *latest })
            }
            ToGuest::Hello { epoch, .. } => {
                (*latest, boot.connection) = (epoch, Some(self.ended.clone().drop_guard()));
                self.answers.push(ToHost::Welcome { version: VERSION });
            }
            ToGuest::Configure { setup } => {
                self.saved.start = usize::from(!setup.whole_filesystem);
                self.answers.push(ToHost::Ready { identity: self.identity(disks, boot), clock_ms });
            }
            ToGuest::Ping => self.answers.push(ToHost::Pong { clock_ms }),
            ToGuest::Open { call, request } => match self.begin(call, request, disks, boot) {
                Ok(reply) => self.reply(call, reply),
                Err(open) => drop(self.open.insert(call, open)),
            },
            ToGuest::Input { call, input } => {
                match self.open.remove(&call).map(|open| feed(open, input, disks, boot)) {
                    Some(Some(open)) => drop(self.open.insert(call, open)),
                    Some(None) => self.reply(call, Reply::Done),
                    None => {}
                }
            }
            ToGuest::Cancel { call } if self.open.remove(&call).is_some() => {
                self.reply(call, failed(FaultKind::Cancelled))
            }
            ToGuest::Cancel { .. }
            | ToGuest::Credit { .. }
            | ToGuest::Signal { .. }
            | ToGuest::Owned { .. } => {}
        }
    }

    /// Gives a call's reply, or else its state until more input comes.
    fn begin(
        &mut self,
        call: u32,
        request: Request,
        disks: &mut [Filesystem; 2],
        boot: &mut Boot,
    ) -> Result<Reply, Open> {
        match request {
            Request::Prepare => Err(Open::Prepare),
            Request::Restore { tag, .. } => Err(Open::Restore { tag, items: Vec::new() }),
            Request::Mark => {
                self.saved.clone().for_each(|index| disks[index].is_marked = true);
                Ok(Reply::Identity { identity: self.identity(disks, boot) })
            }
            Request::Stop { service_grace_ms } => {
                boot.processes.retain(|_, lifetime| {
                    *lifetime != Lifetime::Lease && service_grace_ms.is_none()
                });
                Ok(Reply::Done)
            }
            Request::Capture { base } => {
                let old = boot
                    .base
                    .as_ref()
                    .filter(|(tag, _)| Some(tag) == base.as_ref())
                    .map(|(_, files)| files);
                let items = self.saved.clone().flat_map(|index| {
                    changes(ROOTS[index], old.map(|old| &old[index]), &disks[index].files)
                });
                self.output(call, Output::Items { items: items.collect() });
                let summary = Captured {
                    skipped: 0,
                    busy: !boot.processes.is_empty(),
                    finished_services: Vec::new(),
                };
                self.output(call, Output::Captured { summary });
                Err(Open::Capture(disks.each_ref().map(|disk| disk.files.clone())))
            }
            Request::File { request: FileRequest::Write { path, how, .. }, ephemeral } => {
                match self.saved.contains(&locate(&path).0) || ephemeral {
                    true => Err(Open::Write { path, how, content: Vec::new() }),
                    false => Ok(failed(FaultKind::NotSaved)),
                }
            }
            Request::File { request: FileRequest::Read { path, .. }, .. } => {
                let (index, name) = locate(&path);
                let Some(bytes) = disks[index].files.get(&name).cloned() else {
                    return Ok(failed(FaultKind::NotFound));
                };
                self.output(
                    call,
                    Output::Files {
                        files: vec![FileInfo {
                            name,
                            size: bytes.len() as u64,
                            ..FileInfo::default()
                        }],
                    },
                );
                if !bytes.is_empty() {
                    self.output(call, Output::Data { bytes });
                }
                Ok(Reply::Done)
            }
            Request::Process { request } => Ok(process(request, boot)),
            _ => Ok(failed(FaultKind::Invalid)),
        }
    }
}

/// Gives the call back unless it is over.
fn feed(
    mut open: Open,
    input: Input,
    disks: &mut [Filesystem; 2],
    boot: &mut Boot,
) -> Option<Open> {
    match (&mut open, input) {
        (Open::Write { content, .. }, Input::Data { bytes }) => content.extend(bytes),
        (Open::Restore { items, .. }, Input::Items { items: more }) => items.extend(more),
        (Open::Prepare, Input::Data { .. }) => {}
        (Open::Write { path, how, content }, _) => {
            let (index, name) = locate(path);
            let file = disks[index].files.entry(name).or_default();
            file.truncate(if *how == WriteMode::Append { usize::MAX } else { 0 });
            file.append(content);
            return None;
        }
        (Open::Restore { tag, items }, _) => {
            let (mut index, mut file) = (0, Vec::new());
            for item in items.drain(..) {
                match item {
                    Item::Enter { name, .. } => index = usize::from(name == WORKSPACE_ROOT),
                    Item::Leaf { name, .. } => {
                        disks[index].files.insert(name.clone(), Vec::new());
                        file = name;
                    }
                    Item::Block { bytes, .. } => {
                        disks[index].files.entry(file.clone()).or_default().extend(bytes)
                    }
                    _ => {}
                }
            }
            boot.base = Some((tag.clone(), disks.each_ref().map(|disk| disk.files.clone())));
            return None;
        }
        (Open::Capture(files), Input::Commit { tag }) => {
            boot.base = Some((tag, files.clone()));
            return None;
        }
        _ => return None,
    }
    Some(open)
}

/// One filesystem, or how it differs from `old`. No call removes a file.
fn changes(root: &[u8], old: Option<&Files>, files: &Files) -> Vec<Item> {
    let meta = |mode| Meta { mode, ..Meta::default() };
    let listing = if old.is_some() { Listing::Changes } else { Listing::Complete };
    let mut items = vec![Item::Enter { name: root.to_vec(), meta: meta(0o755), listing }];
    for (name, content) in
        files.iter().filter(|(name, content)| old.and_then(|old| old.get(*name)) != Some(content))
    {
        items.push(Item::Leaf {
            name: name.clone(),
            meta: meta(0o644),
            leaf: Leaf::File { size: content.len() as u64 },
            link: None,
        });
        items.extend((0..).zip(content.chunks(BLOCK)).map(|(index, bytes)| Item::Block {
            index,
            pages: pages_with_data(bytes),
            bytes: bytes.to_vec(),
        }));
    }
    items.push(Item::Leave);
    items
}

fn process(request: ProcessRequest, Boot { processes, .. }: &mut Boot) -> Reply {
    let info = |name: &String, lifetime, state| ProcessInfo {
        name: name.clone(),
        pid: 2,
        lifetime,
        state,
        restarts: 0,
        exit: None,
        output_bytes: 0,
    };
    let (name, lifetime) = match request {
        ProcessRequest::Start { name, .. } if processes.contains_key(&name) => {
            return failed(FaultKind::ProcessExists);
        }
        ProcessRequest::Start { name, lifetime, .. } => (name, lifetime),
        ProcessRequest::Resume { name, .. } => (name, Lifetime::Service),
        ProcessRequest::List => {
            return Reply::Processes {
                processes: processes
                    .iter()
                    .map(|(name, lifetime)| info(name, *lifetime, ProcessState::Running))
                    .collect(),
            };
        }
        ProcessRequest::Stop { name, .. } => {
            let ended = |lifetime| Reply::Processes {
                processes: vec![info(&name, lifetime, ProcessState::Ended)],
            };
            return processes.remove(&name).map_or(failed(FaultKind::NoSuchProcess), ended);
        }
        _ => return failed(FaultKind::Invalid),
    };
    processes.insert(name.clone(), lifetime);
    Reply::Processes { processes: vec![info(&name, lifetime, ProcessState::Running)] }
}
