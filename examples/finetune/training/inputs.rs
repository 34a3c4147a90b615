//! The data that the flags name, as the model's tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use chrono::NaiveDate;
use tokenizers::Tokenizer;

use super::args::Args;
use crate::data::dataset::{Dataset, Packed, Sizes, Windows};
use crate::data::json_rows::has_json_extension;
use crate::data::labels::Labeller;
use crate::data::rows::{Rows, begins_with_row};
use crate::data::template::Template;
use crate::data::text::Text;
use crate::data::tokenizer_config::TokenizerConfig;
use crate::data::tokens::Tokens;
use crate::generation::request::Request;
use crate::models::pretrained::Pretrained;

pub struct Inputs {
    pub tokenizer: Tokenizer,
    /// `None` if the run only generates.
    pub training: Option<Box<dyn Dataset>>,
    pub held_out: Option<Box<dyn Dataset>>,
    /// Identifies the training data.
    pub hash: String,
    /// Whether the run trains on preferences.
    pub has_pairs: bool,
    /// What is generated after the last step.
    pub request: Option<Request>,
    /// Whether `--text` names what `--data` should.
    pub is_text_of_rows: bool,
    /// What rank 0 tells the user before the first step.
    pub notes: Vec<String>,
}

impl Inputs {
    /// Also sets `--steps`, if that follows from the epochs. Templates that write the date get this one.
    pub fn open(args: &mut Args, pretrained: &Pretrained, date: NaiveDate) -> Result<Self> {
        let held_out_text = held_out_text(&args.held_out)?;
        let has_rows = !args.data.is_empty() || !args.held_out.is_empty() && held_out_text.is_none();
        let needs_template = has_rows || args.generation.prompt.is_some();
        let (files, mut notes) = (|file: &str| pretrained.source.read(file), Vec::new());
        let mut tokenizer = pretrained.tokenizer()?;
        let config = match TokenizerConfig::read(&files) {
            // A text seldom has such tokens, and an offline cache need not have their file.
            Err(error) if !needs_template && !Path::new(&args.model).is_dir() => {
                notes.push(format!("warning: only the tokens of tokenizer.json are known: {error:#}"));
                TokenizerConfig::default()
            }
            config => config?,
        };
        config.add_tokens(&mut tokenizer)?;
        let special_tokens = config.special_tokens(&files, &tokenizer)?;
        let templates = if needs_template { config.chat_templates(&files)? } else { Default::default() };
        let labeller = Labeller::new(&tokenizer, Template::new(&templates, &special_tokens, date)?, &special_tokens);

        let (batch, seq, micro_batches) = (args.batch as usize, args.seq as usize, args.accumulate as usize);
        let sizes = Sizes { batch, seq, micro_batches, unit: args.cp.into() };
        let mut pack = |flag: &str, paths: &[PathBuf]| {
            let seq = args.seq_of_rows(pretrained.config.positions()) as usize;
            let rows = Rows::open(paths, &labeller, seq, args.too_long)?;
            notes.extend(summary(flag, &rows, args.json));
            anyhow::Ok(Packed::new(rows, Sizes { seq, ..sizes }, args.seed))
        };
        let packed =
            if args.data.is_empty() || args.only_generates() { None } else { Some(pack("--data", &args.data)?) };
        let has_pairs = packed.as_ref().is_some_and(|packed| packed.rows.are_pairs);
        let beta_fits = has_pairs || !args.is_given("beta") || args.only_generates();
        ensure!(beta_fits, "--beta needs --data with rows that have `chosen` and `rejected`");
        let held_out: Option<Box<dyn Dataset>> = match held_out_text {
            Some(text) => {
                let tokens = Tokens::of(&tokenizer, &text, usize::MAX)?;
                let count = tokens.len();
                ensure!(count > seq, "--held-out has only {count} tokens; it needs more than the {seq} of --seq");
                Some(Box::new(Windows { tokens, sizes }))
            }
            None if args.held_out.is_empty() => None,
            None => {
                let packed = pack("--held-out", &args.held_out)?;
                let cause = "their loss compares the model with the one that a run on such --data began with";
                ensure!(
                    has_pairs || !packed.rows.are_pairs,
                    "--held-out has preferences, but --data has none; {cause}"
                );
                Some(Box::new(packed))
            }
        };
        let mut is_text_of_rows = false;
        let (hash, training): (_, Option<Box<dyn Dataset>>) = match packed {
            Some(packed) => {
                if let Some(epochs) = args.epochs.or((!args.is_set("steps")).then_some(1)) {
                    args.steps = packed.steps_of(epochs, if args.is_given("steps") { args.steps } else { u64::MAX });
                }
                (packed.rows.hash.clone(), Some(Box::new(packed)))
            }
            None if args.only_generates() => (String::new(), None),
            None => {
                ensure!(args.epochs.is_none(), "--epochs needs the rows of --data; a --text runs for --steps");
                let text = Text::open(args.text.as_deref())?;
                let is_jsonl = args.text.as_deref().and_then(Path::extension).is_some_and(|it| it == "jsonl");
                is_text_of_rows = is_jsonl || begins_with_row(&text);
                let tokens = Tokens::of(&tokenizer, &text, tokens_needed(args)?)?;
                (text.hash, Some(Box::new(Windows { tokens, sizes })))
            }
        };
        let (model, vocabulary) = (&args.model, pretrained.config.vocabulary());
        let fits = held_out.iter().chain(&training).all(|data| data.greatest() < vocabulary);
        ensure!(fits, "the tokenizer of {model} gives tokens beyond the model's {vocabulary}");
        let (flags, end_of_rows) = (&args.generation, labeller.end_token_id().filter(|_| !args.data.is_empty()));
        let request = match (&flags.prompt, &training) {
            (Some(text), _) => Some(Request::of_prompt(text, flags, pretrained, &labeller, end_of_rows)?),
            (None, Some(data)) if !args.json => {
                Some(Request::of_sample(data.prompt()?, flags, &pretrained.config, &labeller, end_of_rows)?)
            }
            _ => None,
        };
        Ok(Self { tokenizer, training, held_out, hash, has_pairs, request, is_text_of_rows, notes })
    }
}

