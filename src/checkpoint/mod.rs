//! Pretrained weights, checkpoints and export, for sharded and for plain variables.
//!
//! [`save`], [`load`] and [`export`] serve one store. [`Save`], [`Load`] and [`Export`] are the same calls with options.
//!
//! Every rank makes the same call, and an error on one is an error on all, except in [`Weights::open`] and
//! [`Weights::read`], which do not communicate. `docs/checkpoints.md` has the format.

mod background;
mod checksum;
mod copies;
mod disk;
mod draft;
mod error;
mod export;
mod file;
mod fill;
mod footprint;
mod index;
mod load;
mod lock;
mod ranks;
mod save;
mod slices;
mod stores;
mod value;
mod weights;

pub use background::Saving;
pub use export::{Export, export};
pub use fill::Unmatched;
pub use load::{Load, Loaded, load};
pub use save::{Save, save};
pub use weights::Weights;
