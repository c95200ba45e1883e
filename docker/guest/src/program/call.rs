//! The guest's end of a call: its input queue, its window, and its way out to the host.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::fault::{Context, Result, cancelled, unexpected_input};
use super::sys::{self, Interest};
use super::{connection, lock};
use crate::protocol::{
    Consumed, Fault, FaultKind, Input, Output, Reply, ToHost, WINDOW, cost, frame,
};

/// Who serves a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    OwnThread,
    Keeper,
}

pub struct Call {
    id: u32,
    lane: Lane,
    connection: connection::Shared,
    state: Mutex<State>,
    /// Readable whenever `state` has changed, so that a thread can wait for that and for pipes.
    bell: File,
}

#[derive(Default)]
struct State {
    inputs: VecDeque<(Input, i64)>,
    consumed: Consumed,
    spent: i64,
    /// Frames that go out with the next one.
    held_back: Vec<u8>,
    signals: Vec<i32>,
    cancelled: bool,
    patience: Option<Duration>,
}

impl Call {
    /// Changes the state and wakes the call's thread.
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.ring();
    }

    pub fn ring(&self) {
        // The only failure is a full counter, which is as good as ringing.
        let _ = (&self.bell).write(&1u64.to_ne_bytes());
    }

    pub fn feed(&self, input: Input, cost: i64) {
        self.update(|state| state.inputs.push_back((input, cost)));
    }

    pub fn credit(&self, bytes: u32) {
        self.update(|state| state.spent -= i64::from(bytes));
    }

    pub fn cancel(&self) {
        self.update(|state| state.cancelled = true);
    }

    pub fn signal(&self, signal: i32) {
        self.update(|state| {
            if !state.signals.contains(&signal) {
                state.signals.push(signal);
            }
        });
    }

    pub fn take_signals(&self) -> Vec<i32> {
        std::mem::take(&mut lock(&self.state).signals)
    }

    pub fn check(&self) -> Result<()> {
        if lock(&self.state).cancelled { Err(cancelled()) } else { Ok(()) }
    }

    /// Bounds each wait for the host, for a call that must not hang on if the host has died.
    pub fn set_patience(&self, patience: Option<Duration>) {
        lock(&self.state).patience = patience;
    }

    pub fn can_send(&self) -> bool {
        lock(&self.state).spent < WINDOW
    }

    /// Waits for a change to the call, for one of `others`, or for `timeout`.
    pub fn wait(
        &self,
        others: [Option<Interest>; 4],
        timeout: Option<Duration>,
    ) -> Result<[bool; 4]> {
        let [a, b, c, d] = others;
        let bell = Some(Interest::Read(self.bell.as_fd()));
        let [rung, ready @ ..] = sys::poll([bell, a, b, c, d], timeout).context("waiting")?;
        if rung {
            (&self.bell).read_exact(&mut [0; 8]).context("waiting")?;
        }
        Ok(ready)
    }

    fn wait_for<T>(&self, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            self.check()?;
            if let Some(value) = ready() {
                return Ok(value);
            }
            let patience = lock(&self.state).patience;
            if patience.is_some_and(|patience| started.elapsed() > patience) {
                return Err(Fault::new(FaultKind::Other, "the host stopped reading"));
            }
            self.wait([None; 4], patience)?;
        }
    }

    /// Sends output, once the window has room.
    pub fn send(&self, output: Output) -> Result<()> {
        self.hold_back(output)?;
        self.flush()
    }

    /// The same, for a little output that more follows at once. Each write wakes three processes.
    pub fn hold_back(&self, output: Output) -> Result<()> {
        self.wait_for(|| self.can_send().then_some(()))?;
        let cost = self.queue(&ToHost::Output { call: self.id, output })?;
        lock(&self.state).spent += cost;
        Ok(())
    }

    /// Gives what the message costs.
    fn queue(&self, message: &ToHost) -> Result<i64> {
        let too_large = |_| Fault::new(FaultKind::OverLimit, "an entry is too large to send");
        let mut frame = frame::encode(message).map_err(too_large)?;
        let cost = cost(frame.len());
        match &mut lock(&self.state).held_back {
            held if held.is_empty() => *held = frame,
            held => held.append(&mut frame),
        }
        Ok(cost)
    }

    pub fn flush(&self) -> Result<()> {
        let frames = std::mem::take(&mut lock(&self.state).held_back);
        self.connection.write(&frames).ok_or_else(cancelled)
    }

    /// Overtakes the output that waits for the window.
    pub fn report_abandoned(&self) {
        self.connection.tell(&ToHost::Abandoned { call: self.id });
    }

    pub fn try_receive(&self) -> Option<Input> {
        let mut state = lock(&self.state);
        let (input, cost) = state.inputs.pop_front()?;
        let credit = state.consumed.add(cost);
        drop(state);
        if let Some(bytes) = credit {
            self.connection.tell(&ToHost::Credit { call: self.id, bytes });
        }
        Some(input)
    }

    pub fn receive(&self) -> Result<Input> {
        self.wait_for(|| self.try_receive())
    }

    /// The next piece of a stream of bytes, or `None` at its end.
    pub fn receive_data(&self) -> Result<Option<Vec<u8>>> {
        match self.receive()? {
            Input::Data { bytes } => Ok(Some(bytes)),
            Input::End => Ok(None),
            _ => Err(unexpected_input()),
        }
    }
}

