//! The public names that the manual shows, used from outside the crate. If this file stops compiling, so does someone's
//! program.
//!
//! Pin a name when the README or a page in `docs` first shows it, and change a line only in a release that may break
//! programs. A type that the manual never names, such as the result of `Save::start`, is reached by inference.
//!
//! A function is pinned by the pointer type that it coerces to. A generic one is called from a function that has the
//! released bounds and no others, so that a new `Send` or `'static`, or `Fn` for `FnOnce`, does not compile.

#![allow(dead_code, reason = "this file only has to compile")]
#![allow(clippy::type_complexity, reason = "signatures are spelled out")]
#![deny(unexpected_cfgs)]

use std::collections::BTreeSet;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::RangeBounds;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::nn::{self, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::checkpoint::{self, Export, Load, Save, Weights};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{
    DTensor, Launcher, LossOptions, Mesh, Placement, Plan, Reduce, Result, Rule, Setup, Workload, World, by_name,
    registry,
};

/// Each value has the type after it.
macro_rules! pin {
    ($($value:expr => $type:ty;)*) => {$(
        const _: $type = $value;
    )*};
}

/// Each type has the traits after it, and those that all released types have.
macro_rules! implements {
    ($($type:ty: $($bound:path),*;)*) => {$(
        const _: fn() = || {
            fn check<T: Debug + Send + Unpin + 'static $(+ $bound)*>() {}
            check::<$type>();
        };
    )*};
}

// `unexpected_cfgs` refuses the name of a feature that Cargo.toml lacks.
const _: bool = cfg!(feature = "doc-only");

implements! {
    AdamW: UnwindSafe, RefUnwindSafe;
    Launcher: Clone, Default, Sync, UnwindSafe, RefUnwindSafe;
    LossOptions: Default, UnwindSafe, RefUnwindSafe;
    Mesh: Clone, Eq, Sync;
    Placement: Copy, Eq, Hash, Sync, UnwindSafe, RefUnwindSafe;
    Plan: Clone, Display, Sync, UnwindSafe, RefUnwindSafe;
    Reduce: Copy, Eq, Hash, Sync, UnwindSafe, RefUnwindSafe;
    Rule: Clone, Sync, UnwindSafe, RefUnwindSafe;
    Weights: Sync, UnwindSafe, RefUnwindSafe;
    World: Clone, Sync;
}

fn into_anyhow(result: Result<()>) -> anyhow::Result<()> {
    Ok(result?)
}

// Ranks and meshes.

fn launch(n: usize, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
    tch_dtensor::launch(n, f)
}

fn launch_with(it: &Launcher, n: usize, f: impl FnOnce(World) -> anyhow::Result<()>) -> Result<()> {
    it.launch(n, f)
}

fn simulate<T: Send>(n: usize, f: impl Fn(World) -> anyhow::Result<T> + Sync) -> Result<Vec<T>> {
    tch_dtensor::simulate::<T>(n, f)
}

fn pipeline(mesh: &Mesh, axis: &str, count: usize, loss: impl FnMut(usize) -> Tensor) -> Result<Vec<f64>> {
    mesh.pipeline(axis, count, loss)
}

fn local_map(
    mesh: &Mesh,
    inputs: &[(&Tensor, &[Placement])],
    output: &[Placement],
    f: impl FnOnce(&[Tensor]) -> anyhow::Result<Tensor>,
) -> anyhow::Result<Tensor> {
    mesh.local_map(inputs, output, f)
}

pin! {
    tch_dtensor::release_memory => fn() -> usize;

    Launcher::new => fn() -> Launcher;
    Launcher::cuda => fn(Launcher, bool) -> Launcher;
    Launcher::share_gpu => fn(Launcher, bool) -> Launcher;
    Launcher::timeout => fn(Launcher, Duration) -> Launcher;
    Launcher::force_c10d => fn(Launcher, bool) -> Launcher;
    Launcher::compare => fn(Launcher, bool) -> Launcher;
    Launcher::check => fn(Launcher, bool) -> Launcher;
    Launcher::ranks => fn(&Launcher, usize) -> Result<usize>;

    World::rank => fn(&World) -> usize;
    World::size => fn(&World) -> usize;
    World::manual_seed => fn(&World, u64);
    World::barrier => fn(&World) -> Result<()>;
    World::should_stop => fn(&World) -> Result<bool>;
    World::mesh => fn(&World, &[(&str, usize)]) -> Result<Mesh>;

    Mesh::device => fn(&Mesh) -> Device;
    Mesh::coordinate => fn(&Mesh, &str) -> Result<usize>;
    Mesh::size => fn(&Mesh, &str) -> Result<usize>;
    Mesh::all_reduce => fn(&Mesh, &Tensor, &str, Reduce) -> Result<()>;
    Mesh::shard_batch => fn(&Mesh, &Tensor, &str) -> Result<Tensor>;
    Mesh::join_batch => fn(&Mesh, &Tensor, &str, f64) -> Result<Tensor>;
    Mesh::shard => fn(&Mesh, &Tensor, &str, i64) -> Result<Tensor>;
}

// Placements and DTensors.

pin! {
    Placement::Replicate => Placement;
    Placement::Shard => fn(i64) -> Placement;
    |dim, outer, extent| Placement::Blocks { dim, outer, extent } => fn(i64, i64, i64) -> Placement;
    |dim, shares, extent| Placement::Fused { dim, shares, extent } => fn(i64, [u16; 4], i64) -> Placement;
    Placement::Partial => fn(Reduce) -> Placement;
    Placement::At => fn(usize) -> Placement;

    [Reduce::Sum, Reduce::Max, Reduce::Min] => [Reduce; 3];

    dtensor::<Tensor> => fn();
}

/// A program may be generic over the trait, so the methods must be the trait's own.
fn dtensor<T: DTensor + ?Sized>() {
    let _: fn(&T, &Mesh, &[Placement]) -> Result<Tensor> = T::distribute;
    let _: fn(&Tensor, &Mesh, &[Placement]) -> Result<Tensor> = T::from_local;
    let _: fn(&T, &[Placement]) -> Result<Tensor> = T::redistribute;
    let _: fn(&T) -> Result<Tensor> = T::to_local;
    let _: fn(&T, &[Placement]) -> Result<Tensor> = T::to_local_with_grad;
    let _: fn(&T) -> Result<Tensor> = T::full_tensor;
    let _: fn(&T) -> Option<Vec<Placement>> = T::placements;
    let _: fn(&T) -> String = T::describe;
    let _: fn(&T) -> String = T::draw;
}

// Plans.

fn deferred<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::deferred::<T>(f)
}

