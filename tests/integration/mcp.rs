//! The Model Context Protocol, on both transports.
