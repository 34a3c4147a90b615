//! The model that a run begins with: a pretrained model's files, and any adapters on top.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tch::{Kind, nn};
use tch_dtensor::checkpoint::Weights;
use tokenizers::Tokenizer;

use super::lora::{self, Lora, LoraArgs};
use super::model::{Config, Model};
use super::peft::StoredAdapter;
use super::source::Source;
use super::{head, python_json};
use crate::data::text;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Weights as Python's pickles, which only Python reads.
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
/// What transformers reads besides the weights. Not every model has the last four.
pub const SETTINGS: [&str; 6] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

pub struct Pretrained {
    pub source: Source,
    pub config: Config,
    /// `None` if all of the model is trained.
    pub lora: Option<Lora>,
    /// The values that the adapters begin with, unless they are new.
    pub adapter: Option<StoredAdapter>,
}

impl Pretrained {
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let source = Source::open("model", name, revision, "config.json")?;
        let path = source.require("config.json")?;
        let config = Config::parse(&text::read(&path)?).with_context(|| path.display().to_string())?;
        Ok(Self { source, config, lora: None, adapter: None })
    }

    /// Adds the adapters that the flags ask for.
    pub fn adapt(&mut self, flags: &LoraArgs) -> Result<()> {
        let Some(name) = &flags.adapter else {
            self.lora = flags.lora(&self.config)?;
            return Ok(());
        };
        let adapter = StoredAdapter::open(name, &self.config)?;
        if let Some(rank) = flags.rank {
            ensure!(rank == adapter.lora.rank, "--lora is {rank}, but {name} has the rank {}", adapter.lora.rank);
        }
        self.lora = Some(adapter.lora.clone());
        self.adapter = Some(adapter);
        Ok(())
    }

    /// The model, yet without its values. Under LoRA its frozen matrices are held as `frozen`.
    pub fn build(&self, root: &nn::Path, frozen: Kind) -> Box<dyn Model> {
        match &self.lora {
            Some(lora) => lora.build(&self.config, root, frozen),
            None => self.config.build(root),
        }
    }

    /// As `build`, for a model of which at most the adapters are trained.
    pub fn build_frozen(&self, root: &nn::Path, frozen: Kind) -> Box<dyn Model> {
        match &self.lora {
            Some(lora) => lora.build(&self.config, root, frozen),
            None => lora::frozen(&self.config, root, frozen),
        }
    }

    /// DPO's reference for a run without LoRA, yet without its values.
    pub fn build_reference(&self, root: &nn::Path) -> Box<dyn Model> {
        lora::frozen(&self.config, root, Kind::Float)
    }

    /// Whether a run trains this variable, and so whether its checkpoints hold it.
    pub fn trains(&self, variable: &str) -> bool {
        self.lora.is_none() || lora::is_adapter(variable)
    }

    /// Fills all variables but the adapters. Each rank reads only its own slices.
    pub fn load(&self, vs: &nn::VarStore) -> Result<()> {
        let mut base = nn::VarStore::new(vs.device());
        let variables = vs.variables().into_iter().filter(|(name, _)| !lora::is_adapter(name));
        base.variables_.lock().expect("no other thread has the store").named_variables.extend(variables);
        let weights = Weights::open(self.weights()?.0)?;
        Ok(weights.load_renamed(&mut base, |name| stored_name(name, |name| weights.contains(name)))?)
    }

    /// Gives the adapters, if there are any, the values with which a run begins.
    pub fn start_adapters(&self, model: &mut dyn Model, seed: u64) -> Result<()> {
        match &self.adapter {
            Some(adapter) => adapter.load(model),
            None => lora::initialize(model, seed),
        }
    }

    pub fn warn_of_ignored_keys(&self) {
        if let keys @ [_, ..] = self.config.ignored_keys() {
            eprintln!("warning: these keys of config.json have no effect, as in transformers: {}", keys.join(", "));
        }
    }

    /// Adapts the config to the tensors that the run starts from: a head of its own, or fused experts. They are looked for
    /// among the variables of the `checkpoint` to resume, if that holds the model, or else in the weights, which this fetches.
    pub fn follow_stored_tensors(&mut self, checkpoint: Option<&[String]>) -> Result<()> {
        let fused = self.config.fused_experts_variable();
        let (has_own_head, has_fused_experts) = match checkpoint.filter(|_| self.lora.is_none()) {
            Some(variables) => {
                (variables.iter().any(|name| name == head::HEAD), fused.is_some_and(|name| variables.contains(&name)))
            }
            None => {
                let weights = Weights::open(self.weights()?.0)?;
                let is_stored = |name: &str| weights.contains(name);
                let has_fused_experts = fused.is_some_and(|name| is_stored(&stored_name(&name, is_stored)));
                (head::is_separate(&self.weights()?.0, self.config.is_tied())?, has_fused_experts)
            }
        };
        if has_own_head {
            self.config.untie();
        }
        if has_fused_experts {
            self.config.fuse_experts();
        }
        Ok(())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.source.require("tokenizer.json")?;
        let named = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer: Tokenizer = text::read(&path)?.parse().map_err(named)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(named)?;
        Ok(tokenizer)
    }

    /// Fetches the weights. Returns their one file or their index, and the files that hold the tensors.
    pub fn weights(&self) -> Result<(PathBuf, Vec<PathBuf>)> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let single = self.source.find(WEIGHTS);
        if let Ok(Some(path)) = single {
            return Ok((path.clone(), vec![path]));
        }
        // Without a network the single file is an error, and yet the index may be in the cache.
        let path = match (single, self.source.find(INDEX)) {
            (_, Ok(Some(path))) => path,
            (Err(error), _) | (_, Err(error)) => return Err(error),
            _ => return Err(self.lacks_weights()),
        };
        let index: Index = serde_json::from_str(&text::read(&path)?).with_context(|| path.display().to_string())?;
        let files = BTreeSet::from_iter(index.weight_map.into_values());
        ensure!(files.iter().all(|file| !file.contains('/')), "{} names a file in another folder", path.display());
        Ok((path, files.iter().map(|file| self.source.require(file)).collect::<Result<_>>()?))
    }

    fn lacks_weights(&self) -> anyhow::Error {
        let name = &self.source.name;
        let remedy = "load it with transformers and write it again with save_pretrained";
        // The hub is not asked, since that would download them.
        match PICKLES.into_iter().find(|file| Path::new(name).join(file).exists()) {
            Some(file) => anyhow!("the model {name} has {file} but no {WEIGHTS}; {remedy}"),
            None => anyhow!("the model {name} has no readable {WEIGHTS}; if its weights are .bin files, {remedy}"),
        }
    }

    /// Fetches the [`SETTINGS`] that the model has, for an export whose weights have this `dtype`.
    pub fn settings(&self, dtype: &str) -> Result<BTreeMap<&'static str, String>> {
        let mut config = self.json("config.json")?;
        // transformers would otherwise round the trained weights to the pretrained ones' dtype.
        config["dtype"] = dtype.into();
        config["torch_dtype"] = dtype.into();
        config["tie_word_embeddings"] = self.config.is_tied().into();
        let mut settings = BTreeMap::from([("config.json", format!("{config:#}\n"))]);
        for &file in &SETTINGS[1..] {
            if let Some(path) = self.source.find(file).context("--export needs all of the model's files")? {
                settings.insert(file, text::read(&path)?);
            }
        }
        Ok(settings)
    }

    /// A hash of the config and the tokenizer, which is all that a resumed run takes from the model. An export has the same.
    pub fn hash(&self) -> Result<String> {
        let mut config = self.json("config.json")?;
        for key in ["dtype", "torch_dtype", "tie_word_embeddings", "transformers_version", "_name_or_path"] {
            config[key] = Value::Null;
        }
        let tokenizer = text::read(&self.source.require("tokenizer.json")?)?;
        Ok(text::hex(Sha256::new_with_prefix(config.to_string()).chain_update(tokenizer)))
    }

    /// Tells the weights from those of other models: their name on the hub, or a hash that does not change with a folder's path.
    pub fn name_of_weights(&self) -> Result<String> {
        let Ok(entries) = fs::read_dir(&self.source.name) else { return Ok(self.source.name.clone()) };
        // The index is left out, and the parts need not be numbered as an export numbers them.
        let holds_tensors = |name: &str| name.starts_with("model") && name.ends_with(".safetensors");
        let files = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(holds_tensors));
        let hashes: BTreeSet<String> = files.map(|entry| file_hash(&entry.path())).collect::<Result<_>>()?;
        Ok(text::hex(Sha256::new_with_prefix(String::from_iter(hashes))))
    }

    fn json(&self, file: &str) -> Result<Value> {
        Ok(python_json::parse(&text::read(&self.source.require(file)?)?)?)
    }
}

