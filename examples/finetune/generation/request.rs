//! What to generate: a prompt's tokens, and how the flags and the model's settings say to continue them.

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;

use super::bans::Bans;
use super::sampling::Sampling;
use super::settings::Settings;
use super::text_stream::decode;
use crate::data::labels::Labeller;
use crate::models::model::Config;
use crate::models::pretrained::Pretrained;

const ANSWER_TOKENS: u64 = 256;
const SAMPLE_TOKENS: u64 = 40;
/// A sample draws from this many likeliest tokens.
const SAMPLE_CHOICES: i64 = 40;

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationArgs {
    /// After the last step, answer this as a chat, or continue it if the model has no chat template; --steps 0 only generates
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "estimate")]
    pub prompt: Option<String>,
    /// Stop after so many tokens, if no end token comes [default: the model's limit, or else 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub max_new_tokens: Option<u64>,
    /// 0 takes the likeliest token, and more draws more freely; either leaves out the model's unimplemented settings, such as num_beams [default: the model's if it samples, or else 0]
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

pub struct Request {
    pub prompt: Vec<i64>,
    /// Whether the new tokens are an answer, which begins a text of its own.
    pub is_chat: bool,
    /// What a user sees before the new text.
    pub heading: String,
    pub max_new_tokens: u64,
    pub end_tokens: Vec<i64>,
    pub bans: Bans,
    pub sampling: Sampling,
    /// What the user is told before the first token.
    pub note: Option<String>,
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
        let (settings, is_chat) = (Settings::read(pretrained)?, labeller.has_template());
        let mut prompt = Vec::from_iter(labeller.prompt(text).context("--prompt")?.into_iter().map(i64::from));
        if prompt.is_empty() {
            let start = settings.start_token.filter(|_| text.is_empty());
            prompt.push(start.ok_or_else(|| anyhow!("the tokenizer finds no token in --prompt"))?);
        }
        let (name, config, file) = (&pretrained.source.name, &pretrained.config, &settings.file);
        let (length, positions, vocabulary) = (prompt.len() as i64, config.positions(), config.vocabulary());
        ensure!(length <= positions, "--prompt has {length} tokens, but {name} takes at most {positions}");
        let fits = prompt.iter().all(|token| (0..vocabulary).contains(token));
        ensure!(fits, "the tokenizer of {name} gives tokens beyond the model's {vocabulary}");

        let mut end_tokens = settings.end_tokens.clone().unwrap_or_else(|| Vec::from_iter(labeller.end_token_id()));
        end_tokens.extend(end_of_rows);
        let max_new_tokens = match (flags.max_new_tokens.or(settings.max_new_tokens), settings.max_length) {
            (Some(count), _) => count,
            (None, Some(most)) => {
                let cause = format!("--prompt has {length} tokens, and {file} sets max_length to {most}");
                ensure!(most > length as u64, "{cause}; give --max-new-tokens");
                most - length as u64
            }
            (None, None) => ANSWER_TOKENS,
        };
        let (stored, samples) = (settings.sampling, settings.do_sample || flags.top_p.is_some());
        let sampling = Sampling {
            temperature: flags.temperature.unwrap_or(if samples { stored.temperature } else { 0.0 }),
            top_p: flags.top_p.unwrap_or(stored.top_p),
            ..stored
        };
        let left_out = settings.unimplemented(&sampling).join(", ");
        ensure!(
            left_out.is_empty() || flags.temperature.is_some(),
            "{file} sets {left_out}, which this program does not implement; to decode without, give --temperature 0 for \
             greedy text, or a higher one to sample"
        );
        Ok(Self {
            bans: settings.bans(prompt.len(), &end_tokens),
            prompt,
            is_chat,
            heading: if is_chat { String::new() } else { text.into() },
            max_new_tokens,
            end_tokens,
            sampling,
            note: (!left_out.is_empty()).then(|| format!("--temperature decodes without {left_out} of {file}")),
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
            bans: Bans::default(),
            sampling: Sampling {
                temperature: flags.temperature.unwrap_or(1.0),
                top_k: Some(SAMPLE_CHOICES),
                top_p: flags.top_p.unwrap_or(1.0),
                min_p: 0.0,
                repetition_penalty: 1.0,
            },
            note: None,
        })
    }
}
