//! The host's end of the guest protocol. It trusts nothing that the guest sends.

mod call;
mod client;
mod connection;
mod link;
mod ownership;
mod pump;

pub use call::{Call, CallInput, Incoming};
pub use client::Client;
pub use connection::{Connection, Share};
pub use link::{Entrance, Link, LinkEvent, Turn};
