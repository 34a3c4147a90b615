//! The world and its meshes.

mod device_mesh;
mod divergence;
mod grid;
mod random;
mod world;

pub use device_mesh::Mesh;
pub(crate) use random::{SPLIT_MIX_ROUNDS, SPLIT_MIX_STEP, Stream, split_mix};
pub use world::World;
