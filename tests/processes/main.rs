//! Jobs of real processes.
fn main() {}
