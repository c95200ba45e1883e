//! Everything durable: snapshots in the store, the catalog that lists them, and tar archives.
//!
//! Snapshots know nothing of the catalog, and nothing here knows of engines or guests.

pub mod archive;
pub mod catalog;
#[cfg(test)]
mod conformance;
pub mod records;
pub mod snapshot;
