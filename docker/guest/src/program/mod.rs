//! The guest program.
//!
//! Some threads live as long as it does: one takes connections, the dispatcher reads frames, the
//! init thread reaps, the keeper stops, captures and restores, two watch the disk and the host's
//! tenure, and a reserve stands by. So a sandbox that has used up its processes can still be read,
//! stopped and saved. Every other call gets a thread of its own.

mod borrowed;
mod call;
mod cgroup;
mod connection;
mod connector;
mod coverage;
mod disk_watch;
mod dispatcher;
mod fault;
mod files;
mod identity;
mod init;
mod keeper;
mod pod;
mod process;
mod proxy;
mod quota;
mod reserve;
mod snapshot;
mod sys;
mod tenure;
mod trial;
mod tunnel;
mod users;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread;

use crate::protocol::{
    CONNECT, DESCRIBE, FILL, RESOLVERS_VARIABLE, SHUT_DOWN, Setup, TRY, ToHost, VANISH, VISIT,
};
use dispatcher::Dispatcher;

/// Enough for recursion to the deepest tree that a snapshot may have.
const DEEP_STACK: usize = 16 * 1024 * 1024;

/// What the threads share.
struct Guest {
    setup: Mutex<Arc<Setup>>,
    calls: call::Calls,
    background: process::Background,
    children: process::Children,
    identity: identity::Marks,
    image: snapshot::Image,
    snapshots: Mutex<snapshot::Snapshots>,
    /// Whether the host that is connected has parked the sandbox.
    is_parked: AtomicBool,
    /// The processes of a lease that is paused.
    paused: Mutex<Vec<process::Frozen>>,
    commands: keeper::Activity,
    file_calls: keeper::Activity,
    uploads: files::Uploads,
    proxy: proxy::Proxy,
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
        Some(CONNECT) => return connector::run(),
        Some(DESCRIBE) => return pod::describe(),
        Some(FILL) => {
            return files::fill_workspace().map_err(|fault| io::Error::other(fault.message));
        }
        Some(SHUT_DOWN) => return pod::ask_to_shut_down(),
        Some(TRY) => return trial::run(),
        Some(VANISH) => return borrowed::remove_program(),
        Some(VISIT) => borrowed::set_up()?,
        Some(control) => return process::supervise(control.parse().map_err(io::Error::other)?),
        None if std::process::id() == 1 => set_up_sandbox()?,
        // It signals every process that it can see.
        None => {
            return Err(io::Error::other("this program only runs as PID 1 of a Holdover sandbox"));
        }
    }
    sys::set_umask(0o022);
    sys::use_one_heap();

    let guest = Arc::new(Guest {
        setup: Mutex::default(),
        calls: call::Calls::default(),
        background: process::Background::default(),
        children: process::Children::default(),
        identity: identity::Marks::read(),
        image: snapshot::Image::default(),
        snapshots: Mutex::new(match borrowed::is_borrowed() {
            true => snapshot::Snapshots::default(),
            false => snapshot::Snapshots::at_boot(),
        }),
        is_parked: AtomicBool::new(false),
        paused: Mutex::default(),
        commands: keeper::Activity::default(),
        file_calls: keeper::Activity::default(),
        uploads: files::Uploads::default(),
        proxy: proxy::Proxy::default(),
        spawner: process::Spawner::new()?,
        tenure: tenure::Tenure::new(),
        stillness: RwLock::default(),
    });
    let (to_keeper, keeper_queue) = std::sync::mpsc::channel();
    spawn_essential(&guest, init::run)?;
    spawn_essential(&guest, move |guest| keeper::run(guest, keeper_queue))?;
    if borrowed::is_borrowed() {
        // Tells the host that the program runs, so that its file can be removed.
        io::stdout().write_all(b"\n")?;
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        let (output, greeting) =
            (io::stdout().as_fd().try_clone_to_owned()?, connector::read_greeting()?);
        if let Some(connection) = connection::accept(&guest, &greeting, [input, output], 0)? {
            Dispatcher::new(&guest, to_keeper, None).run(&connection);
        }
        return borrowed::clean_up(&guest);
    }
    let (socket, (accepted, connections)) = (connector::bind()?, std::sync::mpsc::sync_channel(1));
    spawn_essential(&guest, move |guest| {
        connector::listen(guest, &socket, |new| drop(accepted.send(new)))
    })?;
    spawn_essential(&guest, disk_watch::run)?;
    spawn_essential(&guest, tenure::run)?;
    if let Some(limit) = pod::process_limit() {
        spawn_essential(&guest, move |guest| process::limit::watch(guest, limit))?;
    }
    let mut dispatcher = Dispatcher::new(&guest, to_keeper, Some(reserve::Reserve::start(&guest)?));
    // Only now, so that the lasting threads have low ids, which no command ever gets.
    thread::Builder::new().spawn(process::skip_used_ids)?;
    connections.iter().for_each(|connection| dispatcher.run(&connection));
    wait_for_ever()
}

fn set_up_sandbox() -> io::Result<()> {
    if let Ok(resolvers) = std::env::var(RESOLVERS_VARIABLE) {
        // A command may have made that impossible, which must not keep the files from being saved.
        drop(std::fs::write("/etc/resolv.conf", resolvers));
    }
    pod::name_loopback();
    sys::raise_descriptor_limit()
}

/// For a thread that has no more to do, while another decides how the program ends.
fn wait_for_ever() -> ! {
    loop {
        thread::park();
    }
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
            warn(format_args!("{error}"));
        }
        std::process::exit(i32::from(!matches!(outcome, Ok(Ok(())))));
    });
    thread.map(drop)
}

/// A call that panicked has failed, which is no reason to fail the calls after it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reports a failure that no call can answer with. PID 1's own output would go to the engine's log.
fn warn(text: std::fmt::Arguments) {
    connection::tell(&ToHost::Warning { text: text.to_string() });
}
