//! The example as a user runs it on each family, and on model folders as others leave them.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tch::{Kind, Tensor};
use tempfile::TempDir;

use crate::command::{assert_refused, losses, run, workspace};
use crate::common::assert_close;
use crate::models::edited;

const HEAD: &str = "lm_head.weight";
/// Tied models, each with its embedding's name.
const TIED: [(&str, &str); 2] = [("gpt2", "transformer.wte.weight"), ("qwen2", "model.embed_tokens.weight")];

fn set_config(folder: &TempDir, name: &str, changes: Value) -> Result<()> {
    Ok(fs::write(folder.path().join("model/config.json"), edited(name, &changes))?)
}

fn edit_weights(folder: &TempDir, edit: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Result<()> {
    let path = folder.path().join("model/model.safetensors");
    let mut tensors = BTreeMap::from_iter(Tensor::read_safetensors(&path)?);
    edit(&mut tensors);
    Ok(Tensor::write_safetensors(&Vec::from_iter(tensors), path)?)
}

fn exported_config(folder: &TempDir) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(folder.path().join("tuned/config.json"))?)?)
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn sliding_windows_keep_the_losses_of_plain_tch_under_every_flag() -> Result<()> {
    for (name, all_flags) in [
        ("mistral", ["--cp 2 --recompute", "--plan auto"]),
        ("qwen2", ["--ranks 4 --cp 2 --fsdp", "--pp 2 --interleave 2 --accumulate 3 --recompute"]),
        ("qwen3", ["--ranks 4 --dp 2 --fsdp --plan auto", "--ranks 4 --pp 2 --cp 2 --accumulate 2"]),
        ("qwen3_moe-sliding", ["--dp 2 --ep", "--ranks 4 --cp 2 --recompute"]),
    ] {
        let folder = workspace(name)?;
        let expected = losses(&folder, 0, "--steps 3 --plain");
        for flags in all_flags {
            assert_close(&losses(&folder, 0, &format!("--steps 3 {flags}")), &expected);
        }
    }
    Ok(())
}

