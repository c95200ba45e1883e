//! Pseudo-terminals.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;

use super::{check, libc};
use crate::protocol::TerminalSize;

/// A new terminal's master, which never blocks, and its slave.
pub fn open_terminal(size: TerminalSize) -> io::Result<(File, File)> {
    let open = |path: &str, flags| {
        OpenOptions::new().read(true).write(true).custom_flags(libc::O_NOCTTY | flags).open(path)
    };
    let master = open("/dev/ptmx", libc::O_NONBLOCK)?;
    let (fd, unlocked, mut number) = (master.as_raw_fd(), 0i32, 0u32);
    // SAFETY: TIOCSPTLCK reads one int.
    check(unsafe { libc::ioctl(fd, libc::TIOCSPTLCK, &raw const unlocked) })?;
    // SAFETY: TIOCGPTN writes one int.
    check(unsafe { libc::ioctl(fd, libc::TIOCGPTN, &raw mut number) })?;
    let slave = open(&format!("/dev/pts/{number}"), 0)?;

    let mut termios = [0u32; 16];
    // SAFETY: the kernel's termios has 36 bytes, and begins with the input flags.
    check(unsafe { libc::ioctl(slave.as_raw_fd(), libc::TCGETS, &raw mut termios) })?;
    // So that a backspace erases a whole character.
    termios[0] |= libc::IUTF8;
    // SAFETY: as above.
    check(unsafe { libc::ioctl(slave.as_raw_fd(), libc::TCSETS, &raw const termios) })?;
    resize_terminal(&master, size)?;
    Ok((master, slave))
}

pub fn resize_terminal(master: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let (fd, winsize) = (master.as_fd().as_raw_fd(), [size.rows, size.columns, 0, 0]);
    // SAFETY: TIOCSWINSZ reads four shorts.
    check(unsafe { libc::ioctl(fd, libc::TIOCSWINSZ, &raw const winsize) }).map(drop)
}

/// In the leader of a new session: makes its standard input its controlling terminal.
pub fn take_terminal() -> io::Result<()> {
    // SAFETY: TIOCSCTTY takes a number.
    check(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0u64) }).map(drop)
}

/// How a master says that no process has the terminal open any more.
pub fn is_hung_up(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EIO)
}
