//! The example as a user runs it on chats. `scripts/reference-losses` records transformers' answers.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::{AddedToken, Tokenizer};

use crate::command::{assert_refused, bare_command, losses, losses_of, run, workspace};
use crate::common::{assert_close, fixture};

/// A step holds all rows, as it does in transformers' runs.
const ALL_ROWS: &str = "--data rows.jsonl --seq 16 --batch 6 --epochs 3";

pub fn transformers() -> Value {
    serde_json::from_slice(&fs::read(fixture("chats/transformers.json")).unwrap()).unwrap()
}

fn expected(run: &str, figure: &str) -> Vec<f64> {
    serde_json::from_value(transformers()[run][figure].clone()).unwrap()
}

/// A workspace with `rows.jsonl`, whose model has a chat template and a token that only its config adds.
pub fn chat_workspace(name: &str) -> Result<TempDir> {
    with_chats(workspace(name)?)
}

pub fn with_chats(folder: TempDir) -> Result<TempDir> {
    for (file, place) in [("rows.jsonl", "."), ("tokenizer.json", "model"), ("tokenizer_config.json", "model")] {
        fs::copy(fixture("chats").join(file), folder.path().join(place).join(file))?;
    }
    Ok(folder)
}

/// This figure of each line of `metrics.jsonl` that has it.
pub fn metric(folder: &TempDir, figure: &str) -> Vec<f64> {
    let lines = fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap();
    lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[figure].as_f64()).collect()
}

