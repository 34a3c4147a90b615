//! The fine-tuning example as a user runs it, on tiny models in a folder.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use anyhow::Result;
use serde_json::{Value, json};
use tch::nn::VarStore;
use tch::{Device, Tensor};
use tempfile::{TempDir, tempdir};

use crate::common::{assert_close, config_json, cut_off, device, fill};
use crate::model::Config;

const TEXT: &str = "shall i compare thee\nto a summer's day?\n\nthou art more lovely.\n";

/// A folder with `text.txt`, and with `model`, whose tokens are single characters.
pub fn workspace(name: &str) -> Result<TempDir> {
    workspace_of(&config_json(name))
}

pub fn workspace_of(config: &str) -> Result<TempDir> {
    let folder = tempdir()?;
    let model = folder.path().join("model");
    fs::create_dir(&model)?;
    fs::write(folder.path().join("text.txt"), TEXT)?;
    fs::write(model.join("config.json"), config)?;
    let vocab: Value = "_ \n'?.".chars().chain('a'..='z').enumerate().map(|(id, c)| (c.to_string(), id)).collect();
    let tokenizer =
        json!({"model": {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "_"}, "decoder": {"type": "Fuse"}});
    fs::write(model.join("tokenizer.json"), tokenizer.to_string())?;
    let vs = VarStore::new(Device::Cpu);
    Config::parse(config)?.build(&vs.root());
    fill(&vs);
    // transformers stores each expert by itself.
    let stored = |(name, tensor): (String, Tensor)| match name.contains(".experts.") {
        true => (0..)
            .zip(tensor.unbind(0))
            .map(|(index, row)| (name.replace(".experts.", &format!(".experts.{index}.")), row))
            .collect(),
        false => vec![(name, tensor)],
    };
    Tensor::write_safetensors(
        &Vec::from_iter(vs.variables().into_iter().flat_map(stored)),
        model.join("model.safetensors"),
    )?;
    Ok(folder)
}

/// The example in this workspace.
pub fn bare_command(folder: &TempDir, flags: &str) -> Command {
    let example = env::current_exe().unwrap().with_file_name("../examples/finetune");
    assert!(example.exists(), "run all of `cargo test`, or `cargo build --example finetune` first");
    let mut command = Command::new(example);
    // The plain runs give the right answers, and stay on the CPU.
    if device().is_cuda() && !flags.contains("--plain") {
        command.args(["--device", "cuda", "--share-gpu"]);
    }
    command.args(flags.split_whitespace()).current_dir(folder).env("XDG_CACHE_HOME", folder.path().join("cache"));
    command
}

/// As [`bare_command`], with small defaults for the flags that are not given.
pub fn command(folder: &TempDir, flags: &str) -> Command {
    let mut command = bare_command(folder, flags);
    for (flag, value) in
        [("--model", "model"), ("--text", "text.txt"), ("--seq", "8"), ("--batch", "3"), ("--lr", "0.01")]
    {
        if !flags.split_whitespace().any(|given| given == flag || (given, flag) == ("--data", "--text")) {
            command.args([flag, value]);
        }
    }
    command
}

pub fn run(folder: &TempDir, flags: &str) -> Output {
    command(folder, flags).output().unwrap()
}

#[track_caller]
pub fn assert_refused(folder: &TempDir, flags: &str, parts: &[&str]) {
    let output = run(folder, flags);
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{flags}: {message}");
    assert!(message.lines().count() == 1 && parts.iter().all(|part| message.contains(part)), "{flags}: {message}");
}

/// The losses, which must be of consecutive steps from `first` on.
pub fn losses(folder: &TempDir, first: usize, flags: &str) -> Vec<f64> {
    losses_of(command(folder, &format!("--json {flags}")), first)
}

