//! One background process: its output, its state, and the calls that wait on it.

use std::io::{ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::kill::terminate;
use super::launch::{Family, Launched};
use super::tail::{KEPT, Tail};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest};
use crate::program::{Guest, lock};
use crate::protocol::{CHUNK, Exit, Fault, FaultKind, Output, ProcessInfo};

/// How often to look whether an attached reader has caught up.
const LAG_POLL: Duration = Duration::from_millis(5);
/// More reads than it takes to empty a pipe or a terminal. What follows is from other processes.
const LAST_READS: u32 = 64;

pub struct Process {
    pub name: String,
    pub service: bool,
    pub has_terminal: bool,
    pub family: Family,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub stdin: Option<Arc<PipeWriter>>,
    pub output: Tail,
    pub exit: Option<Exit>,
    pub over: bool,
    /// The guest ended it, so it is due to run again.
    pub interrupted: bool,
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

    /// Nothing of the process is left.
    pub fn end(&mut self) {
        (self.over, self.stdin) = (true, None);
        self.output_at_exit.get_or_insert(self.output.total());
    }
}

impl Process {
    pub fn info(&self) -> ProcessInfo {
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

    pub fn watch(
        &self,
        guest: &Guest,
        mut launched: Launched,
        mut output: Option<PipeReader>,
    ) -> Result<()> {
        let (mut buffer, mut last_reads) = (vec![0; CHUNK], Some(0));
        loop {
            let lagging = lock(&self.state).has_lagging_reader();
            let draining = launched.exit.is_some() && last_reads.is_some();
            let (control, patience) = launched.interest();
            let timeout = match (lagging, draining || launched.is_over()) {
                (true, _) => Some(LAG_POLL),
                (false, true) => Some(Duration::ZERO),
                (false, false) => patience,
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
            // The exit is told only after the output that came before it.
            if draining && !lagging {
                last_reads = last_reads
                    .map(|reads| reads + 1)
                    .filter(|reads| readable && *reads < LAST_READS);
                if last_reads.is_none() {
                    self.update(|state| {
                        (state.exit, state.output_at_exit) =
                            (launched.exit, Some(state.output.total()))
                    });
                }
            }
            if !readable && !lagging && launched.is_over() {
                return Ok(());
            }
            launched.update(guest, reported)?;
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
        // Once it is over, its id may be another's.
        if !lock(&self.state).over {
            self.family.signal(signal)?;
        }
        Ok(self)
    }

    pub fn wait(self: Arc<Self>, call: &Arc<Call>, timeout: Option<Duration>) -> Result<Arc<Self>> {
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

    /// An interactive shell ignores SIGTERM, and ends when its terminal goes.
    pub fn hang_up(&self) -> Result<()> {
        if self.has_terminal { self.family.signal(sys::SIGHUP) } else { Ok(()) }
    }

    pub fn stop(
        self: Arc<Self>,
        guest: &Guest,
        call: &Arc<Call>,
        grace: Duration,
    ) -> Result<Arc<Self>> {
        if !lock(&self.state).over {
            let not_frozen = guest.changing();
            self.hang_up()?;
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
