//! Where a run begins, by its flags and by the checkpoints in the `--resume` and `--save` folders.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use chrono::NaiveDate;

use super::args::Args;
use super::recipe::{Recipe, StoredRun};

/// This empty file stays beside a checkpoint until the command that wrote it has done everything, the export included.
pub const UNFINISHED: &str = "unfinished";

pub fn has_checkpoint(folder: &Path) -> bool {
    folder.join("checkpoint.json").exists()
}

pub struct Start {
    /// `None` for the pretrained weights.
    pub checkpoint: Option<StoredRun>,
    pub recipe: Recipe,
    /// What the run finds in the `--save` folder.
    pub saved: Found,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Found {
    Nothing,
    OwnRun,
    /// Another run, which `--overwrite` allows this one to replace.
    OtherRun,
}

/// The run in the `--save` folder, if there is one.
pub struct Saved(Option<StoredRun>);

impl Saved {
    /// Also gives a command with `--resume` the flags of the run that it resumes.
    pub fn find(args: &mut Args) -> Result<Self> {
        if let Some(mark) = args.save.as_ref().map(|folder| folder.join(UNFINISHED)) {
            let is_foreign = mark.metadata().is_ok_and(|mark| mark.len() > 0);
            ensure!(
                args.overwrite || !is_foreign,
                "{} is not this program's; move it, or --save elsewhere",
                mark.display()
            );
        }
        let saved = Self(args.save.as_deref().filter(|it| has_checkpoint(it)).map(StoredRun::read).transpose()?);
        // A command that is repeated may find that the folder which it first resumed has been deleted.
        match saved.0.as_ref().filter(|run| args.resume.is_some() && is_open(run, args) && run.was_resumed_as(args)) {
            Some(run) => run.complete(args)?,
            None => {
                if let Some(run) = saved.resumed(args)? {
                    run.complete(args)?;
                }
            }
        }
        Ok(saved)
    }

    /// The day on which the run began, if the command may carry one on.
    pub fn date(&self, args: &Args) -> Result<Option<NaiveDate>> {
        match &self.0 {
            Some(run) if args.resumes_in_place() || is_open(run, args) && run.was_resumed_as(args) => Ok(run.date()),
            _ => Ok(self.resumed(args)?.and_then(|run| run.date())),
        }
    }

    /// Refuses a command that would change or replace a run.
    pub fn start(self, args: &Args, recipe: Recipe) -> Result<Start> {
        let (saved, resumed) = match &self.0 {
            None => (Found::Nothing, self.resumed(args)?),
            Some(run) if args.resumes_in_place() || Self::carries_on(run, args, &recipe)? => (Found::OwnRun, self.0),
            Some(_) => (Found::OtherRun, self.resumed(args)?),
        };
        let Some(run) = resumed else { return Ok(Start { checkpoint: None, recipe, saved }) };
        let name = run.folder.display();
        if let Some(flag) = run.contradiction(args, &recipe) {
            let remedy = "or, for another recipe, --export the run and give that to --model";
            bail!("{name} holds a run with another {flag}; give the same, {remedy}");
        }
        let may_replace = run.has_recipe() || !args.resumes_in_place() || args.overwrite;
        ensure!(may_replace, "{name} holds a run of unknown flags; give them with --overwrite, or --save elsewhere");
        Ok(Start { recipe: run.carried_on(args, recipe), checkpoint: Some(run), saved })
    }

    /// Whether the command carries on from the run in its `--save` folder. Otherwise it replaces that run, or is refused.
    fn carries_on(run: &StoredRun, args: &Args, recipe: &Recipe) -> Result<bool> {
        let other = match run.difference(args, recipe) {
            Some(flag) => format!("a run with another {flag}"),
            None if !run.has_recipe() => "a run of unknown flags".into(),
            None if !is_open(run, args) => "a finished run".into(),
            None => return Ok(true),
        };
        let remedy = "give it to --resume to carry on from it, --save elsewhere, or replace it with --overwrite";
        ensure!(args.overwrite, "{} holds {other}; {remedy}", run.folder.display());
        Ok(false)
    }

    /// The run that `--resume` names.
    fn resumed(&self, args: &Args) -> Result<Option<StoredRun>> {
        // A command that a scheduler repeats has nothing to resume the first time.
        if self.0.is_none() && args.resumes_in_place() && args.save_every.is_some() {
            return Ok(None);
        }
        args.resume.as_deref().map(StoredRun::read).transpose()
    }
}

/// Whether the same command goes on from this run, without `--resume`.
fn is_open(run: &StoredRun, args: &Args) -> bool {
    run.folder.join(UNFINISHED).exists() || args.save_every.is_some()
}
