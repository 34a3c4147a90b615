// The seam between libtorch and Rust.
