//! A sandbox runs programs as an ordinary machine does.
