//! What transformers reads beside `tokenizer.json`: more added tokens, the special tokens' names, and chat templates.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

use super::template::DEFAULT;

/// Reads one of a model's files, or gives `None` if the model has no such file.
pub type ModelFiles<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

#[derive(Default)]
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    pub fn read(files: ModelFiles) -> Result<Self> {
        let mut config = object(files, "tokenizer_config.json")?;
        // A config with this key has replaced the older file.
        if !config.contains_key("added_tokens_decoder") {
            config.extend(object(files, "special_tokens_map.json")?);
        }
        Ok(Self(config))
    }

    /// Adds the tokens that `tokenizer.json` lacks.
    pub fn add_tokens(&self, tokenizer: &mut Tokenizer) -> Result<()> {
        let mut numbered = BTreeMap::new();
        for (id, token) in self.0.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten() {
            let id: u32 = id.parse().with_context(|| format!("tokenizer_config.json: {id:?} is no token's id"))?;
            numbered.extend(added_token(token, false).map(|token| (id, token)));
        }
        let named = self.named().map(|(_, token)| token);
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.0.get(key)?.as_array());
        let listed = lists.into_iter().flatten().flatten().filter_map(|token| added_token(token, true));
        let known = tokenizer.get_added_vocabulary().get_vocab();
        let all = numbered.into_values().chain(named).chain(listed);
        let mut new: Vec<AddedToken> = Vec::new();
        for token in all.filter(|token| !known.contains_key(&token.content)) {
            if new.iter().all(|earlier| earlier.content != token.content) {
                new.push(token);
            }
        }
        tokenizer.add_tokens(&new);
        Ok(())
    }

    /// `bos_token` and its like. GPT-2 has these only as ids, in its `config.json`.
    pub fn special_tokens(&self, files: ModelFiles, tokenizer: &Tokenizer) -> Result<BTreeMap<String, String>> {
        let mut tokens = BTreeMap::from_iter(self.named().map(|(name, token)| (name.clone(), token.content)));
        let model = object(files, "config.json").unwrap_or_default();
        for name in ["bos_token", "eos_token"].into_iter().filter(|name| !self.0.contains_key(*name)) {
            let id = model.get(&format!("{name}_id")).and_then(|ids| ids.get(0).unwrap_or(ids).as_u64());
            tokens.extend(id.and_then(|id| tokenizer.id_to_token(id as u32)).map(|token| (name.into(), token)));
        }
        Ok(tokens)
    }

    /// The chat templates by name. A file of its own overrides the config.
    pub fn chat_templates(&self, files: ModelFiles) -> Result<BTreeMap<String, String>> {
        let stored = files("chat_template.jinja")?.map(Value::from);
        let mut templates = BTreeMap::new();
        match stored.as_ref().or(self.0.get("chat_template")) {
            Some(Value::String(source)) => templates.extend([(DEFAULT.into(), source.clone())]),
            Some(Value::Array(list)) => {
                let pair = |it: &Value| Some((it["name"].as_str()?.into(), it["template"].as_str()?.into()));
                templates.extend(list.iter().filter_map(pair));
            }
            other => ensure!(other.is_none_or(Value::is_null), "tokenizer_config.json: `chat_template` is no string"),
        }
        Ok(templates)
    }

    fn named(&self) -> impl Iterator<Item = (&String, AddedToken)> {
        const FIRST: [&str; 7] =
            ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
        // The order decides the ids of tokens that are new.
        let others = self.0.iter().filter(|(key, _)| key.ends_with("_token") && !FIRST.contains(&key.as_str()));
        let all = FIRST.into_iter().filter_map(|key| self.0.get_key_value(key)).chain(others);
        all.filter_map(|(name, token)| Some((name, added_token(token, true)?)))
    }
}

fn object(files: ModelFiles, file: &str) -> Result<Map<String, Value>> {
    let Some(json) = files(file)? else { return Ok(Map::new()) };
    serde_json::from_str(&json).with_context(|| format!("the model's {file} is no JSON object"))
}

/// A token is written as its text, or as an object with its `content` and settings.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.as_str().or(token["content"].as_str()).filter(|content| !content.is_empty())?;
    let flag = |name: &str, default: bool| token[name].as_bool().unwrap_or(default);
    let special = is_special || flag("special", false);
    let token = AddedToken::from(content, special).normalized(flag("normalized", !special));
    Some(token.single_word(flag("single_word", false)).lstrip(flag("lstrip", false)).rstrip(flag("rstrip", false)))
}
