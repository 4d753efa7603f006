//! Talking to the API server: watches, label selectors, the agents' Leases and the status writer.

pub mod lease;
pub mod selector;
pub mod status;
pub mod watch;
