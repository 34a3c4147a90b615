//! After any of tch's own writers, on one rank or on all, the path holds the right tensors or what it held before.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use tch::nn::VarStore;
use tch::{CModule, Device, Kind, TchError, Tensor};
use tch_dtensor::Placement::{At, Shard};
use tch_dtensor::{DTensor, Plan, deferred, simulate};
use tempfile::tempdir;

use crate::support::{P, R, assert_fails, on_mesh, place, values};

type Named = Vec<(String, Tensor)>;
type Writer = fn(&Named, &Path) -> Result<(), TchError>;
type Reader = fn(&Path) -> Result<Named, TchError>;

/// Those that take one tensor get the last, under the name "last".
const FORMATS: [(&str, Writer, Reader); 6] = [
    ("ot", |all, path| Tensor::save_multi(all, path), |path| Tensor::load_multi(path)),
    ("safetensors", |all, path| Tensor::write_safetensors(all, path), |path| Tensor::read_safetensors(path)),
    ("npz", |all, path| Tensor::write_npz(all, path), |path| Tensor::read_npz(path)),
    ("pt", |all, path| last(all).save(path), |path| Ok(vec![("last".into(), Tensor::load(path)?)])),
    ("npy", |all, path| last(all).write_npy(path), |path| Ok(vec![("last".into(), Tensor::read_npy(path)?)])),
    ("ot", |all, path| store_of(all).save(path), |path| Tensor::load_multi(path)),
];

fn last(all: &Named) -> &Tensor {
    &all.iter().find(|(name, _)| name == "last").unwrap().1
}

fn store_of(all: &Named) -> VarStore {
    let vs = VarStore::new(Device::Cpu);
    let named = all.iter().map(|(name, tensor)| (name.clone(), tensor.shallow_clone()));
    vs.variables_.lock().unwrap().named_variables.extend(named);
    vs
}

/// They are large enough for writers to overlap, and for a part of them to reach the disk before the last.
fn tensors(seed: u64) -> Named {
    let names = (0..7).map(|index| format!("a{index}")).chain(["last".into()]);
    (seed..).zip(names).map(|(seed, name)| (name, values(&[64, 64], seed))).collect()
}

/// The safetensors writer unwraps its errors.
fn attempt(write: Writer, all: &Named, path: &Path) -> Result<(), String> {
    match catch_unwind(AssertUnwindSafe(|| write(all, path))) {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(panic) => Err(*panic.downcast().unwrap()),
    }
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[track_caller]
fn assert_holds(found: Named, expected: &Named) {
    let expected = BTreeMap::from_iter(expected.iter().map(|(name, tensor)| (name, tensor)));
    assert!(found.len() == expected.len() || found[0].0 == "last" && found.len() == 1);
    assert!(found.iter().all(|(name, tensor)| tensor.equal(expected[name])));
}

#[test]
fn a_tensor_that_one_rank_cannot_read_leaves_the_old_file_or_none() {
    for (extension, write, _) in FORMATS {
        let folder = tempdir().unwrap();
        let [old, renamed, junk, new] =
            [format!("old.{extension}"), "old weights".into(), format!("junk.{extension}"), format!("new.{extension}")]
                .map(|name| folder.path().join(name));
        [&old, &renamed].iter().for_each(|path| write(&tensors(50), path).unwrap());
        fs::write(&junk, "not tensors").unwrap();
        let before = contents(folder.path());
        for (placement, writers) in [(Shard(0), 1), (Shard(1), 2), (P, 1), (P, 2), (At(1), 1), (At(0), 2)] {
            on_mesh(&[2], |mesh| {
                let mut all = tensors(0);
                all[7].1 = place(&all[7].1, mesh, &[placement]);
                if mesh.coordinate("a").unwrap() < writers {
                    for path in [&old, &renamed, &junk, &new] {
                        assert_fails(attempt(write, &all, path), &["full_tensor()"]);
                    }
                }
            });
            assert!(contents(folder.path()) == before, "{extension} with {placement:?} on {writers} ranks");
        }
    }
}

#[test]
fn a_deferred_tensor_and_an_op_that_fails_in_the_writer_leave_the_old_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("old.npy");
    fs::write(&path, "old").unwrap();
    assert_fails(deferred(|| Tensor::ones([4], (Kind::Float, Device::Cpu))).write_npy(&path), &["deferred"]);
    // Making this view contiguous has to gather it again, and the other rank has left.
    let job = simulate(2, |world| {
        let mut x = values(&[4, 4], 0).distribute(&world.mesh(&[("a", 2)])?, &[Shard(1)])?;
        let view = x.view([16]).slice(0, 0, 16, 3);
        x *= 2;
        if world.rank() == 0 {
            view.write_npy(&path)?;
        }
        Ok(())
    });
    assert_fails(job, &["rank 1 returned early"]);
    assert_eq!(contents(folder.path()), BTreeMap::from([("old.npy".into(), b"old".into())]));
}

#[test]
fn all_ranks_may_write_one_path_each_in_its_own_order() {
    for (extension, write, read) in FORMATS {
        let folder = tempdir().unwrap();
        let path = folder.path().join("model").with_extension(extension);
        simulate(3, |world| {
            let mesh = world.mesh(&[("a", 3)])?;
            for round in 0..10 {
                let expected = tensors(round);
                let mut all = Vec::from_iter(expected.iter().map(|(name, it)| (name.clone(), place(it, &mesh, &[R]))));
                all.rotate_left(world.rank() * 3);
                write(&all, &path)?;
                // The other ranks may still be writing.
                assert_holds(read(&path)?, &expected);
                world.barrier()?;
            }
            Ok(())
        })
        .unwrap();
        assert_eq!(contents(folder.path()).len(), 1);
    }
}

