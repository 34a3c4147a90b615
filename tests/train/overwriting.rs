//! The example replaces no run, model or file of others unless it is told to, and a resumed run keeps its recipe.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tch::Tensor;
use tch::nn::VarStore;
use tch_dtensor::checkpoint::Load;
use tempfile::TempDir;

use crate::command::{assert_refused, bare_command, losses, losses_of, workspace};
use crate::common::{assert_close, copy_checkpoint, listing};

/// Every file below a folder, with its content.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let of_entry = |name: String| match folder.join(name) {
        path if path.is_dir() => snapshot(&path),
        path => BTreeMap::from([(path.clone(), fs::read(path).unwrap())]),
    };
    listing(folder).into_iter().flat_map(of_entry).collect()
}

#[track_caller]
fn assert_refused_without_a_change(folder: &TempDir, flags: &str, parts: &[&str]) {
    let before = snapshot(folder.path());
    assert_refused(folder, flags, parts);
    assert!(snapshot(folder.path()) == before, "{flags}");
}

/// A second model beside the first, with the same config and other weights.
fn add_sibling(folder: &TempDir) -> Result<()> {
    let [model, sibling] = ["model", "sibling"].map(|name| folder.path().join(name));
    fs::create_dir(&sibling)?;
    for file in ["config.json", "tokenizer.json"] {
        fs::copy(model.join(file), sibling.join(file))?;
    }
    let halved =
        Tensor::read_safetensors(model.join("model.safetensors"))?.into_iter().map(|(name, it)| (name, it / 2));
    Ok(Tensor::write_safetensors(&Vec::from_iter(halved), sibling.join("model.safetensors"))?)
}

