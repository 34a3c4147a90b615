//! A checkpoint that has been altered, or that another job holds.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::{Replicate, Shard};
use tch_dtensor::checkpoint::{Export, Weights, export, load, save};
use tch_dtensor::{Launcher, simulate};
use tempfile::{TempDir, tempdir};

use crate::checkpoints::{ROWS, SHAPES, resume, train_and_save};
use crate::common::*;

fn flip(path: &Path, byte: usize, bit: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[byte] ^= 1 << bit;
    fs::write(path, bytes).unwrap();
}

#[test]
fn no_flipped_bit_in_any_file_changes_what_is_loaded() -> Result<()> {
    let folder = tempdir()?;
    train_and_save(folder.path(), ([1, 2], [Replicate, Shard(0)]))?;
    let expected = resume(folder.path(), &mut zeros(&SHAPES))?;
    let mut random = fastrand::Rng::with_seed(1);
    for file in ["checkpoint.json", "dtensor-shards-1/rank-1.safetensors"] {
        let path = folder.path().join(file);
        let (length, mut refusals) = (fs::metadata(&path)?.len() as usize, 0);
        for byte in (0..length).step_by(3) {
            let bit = random.usize(..8);
            flip(&path, byte, bit);
            match resume(folder.path(), &mut zeros(&SHAPES)) {
                Ok(found) => assert_eq!(found, expected, "bit {bit} of byte {byte} of {file}"),
                Err(error) => {
                    assert!(error.to_string().contains(file), "bit {bit} of byte {byte} of {file}: {error}");
                    refusals += 1;
                }
            }
            flip(&path, byte, bit);
        }
        // Only the header's note for transformers means nothing to a load.
        assert!(refusals + 4 >= length / 3, "{refusals} refusals in the {length} bytes of {file}");
    }
    Ok(())
}

#[test]
fn a_flipped_bit_in_any_block_is_named_on_every_rank_and_changes_nothing() -> Result<()> {
    let (folder, shapes): (_, [(&str, &[i64]); 1]) = (tempdir()?, [("large", &[2500, 1000])]);
    let stored = zeros(&shapes);
    fill(&stored);
    save(folder.path(), &stored, None, 0)?;
    let path = folder.path().join("dtensor-shards-1/rank-0.safetensors");
    let length = fs::metadata(&path)?.len() as usize;
    for (from_end, dim) in [(None, 0), (None, 1), (Some(10_000_000), 0), (Some(5_000_000), 1), (Some(1), 0)] {
        from_end.inspect(|from_end| flip(&path, length - from_end, 0));
        simulate(3, |world| {
            let mut vs = zeros(&shapes);
            place(&mut vs, &world, "*", ([1, 3], [Replicate, Shard(dim)]))?;
            let loaded = load(folder.path(), &mut vs, None);
            match from_end {
                Some(_) => assert_names(loaded, &["rank-0.safetensors", "weight/large", "checksum"]),
                None => assert_eq!(loaded?, 0),
            }
            let expected = if from_end.is_some() { zeros(&shapes).variables() } else { stored.variables() };
            assert!(variable(&vs, "large").equal(&expected["large"]));
            Ok(())
        })?;
        from_end.inspect(|from_end| flip(&path, length - from_end, 0));
    }
    Ok(())
}

fn copy_of(fixture_name: &str) -> Result<TempDir> {
    let folder = tempdir()?;
    copy_checkpoint(fixture_name, folder.path())?;
    Ok(folder)
}

#[test]
fn an_impossible_index_is_refused_in_every_version() -> Result<()> {
    type Case<'a> = (&'a dyn Fn(&mut Value), &'a [&'a str]);
    let cases: [Case; 4] = [
        (
            &|index| drop(index["tensors"]["weight/wide"]["shards"].as_array_mut().unwrap().pop()),
            &["weight/wide", "once"],
        ),
        (&|index| index["updates"]["wide"] = json!(u64::MAX), &["updates", "\"wide\"", "18446744073709551615"]),
        (&|index| drop(index["updates"].as_object_mut().unwrap().remove("bias")), &["updates", "\"bias\""]),
        (&|index| index["random"]["offset"] = json!(u64::MAX), &["random", "offset"]),
    ];
    for version in ["version-1", "version-2"] {
        for (edit, parts) in cases {
            let folder = copy_of(version)?;
            let path = folder.path().join("checkpoint.json");
            let mut index: Value = serde_json::from_slice(&fs::read(&path)?)?;
            // As an editor on Windows would leave it.
            fs::write(&path, format!("\u{feff}{index:#}\n").replace('\n', "\r\n"))?;
            resume(folder.path(), &mut zeros(&SHAPES))?;
            edit(&mut index);
            fs::write(&path, index.to_string())?;
            let message = resume(folder.path(), &mut zeros(&SHAPES)).unwrap_err().to_string();
            assert!(parts.iter().all(|part| message.contains(part)), "{version}: {message}");
        }
    }
    Ok(())
}

