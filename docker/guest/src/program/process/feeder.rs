//! Passes a call's input on to a non-blocking pipe, terminal or socket.

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;

use crate::program::call::Call;
use crate::program::sys::{self, Interest};
use crate::protocol::Input;

pub struct Feeder<W> {
    /// `None` once it is closed, or its reader has gone.
    pub to: Option<W>,
    pending: Vec<u8>,
}

impl<W: Write + AsFd> Feeder<W> {
    pub fn new(to: Option<W>) -> Self {
        Self { to, pending: Vec::new() }
    }

    /// What to wait for before more can be written, if anything.
    pub fn interest(&self) -> Option<Interest<'_>> {
        self.to.as_ref().filter(|_| !self.pending.is_empty()).map(|to| Interest::Write(to.as_fd()))
    }

    /// Writes as much as is taken now. Stops at input that is not data, and gives that.
    pub fn feed(&mut self, call: &Call) -> io::Result<Option<Input>> {
        while let Some(to) = &mut self.to {
            if self.pending.is_empty() {
                match call.try_receive() {
                    Some(Input::Data { bytes }) => self.pending = bytes,
                    other => return Ok(other),
                }
                continue;
            }
            match to.write(&self.pending) {
                Ok(length) => drop(self.pending.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // A command or a server need not read its input, and its answer must get through.
                Err(error) if is_hang_up(&error) => self.to = None,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}

pub fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, NotConnected};
    matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected) || sys::is_hung_up(error)
}
