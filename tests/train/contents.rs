//! Checkpoints of some variables, of several stores and of a program's own values, and saves in the background.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use tch::Tensor;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::checkpoint::{Load, Save, load};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{simulate, variables};
use tempfile::tempdir;

use crate::checkpoints::{ROWS, SHAPES, filled, flat, lay_out, loss, optimizer, resume, train_and_save, unbroken};
use crate::common::*;

const COLUMNS: Layout = ([1, 2], [Replicate, Shard(1)]);

#[test]
fn adapters_alone_are_saved_and_resume_beside_their_base() -> Result<()> {
    let folder = tempdir()?;
    let build = || {
        let vs = zeros(&[("base", &[4, 4]), ("lora_a", &[4, 2]), ("lora_b", &[2, 4])]);
        fill(&vs);
        drop(vs.variables()["base"].set_requires_grad(false));
        vs
    };
    let loss = |vs: &VarStore| {
        let all = vs.variables();
        (&all["base"] + all["lora_a"].matmul(&all["lora_b"])).sin().sum(None)
    };
    let plain = build();
    let mut reference = nn::AdamW::default().build(&plain, 0.1)?;
    (0..4).for_each(|_| reference.backward_step(&loss(&plain)));

    let is_adapter = |name: &str| name.starts_with("lora");
    simulate(4, |world| {
        let mut vs = build();
        place(&mut vs, &world, "*", ROWS)?;
        let mut optimizer = optimizer(&vs)?;
        (0..2).try_for_each(|_| optimizer.backward_step(&loss(&vs)))?;
        assert_names(Save::new(2).store("", &vs, None).only(|_| false).write(&folder), &["chooses no variable"]);
        Ok(Save::new(2).store("", &vs, Some(&optimizer)).only(is_adapter).write(&folder)?)
    })?;
    assert_eq!(Load::new().read(&folder)?.unmatched.unexpected, ["lora_a", "lora_b"]);
    simulate(2, |world| {
        let mut vs = build();
        place(&mut vs, &world, "*", COLUMNS)?;
        let mut optimizer = optimizer(&vs)?;
        assert_names(load(&folder, &mut vs, None), &["weight/base"]);
        let loaded = Load::new().store("", &mut vs, Some(&mut optimizer)).only(is_adapter).read(&folder)?;
        assert!(loaded.step == 2 && loaded.unmatched.missing.is_empty() && loaded.unmatched.unexpected.is_empty());
        (0..2).try_for_each(|_| optimizer.backward_step(&loss(&vs)))?;
        assert!(variables(&plain).iter().all(|(name, it)| variable(&vs, name).allclose(it, 1e-4, 1e-5, false)));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_load_reports_what_is_missing_and_unexpected() -> Result<()> {
    let folder = tempdir()?;
    Save::new(0).store("", &filled(), None).write(&folder)?;
    simulate(2, |world| {
        let mut vs = zeros(&[("w", &[5, 3]), ("bias", &[3]), ("new", &[2, 2])]);
        place(&mut vs, &world, "{w,new}", COLUMNS)?;
        let load = Load::new().store("", &mut vs, None).only(|name| name != "bias");
        let unmatched = load.allow_missing().read(&folder)?.unmatched;
        assert_eq!(unmatched.missing, ["new"]);
        assert_eq!(unmatched.unexpected, ["scale", "wide"]);
        assert!(variable(&vs, "w").equal(&values("w", &[5, 3])));
        assert!(["bias", "new"].iter().all(|name| variable(&vs, name).count_nonzero(None).int64_value(&[]) == 0));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn stores_with_equal_names_keep_their_own_variables_and_optimizers() -> Result<()> {
    let folder = tempdir()?;
    let steps = |vs: &VarStore, optimizer: &mut AdamW, n| (0..n).try_for_each(|_| optimizer.backward_step(&loss(vs)));
    simulate(4, |world| {
        let (mut actor, critic, frozen) = (filled(), filled(), filled());
        lay_out(&mut actor, &world, ROWS)?;
        let (mut first, mut second) = (optimizer(&actor)?, optimizer(&critic)?);
        steps(&actor, &mut first, 1)?;
        steps(&critic, &mut second, 3)?;
        assert_names(
            Save::new(0).store("a", &actor, None).store("a", &critic, None).write(&folder),
            &["\"a\"", "twice"],
        );
        let both = Save::new(0).store("actor", &actor, None).store("critic", &critic, None);
        assert_names(both.only(|name| name == "actor/w").write(&folder), &["no variable of the store \"critic\""]);
        assert_names(Save::new(0).store("a", &actor, Some(&second)).write(&folder), &["another VarStore"]);
        let save = Save::new(3).store("actor", &actor, Some(&first)).store("critic", &critic, Some(&second));
        Ok(save.store("frozen", &frozen, None).write(&folder)?)
    })?;
    simulate(2, |world| {
        let (mut actor, mut critic) = (zeros(&SHAPES), zeros(&SHAPES));
        lay_out(&mut critic, &world, COLUMNS)?;
        let (mut first, mut second) = (optimizer(&actor)?, optimizer(&critic)?);
        let wrong = Load::new().store("frozen", &mut critic, Some(&mut second));
        assert_names(wrong.read(&folder), &["\"frozen\"", "without an optimizer"]);
        let load = Load::new().store("critic", &mut critic, Some(&mut second));
        let loaded = load.store("actor", &mut actor, Some(&mut first)).read(&folder)?;
        assert_eq!(loaded.unmatched.unexpected, ["frozen/bias", "frozen/scale", "frozen/w", "frozen/wide"]);
        steps(&actor, &mut first, 1)?;
        steps(&critic, &mut second, 1)?;
        assert_close(&flat(&actor), &unbroken(2)?);
        assert_close(&flat(&critic), &unbroken(4)?);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_programs_values_come_back_exactly_and_must_be_equal_on_all_ranks() -> Result<()> {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct State {
        best: f64,
        rate: f64,
        seed: u128,
        positions: HashMap<(u8, String), u64>,
    }
    let positions = || (0..20).map(|shard| ((shard, "é\n".into()), u64::MAX - u64::from(shard))).collect();
    let state = || State { best: f64::INFINITY, rate: 0.1 + 0.2, seed: u128::MAX, positions: positions() };
    let folder = tempdir()?;
    simulate(4, |world| {
        let mut vs = filled();
        lay_out(&mut vs, &world, ROWS)?;
        Save::new(1).store("", &vs, None).value("state", &state()).write(&folder)?;
        let own = Save::new(2).store("", &vs, None).value("position", &(world.rank() / 3));
        assert_names(own.write(&folder), &["\"position\"", "ranks 0 and 3"]);
        Ok(())
    })?;
    assert_names(Save::new(2).value("position", &0).write(&folder), &["needs a store"]);
    let other = tempdir()?;
    let plain = simulate(2, |world| {
        Ok(Save::new(2).store("", &filled(), None).value("position", &world.rank()).write(&other)?)
    });
    assert_names(plain, &["other plain variables or values"]);
    let loaded = Load::new().read(&folder)?;
    assert_eq!((loaded.step, loaded.value("state")?, loaded.value::<u8>("position")?), (1, Some(state()), None));
    assert_names(loaded.value::<String>("state"), &["\"state\"", "another type"]);
    Ok(())
}

#[test]
fn a_value_that_would_come_back_as_another_is_refused() -> Result<()> {
    #[derive(serde::Serialize)]
    struct Wrapped(Option<u8>);
    #[derive(serde::Serialize)]
    enum Nested {
        Fields { map: HashMap<u8, Vec<Option<Wrapped>>> },
    }
    let (folder, vs) = (tempdir()?, filled());
    let save = || Save::new(0).store("", &vs, None);
    let fine = [None, Some(Some(3u8))];
    save().value("best", &fine).write(&folder)?;
    let nested = Nested::Fields { map: [(1, vec![None, Some(Wrapped(None))])].into() };
    for refused in
        [save().value("best", &Some(None::<u8>)), save().value("best", &Some(())), save().value("best", &nested)]
    {
        assert_names(refused.write(&folder), &["\"best\"", "Some(None)"]);
    }
    assert_eq!(Load::new().read(&folder)?.value("best")?, Some(fine));
    Ok(())
}

#[test]
fn a_save_in_the_background_holds_the_state_at_its_start() -> Result<()> {
    let folder = tempdir()?;
    simulate(4, |world| {
        let mut vs = filled();
        lay_out(&mut vs, &world, ROWS)?;
        let mut optimizer = optimizer(&vs)?;
        optimizer.backward_step(&loss(&vs))?;
        let earlier = Save::new(1).store("", &vs, Some(&optimizer)).start(&folder)?;
        optimizer.backward_step(&loss(&vs))?;
        let later = Save::new(2).store("", &vs, Some(&optimizer)).start(&folder)?;
        (0..5).try_for_each(|_| optimizer.backward_step(&loss(&vs)))?;
        earlier.finish()?;
        drop(later);
        Ok(())
    })?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-2"]);
    assert!(listing(&folder.path().join("dtensor-shards-2")).iter().all(|name| name.ends_with(".safetensors")));
    let [loaded, trained] = resume(folder.path(), &mut zeros(&SHAPES))?;
    assert_close(&loaded, &unbroken(2)?);
    assert_close(&trained, &unbroken(4)?);
    Ok(())
}

#[test]
fn a_rank_whose_disk_is_slow_writes_the_state_at_the_start() -> Result<()> {
    let (folder, other) = (tempdir()?, tempdir()?);
    // Rank 1's file is a pipe, so nothing of it is written before it is read.
    let pipe = other.path().join("dtensor-shards-1/rank-1.safetensors");
    fs::create_dir(pipe.parent().unwrap())?;
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status()?.success());
    simulate(2, |world| {
        let mut vs = zeros(&[("w", &[4, 3])]);
        fill(&vs);
        place(&mut vs, &world, "w", ([1, 2], [Replicate, Shard(0)]))?;
        let saving = Save::new(1).store("", &vs, None).start(if world.rank() == 1 { &other } else { &folder })?;
        drop(tch::no_grad(|| vs.variables()["w"].shallow_clone().zero_()));
        if world.rank() == 1 {
            let expected = Vec::<f32>::try_from(values("w", &[4, 3]).narrow(0, 2, 2).flatten(0, 1))?;
            assert!(fs::read(&pipe)?.ends_with(&Vec::from_iter(expected.iter().flat_map(|it| it.to_le_bytes()))));
        }
        assert_names(saving.finish(), &["rank-1.safetensors"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn plain_variables_that_are_chosen_beside_dtensors_must_agree() -> Result<()> {
    let folder = tempdir()?;
    let job = |bias_of: fn(usize) -> f64| {
        simulate(2, |world| {
            let mut vs = filled();
            place(&mut vs, &world, "w", COLUMNS)?;
            let bias = Tensor::full([3], bias_of(world.rank()), (tch::Kind::Float, tch::Device::Cpu));
            drop(vs.root().add("late", bias, false));
            Ok(Save::new(0).store("", &vs, None).only(|name| name == "late").write(&folder)?)
        })
    };
    job(|_| 1.0)?;
    assert_names(job(|rank| rank as f64), &["late"]);
    Ok(())
}

#[test]
fn a_rank_that_fails_in_the_background_fails_the_save_on_all_and_leaves_the_last_checkpoint() -> Result<()> {
    let folder = tempdir()?;
    let saved = train_and_save(folder.path(), ROWS)?;
    // Rank 2 sees another folder, in which its file is a full disk.
    let other = tempdir()?;
    fs::create_dir(other.path().join("dtensor-shards-2"))?;
    std::os::unix::fs::symlink("/dev/full", other.path().join("dtensor-shards-2/rank-2.safetensors"))?;
    simulate(4, |world| {
        let mut vs = filled();
        lay_out(&mut vs, &world, ROWS)?;
        let saving = Save::new(3).store("", &vs, None).start(if world.rank() == 2 { &other } else { &folder })?;
        assert_names(saving.finish(), &["rank-2.safetensors", "No space left"]);
        Ok(())
    })?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-1"]);
    assert_eq!(resume(folder.path(), &mut zeros(&SHAPES))?[0], saved);
    Ok(())
}

#[test]
fn a_failed_save_that_nobody_asks_about_ends_the_job() -> Result<()> {
    let folder = tempdir()?;
    let job = simulate(1, |_| {
        let vs = VarStore::new(tch::Device::Cpu);
        drop(vs.root().add("w", Tensor::zeros([2], (tch::Kind::ComplexDouble, tch::Device::Cpu)), false));
        drop(Save::new(0).store("", &vs, None).start(&folder)?);
        Ok(())
    });
    assert_names(job, &["in the background has failed", "ComplexDouble"]);
    Ok(())
}
