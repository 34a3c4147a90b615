//! An adapter's folder in the format of PEFT: reading one, and the contents of ours.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tch::{Device, Kind, Tensor};
use tch_dtensor::DTensor;

use super::linear::{Linear, Order};
use super::lora::{Lora, MOST_RANK, ends_in, kinds, skeleton};
use super::model::{Config, Model};
use super::python_json;
use super::source::Source;
use crate::data::text;

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// The keys that leave the arithmetic as it is, whatever their values. Any other key must be switched off.
const HARMLESS: [&str; 4] = [
    // Where the adapter came from.
    "auto_mapping base_model_name_or_path inference_mode peft_version revision task_type runtime_config",
    // Which layers have adapters, and how they are stored. The tensors show both.
    "target_modules exclude_modules layers_pattern layers_to_transform fan_in_fan_out ensure_weight_tying",
    // The recipe has no dropout.
    "lora_dropout",
    // Settings of options that have a switch of their own.
    "eva_config megatron_core qalora_group_size",
];

/// An adapter that PEFT or this program has written.
pub struct StoredAdapter {
    /// Finds the adapter from any working directory.
    pub name: String,
    pub lora: Lora,
    pub weights: PathBuf,
}

impl StoredAdapter {
    /// Fetches an adapter, and checks that it fits the model.
    pub fn open(name: &str, model: &Config) -> Result<Self> {
        let source = Source::open("adapter", name, None, CONFIG)?;
        let path = source.require(CONFIG)?;
        let named = || path.display().to_string();
        let config: Map<String, Value> = python_json::parse(&text::read(&path)?).with_context(named)?;
        let base = config.get("base_model_name_or_path").and_then(Value::as_str);
        let base = base.map_or(String::new(), |base| format!(", made for --model {base:?}"));
        let (rank, alpha) = rank_and_alpha(config).with_context(named)?;
        let weights = source.find(WEIGHTS)?.with_context(|| {
            format!("the adapter {name} has no readable {WEIGHTS}; if it has a .bin file, save it again with PEFT")
        })?;
        let layers = adapted_layers(&weights, model, rank).with_context(|| format!("{}{base}", weights.display()))?;
        Ok(Self { name: source.lasting_name()?, lora: Lora { rank, alpha, layers }, weights })
    }

    /// Fills the adapters of a model that has been built with this `lora`. Each rank reads all values, and keeps its part.
    pub fn load(&self, model: &mut dyn Model) -> Result<()> {
        let (_guard, stored) = (tch::no_grad_guard(), BTreeMap::from_iter(Tensor::read_safetensors(&self.weights)?));
        for layer in model.linears() {
            let names = tensor_names(layer);
            let Some(adapter) = &mut layer.adapter else { continue };
            for (variable, name) in [&mut adapter.a, &mut adapter.b].into_iter().zip(names) {
                let values = stored.get(&name).with_context(|| format!("{} has changed", self.weights.display()))?;
                variable.f_copy_(&layer.order.turn(values).f_to_kind(Kind::Float)?.f_to_device(variable.device())?)?;
            }
        }
        Ok(())
    }
}

/// Refuses each option that makes PEFT compute anything but `W x + alpha / rank * B A x`.
fn rank_and_alpha(mut config: Map<String, Value>) -> Result<(i64, f64)> {
    let mut take = |key: &str, default: Value| config.remove(key).unwrap_or(default);
    let method = take("peft_type", Value::Null);
    ensure!(method == "LORA", "peft_type = {method} is not implemented, only \"LORA\"");
    let (rank, alpha, is_stabilized) =
        (take("r", json!(8)), take("lora_alpha", json!(8)), take("use_rslora", json!(false)));
    let Some(rank) = rank.as_i64().filter(|rank| (1..=MOST_RANK).contains(rank)) else {
        bail!("r must be a whole number from 1 to {MOST_RANK}, but is {rank}")
    };
    let Some(alpha) = alpha.as_f64().filter(|&alpha| alpha > 0.0) else {
        bail!("lora_alpha must be a positive number, but is {alpha}")
    };
    for (key, value) in &config {
        let changes_nothing = match key.as_str() {
            "bias" => value == "none",
            // The other ways to begin, such as PiSSA, also change the model's own weights.
            "init_lora_weights" => value.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|it| value == it),
            _ if HARMLESS.iter().flat_map(|kind| kind.split_whitespace()).any(|it| it == key) => true,
            _ => [Value::Null, json!(false), json!([]), json!({})].contains(value),
        };
        ensure!(changes_nothing, "{} = {value} is not implemented", key.escape_debug());
    }
    // Rank-stabilized LoRA divides by the root of the rank.
    Ok((rank, if is_stabilized == true { alpha * (rank as f64).sqrt() } else { alpha }))
}

