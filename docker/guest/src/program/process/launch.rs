//! Starts a command under a supervisor, and follows what becomes of it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use super::freeze::uphold_standstill;
use super::ids::skip_used_ids;
use super::spawn::{Pipes, Streams, Waiting};
use super::supervisor::{Orders, report};
use super::table::{self, Process};
use crate::program::cgroup::oom_kills;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest, SIGCONT, SIGKILL, SIGXFSZ};
use crate::program::users::User;
use crate::program::{Guest, borrowed, disk_watch, files};
use crate::protocol::{Command, Exit, Fault, FaultKind, Launch, Setup, Wire};

const STARTING: &str = "starting a command";

pub const OUT_OF_PROCESSES: &str =
    "the sandbox cannot start another process; stop a service or a process, or raise `pids`";

/// A process that is killed sooner than this after its command was a helper, and not a daemon.
const DAEMON_AFTER: Duration = Duration::from_secs(1);

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// How often to look for the status of a command that has lost its supervisor.
const ORPHAN_POLL: Duration = Duration::from_millis(5);

/// Names a command and everything that it started.
#[derive(Clone, Copy, Default)]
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
        // Once the group has ended, the borrowed container's own processes may reuse its id.
        let is_reused = borrowed::is_borrowed()
            && table::processes()?.iter().all(|process| process.group != self.leader);
        if self.leader <= 1 || is_reused {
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
    disk_kills_before: u64,
    has_file_limit: bool,
    pub exit: Option<Exit>,
    exited_at: Option<Instant>,
    /// Whether the supervisor has said that every process has ended.
    heard_last: bool,
    /// How the last process ended, if that outlived the command as a daemon does.
    pub daemon_exit: Option<Exit>,
}

/// Resolves a command's user and its supervisor's orders. Fails if the user or directory is
/// missing.
pub fn plan(guest: &Guest, launch: &Launch) -> Result<(User, Orders)> {
    let setup = guest.setup();
    let user = User::resolve(launch.command.user.as_ref().unwrap_or(&setup.user))?;
    orders_for(launch, &setup, &user).map(|orders| (user, orders))
}

impl Launched {
    pub fn start(guest: &Guest, launch: &Launch, streams: Streams) -> Result<(Self, Pipes)> {
        let (user, orders) = plan(guest, launch)?;
        // Set-up commands, which run before the identity is set, get no limit: failing them would
        // keep the owner from cleaning up.
        let max_file_size = disk_watch::admit_command(guest).filter(|_| guest.identity.is_set());
        let orders = Orders { max_file_size, ..orders };
        let streams = launch.terminal.map_or(streams, Streams::Terminal);
        skip_used_ids();

        let (_changing, spawner) = (guest.changing(), &guest.spawner);
        guest.tenure.check()?;
        guest.children.check(launch.child)?;
        let prepare_spare = || spawner.prepare_spare(streams, &user);
        let order = |supervisor| {
            let started = Self::order(supervisor, &orders, prepare_spare)?;
            if let (
                Some(child),
                Some((Self { family: Family { leader: session @ 2.., .. }, .. }, _)),
            ) = (launch.child, &started)
            {
                guest.children.add_session(child, *session);
            }
            Ok::<_, Fault>(started)
        };
        if let Some(spare) = spawner.take_spare(streams, &user).context(STARTING)?
            && let Some(started) = order(spare)?
        {
            return Ok(started);
        }
        let supervisor = spawner.spawn(streams, &user).map_err(cannot_start)?;
        order(supervisor)?.ok_or_else(|| {
            Fault::new(FaultKind::Exhausted, "the command was killed before it could start")
        })
    }

    /// `None` means that the supervisor was killed, and that the command has not run.
    fn order(
        Waiting { pid, mut control, pipes }: Waiting,
        orders: &Orders,
        once_started: impl FnOnce(),
    ) -> Result<Option<(Self, Pipes)>> {
        let (oom_kills_before, disk_kills_before) = (oom_kills(), disk_watch::kills());
        let mut encoded = Vec::new();
        orders.put(&mut encoded);
        match control.write_all(&encoded).and_then(|()| control.shutdown(Shutdown::Write)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                return Ok(None);
            }
            sent => sent.context(STARTING)?,
        }
        let mut launched = Self {
            family: Family { supervisor: pid, leader: 0 },
            control: Some(control),
            oom_kills_before,
            disk_kills_before,
            has_file_limit: orders.max_file_size.is_some(),
            exit: None,
            exited_at: None,
            heard_last: false,
            daemon_exit: None,
        };
        // Another command's `kill -STOP -1` may have caught the supervisor, or its child.
        while sys::poll([launched.interest().0], Some(Duration::from_millis(500)))
            .context(STARTING)?
            == [false]
        {
            launched.family.wake_supervisor()?;
            for pid in launched.family.members(&table::processes()?) {
                sys::signal(pid, SIGCONT).context(STARTING)?;
            }
        }
        launched.read_report()?;
        if launched.control.is_none() {
            return Ok(None);
        }
        once_started();
        uphold_standstill()?;
        Ok(Some((launched, pipes)))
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

