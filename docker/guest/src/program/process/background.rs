//! Named processes that outlive the call that started them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use super::attach::attach;
use super::kill::kill_all_but;
use super::launch::{OUT_OF_PROCESSES, plan};
use super::service::keep_running;
use super::watched::{Process, Run};
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::{Guest, lock};
use crate::protocol::ProcessState::{Ended, Restarting, Running, Suspended};
use crate::protocol::{Fault, FaultKind, Lifetime, ProcessRequest, Reply};

const MAX_PROCESSES: usize = 64;

#[derive(Default)]
pub struct Background {
    processes: Mutex<BTreeMap<String, Arc<Process>>>,
    /// Held while a process is started or restarted, until its process ids are recorded.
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

    fn outliving_leases(&self) -> impl Iterator<Item = Arc<Process>> {
        self.all().into_iter().filter(|process| process.lifetime != Lifetime::Lease)
    }

    fn services(&self) -> impl Iterator<Item = Arc<Process>> {
        self.all().into_iter().filter(|process| process.lifetime == Lifetime::Service)
    }

    /// Kills every process but those that outlive leases.
    pub fn kill_leased(&self) -> Result<()> {
        let _no_restarts = lock(&self.starting);
        let families = self.outliving_leases().filter_map(|process| process.family());
        kill_all_but(&families.map(|family| family.supervisor).collect::<Vec<_>>())
    }

    /// Marks the services as about to be ended by the guest. They wait for the host to resume them.
    pub fn interrupt_services(&self) {
        self.outliving_leases().for_each(|process| process.dismiss(Suspended));
    }

    pub fn hang_up_terminals(&self) -> Result<()> {
        self.all().iter().try_for_each(|process| process.hang_up())
    }

    pub fn finished_services(&self) -> Vec<String> {
        let finished = self.services().filter(|service| service.phase() == Ended);
        finished.map(|service| service.name.clone()).collect()
    }

    /// Whether a service may yet change files, even if it has no process just now. One whose folder
    /// or user is missing cannot, until a lease brings that back.
    pub fn is_serving(&self, guest: &Guest) -> bool {
        self.services().any(|service| match service.phase() {
            Running => true,
            Restarting => plan(guest, &service.launch).is_ok(),
            Suspended | Ended => false,
        })
    }

    /// Forgets all that ended with the lease. A service that is not running stays, for its output.
    pub fn forget_leased(&self) {
        lock(&self.processes).retain(|_, process| match process.lifetime {
            Lifetime::Lease => false,
            Lifetime::Sandbox => lock(&process.state).dismissal != Some(Suspended),
            Lifetime::Service => true,
        });
    }

    /// Forgets the services too, with their logs. Nothing may be running.
    pub fn forget_all(&self) {
        lock(&self.processes).clear();
    }

    /// Starts a service again. Gives `None` if it is no longer to be restarted.
    pub(super) fn restart(&self, guest: &Guest, service: &Process) -> Option<Result<Run>> {
        let _starting = lock(&self.starting);
        let is_wanted = lock(&service.state).dismissal.is_none();
        is_wanted.then(|| service.begin_run(guest))
    }

    fn stop(
        &self,
        guest: &Guest,
        call: &Arc<Call>,
        name: &str,
        grace: Duration,
    ) -> Result<Arc<Process>> {
        let no_restarts = lock(&self.starting);
        let process = self.named(name)?;
        process.dismiss(Ended);
        drop(no_restarts);
        let process = process.stop(guest, call, grace)?;
        lock(&self.processes).retain(|_, other| !Arc::ptr_eq(other, &process));
        Ok(process)
    }

    fn make_room(&self, name: &str) -> Result<()> {
        let mut processes = lock(&self.processes);
        if processes.get(name).is_some_and(|process| process.phase() == Running) {
            let message =
                format!("a process named {name:?} is running; stop it or choose another name");
            return Err(Fault::new(FaultKind::ProcessExists, message));
        }
        if processes.len() >= MAX_PROCESSES && !processes.contains_key(name) {
            let ended = processes
                .values()
                .filter(|process| process.phase() == Ended)
                .min_by_key(|process| process.lifetime == Lifetime::Service);
            let Some(ended) = ended.map(|process| process.name.clone()) else {
                let message = format!(
                    "a sandbox keeps at most {MAX_PROCESSES} background processes; stop one"
                );
                return Err(Fault::new(FaultKind::Exhausted, message));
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
        ProcessRequest::Table => {
            let named =
                |process: Arc<Process>| Some((process.family()?.supervisor, process.name.clone()));
            let supervisors = background.all().into_iter().filter_map(named).collect();
            return super::listing::rows(supervisors).map(|rows| Reply::Table { rows });
        }
        ProcessRequest::Start { name, launch, lifetime } => {
            start(guest, Process::new(name, launch, lifetime), Occasion::New)?
        }
        ProcessRequest::Resume { name, launch } => {
            start(guest, Process::new(name, launch, Lifetime::Service), Occasion::Resumed)?
        }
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
            background.stop(guest, call, &name, Duration::from_millis(grace_ms))?
        }
    };
    Ok(Reply::Processes { processes: vec![process.info()] })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    New,
    /// A service that has run before. It keeps its log, and no caller waits to hear of a failure.
    Resumed,
}

fn start(guest: &Arc<Guest>, process: Process, occasion: Occasion) -> Result<Arc<Process>> {
    let (background, process) = (&guest.background, Arc::new(process));
    let _starting = lock(&background.starting);
    background.make_room(&process.name)?;

    // Start the thread first, so that no process runs without one to watch it.
    let (hand_over, handed) = mpsc::sync_channel(1);
    let (shared, watched) = (guest.clone(), process.clone());
    let watcher = move || handed.recv().map(|run| watch(&shared, &watched, run));
    thread::Builder::new().spawn(watcher).context(OUT_OF_PROCESSES)?;

    let run = match process.begin_run(guest) {
        Err(fault) if occasion == Occasion::New => return Err(fault),
        Err(fault) => {
            process.update(|state| state.end_run(Restarting));
            Err(fault)
        }
        run => run,
    };
    let earlier = lock(&background.processes).insert(process.name.clone(), process.clone());
    if let Some(earlier) = earlier {
        earlier.dismiss(Ended);
        if occasion == Occasion::Resumed {
            let output = std::mem::take(&mut lock(&earlier.state).output);
            lock(&process.state).output = output;
        }
    }
    hand_over
        .send(run)
        .map_err(|_| io::Error::other("its thread has gone"))
        .context("watching a process")?;
    Ok(process)
}

fn watch(guest: &Guest, process: &Process, run: Result<Run>) {
    if process.lifetime == Lifetime::Service {
        return keep_running(guest, process, run);
    }
    let watched = run.and_then(|run| process.watch(run));
    process.update(|state| {
        if let Err(fault) = watched {
            state.output.push(format!("holdover: {}\n", fault.message).as_bytes());
        }
        state.end_run(Ended);
    });
}
