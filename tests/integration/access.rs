//! What callers of a mounted API may and may not do.
