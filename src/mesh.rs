//! The world and its meshes.
