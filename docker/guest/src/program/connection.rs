//! The guest's end of the connection to its host. There is one at a time, and the latest owner's wins.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::sys::{self, Interest};
use super::{Guest, connector, lock};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::{ToGuest, ToHost, VERSION};

pub type Shared = Arc<Connection>;

static CURRENT: Mutex<Option<Shared>> = Mutex::new(None);

static IS_SILENT: AtomicBool = AtomicBool::new(false);

pub struct Connection {
    input: File,
    output: Mutex<File>,
    /// The process whose streams these are, or 0 for the guest's own.
    connector: i32,
    has_ended: AtomicBool,
    /// Readable once it has ended, which frees a thread that waits for a host that never reads.
    ended: File,
}

/// Answers a greeting. Unless that is refused, it ends the connection before, and its calls.
pub fn accept(
    guest: &Guest,
    greeting: &[u8],
    streams: [OwnedFd; 2],
    connector: i32,
) -> io::Result<Option<Shared>> {
    streams.iter().try_for_each(sys::set_nonblocking)?;
    let [input, output] = streams.map(File::from);
    let (has_ended, ended) = (AtomicBool::new(false), sys::event_counter()?);
    let new = Arc::new(Connection { input, output: output.into(), connector, has_ended, ended });
    let mut decoder = Decoder::default();
    decoder.push(greeting);
    let refusal = match decoder.take() {
        Ok(Some((ToGuest::Hello { version: VERSION, epoch }, _))) => {
            guest.identity.admit(epoch).err().map(|epoch| ToHost::Superseded { epoch })
        }
        _ => Some(ToHost::Welcome { version: VERSION }),
    };
    if let Some(refusal) = refusal {
        new.tell(&refusal);
        new.end();
        return Ok(None);
    }
    if connector != 0 {
        connector::keep(connector);
    }
    new.tell(&ToHost::Welcome { version: VERSION });
    let old = lock(&CURRENT).replace(new.clone());
    old.inspect(|old| old.end());
    Ok(Some(new))
}

/// Sends the host news, if one is connected.
pub fn tell(message: &ToHost) {
    let current = lock(&CURRENT).clone();
    current.inspect(|connection| connection.tell(message));
}

pub fn is_open() -> bool {
    lock(&CURRENT).as_ref().is_some_and(|connection| !connection.has_ended.load(SeqCst))
}

/// For a guest that is shutting down. The host hears nothing more until the container has stopped.
pub fn fall_silent() {
    IS_SILENT.store(true, SeqCst);
}

impl Connection {
    pub fn end(&self) {
        if !self.has_ended.swap(true, SeqCst) {
            // The only failure is a full counter, which is readable too.
            let _ = (&self.ended).write(&1u64.to_ne_bytes());
            if self.connector != 0 {
                connector::dismiss(self.connector);
            }
        }
    }

    /// Tries `transfer` until it does not block. `None` means that the connection is over.
    fn when_ready(
        &self,
        ready: Interest,
        mut transfer: impl FnMut() -> io::Result<usize>,
    ) -> Option<usize> {
        while !self.has_ended.load(SeqCst) {
            match transfer() {
                Ok(length @ 1..) => return Some(length),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    if sys::poll([Some(ready), Some(Interest::Read(self.ended.as_fd()))], None)
                        .is_err()
                    {
                        self.end();
                    }
                }
                Ok(0) | Err(_) => self.end(),
            }
        }
        None
    }

    pub fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        let length =
            self.when_ready(Interest::Read(self.input.as_fd()), || (&self.input).read(buffer));
        if IS_SILENT.load(SeqCst) { super::wait_for_ever() } else { length }
    }

    /// Sends whole frames. `None` means that the connection is over.
    pub fn write(&self, mut frames: &[u8]) -> Option<()> {
        let output = lock(&self.output);
        while !frames.is_empty() && !IS_SILENT.load(SeqCst) {
            let written =
                self.when_ready(Interest::Write(output.as_fd()), || (&*output).write(frames))?;
            frames = &frames[written..];
        }
        Some(())
    }

    /// Sends a small message whose loss nobody here could act on.
    pub fn tell(&self, message: &ToHost) {
        frame::encode(message).ok().and_then(|frame| self.write(&frame));
    }
}