/// A hash of all of a file, since an edit may change as little as one row of an embedding.
pub fn file_hash(path: &Path) -> Result<String> {
    let read = || {
        let (mut file, mut hash) = (BufReader::with_capacity(1 << 20, fs::File::open(path)?), Sha256::new());
        while !file.fill_buf()?.is_empty() {
            hash.update(file.buffer());
            file.consume(file.buffer().len());
        }
        anyhow::Ok(text::hex(hash))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A variable's name in a file of weights. Files of a model without its head lack the names' first part, and those of a
/// tied model may have the embedding only as the head.
pub fn stored_name(variable: &str, is_stored: impl Fn(&str) -> bool) -> String {
    let full = by_expert(variable);
    let bare = full.split_once('.').map(|(_, rest)| rest);
    let as_head = head::EMBEDDINGS.contains(&variable).then_some(head::HEAD);
    let mut names = [Some(full.as_str()), bare, as_head].into_iter().flatten();
    names.find(|name| is_stored(&name.replace('*', "0"))).unwrap_or(&full).into()
}

/// transformers stores each expert of a stack by itself, with its number where this has a `*`. Fused experts, whose
/// names lack the `.weight`, are stored as stacks.
pub fn by_expert(variable: &str) -> String {
    if variable.ends_with(".weight") { variable.replace(".experts.", ".experts.*.") } else { variable.into() }
}
