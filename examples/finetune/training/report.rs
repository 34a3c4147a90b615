//! What a run prints: JSON lines, or a progress bar and a chart.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::args::Args;
use super::chart::{self, Point};
use super::dpo::Rewards;
use super::job::Job;
use super::metrics::{Metrics, Record};
use crate::data::batch::MicroBatch;

pub struct Progress<'a> {
    args: &'a Args,
    output: Output,
    metrics: Option<Metrics>,
    /// When the current step began.
    since: Instant,
    losses: Vec<Point>,
    held_out_losses: Vec<Point>,
}

enum Output {
    Silent,
    Json,
    Bar(ProgressBar),
}

impl<'a> Progress<'a> {
    /// Only the rank that `prints` writes anything.
    pub fn new(job: &'a Job, first: u64, prints: bool) -> Result<Self> {
        let (args, (losses, held_out_losses)) = (&job.args, Default::default());
        let mut progress =
            Self { args, output: Output::Silent, metrics: None, since: Instant::now(), losses, held_out_losses };
        if !prints {
            return Ok(progress);
        }
        if let Some(path) = &args.metrics {
            let (metrics, earlier) = Metrics::open(path, &job.start.recipe.run, first, args.overwrite)?;
            for record in earlier {
                progress.keep(record)?;
            }
            progress.metrics = Some(metrics);
        }
        job.pretrained.warn_of_ignored_keys();
        for note in &job.inputs.notes {
            eprintln!("{note}");
        }
        progress.output = Output::Json;
        if !args.json {
            let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
            let bar = ProgressBar::new(args.steps).with_style(style).with_position(first);
            bar.tick();
            progress.output = Output::Bar(bar);
        }
        Ok(progress)
    }

    pub fn step(
        &mut self,
        step: u64,
        batches: &[(MicroBatch, f64)],
        loss: f64,
        grad_norm: f64,
        rewards: Option<Rewards>,
    ) -> Result<()> {
        let tokens: usize = batches.iter().map(|(batch, _)| batch.tokens).sum();
        let counted_tokens = batches.iter().map(|(batch, _)| batch.counted).sum();
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        let (lr, tokens_per_second) = (self.args.lr_at(step), tokens as f64 / seconds);
        self.keep(Record::Step { step, loss, lr, grad_norm, tokens, counted_tokens, tokens_per_second, rewards })?;
        match &self.output {
            Output::Silent => {}
            Output::Json => json_line(step.into(), "loss", loss)?,
            Output::Bar(bar) => {
                let message = format!("loss {loss:.4}{}  {tokens_per_second:.0} tokens/s", in_words(rewards));
                // A log file gets a line per step in place of the bar.
                if bar.is_hidden() {
                    eprintln!("step {}/{}  {message}", step + 1, self.args.steps);
                }
                bar.set_message(message);
                bar.inc(1);
            }
        }
        Ok(())
    }

    /// The held-out loss after so many steps, if it was measured.
    pub fn held_out(&mut self, steps: u64, loss: Option<f64>, rewards: Option<Rewards>) -> Result<()> {
        let Some(loss) = loss else { return Ok(()) };
        self.keep(Record::HeldOut { step: steps as i64 - 1, held_out_loss: Some(loss), rewards })?;
        match &self.output {
            Output::Silent => {}
            Output::Json => json_line(i128::from(steps) - 1, "held_out_loss", loss)?,
            Output::Bar(bar) => {
                let (last, rewards) = (self.args.steps, in_words(rewards));
                bar.suspend(|| eprintln!("step {steps}/{last}  held-out loss {loss:.4}{rewards}"));
            }
        }
        self.since = Instant::now();
        Ok(())
    }

    pub fn finish(self) {
        if let Output::Bar(bar) = self.output {
            bar.abandon();
            if let Some(chart) = chart::draw(&self.losses, &self.held_out_losses) {
                eprintln!("\n{chart}");
            }
        }
    }

    /// Notes a record for the chart, and in the file of metrics.
    fn keep(&mut self, record: Record) -> Result<()> {
        let steps = (record.step() + 1) as u64;
        match record {
            Record::Step { loss, .. } => self.losses.push((steps, loss)),
            Record::HeldOut { held_out_loss, .. } => self.held_out_losses.extend(held_out_loss.map(|it| (steps, it))),
        }
        self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.write(record))
    }
}

fn in_words(rewards: Option<Rewards>) -> String {
    let Some(Rewards { reward_margin, reward_accuracy, .. }) = rewards else { return String::new() };
    format!("  margin {reward_margin:.3}  accuracy {:.0}%", 100.0 * reward_accuracy)
}

fn json_line(step: i128, name: &str, loss: f64) -> Result<()> {
    let loss = serde_json::Value::from((loss * 1e6).round() / 1e6);
    Ok(writeln!(stdout(), r#"{{"step": {step}, "{name}": {loss}}}"#)?)
}
