//! Tiny models and variables with known values.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_dtensor::{DTensor, Mesh, Placement, Plan, World};

pub use crate::device::device;

pub const AXES: [&str; 2] = ["dp", "tp"];

/// The sizes of the axes "dp" and "tp", and a placement on each.
pub type Layout = ([usize; 2], [Placement; 2]);

pub fn fixture(name: &str) -> PathBuf {
    // Tests run in the crate's folder, which need not be where they were built.
    std::path::absolute("tests/train/fixtures").unwrap().join(name)
}

/// The `config.json` of one of the tiny models.
pub fn config_json(model: &str) -> String {
    let all: serde_json::Value = serde_json::from_slice(&std::fs::read(fixture("models.json")).unwrap()).unwrap();
    all[model].to_string()
}

pub fn mesh(world: &World, [dp, tp]: [usize; 2]) -> Result<Mesh> {
    Ok(world.mesh(&[("dp", dp), ("tp", tp)])?)
}

/// Irregular f32 values that follow from a name alone, so that ranks and other programs can make them too.
pub fn values(name: &str, shape: &[i64]) -> Tensor {
    let index = Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu));
    let phase: f64 = name.bytes().map(f64::from).sum();
    let gain = if shape.len() == 1 && name.ends_with("weight") { 1.0 } else { 0.0 };
    ((index.square() * 0.37 + phase).sin() * 0.5 + gain).to_kind(Kind::Float).view(shape).to_device(device())
}

/// Gives each plain variable the values of its name.
pub fn fill(vs: &VarStore) {
    for (name, mut variable) in vs.variables() {
        tch::no_grad(|| variable.copy_(&values(&name, &variable.size())));
    }
}

/// Variables of these names and shapes, all zero.
pub fn zeros(shapes: &[(&str, &[i64])]) -> VarStore {
    let vs = VarStore::new(device());
    shapes.iter().for_each(|(name, shape)| drop(vs.root().zeros(name, shape)));
    vs
}

/// Lays out the variables that `glob` matches, and replicates the others.
pub fn place(vs: &mut VarStore, world: &World, glob: &str, (sizes, placements): Layout) -> Result<Mesh> {
    let mesh = mesh(world, sizes)?;
    for (axis, placement) in AXES.into_iter().zip(placements) {
        Plan::new(axis).place(glob, placement).apply(vs, &mesh)?;
    }
    Ok(mesh)
}

pub fn ranks(([dp, tp], _): Layout) -> usize {
    dp * tp
}

pub fn whole(tensor: &Tensor) -> Tensor {
    if tensor.mesh().is_some() { tensor.full_tensor().unwrap().detach() } else { tensor.detach().copy() }
}

pub fn variable(vs: &VarStore, name: &str) -> Tensor {
    whole(&vs.variables()[name])
}

#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64]) {
    let close = |(found, expected): (&f64, &f64)| (found - expected).abs() < 1e-4 * expected.abs().max(1.0);
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(close), "{found:?} is not {expected:?}");
}

#[track_caller]
pub fn assert_names<T>(result: tch_dtensor::Result<T>, parts: &[&str]) {
    let message = result.err().expect("the call should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

pub fn copy_checkpoint(fixture_name: &str, to: &Path) -> Result<()> {
    let from = fixture(fixture_name);
    std::fs::create_dir_all(to.join("dtensor-shards-1"))?;
    let shards = listing(&from.join("dtensor-shards-1")).into_iter().map(|name| format!("dtensor-shards-1/{name}"));
    for file in shards.chain(["checkpoint.json".into()]) {
        std::fs::copy(from.join(&file), to.join(&file))?;
    }
    Ok(())
}

pub fn cut_off(path: &Path, bytes: u64) {
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() - bytes).unwrap();
}

pub fn listing(folder: &Path) -> Vec<String> {
    let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    std::collections::BTreeSet::from_iter(names).into_iter().collect()
}
