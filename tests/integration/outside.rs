//! Registries and TLS, used as their docs say.
