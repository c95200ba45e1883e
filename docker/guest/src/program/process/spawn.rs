//! Starts supervisors, and keeps one ready for the next command.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::process::{self, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::table;
use crate::program::sys::{self, Interest, SIGCONT};
use crate::program::users::User;
use crate::program::{borrowed, lock};
use crate::protocol::{TerminalSize, VISIT};

/// What a command's standard streams are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    Separate { stdin: bool },
    Merged { stdin: bool },
    Terminal(TerminalSize),
}

/// The guest's ends of a command's pipes.
pub struct Pipes {
    pub stdin: Option<PipeWriter>,
    pub outputs: [Option<PipeReader>; 2],
}

/// A supervisor that waits for its orders.
pub struct Waiting {
    pub pid: i32,
    pub control: UnixStream,
    pub pipes: Pipes,
}

pub struct Spawner {
    /// Opened ahead, since a command can remove it and cannot make another.
    null: File,
    /// Held while a supervisor starts, so that no other inherits its descriptors.
    spawning: Mutex<()>,
    spare: Mutex<Spare>,
    /// Grows just after a supervisor is started, or the spare is taken.
    launches: AtomicU64,
}

/// Starting a supervisor is a third of a short command's time. A turn with one command would gain
/// nothing from a spare, so there is one only from the second on.
#[derive(Default)]
struct Spare {
    is_wanted: bool,
    ready: Option<Waiting>,
}

const USUAL: Streams = Streams::Separate { stdin: false };

impl Spawner {
    pub fn new() -> io::Result<Self> {
        let null = File::open("/dev/null").or_else(|_| sys::memory_file())?;
        Ok(Self {
            null,
            spawning: Mutex::default(),
            spare: Mutex::default(),
            launches: AtomicU64::new(0),
        })
    }

    pub fn spawn(&self, streams: Streams, user: &User) -> io::Result<Waiting> {
        let ([stdin, stdout, stderr], pipes) = open_streams(streams, user, &self.null)?;
        let _spawning = lock(&self.spawning);
        let (control, their_control) = UnixStream::pair()?;
        sys::keep_across_exec(&their_control)?;
        // The init thread reaps it.
        let supervisor = process::Command::new(borrowed::own_program())
            .arg(their_control.as_raw_fd().to_string())
            .args(borrowed::is_borrowed().then_some(VISIT))
            .env_clear()
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        self.launches.fetch_add(1, SeqCst);
        Ok(Waiting { pid: supervisor.id() as i32, control, pipes })
    }

    /// Gives the spare supervisor, if it fits. A command may still kill it before it is used.
    pub fn take_spare(&self, streams: Streams, user: &User) -> io::Result<Option<Waiting>> {
        let Some(spare) = lock(&self.spare).ready.take_if(|_| streams == USUAL) else {
            return Ok(None);
        };
        self.launches.fetch_add(1, SeqCst);
        let [has_ended] =
            sys::poll([Some(Interest::Read(spare.control.as_fd()))], Some(Duration::ZERO))?;
        if has_ended {
            return Ok(None);
        }
        sys::signal(spare.pid, SIGCONT)?;
        spare.pipes.outputs.iter().flatten().try_for_each(|pipe| chown_pipe(pipe, user))?;
        Ok(Some(spare))
    }

    /// To be called while a command with these streams starts.
    pub fn prepare_spare(&self, streams: Streams, user: &User) {
        let mut spare = lock(&self.spare);
        if streams == USUAL
            && std::mem::replace(&mut spare.is_wanted, true)
            && spare.ready.is_none()
        {
            // If the sandbox is out of processes, the next command finds that out for itself.
            spare.ready = self.spawn(USUAL, user).ok();
        }
    }

    /// `None` while anything runs. Nothing has run between two calls that give the same number.
    pub fn stillness(&self) -> Option<u64> {
        let launches = self.launches.load(SeqCst);
        let spare = lock(&self.spare).ready.as_ref().map(|spare| spare.pid);
        table::all_ids().ok()?.iter().all(|pid| Some(*pid) == spare).then_some(launches)
    }

    /// Call this at the end of a turn, which kills the spare with every other process.
    pub fn forget_spare(&self) {
        *lock(&self.spare) = Spare::default();
    }
}

/// The pipes are the user's, or the command could not open /dev/stderr.
fn chown_pipe(pipe: &PipeReader, user: &User) -> io::Result<()> {
    fchown(pipe, Some(user.uid), Some(user.gid))
}

/// The command's three streams, and the guest's ends of them.
fn open_streams(streams: Streams, user: &User, null: &File) -> io::Result<([Stdio; 3], Pipes)> {
    let has_stdin = match streams {
        Streams::Terminal(size) => return open_terminal(size, user),
        Streams::Separate { stdin } | Streams::Merged { stdin } => stdin,
    };
    let pipe = || -> io::Result<(PipeReader, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        chown_pipe(&reader, user).map(|()| (reader, writer))
    };
    let (their_stdin, stdin) = if has_stdin {
        let (reader, writer) = pipe()?;
        sys::set_nonblocking(&writer)?;
        (Stdio::from(reader), Some(writer))
    } else {
        (null.try_clone()?.into(), None)
    };
    let (stdout, their_stdout) = pipe()?;
    let (stderr, their_stderr) = match streams {
        Streams::Separate { .. } => pipe().map(|(reader, writer)| (Some(reader), writer))?,
        _ => (None, their_stdout.try_clone()?),
    };
    let pipes = Pipes { stdin, outputs: [Some(stdout), stderr] };
    Ok(([their_stdin, their_stdout.into(), their_stderr.into()], pipes))
}

fn open_terminal(size: TerminalSize, user: &User) -> io::Result<([Stdio; 3], Pipes)> {
    let (master, slave) = sys::open_terminal(size)?;
    fchown(&slave, Some(user.uid), None)?;
    let master = OwnedFd::from(master);
    let pipes =
        Pipes { stdin: Some(master.try_clone()?.into()), outputs: [Some(master.into()), None] };
    Ok(([slave.try_clone()?.into(), slave.try_clone()?.into(), slave.into()], pipes))
}
