//! Threads kept for when the sandbox has used up its `pids`, so that its files can still be reached
//! and the culprit stopped.

use std::io;
use std::sync::{Arc, Mutex, mpsc};

use super::dispatcher::{ToThread, serve};
use super::{Guest, lock, spawn_essential, sys};
use crate::protocol::{ProcessRequest, Request};

/// Two, so that a file can be copied from one call to another.
const FILE_THREADS: usize = 2;

/// File calls have a queue of their own, since they last for as long as their caller likes.
pub struct Reserve {
    files: ToThread,
    processes: ToThread,
}

impl Reserve {
    pub fn start(guest: &Arc<Guest>) -> io::Result<Self> {
        Ok(Self { files: start_threads(guest, FILE_THREADS)?, processes: start_threads(guest, 1)? })
    }

    /// `None` for a call that needs a new process anyway, or that may wait for ever.
    pub fn queue_for(&self, request: &Request) -> Option<ToThread> {
        use ProcessRequest::{List, Read, Signal, Stop, Table, Wait};
        match request {
            Request::File { .. } => Some(self.files.clone()),
            Request::Process {
                request:
                    List
                    | Table
                    | Signal { .. }
                    | Stop { .. }
                    | Read { follow: false, .. }
                    | Wait { timeout_ms: Some(0), .. },
            } => Some(self.processes.clone()),
            _ => None,
        }
    }
}

fn start_threads(guest: &Arc<Guest>, count: usize) -> io::Result<ToThread> {
    let (sender, queue) = mpsc::channel();
    let queue = Arc::new(Mutex::new(queue));
    for _ in 0..count {
        let (shared, queue) = (guest.clone(), queue.clone());
        spawn_essential(guest, move |_| {
            loop {
                let Ok((call, request)) = lock(&queue).recv() else { super::wait_for_ever() };
                serve(&shared, &call, request);
                // Each file call assumes its own user, so none depends on this.
                if let Err(error) = sys::use_file_identity(0, 0, &[]) {
                    crate::program::warn(format_args!("becoming root again: {error}"));
                }
            }
        })?;
    }
    Ok(sender)
}
