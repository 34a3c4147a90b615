//! A run's inputs, fetched and checked before the ranks start.

use anyhow::{Context, Result, ensure};
use tch::Tensor;
use tokenizers::Tokenizer;

use super::args::{Args, Hardware};
use super::recipe::Recipe;
use super::start::{Saved, Start};
use crate::data::text::Text;
use crate::data::tokens::Tokens;
use crate::models::export::Exporter;
use crate::models::pretrained::Pretrained;

/// Inputs and targets on the CPU, with their share of a loss.
pub type MicroBatch = (Tensor, Tensor, f64);

pub struct Job {
    pub args: Args,
    pub pretrained: Pretrained,
    pub exporter: Option<Exporter>,
    pub tokenizer: Tokenizer,
    pub tokens: Tokens,
    held_out: Option<Tokens>,
    pub start: Start,
}

/// Reads the model's config, and checks that the step which the flags describe suits it.
pub fn open_model(args: &Args) -> Result<Pretrained> {
    let Args { batch, seq, accumulate, pp, ref model, .. } = *args;
    ensure!(accumulate <= batch, "--accumulate {accumulate} is more than the {batch} windows of --batch");
    let pretrained = Pretrained::open(model, args.revision.as_deref())?;
    let (positions, layers) = (pretrained.config.positions(), pretrained.config.layers());
    ensure!(seq <= positions, "--seq {seq} is too long: {model} takes at most {positions} tokens");
    ensure!(i64::from(pp) <= layers + 1, "--pp {pp} is more than the {layers} blocks and the head of {model}");
    ensure!(!args.ep || pretrained.config.has_experts(), "--ep: {model} has no experts");
    Ok(pretrained)
}

impl Job {
    pub fn new(mut args: Args) -> Result<Self> {
        let saved = Saved::find(&mut args)?;
        let Args { steps, batch, seq, lr, .. } = args;
        ensure!(lr.is_finite() && lr >= 0.0, "--lr {lr} is not a finite number of at least 0");
        ensure!(args.device == Hardware::Cpu || tch::Cuda::is_available(), "--device cuda: libtorch finds no GPU");
        ensure!(args.device == Hardware::Cuda || !args.share_gpu, "--share-gpu needs --device cuda");
        let needed = [batch as usize, seq as usize].into_iter().try_fold(steps.max(1) as usize, usize::checked_mul);
        let needed =
            needed.and_then(|count| count.checked_add(1)).with_context(|| format!("--steps {steps} is too many"))?;
        let (text, held_out) = (
            Text::open(args.text.as_deref())?,
            args.held_out.as_deref().map(|path| Text::open(Some(path))).transpose()?,
        );

        let mut pretrained = open_model(&args)?;
        // Check now that the folders are writable, so that no training is lost to a failed save.
        for folder in args.save.iter().chain(&args.export) {
            let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            probe.with_context(|| format!("cannot write into the folder {}", folder.display()))?;
        }
        let tokenizer = pretrained.tokenizer()?;
        let start = saved.start(&args, Recipe::new(&args, &pretrained, &text)?)?;
        let encode = |text, needed| {
            let (tokens, vocabulary) = (Tokens::of(&tokenizer, text, needed)?, pretrained.config.vocabulary());
            let model = &args.model;
            ensure!(
                tokens.greatest() < vocabulary,
                "the tokenizer of {model} gives tokens beyond the model's {vocabulary}"
            );
            Ok(tokens)
        };
        let (tokens, held_out) =
            (encode(&text, needed)?, held_out.as_ref().map(|it| encode(it, usize::MAX)).transpose()?);
        if let Some(count) = held_out.as_ref().map(Tokens::len) {
            ensure!(count > seq as usize, "--held-out has only {count} tokens; it needs more than the {seq} of --seq");
        }
        pretrained.follow_stored_tensors(start.checkpoint.as_ref().map(|run| &run.variables[..]))?;
        let exporter = Exporter::new(&args, &pretrained, &start)?;
        Ok(Self { args, pretrained, exporter, tokenizer, tokens, held_out, start })
    }

    /// A step's batch in `--accumulate` parts.
    pub fn micro_batches(&self, step: u64) -> Result<Vec<MicroBatch>> {
        let Args { batch, seq, accumulate, .. } = self.args;
        let split = |tokens: Tensor| tokens.tensor_split(accumulate, 0);
        let [inputs, targets] = self.tokens.windows(step * batch as u64, batch, seq)?.map(split);
        let with_share = |(inputs, targets): (Tensor, Tensor)| {
            let share = inputs.size()[0] as f64 / batch as f64;
            (inputs, targets, share)
        };
        Ok(inputs.into_iter().zip(targets).map(with_share).collect())
    }

    /// Whether the held-out loss is measured after so many steps, while more are to come.
    pub fn is_held_out_due(&self, steps: u64) -> bool {
        steps < self.args.steps && self.args.held_out_every.is_some_and(|every| steps.is_multiple_of(every))
    }

    /// All whole windows of the held-out text, if there is one.
    pub fn held_out(&self) -> Option<impl Iterator<Item = Result<MicroBatch>>> {
        let Args { batch, seq, accumulate, .. } = self.args;
        let tokens = self.held_out.as_ref()?;
        let (windows, at_once) = ((tokens.len() as i64 - 1) / seq, (batch as u64).div_ceil(accumulate as u64) as i64);
        Some((0..windows).step_by(at_once as usize).map(move |first| {
            let count = at_once.min(windows - first);
            let [inputs, targets] = tokens.windows(first as u64, count, seq)?;
            Ok((inputs, targets, count as f64 / windows as f64))
        }))
    }
}
