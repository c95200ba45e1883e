//! The program that runs as PID 1 in every Holdover container, and the protocol that it speaks.
//!
//! This crate is a part of [`holdover`](https://docs.rs/holdover) and has no stable interface of
//! its own.

pub mod protocol;

/// The guest, as a static Linux executable.
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// The processor that [`PROGRAM`] was built for: `x86_64` or `aarch64`.
pub const ARCH: &str = env!("HOLDOVER_GUEST_ARCH");