pub fn losses_of(mut command: Command, first: usize) -> Vec<f64> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    let parse = |(line, step): (&str, usize)| {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!(line, json!({"step": step, "loss": line["loss"]}));
        line["loss"].as_f64().unwrap()
    };
    String::from_utf8(output.stdout).unwrap().lines().zip(first..).map(parse).collect()
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn every_kind_of_parallelism_gives_the_losses_of_plain_tch() -> Result<()> {
    for name in ["gpt2", "llama3"] {
        let folder = workspace(name)?;
        let expected = losses(&folder, 0, "--plain");
        assert_eq!(expected.len(), 5);
        for flags in [
            "",
            "--plain --accumulate 2",
            "--ranks 4 --dp 2 --accumulate 2",
            "--ranks 4 --dp 2 --fsdp",
            "--ranks 3 --cp 3",
            "--ranks 8 --dp 2 --pp 2 --fsdp --plan auto",
            "--ranks 8 --dp 2 --cp 2 --fsdp --recompute",
            "--ranks 3 --pp 3 --accumulate 3",
            "--ranks 8 --dp 2 --pp 2 --interleave 2 --fsdp --accumulate 3",
        ] {
            assert_close(&losses(&folder, 0, flags), &expected);
        }
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn experts_keep_the_losses_of_one_device_on_any_mesh_and_are_exported_one_by_one() -> Result<()> {
    let folder = workspace("qwen3_moe")?;
    let expected = losses(&folder, 0, "--plain --steps 4");
    for flags in ["", "--dp 2 --ep --recompute", "--ranks 4 --dp 2 --cp 2 --fsdp"] {
        assert_close(&losses(&folder, 0, &format!("--steps 2 {flags}")), &expected[..2]);
    }
    let mut parts = losses(&folder, 0, "--steps 2 --ranks 8 --pp 2 --dp 2 --ep --fsdp --accumulate 3 --save run");
    parts.extend(losses(&folder, 2, "--steps 3 --ranks 3 --plan auto --ep --resume run --save run"));
    parts.extend(losses(&folder, 3, "--steps 4 --ranks 4 --pp 4 --resume run"));
    assert_close(&parts, &expected);

    losses(&folder, 0, "--steps 0 --ranks 4 --pp 2 --dp 2 --ep --export tuned");
    let stored = |name: &str| {
        Tensor::read_safetensors(folder.path().join(name).join("model.safetensors")).map(BTreeMap::from_iter)
    };
    assert_eq!(stored("tuned")?, stored("model")?);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_planned_run_keeps_its_losses_when_it_resumes_with_less_memory() -> Result<()> {
    let folder = workspace("llama3")?;
    let expected = losses(&folder, 0, "--plain --batch 8 --steps 4");
    let printed = String::from_utf8(run(&folder, "--estimate --plan auto --batch 8").stdout)?;
    let peak = printed.lines().find_map(|line| line.strip_prefix("peak")?.strip_suffix("KiB")).unwrap();
    let tight = format!("--batch 8 --memory {}", peak.trim().parse::<f64>()? / 2.5 / f64::from(1 << 20));
    let leaner = String::from_utf8(run(&folder, &format!("--estimate {tight}")).stdout)?;
    assert!(printed.contains("micro_batches = 1;") && !leaner.contains("micro_batches = 1;"), "{printed}{leaner}");
    let mut parts = losses(&folder, 0, "--plan auto --batch 8 --steps 2 --save run");
    parts.extend(losses(&folder, 2, &format!("{tight} --steps 4 --resume run")));
    assert_close(&parts, &expected);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn an_estimate_needs_only_the_config() -> Result<()> {
    let folder = workspace("llama3")?;
    ["model/model.safetensors", "model/tokenizer.json", "text.txt"]
        .iter()
        .try_for_each(|it| fs::remove_file(folder.path().join(it)))?;
    for (flags, succeeds, texts) in [
        (
            "--ranks 512 --dp 256 --batch 256 --fsdp",
            true,
            &["(\"dp\", 256)", ".colwise(", "fully_shard", "\npeak ", "\ndp "][..],
        ),
        (
            "--plan auto --dp 1 --cp 1 --pp 1",
            true,
            &[".place(\"model.layers.*.mlp.up_proj.weight\", Placement::Shard(0))", "\ntp ", "\nstep ", "on CPUs"],
        ),
        ("--ranks 6 --memory 1", true, &["world.mesh(", "\nactivations "]),
        ("--memory 1e-6", false, &["nothing fits", "too much"]),
        ("--memory nan", false, &["--memory must be a positive number"]),
        (
            "--ranks 4 --memory 1 --cp 2 --recompute --accumulate 3 --device cuda",
            true,
            &["(\"cp\", 2)", ".recompute(", "micro_batches = 3", "on GPUs"],
        ),
        ("--memory 1 --plan written", false, &["cannot go with"]),
        ("--pp 2 --interleave 2 --plan auto", false, &["--interleave cannot go with"]),
    ] {
        let output = run(&folder, &format!("--estimate {flags}"));
        let text = String::from_utf8_lossy(if succeeds { &output.stdout } else { &output.stderr });
        assert!(output.status.success() == succeeds && texts.iter().all(|it| text.contains(it)), "{flags}: {output:?}");
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn bf16_changes_the_losses_by_rounding_alone() -> Result<()> {
    for name in ["gpt2", "llama3"] {
        let folder = workspace(name)?;
        let expected = losses(&folder, 0, "--plain --steps 3");
        for flags in
            ["--plain", "", "--ranks 4 --dp 2 --fsdp --accumulate 2", "--cp 2 --recompute", "--pp 2 --accumulate 2"]
        {
            let found = losses(&folder, 0, &format!("--precision bf16 --steps 3 {flags}"));
            let error = found.iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).fold(0.0, f64::max);
            assert!((1e-5..2e-2).contains(&error), "{name} {flags}: {found:?} beside {expected:?}");
        }
    }
    Ok(())
}

#[test]
fn a_run_resumed_on_another_mesh_gives_the_losses_of_an_unbroken_one() -> Result<()> {
    let folder = workspace("llama")?;
    let mut parts = losses(&folder, 0, "--steps 2 --save run");
    parts.extend(losses(&folder, 2, "--steps 4 --ranks 4 --dp 2 --fsdp --resume run --save run"));
    parts.extend(losses(&folder, 4, "--steps 1 --ranks 1 --resume run --save run"));
    parts.extend(losses(&folder, 4, "--steps 6 --plain --resume run"));
    assert_close(&parts, &losses(&folder, 0, "--steps 6 --plain"));
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_run_that_diverges_or_drops_layers_leaves_its_checkpoint() -> Result<()> {
    let folder = workspace("gpt2")?;
    losses(&folder, 0, "--steps 1 --save run");
    losses(&folder, 0, "--steps 1 --save wild --lr 1e30");
    let refused = |flags: &str, part: &str| {
        let output = run(&folder, &format!("--json --steps 5 {flags}"));
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(part), "{flags}: {message}");
    };
    refused("--resume wild --save wild --lr 1e30", "not finite");
    assert_eq!(tch_dtensor::checkpoint::Load::new().read(folder.path().join("wild"))?.step, 1);
    let (config, original) = (folder.path().join("model/config.json"), config_json("gpt2"));
    let mut shorter: Value = serde_json::from_str(&original)?;
    shorter["n_layer"] = 1.into();
    fs::write(&config, shorter.to_string())?;
    refused("--resume run --save run", "another --model");
    fs::write(&config, original)?;
    assert_close(&losses(&folder, 1, "--steps 5 --resume run"), &losses(&folder, 0, "--plain")[1..]);
    Ok(())
}

#[test]
fn an_export_is_a_model_folder_with_the_trained_weights() -> Result<()> {
    let folder = workspace("gpt2-untied")?;
    // A batch holds the text once, so every step reads the same tokens.
    fs::write(folder.path().join("text.txt"), &TEXT[..24])?;
    losses(&folder, 0, "--steps 2 --export tuned");
    assert_close(&losses(&folder, 0, "--steps 1 --plain --model tuned"), &losses(&folder, 0, "--steps 3 --plain")[2..]);
    Ok(())
}

#[test]
fn a_run_shows_its_progress_a_sample_and_a_timeline() -> Result<()> {
    let folder = workspace("gpt2")?;
    let [sharded, plain] =
        ["--trace timeline.json", "--plain"].map(|it| run(&folder, &format!("--steps 2 --temperature 0 {it}")));
    let (sample, progress) = (String::from_utf8(sharded.stdout)?, String::from_utf8(sharded.stderr)?);
    assert!(progress.contains("step 2/2  loss ") && progress.contains("tokens/s"), "{progress}");
    assert!(sample.starts_with("Sample:\nshall i ") && sample.len() > 20, "{sample}");
    assert_eq!(sample, String::from_utf8(plain.stdout)?);
    let timeline: Value = serde_json::from_slice(&fs::read(folder.path().join("timeline.json"))?)?;
    assert!(timeline.to_string().contains("all_reduce"), "{timeline}");
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn files_as_others_save_them_give_the_same_losses() -> Result<()> {
    let folder = workspace("gpt2")?;
    let (expected, model) = (losses(&folder, 0, "--plain"), folder.path().join("model"));
    for path in [folder.path().join("text.txt"), model.join("config.json"), model.join("tokenizer.json")] {
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path)?.replace('\n', "\r\n")))?;
    }
    // One file per tensor, named as in a model without its head.
    let mut index = json!({});
    for (name, tensor) in Tensor::read_safetensors(model.join("model.safetensors"))? {
        let name = name.trim_start_matches("transformer.");
        index["weight_map"][name] = format!("{name}.safetensors").into();
        Tensor::write_safetensors(&[(name, tensor)], model.join(format!("{name}.safetensors")))?;
    }
    fs::remove_file(model.join("model.safetensors"))?;
    fs::write(model.join("model.safetensors.index.json"), index.to_string())?;
    assert_close(&losses(&folder, 0, ""), &expected);
    assert_close(&losses(&folder, 0, "--plain"), &expected);
    Ok(())
}

#[test]
fn a_long_text_is_read_only_as_far_as_the_steps_reach_with_the_same_tokens() -> Result<()> {
    let folder = workspace("gpt2")?;
    let expected = losses(&folder, 0, "--plain");
    fs::write(folder.path().join("text.txt"), TEXT.repeat(2) + &"é".repeat(100_000))?;
    assert_close(&losses(&folder, 0, "--plain"), &expected);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn bad_input_gets_one_clear_line() -> Result<()> {
    let folder = workspace("gpt2")?;
    let write = |name: &str, content: &[u8]| fs::write(folder.path().join(name), content);
    write("empty.txt", b"\xef\xbb\xbf \r\n")?;
    write("latin1.txt", b"caf\xe9")?;
    fs::create_dir(folder.path().join("bert"))?;
    write("bert/config.json", br#"{"model_type": "bert"}"#)?;
    let refused = |flags: &str, parts: &[&str]| assert_refused(&folder, flags, parts);
    refused("--text gone.txt", &["gone.txt", "No such file"]);
    refused("--text empty.txt", &["empty.txt", "is empty"]);
    write("utf16.txt", b"\xff\xfea\0")?;
    refused("--text utf16.txt", &["utf16.txt", "is UTF-16", "save it as UTF-8"]);
    refused("--text latin1.txt", &["latin1.txt", "UTF-8"]);
    refused("--model ./gone", &["unknown model", "./gone"]);
    refused("--model bert", &["bert", "gpt2", "llama"]);
    write("bert/config.json", br#"{"model_type": "gpt2", "n_inner": -4}"#)?;
    refused("--model bert", &["config.json", "-4"]);
    write("bert/config.json", br#"{"model_type": "gpt2", "quantization_config": {"quant_method": "fp8"}}"#)?;
    refused("--model bert", &["config.json", "quantized"]);
    refused("--trace gone/timeline.json", &["gone", "No such file"]);
    refused("--seq 17", &["--seq 17", "16"]);
    refused("--ranks 3 --dp 2", &["--dp 2", "3 ranks"]);
    refused("--accumulate 4", &["--accumulate 4", "--batch"]);
    refused("--lr -1", &["--lr -1"]);
    refused("--save text.txt/run", &["text.txt/run", "Not a directory"]);
    refused("--resume bert", &["bert", "not a checkpoint"]);
    cut_off(&Path::join(folder.path(), "model/model.safetensors"), 4);
    refused("", &["model.safetensors", "cut off"]);
    refused("--plain", &["model.safetensors"]);
    Ok(())
}
