//! Connects a call to a background process's input and output, until its first process ends.

use std::io::{self, PipeWriter};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::feeder::Feeder;
use super::watched::Process;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::{lock, sys};
use crate::protocol::{CHUNK, Input, Output};

pub fn attach(process: &Process, call: &Arc<Call>, offset: u64) -> Result<()> {
    process.subscribe(call);
    let mut state = lock(&process.state);
    let position = Arc::new(AtomicU64::new(offset.min(state.output.total())));
    state.attached.push(Arc::downgrade(&position));
    let (stdin, restarts) = (state.stdin.clone(), state.restarts);
    let mut keys = Feeder::new(stdin.as_deref());
    drop(state);
    call.send(Output::Connected)?;
    loop {
        // Feed before failing, so that what was typed just before detaching still arrives.
        let still_attached = call.check();
        feed(&mut keys, call, process.has_terminal()).context("writing to the process")?;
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

fn feed(keys: &mut Feeder<&PipeWriter>, call: &Call, is_terminal: bool) -> io::Result<()> {
    while let Some(input) = keys.feed(call)? {
        if let (Input::Resize { size }, Some(terminal)) = (input, keys.to.filter(|_| is_terminal)) {
            sys::resize_terminal(terminal, size)?;
        }
    }
    // Input with nowhere to go is dropped, so that the host is never left waiting to send.
    while keys.to.is_none() && call.try_receive().is_some() {}
    Ok(())
}