#[test]
fn a_run_is_replaced_only_with_overwrite() -> Result<()> {
    let folder = workspace("gpt2")?;
    add_sibling(&folder)?;
    losses(&folder, 0, "--plain --steps 3 --save run");
    for (flags, cause) in
        [("", "a finished run"), ("--lr 0.5", "another --lr"), ("--model sibling --save-every 9", "another --model")]
    {
        assert_refused_without_a_change(&folder, &format!("--save run {flags}"), &["run holds", cause, "--overwrite"]);
    }
    let expected = losses(&folder, 0, "--plain --steps 2 --lr 0.5");
    assert_close(&losses(&folder, 0, "--steps 2 --lr 0.5 --save run --overwrite"), &expected);
    assert_eq!(Load::new().read(folder.path().join("run"))?.step, 2);

    // It does not restart a run that the command would carry on without it.
    assert_eq!(losses(&folder, 2, "--plain --steps 3 --lr 0.5 --save run --save-every 9 --overwrite").len(), 1);

    fs::write(folder.path().join("run/unfinished"), "my list")?;
    assert_refused_without_a_change(&folder, "--lr 0.5 --resume run --save run", &["unfinished", "not this program's"]);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_resumed_run_takes_its_recipe_from_the_checkpoint() -> Result<()> {
    let (folder, recipe) = (workspace("gpt2")?, "--batch 2 --seq 6 --lr 0.003 --warmup 3");
    let expected = losses(&folder, 0, &format!("--plain --steps 6 {recipe}"));
    let mut parts = losses(&folder, 0, &format!("--plain --steps 2 --save run {recipe}"));
    let mut resumed = |first, flags| parts.extend(losses_of(bare_command(&folder, flags), first));
    resumed(2, "--json --resume run --save run --steps 4");
    resumed(4, "--json --plain --resume run --save run");
    // The inputs may move.
    fs::rename(folder.path().join("text.txt"), folder.path().join("moved.txt"))?;
    fs::rename(folder.path().join("model"), folder.path().join("moved"))?;
    let lost = bare_command(&folder, "--resume run").output()?;
    assert!(String::from_utf8(lost.stderr)?.contains("give its new place to --text"));
    resumed(4, "--json --plain --resume run --save run --steps 6 --text moved.txt --model moved --lr 3e-3");
    assert_close(&parts, &expected);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_flag_that_contradicts_the_checkpoint_is_refused() -> Result<()> {
    let folder = workspace("gpt2")?;
    losses(&folder, 0, "--plain --steps 2 --decay linear --save run");
    fs::write(folder.path().join("other.txt"), "a rose by any other name")?;
    for flag in ["--text other.txt", "--batch 2", "--seq 7", "--lr 0.5", "--warmup 1", "--decay none"] {
        let cause = format!("another {}", flag.split(' ').next().unwrap());
        assert_refused_without_a_change(&folder, &format!("--resume run --save run --overwrite {flag}"), &[&cause]);
    }
    assert_eq!(losses(&folder, 2, "--plain --resume run --save run --steps 4").len(), 2);
    Ok(())
}

/// The fixture is `--steps 2 --save` of the release whose checkpoints hold only hashes of the flags.
#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_checkpoint_with_hashes_of_its_flags_resumes_with_those_flags_only() -> Result<()> {
    let folder = workspace("gpt2")?;
    copy_checkpoint("hashed-flags", &folder.path().join("run"))?;
    assert_refused_without_a_change(&folder, "--resume run --save run --lr 1e-4", &["another --lr"]);
    assert_refused_without_a_change(&folder, "--save run", &["a finished run"]);
    add_sibling(&folder)?;
    assert_refused_without_a_change(&folder, "--resume run --save run --model sibling", &["another --model"]);
    let expected = losses(&folder, 0, "--plain --steps 4");
    assert_close(&losses(&folder, 2, "--steps 3 --resume run"), &expected[2..3]);
    assert_close(&losses(&folder, 2, "--steps 3 --save run --save-every 9"), &expected[2..3]);
    assert_close(&losses_of(bare_command(&folder, "--json --resume run --steps 4"), 3), &expected[3..]);
    Ok(())
}

#[test]
fn a_checkpoint_without_flags_is_not_replaced_on_trust() -> Result<()> {
    let folder = workspace("gpt2")?;
    let vs = VarStore::new(tch::Device::Cpu);
    drop(vs.root().zeros("w", &[1]));
    tch_dtensor::checkpoint::save(folder.path().join("run"), &vs, None, 1)?;
    for flags in ["--save run", "--save run --save-every 1", "--resume run --save run"] {
        assert_refused_without_a_change(&folder, flags, &["unknown flags", "--overwrite"]);
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn an_export_replaces_only_what_its_own_run_wrote() -> Result<()> {
    let folder = workspace("gpt2")?;
    let write = |name: &str, content: &str| fs::write(folder.path().join(name), content);
    fs::create_dir(folder.path().join("mine"))?;
    write("mine/config.json", "{}")?;
    write("mine/notes.txt", "stay")?;
    add_sibling(&folder)?;
    losses(&folder, 0, "--plain --steps 1 --export tuned");
    losses(&folder, 0, "--plain --steps 2 --export tuned");
    for (flags, cause) in [
        ("--export mine", "config.json that this run did not write"),
        ("--export ./model", "is the --model"),
        ("--export sibling", "that this run did not write"),
        ("--export tuned --lr 0.5", "another run"),
        ("--export tuned --model sibling", "another run"),
        ("--export tuned --steps 1", "a later step"),
        ("--trace mine/notes.txt", "no timeline"),
    ] {
        assert_refused_without_a_change(&folder, flags, &[cause, "--overwrite"]);
    }
    losses(&folder, 0, "--plain --steps 1 --decay cosine --export decayed");
    assert_refused_without_a_change(&folder, "--steps 2 --decay cosine --export decayed", &["another run"]);
    write("tuned/tokenizer.json", "edited")?;
    assert_refused_without_a_change(&folder, "--export tuned", &["tokenizer.json that this run did not write"]);

    let config = folder.path().join("mine/config.json");
    fs::set_permissions(&config, Permissions::from_mode(0o600))?;
    losses(&folder, 0, "--steps 1 --export mine --overwrite --trace timeline.json");
    losses(&folder, 0, "--steps 1 --model mine --export mine --overwrite --trace timeline.json");
    losses(&folder, 0, "--steps 1 --model mine --trace timeline.json");
    assert_eq!(fs::read(folder.path().join("mine/notes.txt"))?, b"stay");
    assert_eq!(config.metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn an_export_leaves_no_file_of_the_model_that_it_replaces() -> Result<()> {
    let folder = workspace("gpt2")?;
    add_sibling(&folder)?;
    fs::write(folder.path().join("sibling/chat_template.jinja"), "{{ messages }}")?;
    losses(&folder, 0, "--plain --steps 0 --model sibling --export tuned --export-file-size 2000");
    let tuned = folder.path().join("tuned");
    assert!(tuned.join("chat_template.jinja").exists());
    fs::write(tuned.join("added_tokens.json"), "{}")?;
    losses(&folder, 0, "--plain --steps 0 --export tuned --overwrite");
    assert_eq!(listing(&tuned), ["config.json", "finetune_export.json", "model.safetensors", "tokenizer.json"]);
    Ok(())
}

#[test]
fn an_export_with_one_changed_byte_in_a_large_file_is_kept() -> Result<()> {
    let (folder, flags) = (workspace("gpt2")?, "--plain --steps 1 --export out");
    let [original, exported] = ["model", "out"].map(|name| folder.path().join(name).join("tokenizer.json"));
    fs::write(&original, fs::read_to_string(&original)? + &" ".repeat(8 << 20))?;
    losses(&folder, 0, flags);
    let mut edited = fs::read(&exported)?;
    *edited.last_mut().unwrap() = b'\t';
    fs::write(&exported, edited)?;
    assert_refused_without_a_change(&folder, flags, &["tokenizer.json", "this run did not write"]);
    Ok(())
}
