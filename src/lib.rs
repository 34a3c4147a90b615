//! Sharded tensors for [`tch`]. A DTensor *is* a [`tch::Tensor`]: the crate plugs into libtorch's dispatcher, so models,
//! autograd and optimizers written for one device run sharded with no edit.
//!
//! | To | Use |
//! |---|---|
//! | start ranks | [`launch`], or [`simulate`] in tests; each rank gets a [`World`] and from it a [`Mesh`] |
//! | shard a model | [`Plan`], with [`deferred`] if no rank can hold it; [`keep_gathered`] to gather FSDP units once |
//! | shard, gather and inspect tensors | the [`DTensor`] methods, [`Placement`], [`Mesh::shard_batch`], [`Mesh::join_batch`] |
//! | take a loss without holding all its logits | [`linear_cross_entropy`] |
//! | train on long sequences | [`recompute`], [`Plan::recompute`], [`Mesh::shard`] |
//! | put layers on different ranks | [`Plan::stages`], [`Mesh::pipeline`] |
//! | send tokens to their experts | [`mixture_of_experts`], [`mixture_of_linear_experts`] |
//! | compute in bf16 | [`autocast`] |
//! | find a plan, its cost or a mesh | [`Plan::auto`], [`Workload`] |
//! | update the variables | [`optim::AdamW`], [`optim::Sgd`], [`optim::Muon`], or your own [`optim::Optimizer`] |
//! | copy weights to a store with another plan | [`copy_variables`] |
//! | load, save and export | [`checkpoint`]; [`World::should_stop`] to save before a kill |
//! | see or forbid communication | [`trace()`], [`strict`], [`no_gather`], [`no_fallback`], [`loss_parallel`] |
//! | extend it | [`register_rule`], [`Mesh::local_map`], [`registry`], [`by_name`] |
//!
//! Within the README's limits, a program gets one device's numbers, up to the rounding of a reordered sum and random values
//! aside, or an error that says what to mend. That includes ranks that diverge; loop over [`variables`] so that they do
//! not. The package's `docs` folder holds the manual, and `agreement.md` there says how far that check sees.

mod api;
pub mod by_name;
pub mod checkpoint;
mod comm;
mod context;
mod dispatch;
mod divergence;
mod error;
mod ffi;
mod files;
mod fingerprint;
mod graph;
mod launch;
mod layout;
mod mesh;
mod ops;
pub mod optim;
mod parallel;
mod plan;
mod rules;
mod scopes;
mod tensor;
mod trace;
#[cfg(test)]
mod validator;
mod variable;

pub use api::{DTensor, IntoLoss, autocast, deferred, keep_gathered, recompute};
#[doc(hidden)]
pub use dispatch::time_part_of_call;
pub use error::{Error, Result};
pub use ffi::release_memory;
pub use launch::{Launcher, launch, simulate};
pub use layout::{Placement, Reduce};
pub use mesh::{Mesh, World};
pub use ops::{LossOptions, linear_cross_entropy, ops_with_rules, packed_attention, register_rule};
pub use parallel::experts::{mixture_of_experts, mixture_of_linear_experts};
pub use plan::{Constraints, Estimate, Plan, Setup, Traffic, Workload};
pub use rules::Rule;
pub use scopes::{is_loss_parallel_active, loss_parallel, no_fallback, no_gather, registry, strict};
pub use trace::{Collective, CollectiveKind, Fallback, Trace, trace};
pub use variable::copy::copy_variables;
pub use variable::variables;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
