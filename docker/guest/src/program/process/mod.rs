//! Starting, watching, freezing and killing processes.

mod attach;
mod background;
mod foreground;
mod freeze;
mod kill;
mod launch;
mod spawn;
mod supervisor;
mod table;
mod tail;
mod watched;

pub use background::{Background, serve};
pub use foreground::{Leftovers, run};
pub use freeze::Frozen;
pub use kill::{kill_all_but, terminate_all};
pub use spawn::Spawner;
pub use supervisor::supervise;
pub use table::{
    anything_runs, deleted_but_open_bytes, shared_writable_inodes, was_started_from_outside,
};
