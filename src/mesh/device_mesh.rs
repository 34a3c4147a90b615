//! The ranks as a grid with named axes.

use std::fmt;
use std::sync::Arc;

use tch::Device;

use super::grid::Grid;
use super::world::World;
use crate::comm::Group;
use crate::layout::Axes;
use crate::{Error, Result};

/// The ranks of a [`World`] as a grid with named axes. Clones are cheap.
///
/// Two meshes are equal when they come from the same world and have the same axes.
#[derive(Clone)]
pub struct Mesh {
    world: World,
    grid: Arc<Grid>,
}

impl World {
    /// Arranges the ranks in a grid with these named axes, whose sizes must multiply to [`size`](Self::size).
    ///
    /// Ranks fill the grid in row-major order, so neighbours on the last axis are the likeliest to share a machine.
    /// The same axes give the same mesh again, and there can be 32 at most. This does not communicate.
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        let (names, sizes): (Vec<String>, Vec<usize>) = axes.iter().map(|&(name, size)| (name.into(), size)).unzip();
        if axes.is_empty() {
            return Err(Error::invalid("mesh", "a mesh needs at least one axis"));
        }
        if axes.len() > Axes::LIMIT {
            return Err(Error::invalid("mesh", format!("a mesh has {} axes at most, not {}", Axes::LIMIT, axes.len())));
        }
        if sizes.iter().try_fold(1, |product: usize, &size| product.checked_mul(size)) != Some(self.size()) {
            let problem = format!("the sizes of {axes:?} must multiply to the number of ranks, {}", self.size());
            return Err(Error::invalid("mesh", problem));
        }
        if let Some((_, name)) = names.iter().enumerate().find(|&(i, name)| names[..i].contains(name)) {
            return Err(Error::invalid("mesh", format!("{axes:?} names the axis {name:?} twice")));
        }
        let mut meshes = self.0.meshes.lock();
        let known = meshes.iter().find(|grid| grid.names == names && grid.sizes == sizes).cloned();
        let grid = known.unwrap_or_else(|| {
            let grid = Arc::new(Grid::new(&self.0.communicator, self.group(), names, sizes));
            meshes.push(grid.clone());
            grid
        });
        Ok(Mesh { world: self.clone(), grid })
    }
}

impl Mesh {
    /// The device on which this rank computes.
    pub fn device(&self) -> Device {
        self.world.device()
    }

    /// This rank's position along an axis.
    pub fn coordinate(&self, axis: &str) -> Result<usize> {
        Ok(self.coords()[self.axis(axis)?])
    }

    /// The number of ranks along an axis.
    pub fn size(&self, axis: &str) -> Result<usize> {
        Ok(self.sizes()[self.axis(axis)?])
    }

    pub(crate) fn world(&self) -> &World {
        &self.world
    }

    /// Unique in the process to this mesh on this rank, and never reused.
    pub(crate) fn id(&self) -> u64 {
        self.grid.id
    }

    pub(crate) fn sizes(&self) -> &[usize] {
        &self.grid.sizes
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.grid.names
    }

    pub(crate) fn coords(&self) -> &[usize] {
        &self.grid.coords
    }

    pub(crate) fn axis(&self, name: &str) -> Result<usize> {
        let axis = self.names().iter().position(|other| other == name);
        axis.ok_or_else(|| Error::invalid("mesh", format!("there is no axis {name:?} among {:?}", self.names())))
    }

    pub(crate) fn group(&self, axis: usize) -> &Group {
        &self.grid.groups[axis]
    }
}

impl PartialEq for Mesh {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.grid, &other.grid)
    }
}

impl Eq for Mesh {}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mesh")?;
        f.debug_list().entries(self.names().iter().zip(self.sizes())).finish()
    }
}
