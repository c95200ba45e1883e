//! Looks at a scope's snapshots, and makes new ones out of old.

mod change;
mod read;

pub use change::Upgrade;
