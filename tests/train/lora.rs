//! LoRA in the example, against what `scripts/reference-losses` has recorded of PEFT.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tch::nn::{self, VarStore};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{self, AllReduce};
use tch_dtensor::checkpoint::Load;
use tch_dtensor::optim::AdamW;
use tch_dtensor::{LossOptions, autocast, linear_cross_entropy, no_gather, simulate, trace};
use tempfile::TempDir;

use crate::command::{assert_refused, bare_command, losses, losses_of, run, workspace};
use crate::common::{assert_close, config_json, device, fill, fixture, listing, values};
use crate::example_models::lora::{Lora, is_adapter, skeleton};
use crate::model::Config;
use crate::plans;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

fn peft(name: &str) -> Value {
    let all: Value = serde_json::from_slice(&fs::read(fixture("peft.json")).unwrap()).unwrap();
    all["adapters"][name].clone()
}

/// The losses of PEFT's three steps, and then its held-out loss.
fn losses_of_peft(name: &str) -> Vec<f64> {
    let recorded = peft(name);
    let steps = recorded["losses"].as_array().unwrap();
    steps.iter().chain([&recorded["held_out_loss"]]).map(|loss| loss.as_f64().unwrap()).collect()
}

fn shapes_of_peft(name: &str) -> BTreeMap<String, Vec<i64>> {
    serde_json::from_value(peft(name)["shapes"].clone()).unwrap()
}

/// A workspace that also has `adapter`, as PEFT saved it before training.
pub fn with_adapter(name: &str) -> Result<TempDir> {
    let folder = workspace(name)?;
    fs::create_dir(folder.path().join("adapter"))?;
    set_config(&folder, name, json!({}))?;
    set_tensors(&folder, shapes_of_peft(name))?;
    Ok(folder)
}

fn set_config(folder: &TempDir, name: &str, changes: Value) -> Result<()> {
    let mut config = peft(name)["config"].clone();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Ok(fs::write(folder.path().join("adapter").join(CONFIG), config.to_string())?)
}

fn set_tensors(folder: &TempDir, shapes: BTreeMap<String, Vec<i64>>) -> Result<()> {
    let tensors = Vec::from_iter(shapes.iter().map(|(name, shape)| (name, values(name, shape).to(Device::Cpu))));
    Ok(Tensor::write_safetensors(&tensors, folder.path().join("adapter").join(WEIGHTS))?)
}

/// The steps' losses, and then the loss on all of the text.
fn all_losses(folder: &TempDir, flags: &str) -> Vec<f64> {
    let output = run(folder, &format!("--json --held-out text.txt {flags}"));
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map(Result::unwrap);
    lines.map(|line| line["loss"].as_f64().or(line["held_out_loss"].as_f64()).unwrap()).collect()
}

fn exported(folder: &TempDir, name: &str) -> Result<(Value, BTreeMap<String, Vec<i64>>)> {
    let path = folder.path().join(name);
    let shapes = Tensor::read_safetensors(path.join(WEIGHTS))?.into_iter().map(|(name, it)| (name, it.size()));
    Ok((serde_json::from_slice(&fs::read(path.join(CONFIG))?)?, shapes.collect()))
}

