//! A run's checkpoints: which one it carries on from, and when it writes the next.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tch::nn::VarStore;
use tch_dtensor::checkpoint::{Load, Save, Saving};
use tch_dtensor::optim::AdamW;

use crate::args::Args;
use crate::schedule::Decay;

/// The name under which a checkpoint holds its `Run`.
const RUN: &str = "finetune";

/// The flags that decide the losses, with their values. Two commands that agree on them are one run, on any mesh.
pub type Recipe = BTreeMap<String, Value>;

#[derive(Deserialize, Serialize)]
struct Run {
    recipe: Recipe,
    /// Whether it had taken all its steps.
    is_finished: bool,
}

/// `text` is a hash of the text.
pub fn recipe(args: &Args, text: &str) -> Recipe {
    let flags = [
        ("--model", json!(args.model)),
        ("--text", json!(text)),
        ("--batch", json!(args.batch)),
        ("--seq", json!(args.seq)),
        ("--lr", json!(args.lr)),
        ("--warmup", json!(args.warmup)),
        ("--decay", json!(args.decay)),
        ("--steps", json!((args.decay != Decay::None).then_some(args.steps))),
        ("--resume", json!(args.resume.as_ref().filter(|_| !resumes_in_place(args)).map(|it| it.to_string_lossy()))),
    ];
    flags.into_iter().map(|(flag, value)| (flag.into(), value)).collect()
}

fn resumes_in_place(args: &Args) -> bool {
    let resolved = |folder: &Option<PathBuf>| folder.as_ref()?.canonicalize().ok();
    resolved(&args.resume).is_some_and(|resume| Some(resume) == resolved(&args.save))
}

/// The checkpoint that the run starts from, if any. That is the one in `--save` if the same command has been cut short.
pub fn start(args: &Args, recipe: &Recipe) -> Result<Option<PathBuf>> {
    let Some(folder) = args.save.as_ref().filter(|folder| folder.join("checkpoint.json").exists()) else {
        // A command that a scheduler repeats has nothing to resume the first time.
        return Ok(args.resume.clone().filter(|_| !(resumes_in_place(args) && args.save_every.is_some())));
    };
    if resumes_in_place(args) {
        return Ok(Some(folder.clone()));
    }
    let run = Load::new().read(folder)?.value::<Run>(RUN)?;
    if args.save_every.is_none() && run.as_ref().is_none_or(|run| run.is_finished) {
        return Ok(args.resume.clone());
    }
    let other = match &run {
        Some(run) => match recipe.iter().find(|(flag, value)| run.recipe.get(*flag) != Some(value)) {
            Some((flag, _)) => format!("a run with another {flag}"),
            None => return Ok(Some(folder.clone())),
        },
        None => "a checkpoint of unknown flags".into(),
    };
    bail!("{} holds {other}; give it to --resume to carry on from it, or --save elsewhere", folder.display())
}

/// The names of a checkpoint's variables.
pub fn variables_in(folder: &Path) -> Result<Vec<String>> {
    Ok(Load::new().read(folder)?.unmatched.unexpected)
}

/// Returns the checkpoint's step. It refuses a checkpoint of a larger model, of which a save would keep only a part.
pub fn resume(folder: &Path, vs: &mut VarStore, optimizer: &mut AdamW) -> Result<u64> {
    let loaded = Load::new().store("", vs, Some(optimizer)).read(folder)?;
    match loaded.unmatched.unexpected.first() {
        Some(name) => bail!("{} holds {name:?}, which this model lacks; give the same --model", folder.display()),
        None => Ok(loaded.step),
    }
}

/// Writes a run's checkpoints, one at a time. Without `--save` it does nothing.
pub struct Saver<'a> {
    args: &'a Args,
    recipe: &'a Recipe,
    underway: Option<Saving>,
}

impl<'a> Saver<'a> {
    pub fn new(args: &'a Args, recipe: &'a Recipe) -> Self {
        Self { args, recipe, underway: None }
    }

    /// Saves the state before `step`, and returns as soon as that is copied.
    pub fn start(&mut self, vs: &VarStore, optimizer: &AdamW, step: u64) -> Result<()> {
        self.finish()?;
        self.underway = self.args.save.as_ref().map(|it| self.contents(vs, optimizer, step).start(it)).transpose()?;
        Ok(())
    }

    /// Saves the state before `step`, and returns when that is on the disk.
    pub fn write(&mut self, vs: &VarStore, optimizer: &AdamW, step: u64) -> Result<()> {
        self.finish()?;
        Ok(self.args.save.iter().try_for_each(|folder| self.contents(vs, optimizer, step).write(folder))?)
    }

    /// Waits for the save that is under way, and fails if that has.
    pub fn finish(&mut self) -> Result<()> {
        Ok(self.underway.take().map_or(Ok(()), Saving::finish)?)
    }

    fn contents<'b>(&self, vs: &'b VarStore, optimizer: &'b AdamW, step: u64) -> Save<'b> {
        let run = Run { recipe: self.recipe.clone(), is_finished: step >= self.args.steps };
        Save::new(step).store("", vs, Some(optimizer)).value(RUN, &run)
    }
}
