//! Whatever a save accepts, a restore accepts.
