//! DPO in the example, against what `scripts/reference-losses` has recorded of TRL.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::fs;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;

use crate::chats::{chat_workspace, metric, with_chats};
use crate::command::{assert_refused, bare_command, losses, losses_of, run};
use crate::common::{assert_close, fixture};
use crate::lora::with_adapter;

/// A step holds all pairs, as it does in TRL's runs.
const RECIPE: &str = "--batch 5 --optimizer sgd --lr 0.1 --weight-decay 0";
const TEXTS: &str = "--data texts.jsonl --seq 16";
const CUT: &str = "--data texts.jsonl --seq 7 --too-long cut";
const IMPLICIT: &str = "--data implicit-texts.jsonl --seq 16 --beta 0.5";
const ADAPTER: &str = "--data chats.jsonl --seq 16 --beta 0.3 --adapter adapter";

fn trl(run: &str) -> BTreeMap<String, Vec<f64>> {
    let all: Value = serde_json::from_slice(&fs::read(fixture("preferences/trl.json")).unwrap()).unwrap();
    serde_json::from_value(all["runs"][run].clone()).unwrap()
}

fn with_preferences(folder: TempDir) -> Result<TempDir> {
    for file in ["texts.jsonl", "implicit-texts.jsonl", "chats.jsonl"] {
        fs::copy(fixture("preferences").join(file), folder.path().join(file))?;
    }
    Ok(folder)
}

fn workspace(name: &str) -> Result<TempDir> {
    with_preferences(chat_workspace(name)?)
}

fn adapter_workspace() -> Result<TempDir> {
    with_preferences(with_chats(with_adapter("mistral")?)?)
}

#[track_caller]
fn assert_follows_trl(folder: &TempDir, name: &str, flags: &str) {
    println!("{name} {flags}");
    let output = run(folder, &format!("{RECIPE} {flags} --steps 4 --json --metrics metrics.jsonl --overwrite"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for (figure, expected) in trl(name) {
        // The first step's rewards are all 0, so rounding decides their order.
        let first = usize::from(figure == "reward_accuracy");
        assert_close(&metric(folder, &figure)[first..], &expected[first..]);
    }
}

#[test]
fn pairs_give_the_losses_and_rewards_of_trl_in_training_and_held_out() -> Result<()> {
    let folder = workspace("llama")?;
    assert_follows_trl(&folder, "texts", &format!("{TEXTS} --dp 2 --accumulate 2"));
    let flags = format!("{TEXTS} {RECIPE} --steps 1 --held-out texts.jsonl --metrics held.jsonl");
    assert!(run(&folder, &format!("{flags} --json --plain --accumulate 3")).status.success());
    let last: Value =
        serde_json::from_str(fs::read_to_string(folder.path().join("held.jsonl"))?.lines().last().unwrap())?;
    let found = ["held_out_loss", "reward_margin"].map(|figure| last[figure].as_f64().unwrap());
    assert_close(&found, &["loss", "reward_margin"].map(|figure| trl("texts")[figure][1]));
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn every_kind_of_pair_follows_trl_on_any_mesh() -> Result<()> {
    for (folder, name, flags, meshes) in [
        (
            workspace("llama")?,
            "texts",
            TEXTS,
            ["--ranks 4 --dp 2 --fsdp --recompute", "--ranks 4 --pp 2 --interleave 2 --cp 2 --accumulate 3"],
        ),
        (workspace("qwen3_moe")?, "cut", CUT, ["--plain", "--ranks 4 --dp 2 --ep"]),
        (workspace("gpt2")?, "implicit", IMPLICIT, ["--plan auto", "--ranks 4 --pp 2 --dp 2 --fsdp --accumulate 2"]),
        (
            adapter_workspace()?,
            "adapter",
            ADAPTER,
            ["--plain", "--ranks 4 --pp 2 --dp 2 --fsdp --accumulate 2 --recompute"],
        ),
    ] {
        for mesh in meshes {
            assert_follows_trl(&folder, name, &format!("{flags} {mesh}"));
        }
    }
    Ok(())
}

#[test]
fn a_resumed_run_keeps_the_adapter_that_it_began_with_as_its_reference() -> Result<()> {
    let folder = adapter_workspace()?;
    let mut parts = losses(&folder, 0, &format!("{ADAPTER} {RECIPE} --steps 2 --save run --export tuned"));
    parts.extend(losses_of(bare_command(&folder, "--json --resume run --steps 4 --plain"), 2));
    assert_close(&parts, &trl("adapter")["loss"]);
    let weights = |name: &str| folder.path().join(name).join("adapter_model.safetensors");
    fs::copy(weights("tuned"), weights("adapter"))?;
    assert_refused(&folder, &format!("--data chats.jsonl --seq 16 {RECIPE} --resume run"), &["another --adapter"]);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_resumed_run_keeps_the_pretrained_weights_as_its_reference() -> Result<()> {
    let (folder, flags) = (workspace("llama")?, format!("{TEXTS} {RECIPE}"));
    let mut parts = losses(&folder, 0, &format!("{flags} --steps 2 --save run --export tuned"));
    parts.extend(losses_of(bare_command(&folder, "--json --resume run --steps 4 --dp 2 --fsdp"), 2));
    assert_close(&parts, &trl("texts")["loss"]);
    assert_refused(&folder, &format!("{flags} --resume run --model tuned"), &["another --model"]);
    assert_refused(&folder, &format!("{flags} --resume run --beta 0.2"), &["another --beta"]);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn new_adapters_are_compared_with_the_base_also_in_bf16() -> Result<()> {
    let (folder, flags) = (workspace("llama")?, format!("{TEXTS} --batch 5"));
    let found = losses(&folder, 0, &format!("{flags} --lora 2 --steps 4"));
    // A new adapter adds nothing, so a copy of it is the base too.
    losses(&folder, 0, &format!("{flags} --lora 2 --steps 0 --export new --plain"));
    assert_close(&found, &losses(&folder, 0, &format!("{flags} --adapter new --steps 4 --plain")));
    assert!(found[3] < LN_2 - 0.05, "{found:?}");
    let rounded = losses(&folder, 0, &format!("{flags} --lora 2 --steps 4 --precision bf16 --dp 2 --fsdp"));
    assert_close(&rounded[..1], &[LN_2]);
    assert!(rounded.iter().zip(&found).all(|(a, b)| (a - b).abs() < 0.02), "{rounded:?} beside {found:?}");
    Ok(())
}

#[test]
fn flags_that_need_preferences_are_refused_without_them() -> Result<()> {
    let folder = workspace("llama")?;
    assert_refused(&folder, "--data rows.jsonl --seq 16 --beta 0.2", &["--beta needs"]);
    assert_refused(&folder, &format!("{TEXTS} --beta 0"), &["--beta 0"]);
    assert_refused(&folder, "--data rows.jsonl --seq 16 --held-out texts.jsonl", &["--held-out has preferences"]);
    Ok(())
}
