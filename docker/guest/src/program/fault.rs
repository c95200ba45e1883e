//! Turns I/O errors into the protocol's faults.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::protocol::{Fault, FaultKind};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

pub trait Context<T> {
    /// Says what was being done.
    fn context(self, doing: impl Display) -> Result<T>;

    /// Says which path it was done to.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|error| Fault::new(classify(&error), format!("{doing}: {error}")))
    }

    fn at(self, path: &Path) -> Result<T> {
        self.context(format_args!("{path:?}"))
    }
}

fn classify(error: &io::Error) -> FaultKind {
    const ELOOP: i32 = 40;
    match error.kind() {
        ErrorKind::NotFound => FaultKind::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::ResourceBusy => {
            FaultKind::PermissionDenied
        }
        ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => FaultKind::AlreadyExists,
        ErrorKind::IsADirectory | ErrorKind::NotADirectory => FaultKind::WrongKind,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => FaultKind::NoSpace,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::CrossesDevices
        | ErrorKind::ArgumentListTooLong
        | ErrorKind::BrokenPipe => FaultKind::Invalid,
        ErrorKind::WouldBlock | ErrorKind::OutOfMemory => FaultKind::Exhausted,
        _ if error.raw_os_error() == Some(ELOOP) => FaultKind::Invalid,
        _ => FaultKind::Other,
    }
}

pub fn cancelled() -> Fault {
    Fault::new(FaultKind::Cancelled, "the call was cancelled")
}

pub fn unexpected_input() -> Fault {
    Fault::new(FaultKind::Other, "the host sent input that this call does not take")
}
