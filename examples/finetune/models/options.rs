//! The keys of a `config.json`. A family takes those that it implements, and each other key is refused, reported or ignored.

use std::fmt::Display;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::python_json;

/// Keys that cannot change a loss, by kind. A `*` at one end stands for any text.
const HARMLESS: [&str; 7] = [
    // Where the file came from.
    "_* *_version architectures name_or_path dtype torch_dtype is_llama_config unsloth_* transformers.js_config",
    // Tokens. The recipe adds no special ones.
    "*_token_id tokenizer_class prefix",
    // The recipe has no dropout, and draws no weights.
    "*_dropout *_dropout_prob *_pdrop initializer_range",
    // How transformers runs a model, and what it returns.
    "attn_implementation use_flash_att* experts_implementation base_model_* pretraining_tp gradient_checkpointing use_cache \
     chunk_size_feed_forward reorder_and_upcast_attn return_dict output_attentions output_hidden_states output_past \
     is_decoder torchscript use_bfloat16 tf_legacy_loss",
    // Heads for other tasks.
    "id2label label2id num_labels problem_type finetuning_task task_specific_params summary_*",
    // Generation.
    "max_length min_length *_new_tokens do_sample early_stopping num_beams num_beam_groups temperature top_k top_p \
     min_p typical_p *_penalty *_ngram_size *_cutoff bad_words_ids *suppress_tokens num_return_sequences output_scores \
     return_dict_in_generate remove_invalid_values num_assistant_tokens* assistant_* target_lookbehind \
     cache_implementation",
    // Left over from the first releases of GPT-2 and Llama.
    "n_ctx predict_special_tokens max_sequence_length",
];

/// A key with one of these words in its name sets up a part of some model, so it is refused unless it is switched off.
const PARTS: &str = "act activation alibi attention attn bias causal clip dim embd embed embedding embeddings encoder \
    expert experts ffn gate head heads hidden kv layer layernorm layers logit logits lora mlp moe mrope multiplier norm \
    position positions proj pruned qk qkv residual rope rotary router scale scaling sliding softcapping tie weights window";

/// The value with which a key changes nothing.
fn neutral_value(key: &str) -> Value {
    match key {
        "is_causal" | "use_rope" | "rope" | "rotary" => json!(true),
        "partial_rotary_factor" | "rotary_pct" | "attention_factor" => json!(1),
        "n_special" => json!(0),
        "pruned_heads" | "per_layer_config" => json!({}),
        _ => json!(false),
    }
}

/// The keys of a JSON object that nothing has taken yet.
pub struct Options {
    left: Map<String, Value>,
    /// What messages put before a key, such as `rope_parameters.`.
    prefix: String,
    ignored: Vec<String>,
}

impl Options {
    pub fn new(left: Map<String, Value>, prefix: &str) -> Self {
        Self { left, prefix: prefix.into(), ignored: Vec::new() }
    }

    /// The key's value, or `default` if it is absent. A `null` is a value, which only an `Option` takes.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        if let Some(number) = python_json::not_finite(self.peek(key)) {
            bail!("{} must be finite, but is {number}", self.name(key));
        }
        self.left.remove(key).map_or(Ok(default), serde_json::from_value).with_context(|| self.name(key))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key, None)?.with_context(|| format!("{} is missing", self.name(key)))
    }

    pub fn positive<T: DeserializeOwned + Default + Display + PartialOrd>(
        &mut self,
        key: &str,
        default: T,
    ) -> Result<T> {
        let value = self.take(key, default)?;
        ensure!(value > T::default(), "{} must be positive, but is {value}", self.name(key));
        Ok(value)
    }

    pub fn positive_or_null(&mut self, key: &str, default: Option<i64>) -> Result<Option<i64>> {
        self.take(key, default)?.map(|value| self.positive(key, value)).transpose()
    }

    /// A size that has two names. Where a file has both, transformers takes the alias.
    pub fn aliased(&mut self, key: &str, alias: &str, default: i64) -> Result<i64> {
        let value = self.positive(key, default)?;
        self.positive(alias, value)
    }

    /// Takes a key of other families, which must say what this one does anyway.
    pub fn fixed(&mut self, key: &str, value: bool) -> Result<bool> {
        let found = self.take(key, None)?.unwrap_or(value);
        ensure!(found == value, "{} = {found} is not implemented for this model_type", self.name(key));
        Ok(value)
    }

    /// Takes a key that looks as if it mattered, but that transformers does not read here. The user is told.
    pub fn ignore(&mut self, key: &str) {
        if self.left.remove(key).is_some_and(|value| !value.is_null()) {
            self.ignored.push(self.name(key));
        }
    }

    /// Reads an object within this one. Whatever `read` leaves of it is judged as in `finish`.
    pub fn within<T>(&mut self, key: &str, read: impl FnOnce(&mut Self, &mut Self) -> Result<T>) -> Result<T> {
        let mut inner = Self::new(self.take(key, None)?.unwrap_or_default(), &format!("{key}."));
        let value = read(self, &mut inner)?;
        self.ignored.extend(inner.finish()?);
        Ok(value)
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.left.get(key).unwrap_or(&Value::Null)
    }

    /// Refuses any key that is left and could change the model. Returns the keys that the user should hear of.
    pub fn finish(mut self) -> Result<Vec<String>> {
        for (key, value) in &self.left {
            let neutral = neutral_value(key);
            let is_neutral = *value == neutral || value.as_f64().is_some_and(|it| Some(it) == neutral.as_f64());
            if value.is_null() || is_neutral || is_harmless(key) {
                continue;
            }
            match key.as_str() {
                "quantization_config" | "compression_config" => {
                    bail!("{key}: the model is quantized; use its floating-point original")
                }
                "auto_map" => bail!("auto_map names the model's own Python code, which is not implemented"),
                _ if key == "configuration_files" || names_a_part(key) => {
                    let value = python_json::not_finite(value).map_or(value.to_string(), str::to_owned);
                    bail!("{} = {value} is not implemented for this model_type", self.name(key))
                }
                _ => self.ignored.push(self.name(key)),
            }
        }
        Ok(self.ignored)
    }

    fn name(&self, key: &str) -> String {
        format!("{}{}", self.prefix, key.escape_debug())
    }
}

fn is_harmless(key: &str) -> bool {
    HARMLESS.iter().flat_map(|kind| kind.split_whitespace()).any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => key == pattern,
    })
}

fn names_a_part(key: &str) -> bool {
    key.split('_').any(|word| PARTS.split_whitespace().any(|part| part == word))
}