/// The calls that have not replied yet, on this connection and on earlier ones.
#[derive(Default)]
pub struct Calls {
    open: Mutex<HashMap<(usize, u32), Arc<Call>>>,
    closed: Condvar,
}

/// A call keeps its connection alive, so no later one has the same address.
fn key(connection: &connection::Shared, id: u32) -> (usize, u32) {
    (Arc::as_ptr(connection).addr(), id)
}

impl Calls {
    pub fn open(&self, connection: &connection::Shared, id: u32, lane: Lane) -> Result<Arc<Call>> {
        let bell = sys::event_counter().context("starting a call")?;
        let call = Arc::new(Call {
            id,
            lane,
            connection: connection.clone(),
            state: Mutex::default(),
            bell,
        });
        lock(&self.open).insert(key(connection, id), call.clone());
        Ok(call)
    }

    pub fn with(&self, connection: &connection::Shared, id: u32, action: impl FnOnce(&Call)) {
        if let Some(call) = lock(&self.open).get(&key(connection, id)) {
            action(call);
        }
    }

    pub fn cancel_all(&self) {
        lock(&self.open).values().for_each(|call| call.cancel());
    }

    /// A capture would otherwise keep the processes frozen for a host that can no longer hear it.
    pub fn cancel_keepers_calls(&self) {
        let open = lock(&self.open);
        open.values().filter(|call| call.lane == Lane::Keeper).for_each(|call| call.cancel());
    }

    /// Runs a call's body and replies with what comes of it, a panic included.
    pub fn answer(&self, call: &Call, body: impl FnOnce() -> Result<Reply>) {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
            .unwrap_or_else(|_| Err(Fault::new(FaultKind::Other, "the guest panicked")));
        // A failure after a cancellation is reported as that, as when a stop kills a starting command.
        let failed = |fault| Reply::Failed { fault: call.check().err().unwrap_or(fault) };
        let reply = outcome.map_err(shortened).unwrap_or_else(failed);
        let sent = call.queue(&ToHost::Reply { call: call.id, reply }).and_then(|_| call.flush());
        if sent.is_err() {
            // The host would otherwise wait for the reply for ever.
            call.connection.end();
        }
        lock(&self.open).remove(&key(&call.connection, call.id));
        self.closed.notify_all();
    }

    /// Waits until no cancelled call with a thread of its own is still at work.
    pub fn join_cancelled(&self, timeout: Duration) -> Result<()> {
        let at_work = |call: &Arc<Call>| call.lane == Lane::OwnThread && call.check().is_err();
        let waited = self
            .closed
            .wait_timeout_while(lock(&self.open), timeout, |open| open.values().any(at_work));
        if waited.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
            return Err(Fault::new(FaultKind::Other, "a cancelled call is still at work"));
        }
        Ok(())
    }
}

/// A message may quote a path as long as a whole frame, and the reply must fit in one.
pub fn shortened(mut fault: Fault) -> Fault {
    const KEPT: usize = 500;
    let text = &fault.message;
    if text.len() > 2 * KEPT {
        let (head, tail) =
            (text.floor_char_boundary(KEPT), text.ceil_char_boundary(text.len() - KEPT));
        fault.message = format!("{}…{}", &text[..head], &text[tail..]);
    }
    fault
}
