//! Runs a command for the length of a call.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::feeder::Feeder;
use super::launch::Launched;
use super::spawn::Streams;
use crate::program::Guest;
use crate::program::call::Call;
use crate::program::fault::{Context, Result};
use crate::program::sys::{self, Interest};
use crate::protocol::{CHUNK, Exit, Launch, Output, Reply};

/// A command's output pipes. What it left running may still write to them after it has ended.
#[derive(Default)]
pub struct Leftovers([Option<PipeReader>; 2]);

impl Leftovers {
    fn interests(&self) -> [Option<Interest<'_>>; 2] {
        self.0.each_ref().map(|pipe| pipe.as_ref().map(|pipe| Interest::Read(pipe.as_fd())))
    }

    /// Reads from a pipe that is ready, and closes it at its end.
    fn read(&mut self, stream: usize, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0[stream].as_mut().map_or(Ok(0), |pipe| pipe.read(buffer))?;
        if length == 0 {
            self.0[stream] = None;
        }
        Ok(length)
    }

    /// Reads until every writer has gone. Closing the pipes would kill them with SIGPIPE.
    pub fn discard(mut self) {
        let mut buffer = [0; 4096];
        while self.0.iter().any(Option::is_some) {
            let Ok(ready) = sys::poll(self.interests(), None) else { return };
            if (0..2).any(|stream| ready[stream] && self.read(stream, &mut buffer).is_err()) {
                return;
            }
        }
    }
}

pub fn run(
    guest: &Guest,
    call: &Call,
    launch: &Launch,
    (timeout_ms, output_limit): (Option<u64>, Option<u64>),
    announce: bool,
    outputs: &mut Leftovers,
) -> Result<Reply> {
    call.check()?;
    let (mut launched, pipes) =
        Launched::start(guest, launch, Streams::Separate { stdin: launch.stdin })?;
    outputs.0 = pipes.outputs;
    let deadline = timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
    let mut relay = Relay {
        call,
        outputs,
        stdin: Feeder::new(pipes.stdin),
        allowance: [output_limit.unwrap_or(u64::MAX); 2],
        truncated: false,
        buffer: vec![0; CHUNK],
    };
    let started = Output::Started { pid: launched.family.leader as u32 };
    let announced = if announce { call.send(started) } else { Ok(()) };
    let outcome = announced.and_then(|()| relay.until_exit(guest, &mut launched, deadline));
    if outcome.is_err() {
        launched.family.kill()?;
    }
    let exit = outcome?;
    relay.rest()?;
    Ok(Reply::Exited { exit: Exit { truncated: relay.truncated, ..exit } })
}

struct Relay<'a> {
    call: &'a Call,
    outputs: &'a mut Leftovers,
    stdin: Feeder<PipeWriter>,
    allowance: [u64; 2],
    truncated: bool,
    buffer: Vec<u8>,
}

impl Relay<'_> {
    fn until_exit(
        &mut self,
        guest: &Guest,
        launched: &mut Launched,
        mut deadline: Option<Instant>,
    ) -> Result<Exit> {
        let mut timed_out = false;
        loop {
            // First, since the stop that follows a cancellation kills the command.
            self.call.check()?;
            // What a timeout has killed counts against the limit on processes until it is reaped.
            if let Some(exit) = launched.exit.filter(|_| !timed_out || launched.is_over()) {
                return Ok(Exit { timed_out, ..exit });
            }
            for signal in self.call.take_signals() {
                let _not_frozen = guest.changing();
                launched.family.signal(signal)?;
            }
            if self.stdin.feed(self.call).context("writing standard input")?.is_some() {
                self.stdin.to = None;
            }

            // Output waits in the pipes while the window is full, which slows the command to the
            // reader's pace and leaves this thread free to enforce the deadline.
            let [stdout, stderr] =
                if self.call.can_send() { self.outputs.interests() } else { [None; 2] };
            let (control, poll_after) = launched.interest();
            let time_left =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = poll_after.into_iter().chain(time_left).min();
            let ready =
                self.call.wait([stdout, stderr, control, self.stdin.interest()], timeout)?;
            for stream in (0..2).filter(|stream| ready[*stream]) {
                if self.call.can_send() {
                    self.forward(stream, CHUNK)?;
                }
            }
            launched.update(ready[2])?;
            if launched.exit.is_none()
                && deadline.take_if(|deadline| *deadline <= Instant::now()).is_some()
            {
                timed_out = true;
                launched.family.kill()?;
            }
        }
    }

    /// Sends what was written before the command ended, and does not wait for more.
    fn rest(&mut self) -> Result<()> {
        for stream in 0..2 {
            let Some(pipe) = &self.outputs.0[stream] else { continue };
            let mut left = sys::bytes_waiting(pipe).context("reading output")?;
            while left > 0 {
                left = match self.forward(stream, left.min(CHUNK))? {
                    0 => 0,
                    length => left - length,
                };
            }
        }
        Ok(())
    }

    fn forward(&mut self, stream: usize, most: usize) -> Result<usize> {
        let length =
            self.outputs.read(stream, &mut self.buffer[..most]).context("reading output")?;
        let kept = self.allowance[stream].min(length as u64) as usize;
        self.allowance[stream] -= kept as u64;
        self.truncated |= kept < length;
        if kept > 0 {
            let bytes = self.buffer[..kept].to_vec();
            self.call.send(if stream == 0 {
                Output::Data { bytes }
            } else {
                Output::Stderr { bytes }
            })?;
        }
        Ok(length)
    }
}
