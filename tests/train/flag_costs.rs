//! The example's flags change what its planner counts, as they change the run.

use std::fs;

use anyhow::Result;
use serde_json::json;
use tempfile::TempDir;

use crate::chats::chat_workspace;
use crate::command::{bare_command, losses, run, workspace};
use crate::common::{device, fixture};
use crate::models::edited;

/// A model whose weights outweigh all else. It can only be estimated.
fn wide_workspace() -> Result<TempDir> {
    let folder = workspace("llama")?;
    let wide = edited("llama", &json!({"hidden_size": 3072, "intermediate_size": 8192}));
    fs::write(folder.path().join("model/config.json"), wide)?;
    fs::copy(fixture("preferences/texts.jsonl"), folder.path().join("pairs.jsonl"))?;
    Ok(folder)
}

/// These rows of the printed estimate, in bytes or seconds.
fn estimated<const N: usize>(folder: &TempDir, flags: &str, rows: [&str; N]) -> [f64; N] {
    let output = run(folder, &format!("--estimate {flags}"));
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout).unwrap();
    rows.map(|row| {
        let figure = printed.lines().find_map(|line| line.strip_prefix(row)).expect(&printed).trim();
        let (number, unit) = figure.split_at(figure.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap());
        let factor = match unit.split_whitespace().next().unwrap() {
            "s" => 1.0,
            "ms" => 1e-3,
            unit => 1024f64.powi("BKMG".find(&unit[..1]).expect(unit) as i32),
        };
        number.parse::<f64>().unwrap() * factor
    })
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 0.01, "{found} is not {expected}");
}

#[test]
fn the_estimate_counts_no_gradient_or_state_for_the_base_and_half_its_bytes_in_bf16() -> Result<()> {
    let folder = wide_workspace()?;
    let [whole, adapted] =
        ["", "--lora 1 --precision bf16"].map(|flags| estimated(&folder, flags, ["weights", "gradients", "optimizer"]));
    let [weights, gradients, state] = [0, 1, 2].map(|row| adapted[row] / whole[row]);
    assert!((0.5..0.51).contains(&weights) && gradients < 0.01 && state < 0.01, "{adapted:?} beside {whole:?}");
    Ok(())
}

#[test]
fn the_estimate_counts_the_optimizer_where_it_is_kept_and_the_copy_of_a_background_save() -> Result<()> {
    let folder = wide_workspace()?;
    let [weights, peak] = estimated(&folder, "", ["weights", "peak"]);
    assert_near(estimated(&folder, "--optimizer sgd", ["optimizer"])[0], weights);
    if !device().is_cuda() {
        // A CPU rank's own memory is the host's.
        assert_near(estimated(&folder, "--offload --save run --save-every 2", ["peak"])[0], peak + 3.0 * weights);
        let [seconds] = estimated(&folder, "--device cuda", ["step"]);
        let [state, lean, slow] = estimated(&folder, "--device cuda --offload", ["optimizer", "peak", "step"]);
        assert_near(lean, peak - 2.0 * weights);
        assert!(state == 0.0 && slow > 2.0 * seconds, "{state} bytes, and {slow} s beside {seconds} s");
    }
    Ok(())
}

#[test]
fn the_estimate_counts_the_weights_and_the_pass_of_a_reference() -> Result<()> {
    let folder = wide_workspace()?;
    // A pair is as long as one window of the text.
    for (flags, copies) in [("--dp 2 --fsdp", 2.0), ("--pp 2 --accumulate 3 --lora 1", 1.0)] {
        let [weights, seconds] = estimated(&folder, &format!("{flags} --seq 16"), ["weights", "step"]);
        let [both, slow] = estimated(&folder, &format!("{flags} --data pairs.jsonl"), ["weights", "step"]);
        assert_near(both, copies * weights);
        assert!(slow > 1.1 * seconds, "{flags}: {slow} s beside {seconds} s");
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_run_on_pairs_and_its_checkpoint_are_planned_as_they_are_estimated() -> Result<()> {
    let folder = chat_workspace("llama")?;
    fs::copy(fixture("preferences/texts.jsonl"), folder.path().join("pairs.jsonl"))?;
    let flags = "--data pairs.jsonl --seq 16 --ranks 1 --accumulate 3 --recompute --steps 1";
    let [weights, peak] = estimated(&folder, flags, ["weights", "peak"]);
    // The margin is half of the reference, which is half of the weights.
    let [enough, tight] = [0.25, -0.25].map(|share| (peak + share * weights) / f64::from(1 << 30));
    assert_eq!(losses(&folder, 0, &format!("{flags} --memory {enough} --save run")).len(), 1);
    let resumed = bare_command(&folder, "--estimate --resume run --ranks 1 --accumulate 3 --recompute").output()?;
    assert_eq!(resumed.stdout, run(&folder, &format!("--estimate {flags}")).stdout);
    let refusal = String::from_utf8(run(&folder, &format!("{flags} --memory {tight}")).stderr)?;
    assert!(refusal.contains("nothing fits"), "{refusal}");
    Ok(())
}