#[test]
fn a_version_1_checkpoint_is_replaced_by_the_next_save() -> Result<()> {
    let folder = copy_of("version-1")?;
    let saved = train_and_save(folder.path(), ROWS)?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-2"]);
    assert_eq!(resume(folder.path(), &mut zeros(&SHAPES))?[0], saved);
    Ok(())
}

#[test]
fn a_save_that_fails_keeps_the_shards_of_a_damaged_index() -> Result<()> {
    let folder = copy_of("version-2")?;
    let path = folder.path().join("checkpoint.json");
    let mut index: Value = serde_json::from_slice(&fs::read(&path)?)?;
    index["generation"] = json!(0);
    fs::write(&path, index.to_string())?;
    let unstorable = VarStore::new(Device::Cpu);
    drop(unstorable.root().add("w", Tensor::zeros([2], (Kind::ComplexDouble, Device::Cpu)), false));
    assert_names(save(folder.path(), &unstorable, None, 0), &["ComplexDouble"]);
    assert_eq!(listing(&folder.path().join("dtensor-shards-1")), listing(&fixture("version-2/dtensor-shards-1")));
    Ok(())
}

#[test]
fn the_subfolder_of_an_abandoned_save_is_removed_and_not_used_again() -> Result<()> {
    let folder = copy_of("version-2")?;
    fs::create_dir(folder.path().join("dtensor-shards-2"))?;
    save(folder.path(), &zeros(&SHAPES), None, 0)?;
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-3"]);
    Ok(())
}

