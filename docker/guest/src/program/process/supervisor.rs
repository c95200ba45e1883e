//! The small process that stands between the guest and each command.
//!
//! It is a subreaper, so whatever the command starts stays under it, whether by `setsid` or by
//! forking twice. It lives until the last of them has ended. Its orders come over a socket, which
//! keeps them out of every process's arguments.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::Arc;

use crate::program::{sys, visitor};
use crate::protocol::{Command, Malformed, Program, Wire};

/// What the guest tells a supervisor.
pub struct Orders {
    /// With its directory absolute and its environment complete.
    pub command: Command,
    pub shell: String,
    pub ids: (u32, u32),
    pub groups: Vec<u32>,
    /// Whether the standard streams are a terminal for the command to take.
    pub terminal: bool,
}

impl Wire for Orders {
    fn put(&self, out: &mut Vec<u8>) {
        self.command.put(out);
        self.shell.put(out);
        self.ids.put(out);
        self.groups.put(out);
        self.terminal.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self {
            command: Wire::take(input)?,
            shell: Wire::take(input)?,
            ids: Wire::take(input)?,
            groups: Wire::take(input)?,
            terminal: Wire::take(input)?,
        })
    }
}

/// What a supervisor tells the guest: one of these bytes, and a number.
pub mod report {
    pub const LENGTH: usize = 5;
    /// The command's process id.
    pub const STARTED: u8 = 0;
    /// The command's wait status.
    pub const ENDED: u8 = 1;
    /// The error that kept a process from being made.
    pub const FAILED: u8 = 2;
}

fn tell(mut control: &UnixStream, kind: u8, number: i32) -> io::Result<()> {
    let [a, b, c, d] = number.to_le_bytes();
    control.write_all(&[kind, a, b, c, d])
}

pub fn supervise(control: RawFd) -> io::Result<()> {
    let control = Arc::new(UnixStream::from(sys::inherited(control)?));
    sys::become_subreaper()?;
    let mut orders = Vec::with_capacity(4096);
    (&*control).read_to_end(&mut orders)?;
    let orders = Orders::decode(&orders).map_err(|_| io::Error::other("malformed orders"))?;

    let (program, mut command, _script) = prepare(orders, control.clone())?;
    let pid = match command.spawn() {
        Ok(child) => child.id() as i32,
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::OutOfMemory) => {
            return tell(&control, report::FAILED, error.raw_os_error().unwrap_or_default());
        }
        // As a shell reports it, which is what callers and models expect.
        Err(error) => {
            eprintln!("{program}: {error}");
            let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            return tell(&control, report::ENDED, code << 8);
        }
    };
    sys::replace_standard_streams(&File::open("/dev/null")?)?;

    while let Some((ended, status)) = sys::peek_ended_child()? {
        // Reported before it is reaped. If we are killed in between, the guest reaps it instead.
        if ended == pid {
            // The guest may have stopped listening, and the other children still need us.
            let _ = tell(&control, report::ENDED, status);
        }
        sys::reap(ended)?;
    }
    Ok(())
}

fn prepare(
    orders: Orders,
    control: Arc<UnixStream>,
) -> io::Result<(String, process::Command, Option<File>)> {
    let Orders {
        command: Command { program, cwd, env, .. },
        shell,
        ids: (uid, gid),
        groups,
        terminal,
    } = orders;
    let (argv, script) = match program {
        Program::Argv { argv } => (argv, None),
        Program::Shell { text } => {
            let mut script = sys::memory_file()?;
            let fd = script.as_raw_fd();
            // The shell opens the path anew, so the descriptor need not reach its children.
            // Shells need only understand descriptors of one digit.
            if fd <= 9 {
                write!(script, "exec {fd}<&-; ")?;
            }
            script.write_all(&text)?;
            sys::keep_across_exec(&script)?;
            (vec![shell.into_bytes(), format!("/proc/self/fd/{fd}").into_bytes()], Some(script))
        }
    };
    let (program, arguments) = argv.split_first().ok_or(ErrorKind::InvalidInput)?;
    let mut command = process::Command::new(OsStr::from_bytes(program));
    command
        .args(arguments.iter().map(|argument| OsStr::from_bytes(argument)))
        .env_clear()
        .envs(env);
    sys::before_exec(&mut command, move || {
        // When memory runs out, commands go first. Runtimes without this file have no such choice.
        match fs::write("/proc/self/oom_score_adj", "1000") {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        sys::leave_session()?;
        if terminal {
            sys::take_terminal()?;
        }
        if !visitor::is_visiting() {
            sys::drop_guest_capabilities()?;
        }
        if !visitor::is_already(uid) {
            sys::become_user(uid, gid, &groups)?;
        }
        std::env::set_current_dir(OsStr::from_bytes(&cwd))?;
        // Said by the child, since the command might kill us before we could say it.
        tell(&control, report::STARTED, process::id() as i32)
    });
    Ok((String::from_utf8_lossy(program).into_owned(), command, script))
}
