//! Reading pretrained weights by the slice, and exporting them.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tch::nn::VarStore;
use tch::{Kind, Tensor};
use tch_dtensor::Placement::{Blocks, Replicate, Shard};
use tch_dtensor::checkpoint::{Export, Weights, export};
use tch_dtensor::{deferred, simulate, trace};
use tempfile::tempdir;

use crate::common::{Layout, assert_names, cut_off, device, fill, listing, place, ranks, values, variable, zeros};

const ROWS: Layout = ([1, 2], [Replicate, Shard(0)]);

#[test]
fn each_rank_reads_its_slices_in_any_layout_and_dtype() -> Result<()> {
    // "wide" and "tall" are read in several bands.
    let shapes: [(&str, &[i64]); 4] =
        [("cube", &[3, 12, 2]), ("wide", &[1, 1_200_000]), ("tall", &[50_000, 12]), ("empty", &[0, 12])];
    let stored =
        |name: &str, shape| values(name, shape).to_kind(if name == "cube" { Kind::BFloat16 } else { Kind::Float });
    let folder = tempdir()?;
    let path = folder.path().join("my weights.safetensors");
    Tensor::write_safetensors(&shapes.map(|(name, shape)| (name, stored(name, shape))), &path)?;
    let layouts = [
        ([1, 4], [Replicate, Shard(0)]),
        ([1, 3], [Replicate, Blocks { dim: 1, outer: 3, extent: 2 }]),
        ([2, 2], [Shard(-1), Blocks { dim: 1, outer: 2, extent: 3 }]),
    ];
    for layout in layouts {
        simulate(ranks(layout), |world| {
            let mut vs = deferred(|| zeros(&shapes));
            place(&mut vs, &world, "*", layout)?;
            let (loaded, trace) = trace(|| Weights::open(&path)?.load(&mut vs));
            loaded?;
            assert!(trace.collectives().iter().all(|call| call.bytes < 100), "values were sent:\n{trace}");
            for (name, shape) in shapes {
                assert!(variable(&vs, name).equal(&stored(name, shape).to_kind(Kind::Float)), "{name} in {layout:?}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_index_of_files_fills_renamed_and_tied_variables() -> Result<()> {
    let folder = tempdir()?;
    Tensor::write_safetensors(&[("old.table", values("t", &[5, 2]))], folder.path().join("one.safetensors"))?;
    let second = [("old.scale", values("s", &[])), ("unused", values("u", &[2]))];
    Tensor::write_safetensors(&second, folder.path().join("two.safetensors"))?;
    let index = r#"{"weight_map": {"old.table": "one.safetensors", "old.scale": "two.safetensors"}}"#;
    fs::write(folder.path().join("model.safetensors.index.json"), format!("\u{feff}{index}\r\n"))?;
    simulate(2, |world| {
        let mut vs = zeros(&[("table", &[5, 2]), ("copy", &[5, 2]), ("scale", &[])]);
        let head = vs.root().add("head", vs.variables()["table"].shallow_clone(), true);
        place(&mut vs, &world, "{table,head,copy}", ROWS)?;
        let rename = |name: &str| format!("old.{}", name.replace("copy", "table"));
        Weights::open(folder.path())?.load_renamed(&mut vs, rename)?;
        assert!(["table", "head", "copy"].iter().all(|name| variable(&vs, name).equal(&values("t", &[5, 2]))));
        assert!(variable(&vs, "scale").equal(&values("s", &[])) && head.requires_grad());
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_missing_name_or_a_wrong_shape_is_named_and_changes_nothing() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    Tensor::write_safetensors(&[("a", values("a", &[4])), ("b", values("b", &[2, 3]))], &path)?;
    let cases: [(&str, &[&str]); 2] = [("b", &["\"b\"", "[2, 3]", "[3, 2]"]), ("c", &["model.safetensors", "\"c\""])];
    for (second, parts) in cases {
        simulate(2, |world| {
            let mut vs = zeros(&[("a", &[4]), (second, &[3, 2])]);
            place(&mut vs, &world, "*", ROWS)?;
            assert_names(Weights::open(&path)?.load(&mut vs), parts);
            assert_eq!(variable(&vs, "a").count_nonzero(None).int64_value(&[]), 0);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn damaged_files_are_named() -> Result<()> {
    let folder = tempdir()?;
    assert_names(Weights::open(folder.path()), &["neither model.safetensors nor"]);
    let path = folder.path().join("model.safetensors");
    Tensor::write_safetensors(&[("a", values("a", &[2]))], &path)?;
    for _ in 0..fs::metadata(&path)?.len() {
        cut_off(&path, 1);
        assert_names(Weights::open(&path), &["model.safetensors", "cut off"]);
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n")?;
    assert_names(Weights::open(&path), &["not a safetensors file"]);
    let index = folder.path().join("index.json");
    for (file, cause) in [("../other.safetensors", "outside its folder"), ("gone.safetensors", "No such file")] {
        fs::write(&index, format!(r#"{{"weight_map": {{"a": "{file}"}}}}"#))?;
        assert_names(Weights::open(&index), &[file, cause]);
    }
    Ok(())
}

#[test]
fn an_export_holds_whole_tensors_that_tch_reads() -> Result<()> {
    let build = || {
        let vs = zeros(&[("large", &[1001, 600]), ("small", &[3, 2]), ("scale", &[])]);
        drop(vs.root().add("counts", Tensor::zeros([3], (Kind::Int16, device())), false));
        fill(&vs);
        vs
    };
    let folder = tempdir()?;
    simulate(4, |world| {
        let mut vs: VarStore = build();
        place(&mut vs, &world, "{large,small}", ([2, 2], [Shard(1), Shard(0)]))?;
        Ok(export(folder.path().join("new"), &vs)?)
    })?;
    assert_eq!(listing(&folder.path().join("new")), ["model.safetensors"]);
    let stored: HashMap<_, _> = Tensor::read_safetensors(folder.path().join("new/model.safetensors"))?
        .into_iter()
        .map(|(name, it)| (name, it.to(device())))
        .collect();
    assert_eq!(stored, build().variables());
    Ok(())
}

#[test]
fn an_export_to_a_full_disk_fails_on_every_rank_and_keeps_the_last_one() -> Result<()> {
    let folder = tempdir()?;
    fs::write(folder.path().join("model.safetensors"), "the last export")?;
    std::os::unix::fs::symlink("/dev/full", folder.path().join("model.safetensors.partial"))?;
    simulate(2, |world| {
        let mut vs = zeros(&[("a", &[10_000]), ("b", &[10_000])]);
        place(&mut vs, &world, "*", ROWS)?;
        assert_names(export(folder.path(), &vs), &["No space left"]);
        Ok(())
    })?;
    assert_eq!(listing(folder.path()), ["model.safetensors"]);
    assert_eq!(fs::read_to_string(folder.path().join("model.safetensors"))?, "the last export");
    Ok(())
}

#[test]
fn a_file_that_was_replaced_after_it_was_opened_is_read_as_it_now_is() -> Result<()> {
    let (folder, mut vs) = (tempdir()?, zeros(&[("w", &[64])]));
    vs.save(folder.path().join("model.safetensors"))?;
    let weights = Weights::open(folder.path())?;
    let larger = zeros(&[("a", &[3]), ("w", &[64])]);
    fill(&larger);
    export(folder.path(), &larger)?;
    weights.load(&mut vs)?;
    assert!(variable(&vs, "w").equal(&values("w", &[64])));

    let smaller = zeros(&[("w", &[64])]);
    // tch's own writer takes no lock.
    let replace = |name: &str| smaller.save(folder.path().join("model.safetensors")).map(|()| name.to_owned()).unwrap();
    assert_names(weights.load_renamed(&mut vs, replace), &["model.safetensors", "replaced"]);
    Ok(())
}

#[test]
fn a_folder_gives_the_old_or_the_new_weights_while_exports_replace_them() -> Result<()> {
    let (folder, shapes): (_, [(&str, &[i64]); 3]) = (tempdir()?, [("a", &[64]), ("b", &[64]), ("c", &[64])]);
    // All values are the round's number, and the rounds take turns with one, two and three files.
    let export_round = |round: u64| {
        let vs = zeros(&shapes);
        vs.variables().values_mut().for_each(|it| drop(tch::no_grad(|| it.fill_(round as f64))));
        Export::new(&vs).max_file_size(768 - 256 * (round % 3)).write(folder.path())
    };
    export_round(0)?;
    let (early, mut vs) = (Weights::open(folder.path())?, zeros(&shapes));
    export_round(1)?;
    early.load(&mut vs)?;
    assert_eq!(variable(&vs, "c").double_value(&[0]), 1.0);

    std::thread::scope(|scope| {
        let exports = scope.spawn(|| (2..40).try_for_each(export_round));
        simulate(2, |world| {
            let mut vs = zeros(&shapes);
            place(&mut vs, &world, "*", ROWS)?;
            for _ in 0..20 {
                Weights::open(folder.path())?.load(&mut vs)?;
                let all = Tensor::cat(&["a", "b", "c"].map(|name| variable(&vs, name)), 0);
                assert!(all.min().equal(&all.max()), "{all}");
            }
            Ok(())
        })?;
        Ok(exports.join().unwrap()?)
    })
}

#[test]
fn matching_weights_are_loaded_and_the_others_reported() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    Tensor::write_safetensors(&[("old.a", values("a", &[4])), ("old.head", values("h", &[2]))], &path)?;
    simulate(2, |world| {
        let mut vs = deferred(|| zeros(&[("a", &[4]), ("adapter", &[2])]));
        place(&mut vs, &world, "*", ROWS)?;
        let unmatched = Weights::open(&path)?.load_matching(&mut vs, |name| format!("old.{name}"))?;
        assert_eq!((unmatched.missing, unmatched.unexpected), (vec!["adapter".into()], vec!["old.head".into()]));
        assert!(variable(&vs, "a").equal(&values("a", &[4])));
        assert_eq!(Vec::<f32>::try_from(variable(&vs, "adapter"))?, [0.0; 2]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_export_in_bf16_and_in_parts_has_an_index_and_replaces_older_weights() -> Result<()> {
    let build = || {
        let vs = zeros(&[("a", &[6, 5]), ("b", &[6, 3]), ("c", &[100, 2]), ("left_out", &[2, 2])]);
        drop(vs.root().add("counts", Tensor::zeros([3], (Kind::Int64, device())), false));
        fill(&vs);
        vs
    };
    let folder = tempdir()?;
    fs::write(folder.path().join("notes.txt"), "mine")?;
    export(folder.path(), &build())?;
    simulate(2, |world| {
        let mut vs = build();
        place(&mut vs, &world, "{a,b,c}", ROWS)?;
        let export = Export::new(&vs).only(|name| name != "left_out").kind(Kind::BFloat16);
        Ok(export.max_file_size(100).write(folder.path())?)
    })?;
    let [first, second, third] = [1, 2, 3].map(|part| format!("model-0000{part}-of-00003.safetensors"));
    assert_eq!(listing(folder.path()), [&first, &second, &third, "model.safetensors.index.json", "notes.txt"]);
    let index: Value = serde_json::from_slice(&fs::read(folder.path().join("model.safetensors.index.json"))?)?;
    let homes = json!({"a": first, "b": first, "c": second, "counts": third});
    assert_eq!(index, json!({"metadata": {"total_size": 520}, "weight_map": homes}));
    for file in [&first, &second, &third] {
        for (name, tensor) in Tensor::read_safetensors(folder.path().join(file))? {
            let kind = if name == "counts" { Kind::Int64 } else { Kind::BFloat16 };
            assert!(
                tensor.kind() == kind && tensor.to(device()).equal(&variable(&build(), &name).to_kind(kind)),
                "{name}"
            );
        }
    }

    export(folder.path(), &build())?;
    assert_eq!(listing(folder.path()).len(), 6, "the short form touches only its own file");
    Export::new(&build()).write(folder.path())?;
    assert_eq!(listing(folder.path()), ["model.safetensors", "notes.txt"]);
    Ok(())
}

#[test]
fn an_export_that_would_lose_values_is_refused() -> Result<()> {
    let (folder, vs) = (tempdir()?, zeros(&[("a", &[2]), ("b", &[2])]));
    drop(tch::no_grad(|| vs.variables()["b"].shallow_clone().fill_(1e5)));
    assert_names(Export::new(&vs).kind(Kind::Half).write(folder.path()), &["\"b\"", "beyond the range of Half"]);
    assert_names(Export::new(&vs).kind(Kind::Int8).write(folder.path()), &["Int8"]);
    assert_names(Export::new(&vs).rename(|_| "w".into()).write(folder.path()), &["two variables", "\"w\""]);
    assert!(listing(folder.path()).is_empty());
    Ok(())
}
