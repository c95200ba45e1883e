//! The guest program.
//!
//! Some threads live as long as it does: the dispatcher reads frames, the init thread reaps, the
//! keeper stops, captures and restores, two watch the disk and the host's tenure, and a reserve
//! stands by. So a sandbox that has used up its processes can still be read, stopped and saved.
//! Every other call gets a thread of its own.

mod borrowed;
mod call;
mod coverage;
mod disk_watch;
mod dispatcher;
mod fault;
mod files;
mod identity;
mod init;
mod keeper;
mod process;
mod reserve;
mod side_door;
mod snapshot;
mod sys;
mod tenure;
mod tunnel;
mod users;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Duration;
use std::{io, thread};

use crate::protocol::{SIDE_DOOR, Setup, VANISH, VISIT};

/// Enough for recursion to the deepest tree that a snapshot may have.
const DEEP_STACK: usize = 16 * 1024 * 1024;

/// What the threads share.
struct Guest {
    setup: Mutex<Arc<Setup>>,
    outbox: Arc<call::Outbox>,
    calls: call::Calls,
    orphans: init::Orphans,
    background: process::Background,
    identity: identity::Marks,
    image: snapshot::Image,
    uploads: files::Uploads,
    spawner: process::Spawner,
    tenure: tenure::Tenure,
    /// Shared by calls while they change files or start processes; exclusive during a capture.
    stillness: RwLock<()>,
}

impl Guest {
    fn setup(&self) -> Arc<Setup> {
        lock(&self.setup).clone()
    }

    /// Keeps a capture from starting until the guard is dropped.
    fn changing(&self) -> impl Sized {
        self.stillness.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps calls from changing anything until the guard is dropped.
    fn still(&self) -> impl Sized {
        self.stillness.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn run() -> io::Result<()> {
    sys::block_all_signals()?;
    if !borrowed::is_borrowed() {
        sys::forbid_inspection()?;
    }
    match std::env::args().nth(1).as_deref() {
        Some(SIDE_DOOR) => return side_door::knock(),
        Some(VANISH) => return borrowed::remove_program(),
        Some(VISIT) => borrowed::set_up()?,
        Some(control) => return process::supervise(control.parse().map_err(io::Error::other)?),
        None if std::process::id() == 1 => {}
        // It signals every process that it can see.
        None => {
            return Err(io::Error::other("this program only runs as PID 1 of a Holdover sandbox"));
        }
    }
    sys::set_umask(0o022);

    let guest = Arc::new(Guest {
        setup: Mutex::default(),
        outbox: Arc::new(call::Outbox::on_stdout()?),
        calls: call::Calls::default(),
        orphans: init::Orphans::default(),
        background: process::Background::default(),
        identity: identity::Marks::default(),
        image: snapshot::Image::default(),
        uploads: files::Uploads::default(),
        spawner: process::Spawner::new()?,
        tenure: tenure::Tenure::new(),
        stillness: RwLock::default(),
    });
    let (to_keeper, keeper_queue) = std::sync::mpsc::channel();
    spawn_essential(&guest, init::run)?;
    spawn_essential(&guest, move |guest| keeper::run(guest, keeper_queue))?;
    if borrowed::is_borrowed() {
        let threads = dispatcher::Threads::new(to_keeper, None);
        return dispatcher::run(&guest, threads).and(borrowed::clean_up(&guest));
    }
    spawn_essential(&guest, disk_watch::run)?;
    spawn_essential(&guest, tenure::run)?;
    let threads = dispatcher::Threads::new(to_keeper, Some(reserve::Reserve::start(&guest)?));
    // Only now, so that the lasting threads have low ids, which no command ever gets.
    thread::Builder::new().spawn(process::skip_used_ids)?;
    if side_door::doorman().is_none() {
        dispatcher::run(&guest, threads)?;
        return init::shut_down(&guest, Duration::ZERO);
    }
    // What ran before the guest started afresh is no longer known to it.
    process::kill_all_but(&[]).map_err(|fault| io::Error::other(fault.message))?;
    dispatcher::run(&guest, threads)?;
    guest.calls.cancel_all();
    side_door::wait_for_ever()
}

/// Starts a thread without which the guest cannot work. If it ends the container stops, with its
/// files intact, and the host starts it again.
fn spawn_essential(
    guest: &Arc<Guest>,
    body: impl FnOnce(&Guest) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let guest = guest.clone();
    let thread = thread::Builder::new().stack_size(DEEP_STACK).spawn(move || {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&guest)));
        if let Ok(Err(error)) = &outcome {
            eprintln!("holdover guest: {error}");
        }
        std::process::exit(i32::from(!matches!(outcome, Ok(Ok(())))));
    });
    thread.map(drop)
}

/// A call that panicked has failed, which is no reason to fail the calls after it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reports a failure that no call can answer with.
fn warn(text: std::fmt::Arguments) {
    eprintln!("holdover guest: {text}");
}
