//! Looks at a scope's snapshots, and makes new ones out of old.

mod change;
mod diff;
mod read;

pub use change::Upgrade;
pub use diff::Diff;
