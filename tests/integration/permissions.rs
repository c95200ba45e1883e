//! File calls do what the shell would.
