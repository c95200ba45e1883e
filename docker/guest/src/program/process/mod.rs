//! Starting, watching, freezing and killing processes.

mod attach;
mod background;
mod children;
pub mod feeder;
mod foreground;
mod freeze;
mod ids;
mod in_use;
mod kill;
mod launch;
pub mod limit;
mod listing;
mod peek;
mod service;
mod spawn;
mod supervisor;
mod table;
mod tail;
mod trust;
mod watched;

pub use background::{Background, serve};
pub use children::{Children, end_child};
pub use foreground::{Leftovers, run};
pub use freeze::{Frozen, begin_standstill, end_standstill};
pub use ids::skip_used_ids;
pub use in_use::{InUse, files_in_use};
pub use kill::{end_all, kill_all_but, retry_for};
pub use launch::OUT_OF_PROCESSES;
pub use spawn::Spawner;
pub use supervisor::supervise;
pub use table::{
    all_ids, anything_runs, deleted_but_open_bytes, inodes_open_for_writing,
    was_started_from_outside,
};
