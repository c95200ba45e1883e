//! The host's end of the guest protocol. It trusts nothing that the guest sends.

mod call;
mod connection;
mod link;
mod ownership;
mod pump;

pub use call::{Call, CallInput, Incoming};
pub use connection::{Connection, Share};
pub use link::{Entrance, Link, LinkEvent, Turn};
