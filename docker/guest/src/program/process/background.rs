//! Named processes that outlive the call that started them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::kill::terminate;
use super::launch::{Family, Launched, Streams};
use super::tail::Tail;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest};
use crate::program::{Guest, lock};
use crate::protocol::{
    CHUNK, Exit, Fault, FaultKind, Launch, Output, ProcessInfo, ProcessRequest, Reply,
};

const MAX_PROCESSES: usize = 64;

#[derive(Default)]
pub struct Background {
    processes: Mutex<BTreeMap<String, Arc<Process>>>,
    /// Held from the check of a name until its process is in the table.
    starting: Mutex<()>,
}

struct Process {
    name: String,
    service: bool,
    family: Family,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stdin: Option<Arc<PipeWriter>>,
    output: Tail,
    exit: Option<Exit>,
    over: bool,
    /// The guest ended it, so it is due to run again.
    interrupted: bool,
    watchers: Vec<Weak<Call>>,
}

impl Background {
    fn all(&self) -> Vec<Arc<Process>> {
        lock(&self.processes).values().cloned().collect()
    }

    fn named(&self, name: &str) -> Result<Arc<Process>> {
        let process = lock(&self.processes).get(name).cloned();
        process.ok_or_else(|| {
            Fault::new(FaultKind::NoSuchProcess, format!("no process is named {name:?}"))
        })
    }

    pub fn service_supervisors(&self) -> Vec<i32> {
        let _starting = lock(&self.starting);
        let running =
            self.all().into_iter().filter(|process| process.service && !lock(&process.state).over);
        running.map(|process| process.family.supervisor).collect()
    }

    /// Marks the running services as about to be ended by the guest.
    pub fn interrupt_services(&self) {
        for process in self.all().iter().filter(|process| process.service) {
            let mut state = lock(&process.state);
            state.interrupted |= !state.over;
        }
    }

    pub fn finished_services(&self) -> Vec<String> {
        let finished = |process: &Arc<Process>| {
            let state = lock(&process.state);
            process.service && state.over && !state.interrupted
        };
        self.all().into_iter().filter(finished).map(|process| process.name.clone()).collect()
    }

    /// Forgets all that ended with the lease. A service that finished stays, for its output.
    pub fn forget_leased(&self) {
        lock(&self.processes)
            .retain(|_, process| process.service && !lock(&process.state).interrupted);
    }

    fn make_room(&self, name: &str) -> Result<()> {
        let mut processes = lock(&self.processes);
        if processes.get(name).is_some_and(|process| !lock(&process.state).over) {
            let message =
                format!("a process named {name:?} is running; stop it or choose another name");
            return Err(Fault::new(FaultKind::ProcessExists, message));
        }
        if processes.len() >= MAX_PROCESSES && !processes.contains_key(name) {
            let ended =
                processes.values().find(|process| !process.service && lock(&process.state).over);
            let Some(ended) = ended.map(|process| process.name.clone()) else {
                return Err(Fault::new(
                    FaultKind::Exhausted,
                    format!(
                        "a sandbox keeps at most {MAX_PROCESSES} background processes; stop one"
                    ),
                ));
            };
            processes.remove(&ended);
        }
        Ok(())
    }
}

pub fn serve(guest: &Arc<Guest>, call: &Arc<Call>, request: ProcessRequest) -> Result<Reply> {
    let background = &guest.background;
    let process = match request {
        ProcessRequest::List => {
            return Ok(Reply::Processes {
                processes: background.all().iter().map(|process| process.info()).collect(),
            });
        }
        ProcessRequest::Start { name, launch, service } => start(guest, name, &launch, service)?,
        ProcessRequest::Read { name, offset, follow } => {
            background.named(&name)?.read(call, offset, follow)?
        }
        ProcessRequest::Write { name, close } => background.named(&name)?.write(call, close)?,
        ProcessRequest::Signal { name, signal } => {
            background.named(&name)?.signal(guest, signal)?
        }
        ProcessRequest::Wait { name, timeout_ms } => {
            background.named(&name)?.wait(call, timeout_ms.map(Duration::from_millis))?
        }
        ProcessRequest::Stop { name, grace_ms } => {
            let process =
                background.named(&name)?.stop(guest, call, Duration::from_millis(grace_ms))?;
            lock(&background.processes).retain(|_, other| !Arc::ptr_eq(other, &process));
            process
        }
    };
    Ok(Reply::Processes { processes: vec![process.info()] })
}

