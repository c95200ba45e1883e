//! The host's end of the guest protocol, over any byte stream. It trusts nothing that the guest
//! sends, and knows nothing of engines or scopes.
//!
//! A [`Link`] keeps a [`Connection`] to one guest, on which each request is a [`Call`]. A [`Client`]
//! gives those calls types.

mod call;
mod client;
mod connection;
mod link;
mod pump;
mod tenure;

pub use call::{Call, CallInput, Incoming};
pub use client::Client;
pub use connection::{Connection, Share};
pub use link::{Link, LinkEvent, Pass};
pub use pump::{NotConnected, Streams};