fn balanced_stages(plan: Plan, layers: &[(impl AsRef<str>, f64)], count: usize) -> Plan {
    plan.balanced_stages(layers, count)
}

fn stages(plan: Plan, globs: &[impl AsRef<str>]) -> Plan {
    plan.stages(globs)
}

pin! {
    tch_dtensor::variables => fn(&VarStore) -> Vec<(String, Tensor)>;

    Plan::new => fn(&str) -> Plan;
    Plan::colwise => fn(Plan, &str) -> Plan;
    Plan::rowwise => fn(Plan, &str) -> Plan;
    Plan::vocab => fn(Plan, &str) -> Plan;
    Plan::place => fn(Plan, &str, Placement) -> Plan;
    Plan::fully_shard => fn(Plan, &str) -> Plan;
    Plan::layers => fn(Plan, &str) -> Plan;
    Plan::recompute => fn(Plan, &str) -> Plan;
    Plan::heads => fn(Plan, i64) -> Plan;
    Plan::fused => fn(Plan, i64) -> Plan;
    Plan::fused_heads => fn(Plan, &[i64]) -> Plan;
    Plan::apply => fn(&Plan, &mut VarStore, &Mesh) -> Result<()>;
    Plan::describe => fn(&Plan, &VarStore, &Mesh) -> Result<String>;
}

// Planning.

fn auto(axis: &str, vs: &VarStore, mesh: &Mesh, loss: impl FnOnce() -> Tensor) -> Result<Plan> {
    Plan::auto(axis, vs, mesh, loss)
}