#[test]
fn an_adapter_of_pefts_trains_as_in_peft_and_is_exported_or_merged() -> Result<()> {
    for (name, mesh) in [("gpt2", ""), ("mistral", "--dp 2 --fsdp")] {
        let (folder, expected) = (with_adapter(name)?, losses_of_peft(name));
        let flags = format!("--adapter adapter --steps 3 --save run --export tuned {mesh}");
        assert_close(&all_losses(&folder, &flags), &expected);
        assert_eq!(exported(&folder, "tuned")?.1, shapes_of_peft(name));
        assert_close(&all_losses(&folder, "--plain --adapter tuned --steps 0"), &expected[3..]);
        assert_close(&all_losses(&folder, "--resume run --export merged --merge"), &expected[3..]);
        assert_close(&all_losses(&folder, "--plain --model merged --steps 0"), &expected[3..]);
    }
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn every_family_gives_pefts_losses_on_any_mesh() -> Result<()> {
    for (name, meshes) in [
        ("gpt2", ["--plan auto", "--ranks 4 --pp 2 --cp 2 --accumulate 3"]),
        ("llama", ["--ranks 4 --dp 2 --fsdp --recompute", "--ranks 4 --pp 2 --accumulate 2 --plan auto"]),
        ("mistral", ["--ranks 3", "--ranks 4 --dp 2 --cp 2 --fsdp"]),
        // The first stage has nothing to train.
        ("qwen2", ["--ranks 3 --pp 3 --accumulate 3", "--ranks 4 --dp 2 --fsdp --pp 2 --recompute"]),
        ("qwen3", ["--plain", "--ranks 4 --dp 2 --accumulate 2"]),
        ("qwen3_moe", ["--ranks 4 --dp 2 --ep", "--dp 2 --fsdp --recompute"]),
    ] {
        let folder = with_adapter(name)?;
        for mesh in meshes {
            println!("{name} {mesh}");
            assert_close(&all_losses(&folder, &format!("--adapter adapter --steps 3 {mesh}")), &losses_of_peft(name));
        }
    }
    Ok(())
}

#[test]
fn new_adapters_begin_with_the_pretrained_model_and_only_they_are_saved() -> Result<()> {
    let (folder, lora) = (workspace("llama")?, "--lora 2 --lora-alpha 5 --lora-layers q_proj,1.mlp.down_proj");
    let expected = losses(&folder, 0, &format!("--plain --steps 4 {lora}"));
    let frozen = losses(&folder, 0, "--plain --steps 2 --lr 0");
    assert!((expected[0] - frozen[0]).abs() < 1e-5 && (expected[1] - frozen[1]).abs() > 1e-3);

    let mut parts = losses(&folder, 0, &format!("--steps 2 --save run {lora}"));
    let saved = Load::new().read(folder.path().join("run"))?.unmatched.unexpected;
    assert!(saved.len() == 6 && saved.iter().all(|name| name.contains(".lora_")), "{saved:?}");
    let resumed = bare_command(&folder, "--json --resume run --steps 4 --dp 2 --fsdp --export tuned");
    parts.extend(losses_of(resumed, 2));
    assert_close(&parts, &expected);

    let (config, shapes) = exported(&folder, "tuned")?;
    let layers = ["0.self_attn.q_proj", "1.self_attn.q_proj", "1.mlp.down_proj"].map(|it| format!("model.layers.{it}"));
    assert_eq!(
        [&config["r"], &config["lora_alpha"], &config["target_modules"]],
        [&json!(2), &json!(5), &json!(layers)]
    );
    assert_eq!(shapes["base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"], [2, 10]);
    let known = peft("llama")["config"].clone();
    assert!(config.as_object().unwrap().keys().all(|key| known.get(key).is_some()), "{config}");
    Ok(())
}

#[test]
fn a_checkpoint_of_adapters_resumes_only_on_its_own_base() -> Result<()> {
    let folder = with_adapter("llama")?;
    losses(&folder, 0, "--plain --steps 1 --lora 2 --save run");
    losses(&folder, 0, "--plain --steps 1 --save whole");
    for (flags, cause) in [
        ("--resume run --lora 3", "another --lora;"),
        ("--resume run --lora-alpha 1", "another --lora-alpha"),
        ("--resume run --lora-layers q_proj", "another --lora-layers"),
        ("--resume run --adapter adapter", "another --adapter"),
        ("--resume whole --lora 2", "another --lora;"),
        ("--save run --save-every 1", "another --lora;"),
    ] {
        assert_refused(&folder, flags, &[cause]);
    }
    let path = folder.path().join("model/model.safetensors");
    let halved = Vec::from_iter(Tensor::read_safetensors(&path)?.into_iter().map(|(name, it)| (name, it / 2)));
    Tensor::write_safetensors(&halved, path)?;
    assert_refused(&folder, "--resume run", &["another --model"]);
    Ok(())
}

#[test]
fn bad_flags_and_what_peft_would_compute_otherwise_are_refused_by_name() -> Result<()> {
    let folder = with_adapter("llama")?;
    for (flags, parts) in [
        ("--lora 2 --lora-layers q_proj,proj", ["\"proj\"", "up_proj"]),
        ("--lora 2 --lora-alpha nan", ["--lora-alpha", "finite"]),
        ("--merge --export tuned", ["--merge", "needs --lora"]),
        ("--adapter adapter --lora 4", ["--lora is 4", "rank 2"]),
        ("--adapter model", ["unknown adapter", CONFIG]),
    ] {
        assert_refused(&folder, flags, &parts);
    }
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("alpha_pattern", json!({"q_proj": 4})),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("an_option_to_come", json!(1)),
    ] {
        set_config(&folder, "llama", json!({key: value}))?;
        assert_refused(&folder, "--adapter adapter", &[CONFIG, key, "not implemented"]);
    }
    set_config(&folder, "llama", json!({"r": 3}))?;
    assert_refused(&folder, "--adapter adapter", &[WEIGHTS, "made for --model \"model\"", "[2, 24]", "r = 3"]);
    set_config(&folder, "llama", json!({}))?;
    let mut shapes = shapes_of_peft("llama");
    shapes.insert("base_model.model.lm_head.lora_A.weight".into(), vec![2, 24]);
    set_tensors(&folder, shapes)?;
    assert_refused(&folder, "--adapter adapter", &[WEIGHTS, "lm_head"]);
    Ok(())
}

