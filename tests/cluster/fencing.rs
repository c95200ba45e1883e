//! A replica that is out of touch runs nothing.
