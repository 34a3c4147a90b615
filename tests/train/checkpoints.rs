//! Saving on one mesh and loading on another.

use std::fs;
use std::path::Path;

use anyhow::Result;
use tch::Tensor;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch_dtensor::Placement::{Blocks, Replicate, Shard};
use tch_dtensor::checkpoint::{Load, load, save};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Mesh, World, deferred, simulate};
use tempfile::tempdir;

use crate::common::*;

pub const SHAPES: [(&str, &[i64]); 4] = [("w", &[5, 3]), ("wide", &[3, 12]), ("bias", &[3]), ("scale", &[])];
pub const ROWS: Layout = ([1, 4], [Replicate, Shard(0)]);
const LAYOUTS: [Layout; 5] = [
    ROWS,
    ([1, 2], [Replicate, Shard(1)]),
    ([2, 2], [Shard(0), Shard(0)]),
    ([2, 2], [Replicate, Blocks { dim: 1, outer: 3, extent: 2 }]),
    ([2, 2], [Blocks { dim: 1, outer: 2, extent: 3 }, Shard(1)]),
];

pub fn filled() -> VarStore {
    let vs = zeros(&SHAPES);
    fill(&vs);
    vs
}

pub fn lay_out(vs: &mut VarStore, world: &World, layout: Layout) -> Result<Mesh> {
    let strided = layout.1.iter().any(|placement| matches!(placement, Blocks { .. }));
    place(vs, world, if strided { "wide" } else { "{w,wide}" }, layout)
}

pub fn loss(vs: &VarStore) -> Tensor {
    let all = vs.variables();
    ((&all["w"] + &all["bias"]).matmul(&all["wide"]) * &all["scale"]).sin().sum(None)
}

pub fn optimizer(vs: &VarStore) -> Result<AdamW> {
    Ok(AdamW::new(vs, nn::AdamW::default(), 0.1)?)
}

pub fn flat(vs: &VarStore) -> Vec<f64> {
    Vec::try_from(Tensor::cat(&SHAPES.map(|(name, _)| variable(vs, name).reshape(-1)), 0)).unwrap()
}

/// The variables after this many steps of tch's AdamW on one device.
pub fn unbroken(steps: usize) -> Result<Vec<f64>> {
    let vs = filled();
    let mut optimizer = nn::AdamW::default().build(&vs, 0.1)?;
    (0..steps).for_each(|_| optimizer.backward_step(&loss(&vs)));
    Ok(flat(&vs))
}

/// Saves after two steps, and returns the variables' values.
pub fn train_and_save(folder: &Path, layout: Layout) -> Result<Vec<f64>> {
    let mut values = simulate(ranks(layout), |world| {
        world.manual_seed(7);
        let mut vs = filled();
        lay_out(&mut vs, &world, layout)?;
        let mut optimizer = optimizer(&vs)?;
        (0..2).try_for_each(|_| optimizer.backward_step(&loss(&vs)))?;
        save(folder, &vs, Some(&optimizer), 2)?;
        Ok(flat(&vs))
    })?;
    Ok(values.swap_remove(0))
}

/// Returns the variables as loaded, and after two more steps.
pub fn resume(folder: &Path, vs: &mut VarStore) -> Result<[Vec<f64>; 2]> {
    let mut optimizer = optimizer(vs)?;
    assert_eq!(load(folder, vs, Some(&mut optimizer))?, 2);
    let loaded = flat(vs);
    (0..2).try_for_each(|_| optimizer.backward_step(&loss(vs)))?;
    Ok([loaded, flat(vs)])
}

fn resume_everywhere(folder: &Path) -> Result<Vec<[Vec<f64>; 2]>> {
    let mut runs = vec![resume(folder, &mut zeros(&SHAPES))?];
    for layout in LAYOUTS {
        runs.extend(simulate(ranks(layout), |world| {
            let mut vs = deferred(|| zeros(&SHAPES));
            lay_out(&mut vs, &world, layout)?;
            resume(folder, &mut vs)
        })?);
    }
    Ok(runs)
}

#[test]
fn a_run_resumes_bit_for_bit_on_any_mesh_and_on_one_device() -> Result<()> {
    let folder = tempdir()?;
    for layout in LAYOUTS {
        let saved = train_and_save(folder.path(), layout)?;
        for [loaded, trained] in resume_everywhere(folder.path())? {
            assert_eq!(loaded, saved, "saved from {layout:?}");
            assert_close(&trained, &unbroken(4)?);
        }
    }
    Ok(())
}