#[test]
fn an_export_of_adapters_destroys_neither_their_base_nor_another_adapter() -> Result<()> {
    let (folder, lora) = (with_adapter("llama")?, "--plain --steps 1 --lora 2");
    let before = fs::read(folder.path().join("adapter").join(WEIGHTS))?;
    assert_refused(&folder, &format!("{lora} --export model --overwrite"), &["is the --model"]);
    assert_refused(&folder, "--adapter adapter --export adapter", &["did not write", "--overwrite"]);
    assert_eq!(fs::read(folder.path().join("adapter").join(WEIGHTS))?, before);

    let files = || listing(&folder.path().join("tuned")).join(" ");
    losses(&folder, 0, &format!("{lora} --export tuned --merge"));
    assert_refused(&folder, &format!("{lora} --seed 1 --export tuned"), &["another run"]);
    losses(&folder, 0, &format!("{lora} --export tuned"));
    assert!(files().contains(WEIGHTS) && !files().contains(" config.json") && !files().contains(" model.safetensors"));
    losses(&folder, 0, &format!("{lora} --export tuned --merge"));
    assert!(!files().contains("adapter") && files().contains("model.safetensors"), "{}", files());
    Ok(())
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_bf16_base_changes_the_losses_by_rounding_and_is_merged_unrounded() -> Result<()> {
    for (name, mesh) in [
        ("gpt2", "--ranks 4 --pp 2 --accumulate 2"),
        ("llama", "--ranks 4 --dp 2 --fsdp"),
        ("qwen3_moe", "--dp 2 --ep"),
    ] {
        let (folder, expected) = (with_adapter(name)?, losses_of_peft(name));
        for mesh in ["--plain", mesh] {
            let found = all_losses(&folder, &format!("--adapter adapter --steps 3 --precision bf16 {mesh}"));
            let error = found.iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).fold(0.0, f64::max);
            assert!((1e-5..3e-2).contains(&error), "{name} {mesh}: {found:?} beside {expected:?}");
        }
        // Without --json, the run ends with a sample.
        let output = run(&folder, "--lora 2 --steps 0 --precision bf16 --export merged --merge");
        assert!(output.status.success(), "{output:?}");
        let [merged, model] = ["merged", "model"].map(|it| folder.path().join(it).join("model.safetensors"));
        let [merged, model] = [merged, model].map(|it| BTreeMap::from_iter(Tensor::read_safetensors(it).unwrap()));
        assert!(merged == model, "{name}");
    }
    Ok(())
}

/// The collectives of a tensor-parallel forward and backward pass. `frozen` is the dtype of a base under LoRA.
fn collectives(name: &str, frozen: Option<Kind>) -> Result<Vec<(CollectiveKind, bool)>> {
    let config = Config::parse(&config_json(name))?;
    let layers = skeleton(&config).linears().iter().map(|layer| layer.name.clone()).collect();
    let lora = Lora { rank: 2, alpha: 4.0, layers };
    let mut of_ranks = simulate(2, |world| {
        let (mesh, mut vs) = (world.mesh(&[("tp", 2)])?, VarStore::new(device()));
        let model = frozen.map_or_else(|| config.build(&vs.root()), |kind| lora.build(&config, &vs.root(), kind));
        fill(&vs);
        plans::tensor_parallel(&config, 2).apply(&mut vs, &mesh)?;
        let tokens = Tensor::arange(32, (Kind::Int64, device())).view([4, 8]);
        let loss =
            || linear_cross_entropy(&model.hidden(&tokens, None), model.head(), None, &tokens, &LossOptions::default());
        let pass = || autocast(frozen.unwrap_or(Kind::Float), loss).unwrap().backward();
        let ((), record) = trace(|| no_gather(pass));
        if let Some(kind) = frozen {
            for (name, variable) in vs.variables() {
                assert_eq!(variable.grad().defined(), is_adapter(&name), "{name}");
                assert_eq!(variable.kind(), if is_adapter(&name) || variable.dim() == 1 { Kind::Float } else { kind });
            }
            // The replicated matrices' gradients are reduced in one bucket, and then their norm.
            let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 1e-2)?;
            let (norm, update) = trace(|| optimizer.clip_and_step(1.0));
            let kinds = Vec::from_iter(update.collectives().iter().map(|call| call.kind));
            assert!(norm.is_ok() && kinds == [CollectiveKind::AllReduce; 2], "{name}:\n{update}");
        }
        Ok(Vec::from_iter(record.collectives().iter().map(|call| (call.kind, call.backward))))
    })?;
    Ok(of_ranks.swap_remove(0))
}

#[test]
fn adapters_add_no_collective_to_the_tensor_parallel_passes_and_nor_does_a_bf16_base() -> Result<()> {
    for name in ["gpt2", "llama", "llama3", "qwen2", "qwen3"] {
        let mut expected = collectives(name, None)?;
        // A frozen embedding needs no gradient from the first block.
        assert_eq!(expected.pop(), Some((AllReduce, true)));
        assert_eq!(collectives(name, Some(Kind::Float))?, expected, "{name}");
        assert_eq!(collectives(name, Some(Kind::BFloat16))?, expected, "{name}");
    }
    Ok(())
}
