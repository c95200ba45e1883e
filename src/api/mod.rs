//! The public handles: [`Holdover`], and the leases, holds and sandboxes that it gives out.
//!
//! They check arguments and pass requests to the actors. They know nothing of HTTP.

mod acquire;
#[cfg(feature = "testing")]
pub mod fake;
mod history;
mod hold;
mod holdover;
mod lease;
mod maintenance;
mod oversight;
mod ports;
mod sandbox;
mod spawn;
mod status;

pub use acquire::Acquire;
pub use history::{Diff, Upgrade};
pub use hold::{Child, Hold};
pub use holdover::{Builder, Holdover};
pub use lease::{Discard, Lease, Release};
pub use sandbox::{
    ExecEvent, Execution, FileEvent, FileEventKind, FileReader, Found, Keyboard, Lifetime, Lines,
    Match, Process, ProcessInfo, ProcessOutput, ProcessState, RunningCell, Sandbox, Search,
    Signaller, Stdin, Terminal, TerminalEvent, Watch, Watcher,
};
pub use spawn::Task;