/// The model's layers for which the file has an adapter.
fn adapted_layers(weights: &Path, model: &Config, rank: i64) -> Result<Vec<String>> {
    let (mut stored, mut layers) = (BTreeMap::from_iter(Tensor::read_safetensors(weights)?), Vec::new());
    for layer in skeleton(model).linears() {
        let names = tensor_names(layer);
        if !names.iter().any(|name| stored.contains_key(name)) {
            continue;
        }
        for (name, wanted) in names.iter().zip([[rank, layer.inputs], [layer.outputs, rank]]) {
            let tensor = stored.remove(name).with_context(|| format!("it lacks {name:?}"))?;
            let found = tensor.size();
            ensure!(found == wanted, "{name:?} has the shape {found:?}, but this model and r = {rank} need {wanted:?}");
            ensure!(tensor.is_floating_point(), "{name:?} has the dtype {:?}, which is no float", tensor.kind());
        }
        layers.push(layer.name.clone());
    }
    if let Some(name) = stored.keys().next() {
        bail!("{name:?} is no adapter of a linear layer in this model's blocks, and only those are implemented");
    }
    ensure!(!layers.is_empty(), "it holds no tensor");
    Ok(layers)
}

fn tensor_names(layer: &Linear) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("base_model.model.{}.lora_{matrix}.weight", layer.name))
}

/// The text of `adapter_config.json` for the adapters of a model from this `source`.
pub fn config_text(lora: &Lora, model: &Config, source: &Source) -> Result<String> {
    let mut skeleton = skeleton(model);
    let linears = skeleton.linears();
    // Other programs expect short names, which serve if they match no further layer. PEFT would match experts too.
    let kinds = kinds(&lora.layers);
    let matched = linears.iter().filter(|layer| kinds.iter().any(|kind| ends_in(&layer.name, kind)));
    let matches_experts = model.has_experts() && lora.layers.iter().any(|name| name.contains(".mlp."));
    let targets =
        if matched.count() == lora.layers.len() && !matches_experts { json!(kinds) } else { json!(lora.layers) };
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.lasting_name()?,
        "revision": source.commit(),
        "r": lora.rank,
        // PEFT declares it an integer, and some readers insist.
        "lora_alpha": if lora.alpha.fract() == 0.0 && lora.alpha < 1e15 { json!(lora.alpha as i64) } else { json!(lora.alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "fan_in_fan_out": linears.iter().any(|layer| layer.order == Order::InputsByOutputs),
        "inference_mode": true,
    });
    Ok(format!("{config:#}\n"))
}

/// The tensors of `adapter_model.safetensors`, on the CPU. Every rank calls this.
pub fn tensors(model: &mut dyn Model, kind: Kind) -> Result<Vec<(String, Tensor)>> {
    let (_guard, mut tensors) = (tch::no_grad_guard(), Vec::new());
    for layer in model.linears() {
        let Some(adapter) = &layer.adapter else { continue };
        for (name, variable) in tensor_names(layer).into_iter().zip([&adapter.a, &adapter.b]) {
            let whole = layer.order.turn(&variable.full_tensor()?).f_to_device(Device::Cpu)?;
            tensors.push((name, whole.f_to_kind(kind)?.f_contiguous()?));
        }
    }
    Ok(tensors)
}
