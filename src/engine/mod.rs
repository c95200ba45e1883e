//! Engines, which run containers.

pub mod docker;
