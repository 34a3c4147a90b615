//! The fused loss.
