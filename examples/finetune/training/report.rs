//! What a run prints: JSON lines, or a progress bar and a sample.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use tch::{Device, Kind, Tensor};

use super::args::Args;
use super::job::Job;

const PROMPT_TOKENS: usize = 8;
const SAMPLE_TOKENS: usize = 40;
/// The sample draws from this many likeliest tokens.
const CHOICES: i64 = 40;

pub enum Progress {
    Silent,
    Json,
    Bar { bar: ProgressBar, tokens_per_step: i64, since: Instant },
}

impl Progress {
    pub fn new(args: &Args, first: u64, prints: bool) -> Result<Self> {
        if !prints || args.json {
            return Ok(if prints { Self::Json } else { Self::Silent });
        }
        let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
        let bar = ProgressBar::new(args.steps).with_style(style).with_position(first);
        bar.tick();
        Ok(Self::Bar { bar, tokens_per_step: args.batch * args.seq, since: Instant::now() })
    }

    pub fn step(&mut self, step: u64, loss: f64) -> Result<()> {
        match self {
            Self::Silent => {}
            Self::Json => json_line(step.into(), "loss", loss)?,
            Self::Bar { bar, tokens_per_step, since } => {
                let seconds = std::mem::replace(since, Instant::now()).elapsed().as_secs_f64();
                let message = format!("loss {loss:.4}  {:.0} tokens/s", *tokens_per_step as f64 / seconds);
                // A log file gets a line per step in place of the bar.
                if bar.is_hidden() {
                    eprintln!("step {}/{}  {message}", step + 1, bar.length().unwrap_or_default());
                }
                bar.set_message(message);
                bar.inc(1);
            }
        }
        Ok(())
    }

    /// The held-out text's loss after so many steps.
    pub fn held_out(&mut self, steps: u64, loss: f64) -> Result<()> {
        match self {
            Self::Silent => {}
            Self::Json => json_line(i128::from(steps) - 1, "held_out_loss", loss)?,
            Self::Bar { bar, since, .. } => {
                let all = bar.length().unwrap_or_default();
                bar.suspend(|| eprintln!("step {steps}/{all}  held-out loss {loss:.4}"));
                *since = Instant::now();
            }
        }
        Ok(())
    }

    pub fn finish(self) {
        if let Self::Bar { bar, .. } = self {
            bar.abandon();
        }
    }
}

fn json_line(step: i128, name: &str, loss: f64) -> Result<()> {
    let loss = serde_json::Value::from((loss * 1e6).round() / 1e6);
    Ok(writeln!(stdout(), r#"{{"step": {step}, "{name}": {loss}}}"#)?)
}

/// Continues the text's first tokens. `last_logits` gives plain logits, so with one seed all ranks draw alike.
pub fn sample(job: &Job, prints: bool, last_logits: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    if job.args.json {
        return Ok(());
    }
    let _guard = tch::no_grad_guard();
    tch::manual_seed(0);
    let mut tokens = job.tokens.first(PROMPT_TOKENS)?;
    for _ in 0..SAMPLE_TOKENS {
        let window = &tokens[tokens.len().saturating_sub(job.pretrained.config.positions() as usize)..];
        let logits = last_logits(&Tensor::from_slice(window).unsqueeze(0))?.to_device(Device::Cpu).squeeze_dim(0);
        let (scores, ids) = logits.topk(CHOICES.min(logits.size()[0]), 0, true, true);
        let drawn = scores.softmax(0, Kind::Float).f_multinomial(1, false);
        let drawn = drawn.map_err(|_| anyhow!("the trained model's logits are not finite; lower --lr"))?;
        tokens.push(ids.int64_value(&[drawn.int64_value(&[0])]));
    }
    if prints {
        let ids: Vec<u32> = tokens.into_iter().map(|token| token as u32).collect();
        let text = job.tokenizer.decode(&ids, true).map_err(|error| anyhow!("tokenizer: {error}"))?;
        // A model can emit control characters, which a terminal would obey.
        let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}");
        writeln!(stdout(), "Sample:\n{text}")?;
    }
    Ok(())
}