#[test]
fn a_sliding_window_runs_in_bf16_and_is_estimated() -> Result<()> {
    let folder = workspace("qwen3")?;
    let expected = losses(&folder, 0, "--steps 2 --plain");
    let found = losses(&folder, 0, "--steps 2 --precision bf16 --ranks 4 --cp 2 --recompute");
    let error = found.iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).fold(0.0, f64::max);
    assert!((1e-5..2e-2).contains(&error), "{found:?} beside {expected:?}");
    let output = run(&folder, "--estimate --ranks 8 --cp 2 --pp 2 --recompute");
    assert!(String::from_utf8_lossy(&output.stdout).contains("\npeak "), "{output:?}");
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn another_head_in_the_file_unties_a_model_through_resuming_and_export() -> Result<()> {
    for (name, embedding) in TIED {
        let folder = workspace(name)?;
        edit_weights(&folder, |tensors| {
            // Only the last value tells them apart, and then training does.
            let head = tensors[embedding].copy();
            let _ = head.get(-1).get(-1).fill_(3.0);
            tensors.insert(HEAD.into(), head);
        })?;
        set_config(&folder, name, json!({"tie_word_embeddings": false}))?;
        let expected = losses(&folder, 0, "--steps 3 --plain");
        set_config(&folder, name, json!({}))?;
        assert_close(&losses(&folder, 0, "--steps 3 --plain"), &expected);

        let mut parts = losses(&folder, 0, "--steps 1 --save run");
        fs::remove_file(folder.path().join("model/model.safetensors"))?;
        parts.extend(losses(&folder, 1, "--steps 3 --pp 2 --resume run --export tuned"));
        assert_close(&parts, &expected);
        assert_eq!(exported_config(&folder)?["tie_word_embeddings"], false);
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_model_stays_tied_with_an_equal_head_or_with_only_the_head() -> Result<()> {
    for (name, embedding) in TIED {
        let folder = workspace(name)?;
        edit_weights(&folder, |tensors| {
            drop(tensors.insert(embedding.into(), tensors[embedding].to_kind(Kind::BFloat16)))
        })?;
        let expected = losses(&folder, 0, "--steps 3 --plain");
        edit_weights(&folder, |tensors| drop(tensors.insert(HEAD.into(), tensors[embedding].to_kind(Kind::Float))))?;
        assert_close(&losses(&folder, 0, "--steps 3 --plain --export tuned"), &expected);
        assert_eq!(exported_config(&folder)?["tie_word_embeddings"], true);

        edit_weights(&folder, |tensors| drop(tensors.remove(embedding)))?;
        for flags in ["--steps 3 --plain", "--steps 3"] {
            assert_close(&losses(&folder, 0, flags), &expected);
        }
        set_config(&folder, name, json!({"tie_word_embeddings": false}))?;
        assert_refused(&folder, "", &["no embedding", "tie_word_embeddings"]);
    }
    Ok(())
}

#[test]
fn fused_experts_give_the_losses_of_separate_ones_through_resuming_and_export() -> Result<()> {
    let folder = workspace("qwen3_moe")?;
    let expected = losses(&folder, 0, "--steps 3 --plain");
    edit_weights(&folder, |tensors| {
        let layers = tensors.keys().filter_map(|name| name.strip_suffix("0.down_proj.weight").map(str::to_owned));
        for experts in Vec::from_iter(layers) {
            let [gate, up, down] = ["gate", "up", "down"].map(|part| {
                let rows = (0..).map_while(|expert| tensors.remove(&format!("{experts}{expert}.{part}_proj.weight")));
                Tensor::stack(&Vec::from_iter(rows), 0)
            });
            tensors.insert(format!("{experts}gate_up_proj"), Tensor::cat(&[gate, up], 1));
            tensors.insert(format!("{experts}down_proj"), down);
        }
    })?;
    assert_close(&losses(&folder, 0, "--steps 3 --plain"), &expected);
    let mut parts = losses(&folder, 0, "--steps 1 --dp 2 --ep --save run");
    parts.extend(losses(&folder, 1, "--steps 3 --resume run --export tuned"));
    assert_close(&parts, &expected);
    let [tuned, model] = ["tuned", "model"].map(|name| {
        let tensors = Tensor::read_safetensors(folder.path().join(name).join("model.safetensors")).unwrap();
        BTreeMap::from_iter(tensors.into_iter().map(|(name, tensor)| (name, tensor.size())))
    });
    assert!(tuned == model && model.keys().any(|name| name.ends_with("experts.gate_up_proj")), "{tuned:?}");
    Ok(())
}

#[test]
fn an_ignored_key_is_named_once() -> Result<()> {
    let folder = workspace("qwen2")?;
    set_config(&folder, "qwen2", json!({"trained_by": "me"}))?;
    for flags in ["--json --steps 1", "--json --steps 1 --plain", "--estimate"] {
        let output = run(&folder, flags);
        let warnings = String::from_utf8_lossy(&output.stderr).matches("trained_by").count();
        assert!(output.status.success() && warnings == 1, "{flags}: {output:?}");
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_git_lfs_pointer_or_a_pickle_is_refused_with_the_remedy() -> Result<()> {
    let folder = workspace("llama")?;
    let path = |file: &str| folder.path().join("model").join(file);
    let refuses_pointer = |file: &str| -> Result<()> {
        let content = fs::read(path(file))?;
        fs::write(path(file), "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n")?;
        assert_refused(&folder, "--export tuned", &[file, "git lfs pull"]);
        Ok(fs::write(path(file), content)?)
    };
    fs::write(path("tokenizer_config.json"), "{}")?;
    ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
        .into_iter()
        .try_for_each(refuses_pointer)?;

    fs::rename(path("model.safetensors"), path("part.safetensors"))?;
    for pickle in ["pytorch_model.bin.index.json", "pytorch_model.bin"] {
        fs::write(path(pickle), "")?;
        assert_refused(&folder, "", &[&format!("has {pickle} but"), "save_pretrained"]);
    }
    fs::write(path("model.safetensors.index.json"), json!({"weight_map": {"a": "part.safetensors"}}).to_string())?;
    ["model.safetensors.index.json", "part.safetensors"].into_iter().try_for_each(refuses_pointer)
}
