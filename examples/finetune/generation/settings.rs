//! A model's `generation_config.json`, whose keys older models have in `config.json`.
//!
//! Each key that changes transformers' text is read here, or is among the [`UNIMPLEMENTED`]. The others choose a cache, what
//! `generate` returns, or speculative decoding, which keeps the text; or they tune a method that an unimplemented key switches on.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::bans::Bans;
use super::sampling::Sampling;
use crate::models::options::Options;
use crate::models::pretrained::Pretrained;
use crate::models::python_json;

/// transformers' default.
const TOP_K: i64 = 50;

/// Whether a value that is not `null` changes the text of this sampling.
type HasEffect = fn(&Value, &Sampling) -> bool;

const UNIMPLEMENTED: &[(&str, HasEffect)] = &[
    // Other ways to search.
    ("num_beams", |it, _| !is(it, 1.0)),
    ("constraints", |_, _| true),
    ("force_words_ids", |_, _| true),
    ("penalty_alpha", |it, sampling| !is(it, 0.0) && sampling.is_greedy() && sampling.top_k > Some(1)),
    ("dola_layers", |_, _| true),
    ("assistant_ensemble_weight", |_, _| true),
    ("num_return_sequences", |it, _| !is(it, 1.0)),
    // Changes to the prompt or the logits.
    ("token_healing", |it, _| *it != false),
    ("cache_implementation", |it, _| *it == "quantized"),
    ("guidance_scale", |it, _| !is(it, 1.0)),
    ("sequence_bias", |_, _| true),
    ("encoder_repetition_penalty", |it, _| !is(it, 1.0)),
    ("encoder_no_repeat_ngram_size", |it, _| !is(it, 0.0)),
    ("forced_bos_token_id", |_, _| true),
    ("forced_eos_token_id", |_, _| true),
    ("exponential_decay_length_penalty", |_, _| true),
    ("watermarking_config", |_, _| true),
    // Other ways to narrow a draw.
    ("top_h", |_, sampling| !sampling.is_greedy()),
    ("typical_p", |it, sampling| !is(it, 1.0) && !sampling.is_greedy()),
    ("epsilon_cutoff", |it, sampling| !is(it, 0.0) && !sampling.is_greedy()),
    ("eta_cutoff", |it, sampling| !is(it, 0.0) && !sampling.is_greedy()),
    // Other reasons to stop.
    ("stop_strings", |_, _| true),
    ("max_time", |_, _| true),
    ("is_assistant", |it, _| *it != false),
];

fn is(value: &Value, number: f64) -> bool {
    value.as_f64() == Some(number)
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a token's id, or a list of them")]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

pub struct Settings {
    /// The file's name, for messages.
    pub file: String,
    pub do_sample: bool,
    /// How tokens are drawn, if they are.
    pub sampling: Sampling,
    pub start_token: Option<i64>,
    pub end_tokens: Option<Vec<i64>>,
    pub max_new_tokens: Option<u64>,
    /// With the prompt.
    pub max_length: Option<u64>,
    min_new_tokens: Option<usize>,
    min_length: usize,
    no_repeat_ngram_size: usize,
    bad_words_ids: Vec<Vec<i64>>,
    suppress_tokens: Vec<i64>,
    begin_suppress_tokens: Vec<i64>,
    others: Options,
}

impl Settings {
    pub fn read(Pretrained { source, .. }: &Pretrained) -> Result<Self> {
        let (file, json) = match source.read("generation_config.json")? {
            Some(json) => ("generation_config.json", json),
            None => ("config.json", source.read("config.json")?.unwrap_or_default()),
        };
        let file = format!("{file} of {}", source.name);
        Self::parse(file.clone(), &json).context(file)
    }

    /// A `null` stands for the default, as an absent key does.
    fn parse(file: String, json: &str) -> Result<Self> {
        let mut keys = Options::new(python_json::parse(json)?, "");
        let sampling = Sampling {
            temperature: keys.take("temperature", None)?.unwrap_or(1.0),
            top_k: Some(keys.take("top_k", None)?.unwrap_or(TOP_K)).filter(|&count| count > 0),
            top_p: keys.take("top_p", None)?.unwrap_or(1.0),
            min_p: keys.take("min_p", None)?.unwrap_or(0.0),
            repetition_penalty: keys.take("repetition_penalty", None)?.unwrap_or(1.0),
        };
        ensure!(sampling.temperature >= 0.0, "temperature must not be negative");
        ensure!(sampling.top_p >= 0.0, "top_p must not be negative");
        ensure!((0.0..=1.0).contains(&sampling.min_p), "min_p must be from 0 to 1");
        ensure!(sampling.repetition_penalty > 0.0, "repetition_penalty must be positive");
        Ok(Self {
            file,
            do_sample: keys.take("do_sample", None)?.unwrap_or_default(),
            sampling,
            start_token: keys.take("bos_token_id", None)?,
            end_tokens: keys.take("eos_token_id", None)?.map(|ids| match ids {
                Ids::One(id) => vec![id],
                Ids::Several(ids) => ids,
            }),
            max_new_tokens: keys.positive_or_null("max_new_tokens", None)?.map(|count| count as u64),
            max_length: keys.take("max_length", None)?,
            min_new_tokens: keys.take("min_new_tokens", None)?,
            min_length: keys.take("min_length", None)?.unwrap_or_default(),
            no_repeat_ngram_size: keys.take("no_repeat_ngram_size", None)?.unwrap_or_default(),
            bad_words_ids: keys.take("bad_words_ids", None)?.unwrap_or_default(),
            suppress_tokens: keys.take("suppress_tokens", None)?.unwrap_or_default(),
            begin_suppress_tokens: keys.take("begin_suppress_tokens", None)?.unwrap_or_default(),
            others: keys,
        })
    }

    /// For a text that follows a `prompt` of so many tokens.
    pub fn bans(&self, prompt: usize, end_tokens: &[i64]) -> Bans {
        let mut sequences = self.bad_words_ids.clone();
        // transformers does not take an end token for a bad word.
        sequences.retain(|word| !end_tokens.iter().any(|&end| word == &[end]));
        sequences.extend(self.suppress_tokens.iter().map(|&token| vec![token]));
        let min_length = self.min_new_tokens.map_or(self.min_length, |count| prompt.saturating_add(count));
        let mut until = Vec::from_iter(end_tokens.iter().map(|&token| (token, min_length)));
        until.extend(self.begin_suppress_tokens.iter().map(|&token| (token, prompt + 1)));
        Bans { ngram_size: self.no_repeat_ngram_size, sequences, until }
    }

    /// The keys that would change the text of this `sampling`, and are not implemented.
    pub fn unimplemented(&self, sampling: &Sampling) -> Vec<&'static str> {
        let mut keys = Vec::new();
        for &(key, has_effect) in UNIMPLEMENTED {
            let value = self.others.peek(key);
            if !value.is_null() && has_effect(value, sampling) {
                keys.push(key);
            }
        }
        keys
    }
}
