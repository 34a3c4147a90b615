//! Calls and layout inference by name.
