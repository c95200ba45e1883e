//! Plain data that every other layer shares: errors, events, status, reports, commands, images and
//! allowlists. Nothing here does I/O.

mod addresses;
pub mod allowlist;
mod cell;
mod command;
mod error;
mod events;
mod files;
pub(crate) mod glob;
mod headers;
mod history;
mod image;
pub(crate) mod json;
mod oversight;
mod reports;
mod status;

pub use allowlist::Allowed;
pub use cell::{Cell, CellError, CellEvent, CellOutput, CellStatus, MimeBundle};
pub use command::{Command, ExitStatus, Output, TerminalSize};
pub(crate) use command::{Input, check_variables, is_valid_variable};
pub use error::{Cause, Error, FileErrorKind, Result};
pub(crate) use error::{brief, printable, root_cause};
pub use events::{Event, EventKind, Work};
pub(crate) use files::bytes_of;
pub use files::{FileDetails, FileInfo, FileKind, WriteOptions};
pub(crate) use headers::is_hop_by_hop;
pub(crate) use history::check_name;
pub use history::{Origin, Snapshot, SnapshotRef};
pub use image::{Image, ImageRef, guest_hash};
pub use oversight::{
    CommandRecord, Preview, Reloaded, Resources, RunningProcess, TurnRecord, Usage,
};
pub use reports::{
    BackupReport, CloseReport, Damage, Garbage, GarbageKind, GcReport, MigrationReport, Skipped,
    VerifyReport,
};
pub use status::{EngineInfo, Health, ScopeStatus, Start};
