//! What decides a run's losses. A checkpoint holds it, so that a resumed run is the same run on any mesh.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use chrono::NaiveDate;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tch_dtensor::checkpoint::Load;

use super::args::{Args, Precision};
use super::dpo::BETA;
use super::inputs::Inputs;
use super::optimizer::{Method, WEIGHT_DECAY};
use super::schedule::Decay;
use crate::data::rows::TooLong;
use crate::data::text::hex;
use crate::models::lora::Lora;
use crate::models::pretrained::{Pretrained, file_hash};

/// The name under which a checkpoint holds its [`Recipe`].
pub const RECIPE: &str = "flags";
/// Older checkpoints hold only a hash of each flag's value, under this name.
const HASHES: &str = "recipe";

#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    /// Where the model and the data were found. They may move, so runs are compared by the two hashes.
    model: String,
    /// The commit of a model on the hub.
    revision: Option<String>,
    text: Option<String>,
    #[serde(default)]
    data: Vec<String>,
    model_hash: String,
    /// Of the text, or of the rows.
    text_hash: String,
    batch: i64,
    seq: i64,
    lr: f64,
    warmup: u64,
    decay: Decay,
    steps: u64,
    #[serde(default)]
    settings: Settings,
    lora: Option<Lora>,
    /// The hash of the `--adapter` that the run began with.
    adapter: Option<String>,
    /// Whether the run trains by DPO, and so needs the weights and the adapter that it began with.
    #[serde(default)]
    has_reference: bool,
    /// Where that adapter was found.
    reference_adapter: Option<String>,
    /// The day that a chat template writes, for as long as the run lasts.
    date: Option<NaiveDate>,
    /// A default only, since a run may move to other hardware.
    precision: Precision,
    /// Names the run by all that it began with. It stays when the run is resumed.
    pub run: String,
    /// The pretrained weights that the run began with, if they are known.
    weights: Option<String>,
    /// The `--resume` of the command that began to save into this folder.
    resume: Option<String>,
}

/// The flags that a checkpoint may lack. Its run then had their defaults.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Settings {
    too_long: TooLong,
    seed: u64,
    optimizer: Method,
    weight_decay: f64,
    beta: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            too_long: TooLong::default(),
            seed: 0,
            optimizer: Method::default(),
            weight_decay: WEIGHT_DECAY,
            beta: BETA,
        }
    }
}

impl Settings {
    /// `--too-long` is left out, since it acts through the hash of the rows.
    fn flags(&self) -> Vec<(&'static str, Value)> {
        vec![
            ("--seed", json!(self.seed)),
            ("--optimizer", json!(self.optimizer)),
            ("--weight-decay", json!(self.weight_decay)),
            ("--beta", json!(self.beta)),
        ]
    }

    /// The flags in which these settings differ from the others.
    fn changes(&self, others: &Self) -> impl Iterator<Item = (&'static str, Value)> + use<> {
        self.flags().into_iter().zip(others.flags()).filter(|(ours, theirs)| ours != theirs).map(|(ours, _)| ours)
    }
}

impl Recipe {
    /// The recipe of a run that begins with the pretrained weights.
    pub fn new(args: &Args, pretrained: &Pretrained, inputs: &Inputs, date: NaiveDate) -> Result<Self> {
        let absolute = |path: &Path| std::path::absolute(path).map(|path| path.to_string_lossy().into_owned());
        // Hashing a folder's weights takes longer than loading them.
        let needs_weights = !args.only_generates() || args.resume.is_some() && pretrained.lora.is_some();
        let mut recipe = Self {
            model: pretrained.source.lasting_name()?,
            revision: pretrained.source.commit().map(str::to_owned),
            text: args.text.as_deref().map(absolute).transpose()?,
            data: args.data.iter().map(|path| absolute(path)).collect::<Result<_, _>>()?,
            model_hash: pretrained.hash()?,
            text_hash: inputs.hash.clone(),
            batch: args.batch,
            seq: args.seq,
            lr: args.lr,
            warmup: args.warmup,
            decay: args.decay,
            steps: args.steps,
            settings: Settings {
                too_long: args.too_long,
                seed: args.seed,
                optimizer: args.optimizer,
                weight_decay: args.weight_decay,
                beta: args.beta,
            },
            lora: pretrained.lora.clone(),
            adapter: pretrained.adapter.as_ref().map(|adapter| file_hash(&adapter.weights)).transpose()?,
            has_reference: inputs.has_pairs,
            reference_adapter: pretrained.adapter.as_ref().filter(|_| inputs.has_pairs).map(|it| it.name.clone()),
            date: Some(date),
            precision: args.precision,
            run: String::new(),
            weights: if needs_weights { Some(pretrained.name_of_weights()?) } else { None },
            resume: resume_flag(args),
        };
        recipe.run = recipe.name_run(json!([recipe.weights, decay_steps(args).1, args.precision]));
        Ok(recipe)
    }

