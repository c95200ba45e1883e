//! Named processes that outlive the call that started them.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use super::attach::attach;
use super::launch::Launched;
use super::spawn::Streams;
use super::watched::{Process, State};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::{Guest, lock};
use crate::protocol::{Fault, FaultKind, Launch, ProcessRequest, Reply};

const MAX_PROCESSES: usize = 64;

#[derive(Default)]
pub struct Background {
    processes: Mutex<BTreeMap<String, Arc<Process>>>,
    /// Held from the check of a name until its process is in the table.
    starting: Mutex<()>,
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

    pub fn hang_up_terminals(&self) -> Result<()> {
        self.all()
            .iter()
            .filter(|process| !lock(&process.state).over)
            .try_for_each(|process| process.hang_up())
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
            let ended = processes
                .values()
                .filter(|process| lock(&process.state).over)
                .min_by_key(|process| process.service);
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
        ProcessRequest::Attach { name, offset } => {
            let process = background.named(&name)?;
            attach(&process, call, offset).map(|()| process)?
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
            process.update(State::end);
        }
    };
    thread::Builder::new().spawn(watcher).context("the sandbox cannot start another process")?;

    let (launched, pipes) =
        Launched::start(guest, launch, Streams::Merged { stdin: launch.stdin })?;
    let state = State { stdin: pipes.stdin.map(Arc::new), ..State::default() };
    let process = Arc::new(Process {
        name: name.clone(),
        service,
        has_terminal: launch.terminal.is_some(),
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