/// The text that `--held-out` names, or `None` if it names rows or nothing.
fn held_out_text(paths: &[PathBuf]) -> Result<Option<Text>> {
    let Some(path) = paths.first().filter(|path| !path.is_dir() && !has_json_extension(path)) else { return Ok(None) };
    let text = Text::open(Some(path))?;
    if begins_with_row(&text) {
        return Ok(None);
    }
    if paths.len() > 1 {
        bail!("--held-out takes one text or any files of rows, but {} is a text among several", path.display());
    }
    Ok(Some(text))
}

/// How far into a text the steps reach.
fn tokens_needed(args: &Args) -> Result<usize> {
    let Args { steps, batch, seq, .. } = *args;
    let needed = [batch as usize, seq as usize].into_iter().try_fold(steps.max(1) as usize, usize::checked_mul);
    needed.and_then(|count| count.checked_add(1)).with_context(|| format!("--steps {steps} is too many"))
}

/// Rows that lose tokens are reported even where the output is otherwise quiet.
fn summary(flag: &str, rows: &Rows, is_quiet: bool) -> Option<String> {
    let Rows { counted, cut, dropped, .. } = *rows;
    let tokens: u64 = rows.lengths.iter().map(|&length| u64::from(length)).sum();
    let (count, what) = (rows.lengths.len() / rows.per_item(), if rows.are_pairs { "pairs for DPO" } else { "rows" });
    let kept = format!("{flag}: {count} {what}, {tokens} tokens to read, {counted} to predict");
    match cut + dropped {
        0 => (!is_quiet).then_some(kept),
        _ => Some(format!("{kept}; of the rows longer than --seq, {cut} were cut and {dropped} dropped")),
    }
}
