//! What to generate: a prompt's tokens, and the settings from the flags and the model's `generation_config.json`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use serde::Deserialize;
use serde_json::Value;

use super::sampling::Sampling;
use super::text_stream::decode;
use crate::data::labels::Labeller;
use crate::models::model::Config;
use crate::models::pretrained::Pretrained;
use crate::models::python_json;

const ANSWER_TOKENS: u64 = 256;
const SAMPLE_TOKENS: u64 = 40;
/// A sample draws from this many likeliest tokens.
const SAMPLE_CHOICES: i64 = 40;
/// The keys that change transformers' text and are not implemented.
const UNIMPLEMENTED: &str = "bad_words_ids begin_suppress_tokens epsilon_cutoff eta_cutoff forced_bos_token_id \
    forced_eos_token_id min_length min_new_tokens min_p no_repeat_ngram_size num_beams penalty_alpha sequence_bias \
    stop_strings suppress_tokens typical_p";

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationArgs {
    /// After the last step, answer this as a chat, or continue it if the model has no chat template; --steps 0 only generates
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "estimate")]
    pub prompt: Option<String>,
    /// Stop after so many tokens, if no end token comes [default: 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub max_new_tokens: Option<u64>,
    /// 0 takes the likeliest token, and more draws more freely [default: the model's if it samples, or else 0]
    #[arg(long, value_name = "X")]
    pub temperature: Option<f64>,
    /// Draw from the fewest likeliest tokens whose probabilities add up to this [default: the model's, or else 1]
    #[arg(long, value_name = "X")]
    pub top_p: Option<f64>,
}

impl GenerationArgs {
    pub fn check(&self) -> Result<()> {
        if let Some(temperature) = self.temperature {
            let is_valid = temperature.is_finite() && temperature >= 0.0;
            ensure!(is_valid, "--temperature {temperature} is not a finite number of at least 0");
        }
        if let Some(top_p) = self.top_p {
            ensure!(top_p > 0.0 && top_p <= 1.0, "--top-p {top_p} must be above 0 and at most 1");
        }
        Ok(())
    }
}

/// The keys of `generation_config.json`, which older models have in `config.json`.
#[derive(Deserialize)]
struct Stored {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    repetition_penalty: Option<f64>,
    bos_token_id: Option<i64>,
    eos_token_id: Option<Ids>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token's id, or a list of them")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

impl Stored {
    fn read(pretrained: &Pretrained) -> Result<Self> {
        let (file, json) = match pretrained.source.read("generation_config.json")? {
            Some(json) => ("generation_config.json", json),
            None => ("config.json", pretrained.source.read("config.json")?.unwrap_or_default()),
        };
        let stored: Self = python_json::parse(&json).with_context(|| format!("the model's {file}"))?;
        for (key, value) in [
            ("temperature", stored.temperature),
            ("top_p", stored.top_p),
            ("repetition_penalty", stored.repetition_penalty),
        ] {
            let is_valid = |value: f64| value > 0.0 || value == 0.0 && key != "repetition_penalty";
            ensure!(value.is_none_or(is_valid), "the model's {file}: {key} must be positive");
        }
        Ok(stored)
    }

    /// The unimplemented keys that are switched on.
    fn ignored_keys(&self) -> Vec<&'static str> {
        let is_on = |key: &&str| {
            let off = if ["num_beams", "typical_p"].contains(key) { 1.0 } else { 0.0 };
            self.others.get(*key).is_some_and(|value| !value.is_null() && value.as_f64() != Some(off))
        };
        UNIMPLEMENTED.split_whitespace().filter(is_on).collect()
    }
}

pub struct Request {
    pub prompt: Vec<i64>,
    /// Whether the new tokens are an answer, which begins a text of its own.
    pub is_chat: bool,
    /// What a user sees before the new text.
    pub heading: String,
    pub max_new_tokens: u64,
    pub end_tokens: Vec<i64>,
    pub sampling: Sampling,
    /// What the user is told before the first token.
    pub warning: Option<String>,
}

impl Request {
    /// The answer to `--prompt`. A model that has learnt from rows also stops at the `end_of_rows`.
    pub fn of_prompt(
        text: &str,
        flags: &GenerationArgs,
        pretrained: &Pretrained,
        labeller: &Labeller,
        end_of_rows: Option<i64>,
    ) -> Result<Self> {
        let (stored, is_chat) = (Stored::read(pretrained)?, labeller.has_template());
        let mut prompt = Vec::from_iter(labeller.prompt(text).context("--prompt")?.into_iter().map(i64::from));
        if prompt.is_empty() {
            let start = stored.bos_token_id.filter(|_| text.is_empty());
            prompt.push(start.ok_or_else(|| anyhow!("the tokenizer finds no token in --prompt"))?);
        }
        let (name, config) = (&pretrained.source.name, &pretrained.config);
        let (length, positions, vocabulary) = (prompt.len() as i64, config.positions(), config.vocabulary());
        ensure!(length <= positions, "--prompt has {length} tokens, but {name} takes at most {positions}");
        let fits = prompt.iter().all(|token| (0..vocabulary).contains(token));
        ensure!(fits, "the tokenizer of {name} gives tokens beyond the model's {vocabulary}");

        let mut end_tokens = match &stored.eos_token_id {
            Some(Ids::One(id)) => vec![*id],
            Some(Ids::Several(ids)) => ids.clone(),
            None => Vec::from_iter(labeller.end_token_id()),
        };
        end_tokens.extend(end_of_rows);
        let samples = stored.do_sample == Some(true) || flags.top_p.is_some();
        let sampling = Sampling {
            temperature: flags.temperature.unwrap_or(if samples { stored.temperature.unwrap_or(1.0) } else { 0.0 }),
            top_k: stored.top_k.filter(|&count| count > 0),
            top_p: flags.top_p.or(stored.top_p).unwrap_or(1.0),
            repetition_penalty: stored.repetition_penalty.unwrap_or(1.0),
        };
        let ignored = stored.ignored_keys().join(", ");
        Ok(Self {
            prompt,
            is_chat,
            heading: if is_chat { String::new() } else { text.into() },
            max_new_tokens: flags.max_new_tokens.unwrap_or(ANSWER_TOKENS),
            end_tokens,
            sampling,
            warning: (!ignored.is_empty()).then(|| format!("these generation settings have no effect here: {ignored}")),
        })
    }

    /// The sample that ends a run without `--prompt`. It continues the start of the data.
    pub fn of_sample(
        mut prompt: Vec<i64>,
        flags: &GenerationArgs,
        config: &Config,
        labeller: &Labeller,
        end_of_rows: Option<i64>,
    ) -> Result<Self> {
        prompt.truncate(config.positions() as usize);
        let room = config.positions() as u64 + 1 - prompt.len() as u64;
        let start = decode(labeller.tokenizer, &Vec::from_iter(prompt.iter().map(|&token| token as u32)))?;
        Ok(Self {
            prompt,
            is_chat: false,
            heading: format!("Sample:\n{start}"),
            max_new_tokens: flags.max_new_tokens.unwrap_or(SAMPLE_TOKENS.min(room)),
            end_tokens: Vec::from_iter(end_of_rows),
            sampling: Sampling {
                temperature: flags.temperature.unwrap_or(1.0),
                top_k: Some(SAMPLE_CHOICES),
                top_p: flags.top_p.unwrap_or(1.0),
                repetition_penalty: 1.0,
            },
            warning: None,
        })
    }
}