    fn name_run(&self, origin: Value) -> String {
        let mut flags = Vec::from_iter(self.flags().into_iter().chain(self.settings.changes(&Settings::default())));
        flags.extend(self.lora.as_ref().map(|lora| ("--lora", json!([lora, self.adapter, self.revision]))));
        hex(Sha256::new_with_prefix(json!([flags, origin]).to_string()))
    }

    /// A flag in which this run's adapters, or the base that they need, differ from those of a `stored` run.
    fn lora_contradiction(&self, stored: Option<&Self>) -> Option<&'static str> {
        let theirs = stored.and_then(|stored| stored.lora.as_ref());
        let (Some(stored), Some(ours), Some(theirs)) = (stored, &self.lora, theirs) else {
            return (self.lora.is_some() || theirs.is_some()).then_some("--lora");
        };
        let differences = [
            ("--adapter", self.adapter.is_some() && self.adapter != stored.adapter),
            ("--lora", ours.rank != theirs.rank),
            ("--lora-alpha", ours.alpha != theirs.alpha),
            ("--lora-layers", ours.layers != theirs.layers),
            ("--model", self.weights != stored.weights),
            ("--revision", self.revision != stored.revision),
        ];
        differences.into_iter().find(|(_, differs)| *differs).map(|(flag, _)| flag)
    }

    /// A flag by which DPO would get another reference than the `stored` run had.
    fn reference_contradiction(&self, stored: &Self) -> Option<&'static str> {
        let differences = [
            ("--model", self.weights != stored.weights),
            ("--revision", self.revision != stored.revision),
            ("--adapter", self.adapter != stored.adapter),
        ];
        differences.into_iter().find(|(_, differs)| stored.has_reference && *differs).map(|(flag, _)| flag)
    }

    fn flags(&self) -> [(&'static str, Value); 7] {
        [
            ("--model", json!(self.model_hash)),
            (if self.data.is_empty() { "--text" } else { "--data" }, json!(self.text_hash)),
            ("--batch", json!(self.batch)),
            ("--seq", json!(self.seq)),
            ("--lr", json!(self.lr)),
            ("--warmup", json!(self.warmup)),
            ("--decay", json!(self.decay)),
        ]
    }
}

/// `--steps` changes the losses only through a decay.
fn decay_steps(args: &Args) -> (&'static str, Value) {
    ("--steps", json!((args.decay != Decay::None).then_some(args.steps)))
}

/// `--resume`, unless it names the `--save` folder.
fn resume_flag(args: &Args) -> Option<String> {
    args.resume.as_ref().filter(|_| !args.resumes_in_place()).map(|folder| folder.to_string_lossy().into_owned())
}

/// What a folder's checkpoint says of its run.
pub struct StoredRun {
    pub folder: PathBuf,
    pub step: u64,
    pub variables: Vec<String>,
    recipe: Option<Recipe>,
    hashes: Option<BTreeMap<String, i64>>,
}

impl StoredRun {
    pub fn read(folder: &Path) -> Result<Self> {
        let loaded = Load::new().read(folder)?;
        let (recipe, hashes) = (loaded.value(RECIPE)?, loaded.value(HASHES)?);
        Ok(Self { folder: folder.into(), step: loaded.step, variables: loaded.unmatched.unexpected, recipe, hashes })
    }

    pub fn has_recipe(&self) -> bool {
        self.recipe.is_some() || self.hashes.is_some()
    }

    pub fn date(&self) -> Option<NaiveDate> {
        self.recipe.as_ref()?.date
    }

    /// True if a command with this `--resume` wrote the checkpoint.
    pub fn was_resumed_as(&self, args: &Args) -> bool {
        self.recipe.as_ref().is_some_and(|recipe| recipe.resume == resume_flag(args))
    }

