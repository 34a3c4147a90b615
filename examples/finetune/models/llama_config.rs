//! How the `config.json` of a Llama, a Mistral or a Qwen sets up the one model in `llama.rs`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::model::Activation;
use super::model::Family::{self, Llama, Mistral, Qwen2, Qwen3, Qwen3Moe};
use super::options::Options;
use super::qwen3_moe;
use super::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocab_size: i64,
    pub max_position_embeddings: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    pub num_attention_heads: i64,
    /// Each of these serves a group of query heads.
    pub num_key_value_heads: i64,
    pub head_dim: i64,
    pub hidden_act: Activation,
    pub rms_norm_eps: f64,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's queries and keys are normed.
    pub norms_heads: bool,
    /// The embedding's row that gets no gradient from the lookup.
    pub pad_token_id: Option<i64>,
    pub tie_word_embeddings: bool,
    windows: Windows,
    pub experts: Option<Box<qwen3_moe::Config>>,
    pub ignored_keys: Vec<String>,
}

impl Config {
    pub fn read(family: Family, mut options: Options) -> Result<Self> {
        // The defaults of transformers.
        let (vocab_size, positions, width, inner, layers, groups) = match family {
            Mistral => (32000, 131072, 4096, 14336, 32, Some(8)),
            Qwen2 | Qwen3 => (151936, 32768, 4096, 22016, 32, Some(32)),
            Qwen3Moe => (151936, 32768, 2048, 6144, 24, Some(4)),
            _ => (32000, 2048, 4096, 11008, 32, None),
        };
        let vocab_size = options.positive("vocab_size", vocab_size)?;
        let positions = options.positive("max_position_embeddings", positions)?;
        let width = options.positive("hidden_size", width)?;
        let layers = options.positive("num_hidden_layers", layers)?;
        let heads = options.positive("num_attention_heads", 32)?;
        let groups = options.positive_or_null("num_key_value_heads", groups)?.unwrap_or(heads);
        ensure!(heads % groups == 0, "num_key_value_heads, {groups}, must divide num_attention_heads, {heads}");
        let head_dim = options.positive_or_null("head_dim", (family == Qwen3).then_some(128))?.unwrap_or(width / heads);
        ensure!(head_dim > 0 && head_dim % 2 == 0, "head_dim must be even and positive, but is {head_dim}");
        let attention_bias = match family {
            Mistral | Qwen2 => options.fixed("attention_bias", family == Qwen2)?,
            _ => options.take("attention_bias", false)?,
        };
        Ok(Self {
            vocab_size,
            max_position_embeddings: positions,
            hidden_size: width,
            intermediate_size: options.positive("intermediate_size", inner)?,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: groups,
            head_dim,
            hidden_act: options.take("hidden_act", Activation::Silu)?,
            rms_norm_eps: options.take("rms_norm_eps", 1e-6)?,
            rope: Rope::read(&mut options, positions)?,
            qkv_bias: options.fixed("qkv_bias", attention_bias)?,
            out_bias: attention_bias && family != Qwen2,
            mlp_bias: family == Llama && options.take("mlp_bias", false)?,
            norms_heads: options.fixed("use_qk_norm", matches!(family, Qwen3 | Qwen3Moe))?,
            pad_token_id: padding_row(&mut options, vocab_size)?,
            tie_word_embeddings: options.take("tie_word_embeddings", false)?,
            windows: Windows::read(family, &mut options, layers)?,
            experts: (family == Qwen3Moe).then(|| qwen3_moe::Config::read(&mut options).map(Box::new)).transpose()?,
            ignored_keys: options.finish()?,
        })
    }

    /// How many tokens a query of this layer sees, itself included, if not all before it.
    pub fn window(&self, layer: i64) -> Option<i64> {
        self.windows.of(layer)
    }

    /// The settings of this layer's experts, if it has any.
    pub fn experts(&self, layer: i64) -> Option<&qwen3_moe::Config> {
        self.experts.as_deref().filter(|it| it.is_sparse(layer))
    }
}

/// A negative id counts from the end, as in PyTorch. Some early Llamas have -1.
fn padding_row(options: &mut Options, vocab_size: i64) -> Result<Option<i64>> {
    let Some(id) = options.take::<Option<i64>>("pad_token_id", None)? else { return Ok(None) };
    ensure!((-vocab_size..vocab_size).contains(&id), "pad_token_id, {id}, is beyond vocab_size, {vocab_size}");
    Ok(Some(id.rem_euclid(vocab_size)))
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
enum LayerType {
    #[serde(rename = "full_attention", alias = "attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
}

/// Which layers attend to a sliding window, and its size.
#[derive(Clone, Debug, PartialEq)]
struct Windows {
    size: Option<i64>,
    /// The layers from this one on slide, unless `listed` says otherwise.
    first: i64,
    /// `layer_types`, where it differs from that rule.
    listed: Option<Vec<LayerType>>,
}

impl Windows {
    fn read(family: Family, options: &mut Options, layers: i64) -> Result<Self> {
        let size = match family {
            Mistral => options.positive_or_null("sliding_window", Some(4096))?,
            Qwen2 | Qwen3 | Qwen3Moe if options.take("use_sliding_window", None)? == Some(true) => {
                options.positive_or_null("sliding_window", Some(4096))?
            }
            // The Qwens on the hub name a size that they do not use.
            Qwen2 | Qwen3 | Qwen3Moe => options.take::<Option<i64>>("sliding_window", None).map(|_| None)?,
            _ => None,
        };
        let first = match family {
            Qwen2 | Qwen3 => options.take("max_window_layers", 28)?,
            // This family's files on the hub have this key too, but transformers gives the window to all layers or to none.
            Qwen3Moe if size.is_some() => {
                options.ignore("max_window_layers");
                0
            }
            Qwen3Moe => options.take::<Option<i64>>("max_window_layers", None).map(|_| 0)?,
            _ => 0,
        };
        let by_rule = Self { size, first, listed: None };
        let Some(listed) = options.take::<Option<Vec<LayerType>>>("layer_types", None)? else { return Ok(by_rule) };
        let count = listed.len();
        ensure!(count as i64 == layers, "layer_types has {count} entries, but num_hidden_layers is {layers}");
        if (0..).zip(&listed).all(|(layer, &kind)| by_rule.of(layer).is_some() == (kind == LayerType::Sliding)) {
            return Ok(by_rule);
        }
        ensure!(
            matches!(family, Mistral | Qwen2 | Qwen3),
            "layer_types that change a layer's attention are not implemented for this model_type"
        );
        let switch = if family == Mistral { "" } else { " and use_sliding_window" };
        ensure!(size.is_some(), "layer_types has sliding_attention, which needs sliding_window{switch}");
        Ok(Self { listed: Some(listed), ..by_rule })
    }

    fn of(&self, layer: i64) -> Option<i64> {
        let listed = self.listed.as_ref().map(|listed| listed[layer as usize] == LayerType::Sliding);
        self.size.filter(|_| listed.unwrap_or(layer >= self.first))
    }
}
