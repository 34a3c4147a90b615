//! Starts ranks.