fn workload<'a, L: Fn(&[Tensor]) -> Tensor + 'a>(
    batch: &[(&[i64], Kind)],
    model: impl Fn(&nn::Path) -> L + Sync + 'a,
) -> Workload<'a> {
    Workload::new(batch, model)
}

fn setup(axes: &[(&str, usize)], plans: impl IntoIterator<Item = Plan>, micro_batches: usize) -> Setup {
    Setup::new(axes, plans).micro_batches(micro_batches)
}

pin! {
    |workload, axis, ranks| workload.plan(axis, ranks) => fn(&Workload, &str, usize) -> Result<Plan>;
    |workload, setup| Ok(workload.estimate(setup)?.to_string()) => fn(&Workload, &Setup) -> Result<String>;
    |workload, ranks, bytes| workload.recommend(ranks, bytes).map(|(setup, estimate)| (setup, estimate.to_string()))
        => fn(&Workload, usize, usize) -> Result<(Setup, String)>;
}

// Scopes and traces.

fn autocast<T>(kind: Kind, f: impl FnOnce() -> T) -> T {
    tch_dtensor::autocast::<T>(kind, f)
}

fn recompute<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::recompute::<T>(f)
}

fn no_gather<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::no_gather::<T>(f)
}

fn strict<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::strict::<T>(f)
}

fn no_fallback<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::no_fallback::<T>(f)
}

fn loss_parallel<T>(f: impl FnOnce() -> T) -> T {
    tch_dtensor::loss_parallel::<T>(f)
}

fn trace<T>(f: impl FnOnce() -> T, timeline: impl AsRef<Path>) -> Result<T> {
    let (result, record) = tch_dtensor::trace::<T>(f);
    let _: String = record.to_string();
    let _: &[_] = record.fallbacks();
    let collectives: &[_] = record.collectives();
    let _: [Duration; 2] = [collectives[0].time, collectives[0].waited];
    record.save_timeline(timeline).map(|()| result)
}

pin! {
    tch_dtensor::is_loss_parallel_active => fn() -> bool;
}

// Experts.

fn mixture_of_experts(
    [tokens, chosen, gates]: [&Tensor; 3],
    stacks: &[&Tensor],
    expert: impl Fn(&Tensor, &[Tensor]) -> Tensor,
) -> Result<Tensor> {
    tch_dtensor::mixture_of_experts(tokens, chosen, gates, stacks, expert)
}

// The loss.

pin! {
    tch_dtensor::linear_cross_entropy => fn(&Tensor, &Tensor, Option<&Tensor>, &Tensor, &LossOptions) -> Result<Tensor>;

    LossOptions::class_weights => fn(LossOptions, &Tensor) -> LossOptions;
    LossOptions::reduction => fn(LossOptions, Reduction) -> LossOptions;
    LossOptions::ignore_index => fn(LossOptions, i64) -> LossOptions;
    LossOptions::label_smoothing => fn(LossOptions, f64) -> LossOptions;

    registry::get_loss_parallel_op_names => fn() -> BTreeSet<String>;
    registry::get_decomposed_ce_op_names => fn() -> BTreeSet<String>;
    registry::is_loss_parallel_op => fn(&str) -> bool;
    registry::is_decomposed_ce_op => fn(&str) -> bool;
    registry::register_loss_parallel_op_names => fn(&[&str]);
    registry::unregister_loss_parallel_op_names => fn(&[&str]);
    registry::clear_extended_op_names => fn();
}

// Rules, and calls by name.

pin! {
    tch_dtensor::register_rule => fn(&str, Rule) -> Result<()>;
    tch_dtensor::ops_with_rules => fn() -> Vec<String>;

    Rule::new => fn(&str) -> Result<Rule>;
    Rule::linear_in => fn(Rule, usize) -> Rule;
    Rule::combine => fn(Rule, Reduce) -> Rule;
    Rule::addend => fn(Rule, usize) -> Rule;

    |name, tensors| by_name::call(name, tensors, &[]) => fn(&str, &[&Tensor]) -> Result<Vec<Tensor>>;
    |name, mesh| Ok(by_name::infer_layouts(name, mesh, &[], &[])?.len()) => fn(&str, &[usize]) -> Result<usize>;
}

// The optimizer and checkpoints.