#[test]
fn packed_chats_give_the_losses_and_metrics_of_transformers() -> Result<()> {
    let (folder, name) = (chat_workspace("llama")?, "llama adamw 0.01");
    for mesh in ["--plain", "--dp 2 --accumulate 2"] {
        let flags = format!("{ALL_ROWS} {mesh} --metrics metrics.jsonl");
        assert_close(&losses(&folder, 0, &flags), &expected(name, "loss"));
        for figure in ["loss", "grad_norm"] {
            assert_close(&metric(&folder, figure), &expected(name, figure));
        }
        assert_eq!(metric(&folder, "counted_tokens"), [transformers()[name]["counted_tokens"].as_f64().unwrap(); 3]);
        assert_eq!(metric(&folder, "lr"), [0.01; 3]);
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn packed_chats_keep_their_losses_on_every_mesh() -> Result<()> {
    let folder = chat_workspace("llama")?;
    for mesh in [
        "",
        "--ranks 3 --cp 3 --recompute",
        "--ranks 4 --dp 2 --cp 2 --fsdp",
        "--ranks 4 --dp 2 --pp 2 --interleave 2 --accumulate 4",
        "--ranks 4 --dp 2 --plan auto",
    ] {
        assert_close(&losses(&folder, 0, &format!("{ALL_ROWS} {mesh}")), &expected("llama adamw 0.01", "loss"));
    }
    let folder = chat_workspace("qwen3_moe")?;
    let [plain, sharded] = ["--plain", "--dp 2 --ep"].map(|mesh| losses(&folder, 0, &format!("{ALL_ROWS} {mesh}")));
    assert_close(&sharded, &plain);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn each_optimizer_and_its_weight_decay_follow_pytorch() -> Result<()> {
    for (name, mesh) in [
        ("gpt2 adamw 2.0", "--plain"),
        ("gpt2 adamw 2.0", ""),
        ("llama sgd 0.5", "--plain"),
        ("llama sgd 0.5", "--dp 2"),
        ("llama muon 0.01", "--plain"),
    ] {
        let [family, optimizer, decay] = Vec::from_iter(name.split(' '))[..] else { unreachable!() };
        let flags = format!("{ALL_ROWS} {mesh} --optimizer {optimizer} --weight-decay {decay}");
        let found = losses(&chat_workspace(family)?, 0, &flags);
        // Muon iterates in bf16.
        let tolerance = if optimizer == "muon" { 5e-3 } else { 1e-4 };
        let errors = found.iter().zip(expected(name, "loss")).map(|(found, expected)| (found / expected - 1.0).abs());
        assert!(found.len() == 3 && errors.fold(0.0, f64::max) < tolerance, "{name} {mesh}: {found:?}");
    }
    Ok(())
}

#[test]
fn a_resumed_run_reads_the_same_rows_on_another_mesh_and_continues_its_metrics() -> Result<()> {
    let folder = chat_workspace("llama")?;
    let flags = "--data rows.jsonl --seq 16 --batch 2 --seed 5 --optimizer sgd --epochs 3";
    let unbroken = losses(&folder, 0, &format!("{flags} --plain"));
    losses(&folder, 0, &format!("{flags} --steps 4 --save run --metrics metrics.jsonl"));
    // The checkpoint has the data, the seed and the optimizer. The second command repeats the steps of the first.
    for mesh in ["--dp 2 --fsdp --offload", "--plain"] {
        let flags = format!("--json --resume run --epochs 3 --metrics metrics.jsonl {mesh}");
        assert_close(&losses_of(bare_command(&folder, &flags), 4), &unbroken[4..]);
        assert_close(&metric(&folder, "loss"), &unbroken);
    }
    let counted = transformers()["llama adamw 0.01"]["counted_tokens"].as_f64().unwrap();
    assert_eq!(metric(&folder, "counted_tokens").iter().sum::<f64>(), 3.0 * counted);

    let other_seed = flags.replace("--seed 5", "--seed 6");
    assert_ne!(losses(&folder, 0, &format!("{other_seed} --plain"))[..3], unbroken[..3]);
    assert_refused(&folder, &format!("{other_seed} --resume run"), &["another --seed"]);
    assert_refused(&folder, &format!("{other_seed} --plain --metrics metrics.jsonl"), &["did not write"]);
    assert_close(&metric(&folder, "loss"), &unbroken);
    let config = folder.path().join("model/tokenizer_config.json");
    fs::write(&config, fs::read_to_string(&config)?.replace("<a> ", "<a>."))?;
    assert_refused(&folder, &format!("{flags} --resume run"), &["another --data"]);
    Ok(())
}

#[test]
fn a_run_on_rows_shows_its_held_out_loss_and_a_chart() -> Result<()> {
    let folder = chat_workspace("llama")?;
    let output = run(&folder, &format!("{ALL_ROWS} --held-out rows.jsonl --held-out-every 1 --metrics metrics.jsonl"));
    let shown = String::from_utf8(output.stderr)?;
    let losses = expected("llama adamw 0.01", "loss");
    assert_close(&metric(&folder, "held_out_loss")[..2], &losses[1..]);
    assert!(shown.contains("--data: 8 rows"), "{shown}");
    let chart = Vec::from_iter(shown.lines().filter_map(|line| line.split_once(" |")));
    assert_close(&[chart[0].0.trim().parse()?], &losses[..1]);
    assert!(chart[0].1.starts_with("*.") && chart[chart.len() - 1].1.ends_with('o'), "{shown}");
    assert!(output.stdout.starts_with(b"Sample:\nx"));
    Ok(())
}

#[test]
fn rows_in_the_wrong_place_are_refused_before_training() -> Result<()> {
    let folder = chat_workspace("llama")?;
    fs::copy(folder.path().join("rows.jsonl"), folder.path().join("rows.txt"))?;
    assert_refused(&folder, "--text rows.txt", &["rows.txt", "--data"]);
    assert_refused(&folder, "--data rows.jsonl", &["rows.jsonl:1: ", "--seq", "--too-long"]);
    assert_refused(&folder, "--data text.txt", &["text.txt:1: ", "JSON object"]);
    assert_refused(&folder, &format!("{ALL_ROWS} --plain --metrics rows.jsonl"), &["rows.jsonl", "--overwrite"]);
    fs::remove_file(folder.path().join("model/tokenizer_config.json"))?;
    assert_refused(&folder, ALL_ROWS, &["rows.jsonl:1: ", "no chat template"]);
    Ok(())
}

#[test]
fn the_head_skips_the_tokens_that_do_not_count_and_nothing_more_is_sent() -> Result<()> {
    let folder = chat_workspace("llama")?;
    // The ranks that share the vocabulary gather a few numbers for each token that the head reads.
    let traffic = |prompt: &str, completion: &str| -> Result<(u64, usize)> {
        fs::write(folder.path().join("row.json"), json!({"prompt": prompt, "completion": completion}).to_string())?;
        let table = String::from_utf8(run(&folder, "--data row.json --seq 16 --json --trace timeline.json").stderr)?;
        let gathers = Vec::from_iter(table.lines().filter(|line| line.contains("all_gather")));
        let ["forward", _, "linear_cross_entropy", "tp", "1", bytes, ..] =
            Vec::from_iter(gathers[0].split_whitespace())[..]
        else {
            panic!("{table}");
        };
        Ok((bytes.parse()?, gathers.len()))
    };
    let (two_tokens, gathers) = traffic("bcdefghijkl", "m")?;
    assert_eq!((traffic("b", "cdefghijklm")?.0, gathers), (6 * two_tokens, 1));
    Ok(())
}

#[test]
fn a_token_that_only_the_config_adds_is_one_token_of_a_text() -> Result<()> {
    let folder = chat_workspace("llama")?;
    fs::write(folder.path().join("text.txt"), "<a>to be<a> or not")?;
    let found = losses(&folder, 0, "--plain --steps 1");
    fs::remove_file(folder.path().join("model/tokenizer_config.json"))?;
    let path = folder.path().join("model/tokenizer.json");
    let mut tokenizer: Tokenizer = fs::read_to_string(&path)?.parse().unwrap();
    tokenizer.add_tokens(&[AddedToken::from("<a>", true)]);
    tokenizer.save(path, false).unwrap();
    assert_close(&found, &losses(&folder, 0, "--plain --steps 1"));
    Ok(())
}