#[test]
fn modules_and_images_keep_their_old_files_too() {
    let folder = tempdir().unwrap();
    let [script, image] = ["module.pt", "image.png"].map(|name| folder.path().join(name));
    on_mesh(&[2], |mesh| {
        let mut vs = VarStore::new(Device::Cpu);
        let weight = vs.root().add("w", values(&[4], 0), false);
        let module = CModule::create_by_tracing("M", "forward", &[values(&[4], 1)], &mut |x| vec![&x[0] * &weight]);
        let (module, pixels) = (module.unwrap(), values(&[3, 4, 4], 2).abs() * 100);
        module.save(&script).unwrap();
        tch::vision::image::save(&place(&pixels, mesh, &[R]), &image).unwrap();
        Plan::new("a").place("w", Shard(0)).apply(&mut vs, mesh).unwrap();
        assert_fails(module.save(&script), &["full_tensor()"]);
        assert_fails(tch::vision::image::save(&place(&(&pixels / 2), mesh, &[Shard(1)]), &image), &["full_tensor()"]);
    });
    let product = CModule::load(&script).unwrap().forward_ts(&[values(&[4], 3)]).unwrap();
    assert!(product.equal(&(values(&[4], 3) * values(&[4], 0))));
    assert!(tch::vision::image::load(&image).unwrap().equal(&(values(&[3, 4, 4], 2).abs() * 100).to_kind(Kind::Uint8)));
}

#[test]
fn a_replaced_file_keeps_its_permissions_and_the_links_to_it() {
    for (extension, write, read) in FORMATS {
        let folder = tempdir().unwrap();
        let [file, link, gone] =
            ["file", "link", "gone/file"].map(|it| folder.path().join(it).with_extension(extension));
        symlink(file.file_name().unwrap(), &link).unwrap();
        on_mesh(&[1], |_| {
            write(&tensors(0), &link).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
            write(&tensors(9), &link).unwrap();
            assert_fails(write(&tensors(0), &gone), &["No such file"]);
        });
        assert_holds(read(&file).unwrap(), &tensors(9));
        assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
    }
}

#[test]
fn a_tensor_file_that_the_program_keeps_open_can_be_read_and_survives_its_errors() {
    let folder = tempdir().unwrap();
    let [new, reopened, shared] =
        ["new", "reopened", "shared"].map(|name| folder.path().join(name).with_extension("npy"));
    [&reopened, &shared].iter().for_each(|path| fs::write(path, "old").unwrap());
    simulate(2, |world| {
        let x = values(&[4], 0).distribute(&world.mesh(&[("a", 2)])?, &[Shard(0)])?;
        let mut open = Vec::new();
        for path in [&new, &reopened, &shared].into_iter().filter(|_| world.rank() == 0) {
            open.push(File::create(path)?);
            open.last().unwrap().write_all(b"first")?;
        }
        assert!(
            x.f_view([3]).is_err() && Vec::<f64>::try_from(&x).is_err() && x.save(new.with_extension("ot")).is_err()
        );
        if world.rank() == 0 {
            assert_eq!((new.metadata()?.len(), fs::read(&reopened)?), (5, b"first".into()));
        }
        world.barrier()?;
        assert_eq!(fs::read(&shared)?, b"first");
        world.barrier()?;
        Ok(open.iter().try_for_each(|mut file| file.write_all(b" second"))?)
    })
    .unwrap();
    assert_eq!(Vec::from_iter(contents(folder.path()).into_values()), [b"first second"; 3]);
}

#[test]
fn a_dtype_that_numpy_lacks_leaves_the_old_file_and_odd_shapes_are_written() {
    for (extension, write, read) in FORMATS.into_iter().filter(|(extension, ..)| extension.starts_with("np")) {
        let folder = tempdir().unwrap();
        let path = folder.path().join("old").with_extension(extension);
        on_mesh(&[1], |_| {
            for shape in [&[3, 0][..], &[0], &[], &[10, 100]] {
                let mut all = tensors(0);
                all[7].1 = values(shape, 1);
                write(&all, &path).unwrap();
                let mut narrow = tensors(1);
                narrow[7].1 = narrow[7].1.to_kind(Kind::BFloat16);
                assert_fails(write(&narrow, &path), &["unsupported kind"]);
                assert_holds(read(&path).unwrap(), &all);
            }
        });
    }
}

#[test]
fn a_tensor_file_that_the_program_renames_while_it_is_open_has_its_new_bytes() {
    let folder = tempdir().unwrap();
    let [temporary, model] = ["temporary", "model"].map(|name| folder.path().join(name).with_extension("safetensors"));
    fs::write(&temporary, "left by a crash").unwrap();
    on_mesh(&[1], |_| {
        let mut file = File::create(&temporary).unwrap();
        file.write_all(b"new").unwrap();
        fs::rename(&temporary, &model).unwrap();
    });
    assert_eq!(contents(folder.path()), BTreeMap::from([("model.safetensors".into(), b"new".into())]));
}