#[test]
fn a_version_1_checkpoint_still_loads() -> Result<()> {
    for [loaded, trained] in resume_everywhere(&fixture("version-1"))? {
        assert_close(&loaded, &unbroken(2)?);
        assert_close(&trained, &unbroken(4)?);
    }
    Ok(())
}

#[test]
fn a_version_2_checkpoint_still_loads() -> Result<()> {
    for [loaded, trained] in resume_everywhere(&fixture("version-2"))? {
        assert_close(&loaded, &unbroken(2)?);
        assert_close(&trained, &unbroken(4)?);
    }
    let mut frozen = zeros(&SHAPES);
    let loaded = Load::new().store("frozen", &mut frozen, None).read(fixture("version-2"))?;
    assert_close(&flat(&frozen), &unbroken(0)?);
    assert_eq!(loaded.value("position")?, Some(("book.txt".to_owned(), 4096, f64::INFINITY)));
    Ok(())
}

#[test]
fn optimizer_state_that_was_loaded_before_a_plan_is_saved_and_used_after_it() -> Result<()> {
    let folder = tempdir()?;
    let (saved, expected) = (train_and_save(folder.path(), ROWS)?, unbroken(4)?);
    simulate(ranks(ROWS), |world| {
        let mut vs = zeros(&SHAPES);
        let mut optimizer = optimizer(&vs)?;
        load(folder.path(), &mut vs, Some(&mut optimizer))?;
        lay_out(&mut vs, &world, ROWS)?;
        save(folder.path(), &vs, Some(&optimizer), 2)?;
        (0..2).try_for_each(|_| optimizer.backward_step(&loss(&vs)))?;
        assert_close(&flat(&vs), &expected);
        Ok(())
    })?;
    let [loaded, trained] = resume(folder.path(), &mut zeros(&SHAPES))?;
    assert_eq!(loaded, saved);
    assert_close(&trained, &expected);
    Ok(())
}

#[test]
fn a_save_that_lacks_some_shards_is_refused_and_the_old_checkpoint_stays() -> Result<()> {
    let folder = tempdir()?;
    let saved = train_and_save(folder.path(), ROWS)?;
    simulate(ranks(ROWS), |world| {
        let mut vs = filled();
        lay_out(&mut vs, &world, ROWS)?;
        let mut optimizer = optimizer(&vs)?;
        optimizer.backward_step(&loss(&vs))?;
        let on_first = Some(&optimizer as _).filter(|_| world.rank() == 0);
        assert_names(save(folder.path(), &vs, on_first, 3), &["exp_avg/", "every rank"]);
        Ok(())
    })?;
    assert_eq!(resume(folder.path(), &mut zeros(&SHAPES))?[0], saved);
    Ok(())
}

#[test]
fn every_rank_writes_and_each_element_is_stored_once() -> Result<()> {
    let folder = tempdir()?;
    train_and_save(folder.path(), LAYOUTS[3])?;
    let elements = |rank| -> Result<usize> {
        let tensors =
            Tensor::read_safetensors(folder.path().join(format!("dtensor-shards-1/rank-{rank}.safetensors")))?;
        Ok(tensors.iter().map(|(_, tensor)| tensor.numel()).sum())
    };
    let counts = (0..4).map(elements).collect::<Result<Vec<_>>>()?;
    assert!(!counts.contains(&0), "{counts:?}");
    assert_eq!(counts.iter().sum::<usize>(), 3 * flat(&filled()).len());
    Ok(())
}

#[test]
fn the_random_stream_carries_on_after_a_resume() -> Result<()> {
    let folder = tempdir()?;
    let run = |layout, saves: bool| {
        simulate(ranks(layout), |world| {
            let mut vs = filled();
            lay_out(&mut vs, &world, layout)?;
            let draw = |vs: &VarStore| Vec::<f32>::try_from(whole(&vs.variables()["wide"].rand_like()).reshape(-1));
            if saves {
                draw(&vs)?;
                save(folder.path(), &vs, None, 0)?;
            } else {
                load(folder.path(), &mut vs, None)?;
            }
            Ok(draw(&vs)?)
        })
    };
    assert_eq!(run(ROWS, true)?[0], run(LAYOUTS[1], false)?[0]);
    Ok(())
}

