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

use super::children::supervisor_name;
use crate::program::{borrowed, sys};
use crate::protocol::wire::wire_struct;
use crate::protocol::{Capabilities, Command, Program, Wire};

wire_struct! {
    /// What the guest tells a supervisor.
    Orders {
        /// With its directory absolute and its environment complete.
        command: Command,
        shell: String,
        ids: (u32, u32),
        groups: Vec<u32>,
        /// Whether the standard streams are a terminal for the command to take.
        terminal: bool,
        sudo: bool,
        /// The capabilities that it gets besides the default ones.
        capabilities: Vec<String>,
        /// The bound on its files, in a sandbox that is over its disk limit.
        max_file_size: Option<u64>,
        child: Option<u32>,
    }
}

/// What a supervisor tells the guest: one of these bytes, and a number.
pub mod report {
    pub const LENGTH: usize = 5;
    /// The command's process id.
    pub const STARTED: u8 = 0;
    /// The command's wait status.
    pub const ENDED: u8 = 1;
    /// The error with which the sandbox failed to make a process.
    pub const FAILED: u8 = 2;
    /// The error that kept it out of its working directory.
    pub const NO_DIRECTORY: u8 = 3;
    /// The error that kept the shell from running.
    pub const NO_SHELL: u8 = 4;
    /// The wait status of the last process to end, or 0 if that was the command itself.
    pub const LAST: u8 = 5;
}

fn send_report(mut control: &UnixStream, kind: u8, number: i32) -> io::Result<()> {
    let [a, b, c, d] = number.to_le_bytes();
    control.write_all(&[kind, a, b, c, d])
}

pub fn supervise(control: RawFd) -> io::Result<()> {
    let control = Arc::new(UnixStream::from(sys::inherited(control)?));
    sys::become_subreaper()?;
    let mut orders = Vec::with_capacity(4096);
    (&*control).read_to_end(&mut orders)?;
    let orders = Orders::decode(&orders).map_err(|_| io::Error::other("malformed orders"))?;

    orders.child.map_or(Ok(()), |child| sys::set_name(&supervisor_name(child)))?;
    let (program, mut command, script) = prepare(orders, control.clone())?;
    let pid = match command.spawn() {
        Ok(child) => child.id() as i32,
        Err(error) if !is_the_programs_fault(&error) => {
            return fail(&control, report::FAILED, &error);
        }
        Err(error) if script.is_some() && error.kind() != ErrorKind::ArgumentListTooLong => {
            return fail(&control, report::NO_SHELL, &error);
        }
        // As a shell reports it, which is what callers and models expect.
        Err(error) => {
            eprintln!("{program}: {error}");
            let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            return send_report(&control, report::ENDED, code << 8);
        }
    };
    // Close our copies of the command's streams. /dev/null may be gone, so use any other file.
    sys::replace_standard_streams(&sys::event_counter()?)?;

    let mut last = None;
    while let Some((ended, status)) = sys::peek_ended_child()? {
        // Reported before it is reaped. If we are killed in between, the guest reaps it instead.
        if ended == pid {
            // The guest may have stopped listening, and the other children still need us.
            let _ = send_report(&control, report::ENDED, status);
        }
        last = (ended != pid).then_some(status);
        sys::reap(ended)?;
    }
    // As above, the guest may have stopped listening.
    let _ = send_report(&control, report::LAST, last.unwrap_or(0));
    Ok(())
}

fn fail(control: &UnixStream, kind: u8, error: &io::Error) -> io::Result<()> {
    send_report(control, kind, error.raw_os_error().unwrap_or_default())
}

/// Whether an exec failed because of what it was given, and not because the sandbox is broken.
fn is_the_programs_fault(error: &io::Error) -> bool {
    use ErrorKind::*;
    const ENOEXEC: i32 = 8;
    const ELOOP: i32 = 40;
    const ELIBBAD: i32 = 80;
    matches!(error.raw_os_error(), Some(ENOEXEC | ELOOP | ELIBBAD))
        || matches!(
            error.kind(),
            NotFound
                | PermissionDenied
                | NotADirectory
                | IsADirectory
                | InvalidFilename
                | InvalidInput
                | ArgumentListTooLong
                | ExecutableFileBusy
        )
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
        sudo,
        capabilities,
        max_file_size,
        child: _,
    } = orders;
    let (argv, script) = match program {
        Program::Argv { argv } => (argv, None),
        Program::Shell { text, shell: chosen } => {
            let shell = chosen.unwrap_or(shell);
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
    let set_up = move || {
        // When memory runs out, commands go first. Runtimes without this file have no such choice.
        match fs::write("/proc/self/oom_score_adj", "1000") {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        max_file_size.map_or(Ok(()), sys::limit_file_size)?;
        sys::leave_session()?;
        if terminal {
            sys::take_terminal()?;
        }
        match borrowed::is_borrowed() {
            true if borrowed::is_already(uid) => Ok(()),
            true => sys::become_user(uid, gid, &groups),
            false => confine((uid, gid), &groups, sudo, &capabilities),
        }
    };
    sys::before_exec(&mut command, move || {
        // The guest reads only the first report of a failure, so this one stands.
        let failed = |kind, error| fail(&control, kind, &error).and(Err(error));
        set_up().or_else(|error| failed(report::FAILED, error))?;
        std::env::set_current_dir(OsStr::from_bytes(&cwd))
            .or_else(|error| failed(report::NO_DIRECTORY, error))?;
        // The child reports this, since the command might kill the supervisor before it could.
        send_report(&control, report::STARTED, process::id() as i32)
    });
    Ok((String::from_utf8_lossy(program).into_owned(), command, script))
}

/// Becomes the command's user, with none of the capabilities that only the guest needs.
fn confine((uid, gid): (u32, u32), groups: &[u32], sudo: bool, added: &[String]) -> io::Result<()> {
    // The container may have been made under other settings.
    if !sudo {
        sys::forbid_new_privileges()?;
    }
    sys::bound_capabilities(Capabilities::bounding(sudo, added).0)?;
    sys::become_user(uid, gid, groups)?;
    match uid {
        0 => sys::hold_capabilities(Capabilities::of_root(sudo, added).0, 0),
        _ => sys::hold_capabilities(Capabilities::named(added).0, u64::MAX),
    }
}
