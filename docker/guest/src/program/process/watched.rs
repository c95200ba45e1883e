//! One background process: its output, its state, and the calls that wait on it.

use std::io::{ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::kill::terminate;
use super::launch::{Family, Launched};
use super::spawn::Streams;
use super::table;
use super::tail::{KEPT, Tail};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest};
use crate::program::{Guest, disk_watch, lock};
use crate::protocol::{
    CHUNK, Exit, Fault, FaultKind, Launch, Lifetime, Output, ProcessInfo, ProcessState,
};

/// How often to look whether an attached reader has caught up.
const LAG_POLL: Duration = Duration::from_millis(5);
/// How long a wait may outlast its timeout for a process that has already ended.
const LAST_REPORT: Duration = Duration::from_secs(5);
/// More reads than it takes to empty a pipe or a terminal. What follows is from other processes.
const LAST_READS: u32 = 64;

pub struct Process {
    pub name: String,
    pub lifetime: Lifetime,
    pub launch: Launch,
    pub state: Mutex<State>,
    dismissed: Condvar,
}

/// One run of a process, for its thread to watch.
pub struct Run {
    launched: Launched,
    output: Option<PipeReader>,
}

#[derive(Default)]
pub struct State {
    pub phase: ProcessState,
    /// The phase that it takes when it is not running, once it is not to be restarted.
    pub dismissal: Option<ProcessState>,
    pub restarts: u32,
    /// That of its latest run.
    pub family: Family,
    pub stdin: Option<Arc<PipeWriter>>,
    pub output: Tail,
    pub exit: Option<Exit>,
    pub watchers: Vec<Weak<Call>>,
    /// How much output there was when the first process had ended.
    pub output_at_exit: Option<u64>,
    /// How far each attached call has read.
    pub attached: Vec<Weak<AtomicU64>>,
}

impl State {
    /// Whether reading more could drop output that an attached call has yet to send.
    fn has_lagging_reader(&mut self) -> bool {
        self.attached.retain(|position| position.strong_count() > 0);
        let behind =
            |position: Arc<AtomicU64>| self.output.total().saturating_sub(position.load(Relaxed));
        self.attached.iter().filter_map(Weak::upgrade).map(behind).any(|lag| lag > KEPT as u64 / 2)
    }

    pub fn is_running(&self) -> bool {
        self.phase == ProcessState::Running
    }

    /// Records that every process of its latest run has ended.
    pub fn end_run(&mut self, next: ProcessState) {
        (self.phase, self.stdin) = (self.dismissal.unwrap_or(next), None);
        self.output_at_exit.get_or_insert(self.output.total());
    }
}

impl Process {
    pub fn new(name: String, launch: Launch, lifetime: Lifetime) -> Self {
        Self { name, lifetime, launch, state: Mutex::default(), dismissed: Condvar::new() }
    }

    pub fn has_terminal(&self) -> bool {
        self.launch.terminal.is_some()
    }

    pub fn phase(&self) -> ProcessState {
        lock(&self.state).phase
    }

    /// `None` unless it is running, since its ids may otherwise have been reused.
    pub fn family(&self) -> Option<Family> {
        let state = lock(&self.state);
        state.is_running().then_some(state.family)
    }

    pub fn info(&self) -> ProcessInfo {
        let state = lock(&self.state);
        ProcessInfo {
            name: self.name.clone(),
            pid: state.family.leader as u32,
            lifetime: self.lifetime,
            state: state.phase,
            restarts: state.restarts,
            exit: state.exit,
            output_bytes: state.output.total(),
        }
    }

    pub fn begin_run(&self, guest: &Guest) -> Result<Run> {
        // A service would keep its limit on file size for as long as it ran, so refuse to start it.
        if self.lifetime == Lifetime::Service
            && !self.has_terminal()
            && disk_watch::admit_command(guest).is_some()
        {
            let message = "the sandbox is over its disk limit; remove some files first";
            return Err(Fault::new(FaultKind::NoSpace, message));
        }
        let streams = Streams::Merged { stdin: self.launch.stdin };
        let (launched, pipes) = Launched::start(guest, &self.launch, streams)?;
        let mut state = lock(&self.state);
        state.restarts += u32::from(state.phase == ProcessState::Restarting);
        (state.phase, state.family) = (ProcessState::Running, launched.family);
        (state.stdin, state.exit, state.output_at_exit) = (pipes.stdin.map(Arc::new), None, None);
        let is_dismissed = state.dismissal.is_some();
        drop(state);
        if is_dismissed {
            launched.family.kill()?;
        }
        let [output, _] = pipes.outputs;
        Ok(Run { launched, output })
    }

    /// Keeps it from being restarted. It takes the phase `then` as soon as it is not running.
    pub fn dismiss(&self, then: ProcessState) {
        self.update(|state| {
            if state.phase != ProcessState::Ended && state.dismissal != Some(ProcessState::Ended) {
                state.dismissal = Some(then);
                state.phase = if state.is_running() { state.phase } else { then };
            }
        });
        self.dismissed.notify_all();
    }

    /// Waits for `delay`, or until it is dismissed.
    pub fn back_off(&self, delay: Duration) {
        let is_wanted = |state: &mut State| state.dismissal.is_none();
        let waited = self.dismissed.wait_timeout_while(lock(&self.state), delay, is_wanted);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.watchers.retain(|watcher| watcher.upgrade().inspect(|call| call.ring()).is_some());
    }

    pub fn subscribe(&self, call: &Arc<Call>) {
        let mut state = lock(&self.state);
        state.watchers.retain(|watcher| watcher.strong_count() > 0);
        state.watchers.push(Arc::downgrade(call));
    }