#[test]
fn a_damaged_checkpoint_is_named_on_every_rank_and_changes_nothing() -> Result<()> {
    let edit = |folder: &Path, from: &str, to: &str| {
        let index = fs::read_to_string(folder.join("checkpoint.json")).unwrap();
        assert!(index.contains(from), "{index}");
        fs::write(folder.join("checkpoint.json"), index.replace(from, to)).unwrap();
    };
    type Case<'a> = (&'a dyn Fn(&Path), &'a [&'a str]);
    let cases: [Case; 9] = [
        (&|folder| cut_off(&folder.join("dtensor-shards-1/rank-2.safetensors"), 1), &["rank-2", "cut off"]),
        (&|folder| fs::remove_file(folder.join("dtensor-shards-1/rank-1.safetensors")).unwrap(), &["rank-1"]),
        (&|folder| fs::remove_file(folder.join("checkpoint.json")).unwrap(), &["not a checkpoint"]),
        (&|folder| cut_off(&folder.join("checkpoint.json"), 9), &["checkpoint.json", "EOF"]),
        (&|folder| edit(folder, r#""version":2"#, r#""version":3"#), &["version 3"]),
        (&|folder| edit(folder, "exp_avg_sq/wide", "other"), &["no tensor", "exp_avg_sq/wide"]),
        (&|folder| edit(folder, "[3,12]", "[12,3]"), &["weight/wide", "[12, 3]", "[3, 12]"]),
        (&|folder| edit(folder, r#""step":2"#, r#""step":3"#), &["checkpoint.json", "checksum"]),
        (&|folder| edit(folder, "[[[2,4]],[[0,3]]]", "[[[0,2]],[[0,3]]]"), &["weight/w", "each element once"]),
    ];
    for (damage, parts) in cases {
        let folder = tempdir()?;
        train_and_save(folder.path(), ROWS)?;
        damage(folder.path());
        simulate(4, |world| {
            let mut vs = filled();
            lay_out(&mut vs, &world, ROWS)?;
            let mut optimizer = optimizer(&vs)?;
            optimizer.backward_step(&loss(&vs))?;
            assert_names(load(folder.path(), &mut vs, Some(&mut optimizer)), parts);
            optimizer.backward_step(&loss(&vs))?;
            assert_close(&flat(&vs), &unbroken(2)?);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_optimizer_needs_a_checkpoint_that_has_one() -> Result<()> {
    let (folder, mut vs) = (tempdir()?, zeros(&SHAPES));
    save(folder.path(), &filled(), None, 9)?;
    let mut optimizer = optimizer(&vs)?;
    assert_names(load(folder.path(), &mut vs, Some(&mut optimizer)), &["without an optimizer"]);
    assert_eq!((load(folder.path(), &mut vs, None)?, flat(&vs)), (9, flat(&filled())));
    Ok(())
}

#[test]
fn a_save_replaces_older_shards_and_nothing_else() -> Result<()> {
    let folder = tempdir()?;
    fs::write(folder.path().join("notes.txt"), "mine")?;
    (0..3).try_for_each(|step| save(folder.path(), &filled(), None, step))?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-3", "notes.txt"]);

    fs::write(folder.path().join("checkpoint.json"), r#"{"another": "program"}"#)?;
    assert_names(save(folder.path(), &filled(), None, 3), &["checkpoint.json"]);
    assert_eq!(fs::read_to_string(folder.path().join("checkpoint.json"))?, r#"{"another": "program"}"#);
    Ok(())
}

#[test]
fn a_rank_that_cannot_write_fails_the_save_on_all_and_leaves_the_last_checkpoint() -> Result<()> {
    let folder = tempdir()?;
    let saved = train_and_save(folder.path(), ROWS)?;
    simulate(4, |world| {
        let mut vs = filled();
        lay_out(&mut vs, &world, ROWS)?;
        let seen = if world.rank() == 2 { folder.path().join("unmounted") } else { folder.path().into() };
        assert_names(save(seen, &vs, None, 3), &["unmounted", "rank-2.safetensors"]);
        Ok(())
    })?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-1"]);
    assert_eq!(resume(folder.path(), &mut zeros(&SHAPES))?[0], saved);
    Ok(())
}