fn start(guest: &Arc<Guest>, name: String, launch: &Launch, service: bool) -> Result<Arc<Process>> {
    let _starting = lock(&guest.background.starting);
    guest.background.make_room(&name)?;

    // The thread comes first, so that no process is started that nothing could watch.
    let (hand_over, handed) = mpsc::sync_channel::<(Arc<Process>, Launched, Option<PipeReader>)>(1);
    let shared = guest.clone();
    let watcher = move || {
        if let Ok((process, launched, output)) = handed.recv() {
            if let Err(fault) = process.watch(&shared, launched, output) {
                eprintln!("holdover guest: watching a process: {}", fault.message);
            }
            process.update(|state| (state.over, state.stdin) = (true, None));
        }
    };
    thread::Builder::new().spawn(watcher).context("the sandbox cannot start another process")?;

    let (launched, pipes) = Launched::start(guest, launch, Streams::Merged)?;
    let state = State { stdin: pipes.stdin.map(Arc::new), ..State::default() };
    let process = Arc::new(Process {
        name: name.clone(),
        service,
        family: launched.family,
        state: Mutex::new(state),
    });
    let [output, _] = pipes.outputs;
    hand_over
        .send((process.clone(), launched, output))
        .map_err(|_| io::Error::other("its thread has gone"))
        .context("watching a process")?;
    lock(&guest.background.processes).insert(name, process.clone());
    Ok(process)
}

impl Process {
    fn info(&self) -> ProcessInfo {
        let state = lock(&self.state);
        ProcessInfo {
            name: self.name.clone(),
            pid: self.family.leader as u32,
            service: self.service,
            running: !state.over,
            exit: state.exit,
            output_bytes: state.output.total(),
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.watchers.retain(|watcher| watcher.upgrade().inspect(|call| call.ring()).is_some());
    }

    fn subscribe(&self, call: &Arc<Call>) {
        let mut state = lock(&self.state);
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(Arc::downgrade(call));
    }

    fn watch(
        &self,
        guest: &Guest,
        mut launched: Launched,
        mut output: Option<PipeReader>,
    ) -> Result<()> {
        let mut buffer = vec![0; CHUNK];
        loop {
            let (control, patience) = launched.interest();
            let timeout = if launched.is_over() { Some(Duration::ZERO) } else { patience };
            let pipe = output.as_ref().map(|pipe| Interest::Read(pipe.as_fd()));
            let [readable, reported] = sys::poll([pipe, control], timeout).context("waiting")?;
            if let Some(pipe) = output.as_mut().filter(|_| readable) {
                match pipe.read(&mut buffer).context("reading output")? {
                    0 => output = None,
                    length => self.update(|state| state.output.push(&buffer[..length])),
                }
            } else if launched.is_over() {
                return Ok(());
            }
            launched.update(guest, reported)?;
            lock(&self.state).exit = launched.exit;
        }
    }

    fn read(self: Arc<Self>, call: &Arc<Call>, mut offset: u64, follow: bool) -> Result<Arc<Self>> {
        self.subscribe(call);
        let end = if follow { u64::MAX } else { lock(&self.state).output.total() };
        while offset < end {
            call.check()?;
            let state = lock(&self.state);
            let ((start, bytes), over) = (state.output.read(offset, CHUNK), state.over);
            drop(state);
            offset = start + bytes.len() as u64;
            if !bytes.is_empty() {
                call.send(Output::Log { offset: start, bytes })?;
            } else if over {
                break;
            } else {
                call.wait([None; 4], None)?;
            }
        }
        Ok(self)
    }

    fn write(self: Arc<Self>, call: &Call, close: bool) -> Result<Arc<Self>> {
        let stdin = lock(&self.state).stdin.clone();
        let stdin = stdin.ok_or_else(|| {
            Fault::new(FaultKind::Invalid, format!("the input of {:?} is closed", self.name))
        })?;
        while let Some(bytes) = call.receive_data()? {
            let mut left = bytes.as_slice();
            while !left.is_empty() {
                call.check()?;
                match (&*stdin).write(left) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        call.wait([Some(Interest::Write(stdin.as_fd())), None, None, None], None)?;
                    }
                    written => left = &left[written.context("writing standard input")?..],
                }
            }
        }
        if close {
            lock(&self.state).stdin = None;
        }
        Ok(self)
    }

    fn signal(self: Arc<Self>, guest: &Guest, signal: i32) -> Result<Arc<Self>> {
        let _not_frozen = guest.changing();
        // Once it is over, its id may be another's.
        if !lock(&self.state).over {
            self.family.signal(signal)?;
        }
        Ok(self)
    }

    fn wait(self: Arc<Self>, call: &Arc<Call>, timeout: Option<Duration>) -> Result<Arc<Self>> {
        self.subscribe(call);
        let started = Instant::now();
        while !lock(&self.state).over {
            call.check()?;
            match timeout.map(|timeout| timeout.saturating_sub(started.elapsed())) {
                Some(Duration::ZERO) => break,
                left => call.wait([None; 4], left)?,
            };
        }
        Ok(self)
    }

    fn stop(
        self: Arc<Self>,
        guest: &Guest,
        call: &Arc<Call>,
        grace: Duration,
    ) -> Result<Arc<Self>> {
        if !lock(&self.state).over {
            let not_frozen = guest.changing();
            terminate(Duration::ZERO, |all| self.family.members(all))?;
            drop(not_frozen);
            // A cancelled stop must still finish the job, so its error is left for the last wait.
            if !self.clone().wait(call, Some(grace)).is_ok_and(|process| lock(&process.state).over)
            {
                self.family.kill()?;
            }
        }
        self.wait(call, Some(Duration::from_secs(5)))
    }
}
