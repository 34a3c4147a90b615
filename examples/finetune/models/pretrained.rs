//! A pretrained model's files, from a folder or the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokenizers::Tokenizer;

use super::model::Config;
use super::{head, hub};
use crate::data::text;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Weights as Python's pickles, which only Python reads.
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
/// How the small file begins that git leaves in place of a large one.
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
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
    name: String,
    pub config: Config,
}

impl Pretrained {
    pub fn open(name: &str) -> Result<Self> {
        let path = find(name, "config.json")?.with_context(|| {
            format!(
                "unknown model {name:?}: no folder and no readable model on the hub has that name and a config.json"
            )
        })?;
        let config = Config::parse(&text::read(&path)?).with_context(|| path.display().to_string())?;
        Ok(Self { name: name.into(), config })
    }

    pub fn warn_of_ignored_keys(&self) {
        if let keys @ [_, ..] = self.config.ignored_keys() {
            eprintln!("warning: these keys of config.json have no effect, as in transformers: {}", keys.join(", "));
        }
    }

    /// Unties the config if the run starts from a head of its own. The head is looked for in the checkpoint, if there is
    /// one to resume, and otherwise in the weights, which this fetches.
    pub fn follow_stored_head(&mut self, checkpoint: Option<&[String]>) -> Result<()> {
        let has_own_head = match checkpoint {
            Some(variables) => variables.iter().any(|name| name == head::HEAD),
            None => head::is_separate(&self.weights()?.0, self.config.is_tied())?,
        };
        if has_own_head {
            self.config.untie();
        }
        Ok(())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = require(&self.name, "tokenizer.json")?;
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
        let single = find(&self.name, WEIGHTS);
        if let Ok(Some(path)) = single {
            return Ok((path.clone(), vec![path]));
        }
        // Without a network the single file is an error, and yet the index may be in the cache.
        let path = match (single, find(&self.name, INDEX)) {
            (_, Ok(Some(path))) => path,
            (Err(error), _) | (_, Err(error)) => return Err(error),
            _ => return Err(self.lacks_weights()),
        };
        let index: Index = serde_json::from_str(&text::read(&path)?).with_context(|| path.display().to_string())?;
        let files = BTreeSet::from_iter(index.weight_map.into_values());
        ensure!(files.iter().all(|file| !file.contains('/')), "{} names a file in another folder", path.display());
        Ok((path, files.iter().map(|file| require(&self.name, file)).collect::<Result<_>>()?))
    }

    fn lacks_weights(&self) -> anyhow::Error {
        let name = &self.name;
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
            if let Some(path) = find(&self.name, file).context("--export needs all of the model's files")? {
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
        let tokenizer = text::read(&require(&self.name, "tokenizer.json")?)?;
        Ok(text::hex(Sha256::new_with_prefix(config.to_string()).chain_update(tokenizer)))
    }

    /// Tells the weights from those of other models: their name on the hub, or a hash that does not change with a folder's path.
    pub fn name_of_weights(&self) -> Result<String> {
        let Ok(entries) = fs::read_dir(&self.name) else { return Ok(self.name.clone()) };
        // The index is left out, and the parts need not be numbered as an export numbers them.
        let holds_tensors = |name: &str| name.starts_with("model") && name.ends_with(".safetensors");
        let files = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(holds_tensors));
        let hashes: BTreeSet<String> = files.map(|entry| file_hash(&entry.path())).collect::<Result<_>>()?;
        Ok(text::hex(Sha256::new_with_prefix(String::from_iter(hashes))))
    }

    fn json(&self, file: &str) -> Result<Value> {
        Ok(serde_json::from_str(&text::read(&require(&self.name, file)?)?)?)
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

/// transformers stores each expert of a stack by itself, with its number where this has a `*`.
pub fn by_expert(variable: &str) -> String {
    variable.replace(".experts.", ".experts.*.")
}

fn require(model: &str, file: &str) -> Result<PathBuf> {
    find(model, file)?.with_context(|| format!("the model {model} has no readable {file}"))
}

fn find(model: &str, file: &str) -> Result<Option<PathBuf>> {
    if !Path::new(model).is_dir() {
        return hub::fetch(model, file)
            .with_context(|| format!("cannot fetch {file} of {model} from the Hugging Face hub"));
    }
    let path = Path::new(model).join(file);
    let mut start = [0; LFS_POINTER.len()];
    if fs::File::open(&path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == LFS_POINTER {
        bail!("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in {model}", path.display());
    }
    Ok(path.exists().then_some(path))
}
