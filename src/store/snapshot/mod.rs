//! Snapshots: trees of content-addressed objects, kept in packs.
//!
//! It knows nothing of Docker or the catalog. Most of it hashes or compresses, so it blocks, runs
//! off the async threads, and reaches the store through a
//! [`Bridge`](crate::support::runtime::Bridge).

mod browse;
mod builder;
mod cache;
mod collect;
mod diff;
mod difference;
mod dropped;
mod import;
mod index;
mod pack;
mod patch;
mod reader;
#[cfg(feature = "s3")]
mod s3;
mod space;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod walk;
mod writer;

pub use browse::{export, find, list, read_file};
pub use builder::Builder;
pub use collect::{Aims, Plan, compact, has_many_small, plan};
pub use diff::{Change, ChangeKind, Found, ImagePaths, Side, count_changes, diff, require_folder};
pub use difference::{difference, verify_unshared};
pub use dropped::{dropped_files, files_at};
pub use import::import;
pub use index::{Base, Index, Pack};
pub use pack::PackRecord;
pub use patch::Patch;
pub use reader::{Access, Reader};
pub use space::Space;
pub use store::Store;
pub use tree::{Node, ObjectId, Root, Totals};
pub use walk::{Reached, verify};
pub use writer::{Writer, Written};