fn save(folder: impl AsRef<Path>, vs: &VarStore, optimizer: Option<&AdamW>, step: u64) -> Result<()> {
    checkpoint::save(folder, vs, optimizer.map(|it| it as _), step)
}

fn load(folder: impl AsRef<Path>, vs: &mut VarStore, optimizer: Option<&mut AdamW>) -> Result<u64> {
    checkpoint::load(folder, vs, optimizer.map(|it| it as _))
}

fn export(folder: impl AsRef<Path>, vs: &VarStore) -> Result<()> {
    checkpoint::export(folder, vs)
}

fn open(path: impl AsRef<Path>) -> Result<Weights> {
    Weights::open(path)
}

fn load_renamed(weights: &Weights, vs: &mut VarStore, stored_name: impl Fn(&str) -> String) -> Result<()> {
    weights.load_renamed(vs, stored_name)
}

fn load_matching(
    weights: &Weights,
    vs: &mut VarStore,
    stored_name: impl Fn(&str) -> String,
) -> Result<[Vec<String>; 2]> {
    weights.load_matching(vs, stored_name).map(|unmatched| [unmatched.missing, unmatched.unexpected])
}

fn read(weights: &Weights, name: &str, rows: impl RangeBounds<i64>) -> Result<Tensor> {
    weights.read(name, rows)
}

fn save_options<'a>(
    step: u64,
    (name, vs, optimizer): (&'a str, &'a VarStore, Option<&'a AdamW>),
    is_chosen: impl Fn(&str) -> bool + 'a,
    value: &impl Serialize,
) -> Save<'a> {
    Save::new(step).store(name, vs, optimizer.map(|it| it as _)).only(is_chosen).value(name, value)
}

fn write(save: Save, folder: impl AsRef<Path>) -> Result<()> {
    save.write(folder)
}

fn write_in_the_background(save: Save, folder: impl AsRef<Path>) -> Result<()> {
    save.start(folder)?.finish()
}

fn load_with_options<'a, T: DeserializeOwned>(
    (name, vs, optimizer): (&'a str, &'a mut VarStore, Option<&'a mut AdamW>),
    is_chosen: impl Fn(&str) -> bool + 'a,
    folder: impl AsRef<Path>,
) -> Result<(Option<T>, u64, [Vec<String>; 2])> {
    let loaded =
        Load::new().store(name, vs, optimizer.map(|it| it as _)).only(is_chosen).allow_missing().read(folder)?;
    Ok((loaded.value::<T>(name)?, loaded.step, [loaded.unmatched.missing, loaded.unmatched.unexpected]))
}

fn export_with_options<'a>(
    vs: &'a VarStore,
    is_chosen: impl Fn(&str) -> bool + 'a,
    stored_name: impl Fn(&str) -> String + 'a,
    (kind, bytes): (Kind, u64),
    folder: impl AsRef<Path>,
) -> Result<()> {
    Export::new(vs).only(is_chosen).rename(stored_name).kind(kind).max_file_size(bytes).write(folder)
}

pin! {
    Export::replaces => fn(&str) -> bool;
    Weights::shape => fn(&Weights, &str) -> Result<Vec<i64>>;
    Weights::load => fn(&Weights, &mut VarStore) -> Result<()>;

    AdamW::new => fn(&VarStore, nn::AdamW, f64) -> Result<AdamW>;
    AdamW::set_lr => fn(&mut AdamW, f64);
    AdamW::set_lr_group => fn(&mut AdamW, usize, f64);
    AdamW::set_weight_decay => fn(&mut AdamW, f64);
    AdamW::set_weight_decay_group => fn(&mut AdamW, usize, f64);
    AdamW::zero_grad => fn(&mut AdamW);
    AdamW::clip_grad_norm => fn(&AdamW, f64) -> Result<f64>;
    AdamW::step => fn(&mut AdamW) -> Result<()>;
    AdamW::clip_and_step => fn(&mut AdamW, f64) -> Result<Tensor>;
    AdamW::backward_step => fn(&mut AdamW, &Tensor) -> Result<()>;
    AdamW::backward_step_clip_norm => fn(&mut AdamW, &Tensor, f64) -> Result<f64>;
}
