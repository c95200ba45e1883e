//! Starts a command under a supervisor, and follows what becomes of it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};
use std::time::Duration;

use super::supervisor::{Orders, report};
use super::table::{self, Process};
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest, SIGCONT, SIGKILL};
use crate::program::users::User;
use crate::program::{Guest, lock, visitor};
use crate::protocol::{Command, Exit, Fault, FaultKind, Launch, Setup, VISIT, Wire};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How often to look for the status of a command that has lost its supervisor.
const ORPHAN_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    Separate,
    Merged,
}

/// The guest's ends of a command's pipes.
pub struct Pipes {
    pub stdin: Option<PipeWriter>,
    pub outputs: [Option<PipeReader>; 2],
}

/// Names a command and everything that it started.
#[derive(Clone, Copy)]
pub struct Family {
    pub supervisor: i32,
    /// The command's own id, which is also its session and its group. 0 if it never ran.
    pub leader: i32,
}

impl Family {
    /// The supervisor is left out: it ends by itself, once it has reported on the others.
    pub fn members(&self, all: &[Process]) -> HashSet<i32> {
        table::families(all, |process| {
            process.parent == self.supervisor || (self.leader > 1 && process.session == self.leader)
        })
    }

    /// A supervisor that a command has stopped would never report.
    pub fn wake_supervisor(&self) -> Result<()> {
        sys::signal(self.supervisor, SIGCONT).context("waking a supervisor")
    }

    /// Kills every member.
    pub fn kill(&self) -> Result<()> {
        self.signal(SIGKILL)?;
        super::kill::kill(|all| self.members(all))?;
        self.wake_supervisor()
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        // Once its group has ended, the number may be that of one of the container's own.
        let is_anothers = visitor::is_visiting()
            && table::processes()?.iter().all(|process| process.group != self.leader);
        if self.leader <= 1 || is_anothers {
            return Ok(());
        }
        sys::signal(-self.leader, signal).context(format_args!("sending signal {signal}"))
    }
}

pub struct Launched {
    pub family: Family,
    /// `None` once the supervisor has ended.
    control: Option<UnixStream>,
    oom_kills_before: u64,
    pub exit: Option<Exit>,
}

impl Launched {
    pub fn start(guest: &Guest, launch: &Launch, streams: Streams) -> Result<(Self, Pipes)> {
        let setup = guest.setup();
        let user = User::resolve(launch.command.user.as_ref().unwrap_or(&setup.user))?;
        let mut orders = Vec::new();
        orders_for(launch, &setup, &user)?.put(&mut orders);
        let oom_kills_before = oom_kills();

        let _changing = guest.changing();
        let starting = "starting a command";
        let (supervisor, mut control, pipes) =
            spawn_supervisor(guest, &user, launch, streams).context(starting)?;
        control
            .write_all(&orders)
            .and_then(|()| control.shutdown(Shutdown::Write))
            .context(starting)?;
        let mut launched = Self {
            family: Family { supervisor, leader: 0 },
            control: Some(control),
            oom_kills_before,
            exit: None,
        };
        // Another command's `kill -STOP -1` may have caught the supervisor, or its child.
        while sys::poll([launched.interest().0], Some(Duration::from_millis(500)))
            .context(starting)?
            == [false]
        {
            launched.family.wake_supervisor()?;
            launched
                .family
                .members(&table::processes()?)
                .into_iter()
                .try_for_each(|pid| sys::signal(pid, SIGCONT))
                .context(starting)?;
        }
        launched.read_report()?;
        if launched.control.is_none() {
            return Err(Fault::new(
                FaultKind::Exhausted,
                "the command was killed before it could start",
            ));
        }
        Ok((launched, pipes))
    }

    /// Whether the command and all that it started have ended, as far as can be known.
    pub fn is_over(&self) -> bool {
        self.control.is_none() && self.exit.is_some()
    }

    /// What to wait for, and for how long, before calling [`Self::update`].
    pub fn interest(&self) -> (Option<Interest<'_>>, Option<Duration>) {
        match &self.control {
            Some(control) => (Some(Interest::Read(control.as_fd())), None),
            None => (None, self.exit.is_none().then_some(ORPHAN_POLL)),
        }
    }

    pub fn update(&mut self, guest: &Guest, ready: bool) -> Result<()> {
        if ready {
            self.read_report()?;
        }
        if self.control.is_none()
            && self.exit.is_none()
            && !Path::new(&format!("/proc/{}", self.family.leader)).exists()
        {
            self.ended(guest.orphans.status(self.family.leader));
        }
        Ok(())
    }