    /// Collects a run's output until nothing is left of it. Gives its exit, if that was a failure.
    pub fn watch(&self, run: Run) -> Result<Option<Exit>> {
        let Run { mut launched, mut output } = run;
        let (mut buffer, mut last_reads) = (vec![0; CHUNK], Some(0));
        loop {
            let lagging = lock(&self.state).has_lagging_reader();
            let draining = launched.exit.is_some() && last_reads.is_some();
            let (control, poll_after) = launched.interest();
            let timeout = match (lagging, draining || launched.is_over()) {
                (true, _) => Some(LAG_POLL),
                (false, true) => Some(Duration::ZERO),
                (false, false) => poll_after,
            };
            let pipe =
                output.as_ref().filter(|_| !lagging).map(|pipe| Interest::Read(pipe.as_fd()));
            let [readable, reported] = sys::poll([pipe, control], timeout).context("waiting")?;
            if let Some(pipe) = output.as_mut().filter(|_| readable) {
                match pipe.read(&mut buffer) {
                    Ok(0) => output = None,
                    Ok(length) => self.update(|state| state.output.push(&buffer[..length])),
                    Err(error) if sys::is_hung_up(&error) => output = None,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error).context("reading output"),
                }
            }
            // The exit is reported only after the output that came before it.
            if draining && !lagging {
                last_reads = last_reads
                    .map(|reads| reads + 1)
                    .filter(|reads| readable && *reads < LAST_READS);
                if last_reads.is_none() {
                    self.note_exit(&launched)?;
                }
            }
            if !readable && !lagging && launched.is_over() {
                let mut exits = launched.exit.into_iter().chain(launched.daemon_exit);
                return Ok(exits.find(|exit| exit.code != Some(0)));
            }
            launched.update(reported)?;
        }
    }

    /// The first process has ended, and its output is in.
    fn note_exit(&self, launched: &Launched) -> Result<()> {
        let (code, mut is_due_again) = (launched.exit.and_then(|exit| exit.code), false);
        self.update(|state| {
            (state.exit, state.output_at_exit) = (launched.exit, Some(state.output.total()));
            // A shell that is told to `exit` passes on the status of its last command.
            let is_attended = state.attached.iter().any(|reader| reader.strong_count() > 0);
            if self.has_terminal() && is_attended && code.is_some() {
                state.dismissal.get_or_insert(ProcessState::Ended);
            }
            is_due_again = state.dismissal.is_none() && code != Some(0);
        });
        // Its leftover processes would hold the ports and locks that its next run needs.
        if is_due_again && self.lifetime == Lifetime::Service {
            launched.family.kill()
        } else {
            Ok(())
        }
    }

    pub fn read(
        self: Arc<Self>,
        call: &Arc<Call>,
        mut offset: u64,
        follow: bool,
    ) -> Result<Arc<Self>> {
        self.subscribe(call);
        let end = if follow { u64::MAX } else { lock(&self.state).output.total() };
        while offset < end {
            call.check()?;
            let state = lock(&self.state);
            let ((start, bytes), over) = (state.output.read(offset, CHUNK), !state.is_running());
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

    pub fn write(self: Arc<Self>, call: &Call, close: bool) -> Result<Arc<Self>> {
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

    pub fn signal(self: Arc<Self>, guest: &Guest, signal: i32) -> Result<Arc<Self>> {
        let _not_frozen = guest.changing();
        self.family().map_or(Ok(()), |family| family.signal(signal))?;
        Ok(self)
    }

    pub fn wait(self: Arc<Self>, call: &Arc<Call>, timeout: Option<Duration>) -> Result<Arc<Self>> {
        self.subscribe(call);
        let (started, restarts) = (Instant::now(), lock(&self.state).restarts);
        let is_same_run = |state: &State| state.is_running() && state.restarts == restarts;
        while is_same_run(&lock(&self.state)) {
            call.check()?;
            match timeout.map(|timeout| timeout.saturating_sub(started.elapsed())) {
                // It is over, and a supervisor that is short of processor time has yet to say so.
                Some(Duration::ZERO)
                    if timeout != Some(Duration::ZERO)
                        && started.elapsed() < LAST_REPORT
                        && self.has_no_members()? =>
                {
                    call.wait([None; 4], Some(LAG_POLL))?
                }
                Some(Duration::ZERO) => break,
                left => call.wait([None; 4], left)?,
            };
        }
        Ok(self)
    }

    fn has_no_members(&self) -> Result<bool> {
        let all = table::processes()?;
        Ok(self.family().is_none_or(|family| family.members(&all).is_empty()))
    }

    /// An interactive shell ignores SIGTERM, and ends when its terminal goes.
    pub fn hang_up(&self) -> Result<()> {
        let family = self.family().filter(|_| self.has_terminal());
        family.map_or(Ok(()), |family| family.signal(sys::SIGHUP))
    }

    pub fn stop(
        self: Arc<Self>,
        guest: &Guest,
        call: &Arc<Call>,
        grace: Duration,
    ) -> Result<Arc<Self>> {
        if let Some(family) = self.family() {
            let not_frozen = guest.changing();
            self.hang_up()?;
            terminate(Duration::ZERO, |all| family.members(all))?;
            drop(not_frozen);
            // A cancelled stop must still finish the job, so its error is left for the last wait.
            if !self.clone().wait(call, Some(grace)).is_ok_and(|process| process.family().is_none())
            {
                family.kill()?;
            }
        }
        self.wait(call, Some(Duration::from_secs(5)))
    }
}
