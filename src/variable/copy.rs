//! Copies the variables of one store to another, whatever their plans are.

use std::collections::BTreeMap;

use tch::Tensor;
use tch::nn::VarStore;

use super::{Variable, local, written};
use crate::ffi::{self, Info};
use crate::fingerprint::hash;
use crate::layout::Layout;
use crate::parallel::pipeline::{self, Access};
use crate::parallel::recompute;
use crate::tensor::convert::placed;
use crate::tensor::deferred::realize_empty;
use crate::tensor::label_of;
use crate::tensor::reshard::{Reshard, Side, reshard_all};
use crate::trace::{Label, Name};
use crate::{Error, Mesh, Result, World};

const OP: &str = "copy_variables";

/// Gives each variable of `to` the values of the one with its name in `from`. The stores may have any plans, on any meshes of one
/// world, or none.
///
/// Every rank calls this. The variables of `to` keep their layout, dtype and device, and [`deferred`](crate::deferred) ones skip
/// their initialisation. A rank receives only the elements of its own shards that it lacks, 25 MiB at a time. Names or shapes
/// that differ are an error on every rank, and nothing is written.
///
/// ```
/// use tch::{Device, nn};
/// use tch_dtensor::{DTensor, Plan, copy_variables};
///
/// tch_dtensor::simulate(2, |world| {
///     let (mut trained, mut sampler) = (nn::VarStore::new(Device::Cpu), nn::VarStore::new(Device::Cpu));
///     let (_, weight) = (trained.root().ones("weight", &[4, 4]), sampler.root().zeros("weight", &[4, 4]));
///     Plan::new("dp").fully_shard("*").apply(&mut trained, &world.mesh(&[("dp", 2)])?)?;
///     Plan::new("tp").rowwise("").apply(&mut sampler, &world.mesh(&[("tp", 2)])?)?;
///     copy_variables(&trained, &mut sampler)?;
///     assert_eq!((weight.describe(), f64::try_from(weight.sum(None))?), ("f32[4, 4@tp]".into(), 16.0));
///     Ok(())
/// })?;
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
pub fn copy_variables(from: &VarStore, to: &mut VarStore) -> Result<()> {
    let (sources, targets) = (Variable::all(&from.variables_), Variable::all(&to.variables_));
    let meshes = Vec::from_iter(sources.iter().chain(&targets).filter_map(|it| Some(placed(&it.tensor)?.0)));
    let mut pairs = paired(&sources, &targets);
    if let Some(world) = meshes.first().map(Mesh::world) {
        if meshes.iter().any(|mesh| !std::ptr::eq(mesh.world().group(), world.group())) {
            return Err(Error::invalid(OP, "the variables belong to different jobs or ranks"));
        }
        pairs = agreed(world, pairs);
    }
    let mut pairs = pairs.map_err(|problem| Error::invalid(OP, problem))?;
    // Two stores may share a variable, such as a frozen base.
    let identity = |tensor: &Tensor| Info::of(tensor).map(|info| info.identity());
    pairs.retain(|(source, target)| identity(&source.tensor) != identity(&target.tensor));

    for (_, target) in &pairs {
        realize_empty(&target.tensor)?;
        pipeline::before_call(&[(&target.tensor, Access::Write)])?;
        recompute::before_raw_write(&target.tensor)?;
    }
    ffi::unobserved(|| ffi::eagerly(|| copy(&pairs, meshes.first())))
}

/// Each target with its source before it.
type Pairs<'a> = Vec<(&'a Variable, &'a Variable)>;

fn by_name(variables: &[Variable]) -> BTreeMap<&String, &Variable> {
    variables.iter().flat_map(|it| it.names.iter().map(move |name| (name, it))).collect()
}

fn paired<'a>(sources: &'a [Variable], targets: &'a [Variable]) -> Result<Pairs<'a>, String> {
    let (from, to) = (by_name(sources), by_name(targets));
    for (store, names, others) in [("source", &from, &to), ("target", &to, &from)] {
        let missing = Vec::from_iter(others.keys().filter(|name| !names.contains_key(*name)));
        if !missing.is_empty() {
            let more = if missing.len() > 8 { format!(" and {} more", missing.len() - 8) } else { String::new() };
            return Err(format!("the {store} lacks the variables {:?}{more}", &missing[..missing.len().min(8)]));
        }
    }
    let pair = |target: &'a Variable| {
        let (name, source) = (target.name(), from[&target.names[0]]);
        if let Some(other) = target.names.iter().find(|it| !source.names.contains(it)) {
            return Err(format!("{name:?} and {other:?} are one variable in the target, but two in the source"));
        }
        let (has, wanted) = (source.tensor.size(), target.tensor.size());
        if has != wanted {
            return Err(format!("{name:?} has the shape {has:?} in the source, but {wanted:?} in the target"));
        }
        Ok((source, target))
    };
    targets.iter().map(pair).collect()
}

/// `pairs` if all ranks have the same, or else the problem of the first rank that has one.
fn agreed<'a>(world: &World, pairs: Result<Pairs<'a>, String>) -> Result<Pairs<'a>, String> {
    let form = |it: &Variable| {
        let layout = placed(&it.tensor).map(|(_, layout, _)| (layout.reduced().parts, layout.mesh));
        hash((&it.names, it.tensor.size(), it.tensor.f_kind().ok(), layout))
    };
    let summary = |pairs: &Pairs| hash(Vec::from_iter(pairs.iter().map(|(from, to)| (form(from), form(to)))));
    let own = pairs.as_ref().map(summary).map_err(String::clone);
    let all = world.group().exchange(own).map_err(|error| error.to_string())?;
    let all = all.into_iter().collect::<Result<Vec<u64>, String>>()?;
    match all.iter().position(|theirs| *theirs != all[0]) {
        Some(rank) => {
            Err(format!("the names, shapes, dtypes or layouts of the variables differ on ranks 0 and {rank}"))
        }
        None => pairs,
    }
}

/// `mesh` is that of any variable, unless all are plain.
fn copy(pairs: &Pairs, mesh: Option<&Mesh>) -> Result<()> {
    let Some(mesh) = mesh else {
        for (source, target) in pairs {
            local(&target.tensor)?.f_copy_(&local(&source.tensor)?)?;
            ffi::autograd::advance_version(&target.tensor)?;
        }
        return Ok(());
    };
    let world = mesh.world();
    let side = |tensor: &Tensor| {
        let local = local(tensor)?;
        let plain = || Layout::replicated(&tensor.size(), &[world.size()]);
        Ok::<_, Error>(Side::new(local, placed(tensor).map_or_else(plain, |(_, layout, _)| layout)))
    };
    let mut all = Vec::new();
    for (source, target) in pairs {
        let (from, to) = (side(&source.tensor)?, side(&target.tensor)?);
        let read = label_of(mesh, OP, hash(target.name()), &[&source.tensor], &[])?;
        world.inputs().share(read.unshared);
        let label = Label::new(OP, Name::variable(source.name()), read.fingerprint);
        all.push(Reshard { source: from, target: to, label });
    }
    let copied = reshard_all(world, &all);
    for ((_, target), it) in pairs.iter().zip(all) {
        written(&target.tensor, |_| Ok(it.label))?;
    }
    copied
}
