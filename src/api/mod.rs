//! The public handles: [`Holdover`], and the leases, holds and sandboxes that it gives out.
//!
//! They check arguments and pass requests to the actors. They know nothing of HTTP.

mod history;
mod holdover;
mod lease;
mod maintenance;
mod ports;
mod sandbox;
mod spawn;
mod status;

pub use history::Upgrade;
pub use holdover::{Acquire, Builder, Holdover};
pub use lease::{Hold, Lease, Release};
pub use sandbox::{
    ExecEvent, Execution, FileReader, Found, Keyboard, Lifetime, Lines, Match, Process,
    ProcessInfo, ProcessOutput, ProcessState, Sandbox, Search, Signaller, Stdin, Terminal,
    TerminalEvent,
};
pub use spawn::Task;