    /// Gives the flags that the command leaves out their stored values.
    pub fn complete(&self, args: &mut Args) -> Result<()> {
        let Some(stored) = self.recipe.clone() else { return Ok(()) };
        macro_rules! unless_given {
            ($stored:expr, $($flag:ident),*) => {
                $(if !args.is_given(stringify!($flag)) {
                    args.$flag = $stored.$flag;
                })*
            };
        }
        if args.revision.is_none() && (!args.is_given("model") || args.model == stored.model) {
            args.revision = stored.revision;
        }
        if args.lora.adapter.is_none()
            && args.lora.alpha.is_none()
            && args.lora.layers.is_empty()
            && !args.only_generates()
        {
            args.lora.adapter = stored.reference_adapter;
        }
        if let Some(lora) = &stored.lora {
            args.lora.default_to(lora);
        }
        unless_given!(stored, model, batch, seq, lr, warmup, decay, steps, precision);
        unless_given!(stored.settings, too_long, seed, optimizer, weight_decay, beta);
        args.is_completed = true;
        if args.text.is_none() && args.data.is_empty() {
            let flag = if stored.data.is_empty() { "--text" } else { "--data" };
            let gone = stored.text.iter().chain(&stored.data).find(|path| !Path::new(path).exists());
            if let Some(path) = gone.filter(|_| !args.only_generates()) {
                bail!("{} was trained on {path}, which is gone; give its new place to {flag}", self.folder.display());
            }
            args.text = stored.text.map(PathBuf::from);
            args.data = stored.data.into_iter().map(PathBuf::from).collect();
        }
        Ok(())
    }

    /// A flag in which the command contradicts this run. A decay may be stretched over more steps, and not cut short.
    pub fn contradiction(&self, args: &Args, recipe: &Recipe) -> Option<&'static str> {
        if args.only_generates() {
            let is_other_model = self.recipe.as_ref().is_some_and(|stored| stored.model_hash != recipe.model_hash);
            return recipe.lora_contradiction(self.recipe.as_ref()).or(is_other_model.then_some("--model"));
        }
        let settings = self.recipe.as_ref().map(|stored| stored.settings.clone()).unwrap_or_default();
        if let Some((flag, _)) = recipe.settings.changes(&settings).next() {
            return Some(flag);
        }
        if let Some(flag) = recipe.lora_contradiction(self.recipe.as_ref()) {
            return Some(flag);
        }
        if let Some(stored) = &self.recipe {
            let differing = recipe.flags().into_iter().zip(stored.flags()).find(|(ours, theirs)| ours != theirs);
            let cuts_decay = stored.decay != Decay::None && (self.step + 1..stored.steps).contains(&recipe.steps);
            let differing = differing.map(|((flag, _), _)| flag).or(recipe.reference_contradiction(stored));
            return differing.or(cuts_decay.then_some("--steps"));
        }
        // The hash of a model is that of its name, which a folder loses when it moves, so it can be overruled.
        let model = (!args.is_given("model") || !args.overwrite).then(|| ("--model", json!(args.model)));
        let steps = (!args.is_given("steps")).then(|| decay_steps(args));
        self.differing_hash(model.into_iter().chain(recipe.flags().into_iter().skip(1)).chain(steps))
    }

    /// As [`Self::contradiction`], and the command must also begin where this run began.
    pub fn difference(&self, args: &Args, recipe: &Recipe) -> Option<&'static str> {
        let of_start = match &self.recipe {
            Some(stored) if stored.resume != recipe.resume => Some("--resume"),
            Some(stored) if stored.resume.is_none() && stored.weights.is_some() && stored.weights != recipe.weights => {
                Some("--model")
            }
            Some(stored) if stored.resume.is_none() && stored.adapter != recipe.adapter => Some("--adapter"),
            Some(_) => None,
            None => self.differing_hash([("--model", json!(args.model)), ("--resume", json!(recipe.resume))]),
        };
        self.contradiction(args, recipe).or(of_start)
    }

    /// The recipe with which the command carries this run on.
    pub fn carried_on(&self, args: &Args, mut recipe: Recipe) -> Recipe {
        let Some(stored) = &self.recipe else {
            let folder = std::path::absolute(&self.folder).unwrap_or_default();
            return Recipe { run: recipe.name_run(json!(folder.to_string_lossy())), weights: None, ..recipe };
        };
        (recipe.run, recipe.weights, recipe.adapter) =
            (stored.run.clone(), stored.weights.clone(), stored.adapter.clone());
        if args.resumes_in_place() {
            recipe.resume = stored.resume.clone();
        }
        if recipe.steps <= self.step {
            recipe.steps = stored.steps;
        }
        recipe
    }

    fn differing_hash(&self, flags: impl IntoIterator<Item = (&'static str, Value)>) -> Option<&'static str> {
        let hashes = self.hashes.as_ref()?;
        let hash = |value: &Value| {
            let digest = Sha256::digest(value.to_string());
            i64::from_le_bytes(std::array::from_fn(|i| digest[i]))
        };
        flags.into_iter().find(|(flag, value)| hashes.get(*flag) != Some(&hash(value))).map(|(flag, _)| flag)
    }
}
