//! Serves Holdover over the network. Each protocol only translates to and from the public handles.

#[cfg(feature = "mcp")]
pub mod mcp;
pub mod problem;
#[cfg(feature = "server")]
pub mod rest;