    pub fn update(&mut self, ready: bool) -> Result<()> {
        if ready {
            self.read_report()?;
        }
        if self.control.is_none()
            && self.exit.is_none()
            && !Path::new(&format!("/proc/{}", self.family.leader)).exists()
        {
            self.ended(crate::program::init::orphan_status(self.family.leader));
        }
        Ok(())
    }

    fn read_report(&mut self) -> Result<()> {
        let Some(control) = &mut self.control else { return Ok(()) };
        let mut message = [0; report::LENGTH];
        if control.read_exact(&mut message).is_err() {
            self.control = None;
            if self.exit.is_some() && !self.heard_last {
                // Whatever killed the supervisor has left nobody to watch the daemon.
                self.daemon_exit = Some(self.describe(Some(SIGKILL)));
            }
            return Ok(());
        }
        let [kind, number @ ..] = message;
        let number = i32::from_le_bytes(number);
        let error = io::Error::from_raw_os_error(number);
        match kind {
            report::STARTED => self.family.leader = number,
            report::ENDED if self.exit.is_none() => self.ended(Some(number)),
            report::LAST => {
                let exit = self.describe(Some(number));
                let has_outlived = self.exited_at.is_some_and(|at| at.elapsed() >= DAEMON_AFTER);
                let has_failed = exit.code.is_some_and(|code| (1..128).contains(&code));
                (self.heard_last, self.daemon_exit) =
                    (true, (has_outlived || has_failed).then_some(exit));
            }
            report::FAILED => return Err(cannot_start(error)),
            report::NO_DIRECTORY => {
                return Err(error)
                    .context("entering the working directory (`cwd` chooses another)");
            }
            report::NO_SHELL => {
                let message = format!(
                    "the sandbox's shell cannot be run: {error}; run a program by `argv`, correct `sandbox.shell`, or roll back"
                );
                return Err(Fault::new(FaultKind::Invalid, message));
            }
            _ => {}
        }
        Ok(())
    }

    fn ended(&mut self, status: Option<i32>) {
        (self.exit, self.exited_at) = (Some(self.describe(status)), Some(Instant::now()));
    }

    fn describe(&self, status: Option<i32>) -> Exit {
        let status = status.map(ExitStatus::from_raw);
        let code = status.and_then(|status| status.code());
        let signal = status.and_then(|status| status.signal());
        // The second is how a shell passes on the death of its last command.
        let hit_file_limit =
            self.has_file_limit && (signal == Some(SIGXFSZ) || code == Some(128 + SIGXFSZ));
        Exit {
            code,
            signal,
            oom_killed: code != Some(0) && oom_kills() > self.oom_kills_before,
            disk_killed: hit_file_limit
                || (code != Some(0) && disk_watch::kills() > self.disk_kills_before),
            ..Exit::default()
        }
    }
}

fn cannot_start(error: io::Error) -> Fault {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => {
            Fault::new(FaultKind::Exhausted, format!("{OUT_OF_PROCESSES}: {error}"))
        }
        _ => Fault::new(FaultKind::Other, format!("{STARTING}: {error}")),
    }
}

fn orders_for(
    Launch { command, terminal, child, .. }: &Launch,
    setup: &Setup,
    user: &User,
) -> Result<Orders> {
    let cwd = files::absolute(&command.cwd, setup, user);
    // Checked here, since a failure after the fork would look like a missing program.
    fs::metadata(cwd.join(".")).context(format_args!("the working directory {cwd:?}"))?;
    let defaults = [("PATH", DEFAULT_PATH), ("HOME", &user.home)]
        .into_iter()
        .chain(terminal.map(|_| ("TERM", "xterm-256color")))
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    let env: BTreeMap<String, String> = defaults
        .chain(setup.env.clone())
        .chain(super::trust::variables(setup))
        .chain(command.env.clone())
        .collect();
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
        sudo: setup.sudo,
        capabilities: setup.capabilities.clone(),
        max_file_size: None,
        child: *child,
    })
}
