//! Joins a call to a background process, both ways, until its first process ends.

use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::watched::Process;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::lock;
use crate::program::sys::{self, Interest};
use crate::protocol::{CHUNK, Input, Output};

pub fn attach(process: &Process, call: &Arc<Call>, offset: u64) -> Result<()> {
    process.subscribe(call);
    let mut state = lock(&process.state);
    let position = Arc::new(AtomicU64::new(offset.min(state.output.total())));
    state.attached.push(Arc::downgrade(&position));
    let mut keys = Keys { to: state.stdin.clone(), pending: Vec::new() };
    let restarts = state.restarts;
    drop(state);
    call.send(Output::Connected)?;
    loop {
        // In this order, so that what was typed just before leaving still counts.
        let still_attached = call.check();
        keys.feed(call, process.has_terminal()).context("writing to the process")?;
        still_attached?;
        let state = lock(&process.state);
        let (offset, bytes) = state.output.read(position.load(Relaxed), CHUNK);
        let end = if state.restarts == restarts { state.output_at_exit } else { Some(0) };
        drop(state);
        if end.is_some_and(|end| offset >= end) {
            return Ok(());
        } else if !bytes.is_empty() && call.can_send() {
            position.store(offset + bytes.len() as u64, Relaxed);
            call.send(Output::Log { offset, bytes })?;
        } else {
            call.wait([keys.interest(), None, None, None], None)?;
        }
    }
}

struct Keys {
    to: Option<Arc<PipeWriter>>,
    pending: Vec<u8>,
}

impl Keys {
    fn interest(&self) -> Option<Interest<'_>> {
        self.to.as_ref().filter(|_| !self.pending.is_empty()).map(|to| Interest::Write(to.as_fd()))
    }

    fn feed(&mut self, call: &Call, is_terminal: bool) -> io::Result<()> {
        loop {
            if let Some(to) = self.to.as_ref().filter(|_| !self.pending.is_empty()) {
                match (&**to).write(&self.pending) {
                    Ok(length) => drop(self.pending.drain(..length)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => self.to = None,
                    Err(error) if sys::is_hung_up(&error) => self.to = None,
                    Err(error) => return Err(error),
                }
                continue;
            }
            match (call.try_receive(), &self.to) {
                (Some(Input::Data { bytes }), _) => self.pending = bytes,
                (Some(Input::Resize { size }), Some(to)) if is_terminal => {
                    sys::resize_terminal(to, size)?
                }
                (Some(_), _) => {}
                (None, _) => return Ok(()),
            }
        }
    }
}
