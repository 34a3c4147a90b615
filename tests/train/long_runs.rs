//! The example on a long run: its schedule and held-out loss, and how it is stopped, killed and started again.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use serde_json::Value;
use tch::nn::{self, OptimizerConfig};
use tch::{Kind, Tensor};
use tch_dtensor::checkpoint::Load;
use tempfile::TempDir;

use crate::command::{assert_refused, command, losses, run, workspace};
use crate::common::{assert_close, config_json, device, fill, listing};
use crate::model::Config;
use crate::models::transformers;
use crate::schedule::{Decay, share};

/// A run with more steps than any test waits for.
struct Endless {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    losses: Vec<(usize, f64)>,
}

impl Endless {
    fn start(folder: &TempDir, flags: &str) -> Result<Self> {
        let mut command = command(folder, &format!("--json --steps 1000000 {flags}"));
        let mut child = command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        Ok(Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, losses: Vec::new() })
    }

    /// Reads so many more losses, or all until its last process has ended.
    fn read(&mut self, count: usize) -> usize {
        let lines = self.lines.by_ref().take(count).map_while(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
        let new = Vec::from_iter(lines.map(|it| (it["step"].as_u64().unwrap() as usize, it["loss"].as_f64().unwrap())));
        self.losses.extend(&new);
        new.len()
    }

    /// With a `prefix` of "-", the signal goes to all its processes.
    fn signal(&mut self, signal: &str, prefix: &str) -> std::process::ExitStatus {
        let kill = format!("kill -{signal} {prefix}{}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        self.read(usize::MAX);
        self.child.wait().unwrap()
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_run_that_is_told_to_stop_saves_and_the_same_command_goes_on_from_there() -> Result<()> {
    let (folder, mut all) = (workspace("llama")?, Vec::new());
    for (flags, prefix) in [("", ""), ("--ranks 4 --dp 2 --fsdp", "-"), ("--plain", ""), ("--pp 2 --save-every 2", "-")]
    {
        let mut run = Endless::start(&folder, &format!("--lr 3e-4 --save run --export tuned {flags}"))?;
        assert_eq!(run.read(3), 3, "{flags}");
        assert!(run.signal("TERM", prefix).success(), "{flags}");
        all.append(&mut run.losses);
    }
    let (steps, found): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    assert_eq!(steps, Vec::from_iter(0..steps.len()));
    assert_close(&found, &losses(&folder, 0, &format!("--plain --lr 3e-4 --steps {}", steps.len())));
    assert!(listing(&folder.path().join("tuned")).is_empty());
    assert_refused(&folder, "--save run", &["run holds", "another --lr", "--resume"]);

    let mut unsaved = Endless::start(&folder, "")?;
    unsaved.read(1);
    assert_eq!(unsaved.signal("TERM", "").signal(), Some(libc::SIGTERM));
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_run_that_is_killed_fifty_times_and_changes_its_mesh_gives_the_losses_of_an_unbroken_one() -> Result<()> {
    let (folder, mut random, mut all) = (workspace("llama")?, fastrand::Rng::with_seed(1), Vec::<(usize, f64)>::new());
    let meshes = ["", "--plain", "--dp 2 --fsdp", "--ranks 3", "--pp 2 --accumulate 3", "--ranks 4 --dp 2", "--cp 2"];
    let recipe = "--lr 3e-4 --warmup 20";
    // The emulated GPU is slow to start.
    let kills = if device().is_cuda() { meshes.len() } else { 50 };
    for mesh in meshes.iter().cycle().take(kills) {
        let mut run = Endless::start(&folder, &format!("{recipe} --save run --save-every {} {mesh}", random.u8(1..3)))?;
        // Some die while they start or load.
        let steps = random.usize(..8);
        assert_eq!(run.read(steps), steps, "{mesh}");
        thread::sleep(Duration::from_micros(random.u64(..if steps == 0 { 800_000 } else { 20_000 })));
        assert_eq!(run.signal("KILL", "").signal(), Some(libc::SIGKILL), "{mesh}");
        // The last save may not have reached the disk, and the one before it has.
        if let (Some((first, _)), Some(reached)) = (run.losses.first(), all.iter().map(|&(step, _)| step).max()) {
            assert!((reached.saturating_sub(4)..=reached + 1).contains(first), "{mesh} began at {first} of {reached}");
        }
        all.append(&mut run.losses);
    }
    let steps = all.iter().map(|(step, _)| step + 1).max().unwrap();
    assert!(steps > kills, "only {steps} steps");
    let expected = losses(&folder, 0, &format!("--plain {recipe} --steps {steps}"));
    let (found, expected): (Vec<_>, Vec<_>) = all.into_iter().map(|(step, loss)| (loss, expected[step])).unzip();
    assert_close(&found, &expected);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn only_the_same_run_carries_on_from_a_folder_by_itself() -> Result<()> {
    let folder = workspace("gpt2")?;
    let expected = losses(&folder, 0, "--plain --steps 6");
    let mut parts = losses(&folder, 0, "--steps 2 --save run --resume run --save-every 5");
    parts.extend(losses(&folder, 2, "--steps 3 --save run --save-every 5"));
    parts.extend(losses(&folder, 3, "--steps 3 --save run --save-every 5"));
    // The second of these finds its own checkpoint, which is further than the one that it began with.
    parts.extend(losses(&folder, 3, "--steps 4 --resume run --save next --save-every 5"));
    parts.extend(losses(&folder, 4, "--steps 6 --resume run --save next --save-every 5"));
    assert_close(&parts, &expected);

    fs::write(folder.path().join("other.txt"), "a rose by any other name")?;
    for (flags, cause) in [("--text other.txt", "--text"), ("--batch 2", "--batch"), ("--resume next", "--resume")] {
        assert_refused(&folder, &format!("--save run --save-every 5 {flags}"), &[&format!("another {cause}")]);
    }
    assert_refused(&folder, "--save new --resume new", &["not a checkpoint"]);
    // Even with --overwrite, the same command carries on from a run that it has not finished.
    let mut again = Endless::start(&folder, "--save run --overwrite")?;
    assert!(again.read(1) == 1 && again.losses[0].0 == 0 && again.signal("TERM", "").success());
    let reached = again.losses.len();
    assert_eq!(losses(&folder, reached, &format!("--steps {} --save run --overwrite", reached + 1)).len(), 1);
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_run_does_not_share_its_folder_with_one_that_has_not_saved_yet() -> Result<()> {
    let folder = workspace("gpt2")?;
    let mut first = Endless::start(&folder, "--plain --lr 0 --save run")?;
    assert_eq!(first.read(1), 1);
    assert_refused(&folder, "--save run", &["another run is saving into run"]);
    first.signal("KILL", "");
    assert_eq!(losses(&folder, 0, "--plain --steps 1 --save run").len(), 1);
    Ok(())
}

#[test]
fn a_run_that_ends_in_its_export_is_not_trained_again() -> Result<()> {
    let (folder, flags) = (workspace("gpt2")?, "--json --steps 2 --save run --export tuned");
    let obstacle = folder.path().join("tuned/model.safetensors.partial");
    fs::create_dir_all(&obstacle)?;
    assert!(!run(&folder, flags).status.success());
    fs::remove_dir(obstacle)?;
    let output = run(&folder, flags);
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert!(folder.path().join("tuned/model.safetensors").exists());
    assert_eq!(listing(&folder.path().join("run")), ["checkpoint.json", "dtensor-shards-2"]);
    Ok(())
}

#[test]
fn hosts_may_have_the_model_under_different_paths() -> Result<()> {
    let folder = workspace("gpt2")?;
    for steps in [1, 2] {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let start = |(rank, model)| {
            let mut command =
                command(&folder, &format!("--json --steps {steps} --model {model} --save run --save-every 9"));
            let place = [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
            command.envs(place).stdout(Stdio::null()).spawn()
        };
        for rank in [("0", "model"), ("1", "./model")].map(start) {
            assert!(rank?.wait()?.success());
        }
        assert_eq!(Load::new().read(folder.path().join("run"))?.step, steps);
    }
    Ok(())
}

#[test]
fn a_save_that_fails_in_the_background_ends_the_run() -> Result<()> {
    let folder = workspace("gpt2")?;
    // The job's shared memory is a file too, so the limit on files comes only once that is made.
    let example = command(&folder, "--json --plain --lr 0 --steps 1000000 --save run --save-every 2");
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap '' XFSZ; exec "$@""#, "sh"]).arg(example.get_program()).args(example.get_args());
    let mut child = shell.current_dir(&folder).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.nth(4).unwrap()?;
    assert!(Command::new("prlimit").args(["--fsize=4096", &format!("--pid={}", child.id())]).status()?.success());
    assert!(lines.count() < 999_000);
    let output = child.wait_with_output()?;
    let message = String::from_utf8(output.stderr)?;
    assert!(output.status.code() == Some(1) && message.lines().count() == 1, "{message}");
    assert!(message.contains("run/dtensor-shards-") && message.contains("File too large"), "{message}");
    assert!(Load::new().read(folder.path().join("run"))?.step >= 2);
    Ok(())
}

#[test]
fn the_schedules_are_those_of_transformers() -> Result<()> {
    for (name, decay) in [("constant", Decay::None), ("linear", Decay::Linear), ("cosine", Decay::Cosine)] {
        let expected: Vec<f64> = serde_json::from_value(transformers()["schedules"][name].clone())?;
        assert_close(&Vec::from_iter((0..10).map(|step| share(step, 3, decay, 10))), &expected);
    }
    Ok(())
}

#[test]
fn a_schedule_sets_each_steps_rate() -> Result<()> {
    let folder = workspace("gpt2")?;
    // A batch holds the text once, so every step reads the same tokens.
    let text = "abcdefghijklmnopqrstuvwx";
    fs::write(folder.path().join("text.txt"), text)?;
    let inputs =
        Tensor::from_slice(&Vec::from_iter(text.bytes().map(|letter| i64::from(letter - b'a') + 6))).to(device());
    let vs = nn::VarStore::new(device());
    let model = Config::parse(&config_json("gpt2"))?.build(&vs.root());
    fill(&vs);
    let mut optimizer = nn::AdamW::default().build(&vs, 0.0)?;
    let expected = [0.0, 0.005, 0.01, 0.005].map(|lr| {
        let loss = model.logits(&inputs.view([3, 8])).flatten(0, 1).cross_entropy_for_logits(&inputs.roll(-1, 0));
        optimizer.set_lr(lr);
        optimizer.backward_step_clip_norm(&loss, 1.0);
        loss.double_value(&[])
    });
    for flags in ["--plain", "--dp 2 --fsdp"] {
        assert_close(&losses(&folder, 0, &format!("--warmup 2 --decay linear --steps 4 {flags}")), &expected);
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn the_held_out_loss_is_that_of_all_whole_windows_and_changes_no_training() -> Result<()> {
    let folder = workspace("qwen2")?;
    // Five windows and three tokens more.
    fs::write(folder.path().join("held.txt"), "rough winds do shake the darling buds of may")?;
    let training = losses(&folder, 0, "--plain --steps 3");
    let after = |steps| {
        losses(&folder, 0, &format!("--plain --steps {steps} --export tuned"));
        losses(&folder, 0, "--plain --model tuned --text held.txt --batch 5 --steps 1")[0]
    };
    let expected = [training[0], training[1], after(2), training[2], after(3)];
    for flags in ["--plain", "--ranks 4 --dp 2 --fsdp", "--ranks 4 --pp 2 --cp 2 --accumulate 2 --recompute"] {
        let output = run(&folder, &format!("--json --steps 3 --held-out held.txt --held-out-every 2 {flags}"));
        assert!(output.status.success(), "{flags}: {output:?}");
        let lines = Vec::from_iter(serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten());
        let keys = ["loss", "loss", "held_out_loss", "loss", "held_out_loss"];
        assert_close(&Vec::from_iter(lines.iter().zip(keys).filter_map(|(line, key)| line[key].as_f64())), &expected);
        assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["step"])), [0, 1, 1, 2, 2]);
    }
    fs::write(folder.path().join("held.txt"), "too few.")?;
    assert_refused(&folder, "--held-out held.txt", &["--held-out", "8 tokens"]);
    Ok(())
}

#[test]
fn an_export_in_bf16_and_in_parts_is_a_model_folder() -> Result<()> {
    let folder = workspace("qwen3_moe")?;
    losses(&folder, 0, "--steps 0 --export tuned --export-dtype bf16 --export-file-size 4000");
    let (tuned, original) = (folder.path().join("tuned"), folder.path().join("model/model.safetensors"));
    let parts = Vec::from_iter(listing(&tuned).into_iter().filter(|name| name.ends_with(".safetensors")));
    let found = BTreeMap::from_iter(parts.iter().flat_map(|part| Tensor::read_safetensors(tuned.join(part)).unwrap()));
    let rounded = Tensor::read_safetensors(&original)?.into_iter().map(|(name, it)| (name, it.to_kind(Kind::BFloat16)));
    let rounded = BTreeMap::from_iter(rounded);
    assert!(parts.len() > 1 && found == rounded && found.values().all(|it| it.kind() == Kind::BFloat16), "{parts:?}");
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(tuned.join("config.json"))?)?["dtype"], "bfloat16");
    Tensor::write_safetensors(&Vec::from_iter(rounded), original)?;
    assert_close(&losses(&folder, 0, "--steps 2 --model tuned"), &losses(&folder, 0, "--steps 2 --plain"));
    Ok(())
}