#[test]
fn ranks_load_copies_of_one_checkpoint_but_not_different_ones() -> Result<()> {
    let (first, copy, other) = (copy_of("version-2")?, copy_of("version-2")?, tempdir()?);
    let step = load(&first, &mut zeros(&SHAPES), None)?;
    save(&other, &zeros(&SHAPES), None, step)?;
    simulate(2, |world| {
        let mut vs = zeros(&SHAPES);
        place(&mut vs, &world, "w", ([1, 2], [Replicate, Shard(0)]))?;
        assert_names(load([&first, &other][world.rank()], &mut vs, None), &["rank 1 sees another checkpoint"]);
        assert_eq!(variable(&vs, "w").count_nonzero(None).int64_value(&[]), 0);
        assert_eq!(load([&first, &copy][world.rank()], &mut vs, None)?, step);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_folder_that_another_job_holds_is_named_at_the_timeout() -> Result<()> {
    let folder = tempdir()?;
    save(folder.path(), &zeros(&SHAPES), None, 0)?;
    export(folder.path(), &zeros(&SHAPES))?;
    // Of a job on another host, NFS shows only the lock of the file.
    for holder in [File::open(folder.path())?, File::create(folder.path().join("dtensor.lock"))?] {
        holder.lock()?;
        Launcher::new().timeout(Duration::from_secs(2)).simulate(2, |world| {
            let mut vs = zeros(&SHAPES);
            place(&mut vs, &world, "w", ([1, 2], [Replicate, Shard(0)]))?;
            let parts = [folder.path().to_str().unwrap(), "still locked"];
            assert_names(load(folder.path(), &mut vs, None), &parts);
            assert_names(save(folder.path(), &vs, None, 1), &parts);
            assert_names(export(folder.path(), &vs), &parts);
            assert_names(save(folder.path(), &zeros(&SHAPES), None, 1), &parts);
            Ok(())
        })?;
    }
    // A killed job leaves that file, and no lock on it.
    assert_eq!(load(folder.path(), &mut zeros(&SHAPES), None)?, 0);
    assert_eq!(listing(folder.path()), ["checkpoint.json", "dtensor-shards-1", "model.safetensors"]);
    Ok(())
}

#[test]
fn a_job_holds_the_lock_that_other_hosts_see() -> Result<()> {
    let (folder, mut vs) = (tempdir()?, zeros(&SHAPES));
    export(folder.path(), &vs)?;
    // A load asks for the stored names while it holds the folder.
    let check = |name: &str| {
        let as_other_host = File::open(folder.path().join("dtensor.lock")).unwrap();
        assert!(as_other_host.try_lock().is_err());
        name.to_owned()
    };
    Ok(Weights::open(folder.path())?.load_renamed(&mut vs, check)?)
}

#[test]
fn a_cut_off_index_stops_a_save_with_the_remedy() -> Result<()> {
    let folder = copy_of("version-2")?;
    let index = folder.path().join("checkpoint.json");
    cut_off(&index, 100);
    let parts = ["checkpoint.json", "cut off", "another folder", "delete it"];
    assert_names(save(folder.path(), &zeros(&SHAPES), None, 1), &parts);
    assert_eq!(listing(&folder.path().join("dtensor-shards-1")), listing(&fixture("version-2/dtensor-shards-1")));
    fs::remove_file(index)?;
    Ok(save(folder.path(), &zeros(&SHAPES), None, 1)?)
}

#[test]
fn saves_and_exports_keep_the_permissions_of_what_they_replace() -> Result<()> {
    let (folder, vs) = (tempdir()?, zeros(&SHAPES));
    let restrict = |name: &str, mode| fs::set_permissions(folder.path().join(name), Permissions::from_mode(mode));
    let mode = |name: &str| folder.path().join(name).metadata().unwrap().permissions().mode() & 0o777;
    export(folder.path(), &vs)?;
    restrict("model.safetensors", 0o600)?;
    // What a killed export has left gives the next none of its own.
    fs::write(folder.path().join("model.safetensors.partial"), [0; 9000])?;
    for parts in [u64::MAX, 50, 100, u64::MAX] {
        Export::new(&vs).max_file_size(parts).write(folder.path())?;
        assert!(listing(folder.path()).iter().all(|name| mode(name) == 0o600), "in parts of {parts}");
        Weights::open(folder.path())?;
    }

    save(folder.path(), &vs, None, 0)?;
    let modes =
        [("checkpoint.json", 0o640), ("dtensor-shards-1", 0o550), ("dtensor-shards-1/rank-0.safetensors", 0o400)];
    modes.iter().try_for_each(|&(name, mode)| restrict(name, mode))?;
    train_and_save(folder.path(), ROWS)?;
    let found = ["checkpoint.json", "dtensor-shards-2", "dtensor-shards-2/rank-3.safetensors"].map(mode);
    assert_eq!(found, [0o640, 0o750, 0o400]);
    Ok(())
}

#[test]
fn every_f8_dtype_is_read_and_written() -> Result<()> {
    // The byte 0x40 has the exponent 8 of 4 bits or 16 of 5, and the FNUZ forms have a bias that is greater by 1.
    for (dtype, kind, value) in [
        ("F8_E4M3", Kind::Float8e4m3fn, 2.0),
        ("F8_E5M2", Kind::Float8e5m2, 2.0),
        ("F8_E4M3FNUZ", Kind::Float8e4m3fnuz, 1.0),
        ("F8_E5M2FNUZ", Kind::Float8e5m2fnuz, 1.0),
    ] {
        let folder = tempdir()?;
        let path = folder.path().join("model.safetensors");
        let header = json!({"w": {"dtype": dtype, "shape": [2], "data_offsets": [0, 2]}}).to_string();
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x40, 0xc0]].concat())?;
        let mut narrow = VarStore::new(Device::Cpu);
        drop(narrow.root().add("w", Tensor::zeros([2], (Kind::Float, Device::Cpu)).to_kind(kind), false));
        Weights::open(&path)?.load(&mut narrow)?;
        export(folder.path(), &narrow)?;
        assert!(String::from_utf8_lossy(&fs::read(&path)?).contains(&format!("\"{dtype}\"")));
        let mut wide = zeros(&[("w", &[2])]);
        Weights::open(&path)?.load(&mut wide)?;
        assert_eq!(Vec::<f32>::try_from(variable(&wide, "w"))?, [value, -value], "{dtype}");
    }
    Ok(())
}