    fn read_report(&mut self) -> Result<()> {
        let Some(control) = &mut self.control else { return Ok(()) };
        let mut message = [0; report::LENGTH];
        if control.read_exact(&mut message).is_err() {
            self.control = None;
            return Ok(());
        }
        let [kind, number @ ..] = message;
        let number = i32::from_le_bytes(number);
        match kind {
            report::STARTED => self.family.leader = number,
            report::ENDED if self.exit.is_none() => self.ended(Some(number)),
            report::FAILED => {
                return Err(io::Error::from_raw_os_error(number))
                    .context("the sandbox cannot start another process");
            }
            _ => {}
        }
        Ok(())
    }

    fn ended(&mut self, status: Option<i32>) {
        let status = status.map(ExitStatus::from_raw);
        let code = status.and_then(|status| status.code());
        self.exit = Some(Exit {
            code,
            signal: status.and_then(|status| status.signal()),
            oom_killed: code != Some(0) && oom_kills() > self.oom_kills_before,
            ..Exit::default()
        });
    }
}

fn orders_for(
    Launch { command, terminal, .. }: &Launch,
    setup: &Setup,
    user: &User,
) -> Result<Orders> {
    let cwd = visitor::home().join(OsStr::from_bytes(&command.cwd));
    // Checked here, since a failure after the fork would look like a missing program.
    fs::metadata(cwd.join(".")).context(format_args!("the working directory {cwd:?}"))?;
    let defaults = [("PATH", DEFAULT_PATH), ("HOME", &user.home)]
        .into_iter()
        .chain(terminal.map(|_| ("TERM", "xterm-256color")))
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    let env: BTreeMap<String, String> =
        defaults.chain(setup.env.iter().chain(&command.env).cloned()).collect();
    Ok(Orders {
        command: Command {
            program: command.program.clone(),
            cwd: cwd.into_os_string().into_vec(),
            env: env.into_iter().collect(),
            user: None,
        },
        shell: setup.shell.clone(),
        ids: (user.uid, user.gid),
        groups: user.groups.clone(),
        terminal: terminal.is_some(),
    })
}

/// The command's three streams, and the guest's ends of them.
fn open_streams(user: &User, launch: &Launch, streams: Streams) -> io::Result<([Stdio; 3], Pipes)> {
    if let Some(size) = launch.terminal {
        let (master, slave) = sys::open_terminal(size)?;
        fchown(&slave, Some(user.uid), None)?;
        let master = OwnedFd::from(master);
        let pipes =
            Pipes { stdin: Some(master.try_clone()?.into()), outputs: [Some(master.into()), None] };
        return Ok(([slave.try_clone()?.into(), slave.try_clone()?.into(), slave.into()], pipes));
    }
    // The pipes are the user's, or the command could not open /dev/stderr.
    let pipe = || -> io::Result<(PipeReader, PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        fchown(&reader, Some(user.uid), Some(user.gid))?;
        Ok((reader, writer))
    };
    let (their_stdin, stdin) = if launch.stdin {
        let (reader, writer) = pipe()?;
        sys::set_nonblocking(&writer)?;
        (Stdio::from(reader), Some(writer))
    } else {
        (Stdio::null(), None)
    };
    let (stdout, their_stdout) = pipe()?;
    let (stderr, their_stderr) = match streams {
        Streams::Separate => pipe().map(|(reader, writer)| (Some(reader), writer))?,
        Streams::Merged => (None, their_stdout.try_clone()?),
    };
    let pipes = Pipes { stdin, outputs: [Some(stdout), stderr] };
    Ok(([their_stdin, their_stdout.into(), their_stderr.into()], pipes))
}

fn spawn_supervisor(
    guest: &Guest,
    user: &User,
    launch: &Launch,
    streams: Streams,
) -> io::Result<(i32, UnixStream, Pipes)> {
    let ([their_stdin, their_stdout, their_stderr], pipes) = open_streams(user, launch, streams)?;
    let _launching = lock(&guest.launching);
    let (control, their_control) = UnixStream::pair()?;
    sys::keep_across_exec(&their_control)?;
    // The init thread reaps it.
    let supervisor = process::Command::new(visitor::own_program())
        .arg(their_control.as_raw_fd().to_string())
        .args(visitor::is_visiting().then_some(VISIT))
        .env_clear()
        .stdin(their_stdin)
        .stdout(their_stdout)
        .stderr(their_stderr)
        .spawn()?;
    Ok((supervisor.id() as i32, control, pipes))
}

/// How many processes the kernel has killed here for memory, under either cgroup layout.
fn oom_kills() -> u64 {
    let files = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
    let counters = files.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
