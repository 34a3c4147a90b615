//! A run's checkpoints: which one it carries on from, and when it writes the next.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tch::Tensor;
use tch::nn::VarStore;
use tch_dtensor::checkpoint::{Load, Save, Saving};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Reduce, World};

use crate::args::Args;
use crate::schedule::Decay;

/// The name under which a checkpoint holds its `Recipe`.
const RECIPE: &str = "recipe";
/// This file lies beside a checkpoint until the command that wrote it has done everything, the export included.
const UNFINISHED: &str = "unfinished";

/// The flags that decide the losses, each with a hash of its value. Commands that agree on them are one run, on any mesh.
type Recipe = BTreeMap<String, i64>;

/// Rank 0's recipe, since hosts may have the model under different paths. `text` is a hash of the text.
fn recipe(args: &Args, text: &str, world: &World) -> Result<Recipe> {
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
    let hash = |value: &Value| {
        let digest = Sha256::digest(value.to_string());
        i64::from_le_bytes(std::array::from_fn(|i| digest[i]))
    };
    let hashes = flags.each_ref().map(|(_, value)| if world.rank() == 0 { hash(value) } else { 0 });
    let hashes = Tensor::f_from_slice(&hashes)?.f_to_device(world.device())?;
    world.mesh(&[("all", world.size())])?.all_reduce(&hashes, "all", Reduce::Sum)?;
    Ok(flags.into_iter().map(|(flag, _)| flag.into()).zip(Vec::<i64>::try_from(hashes)?).collect())
}

fn resumes_in_place(args: &Args) -> bool {
    let resolved = |folder: &Option<PathBuf>| folder.as_ref()?.canonicalize().ok();
    resolved(&args.resume).is_some_and(|resume| Some(resume) == resolved(&args.save))
}

/// Where a run begins, by the flags and by what the `--save` folder holds.
pub struct Start {
    /// `None` for the pretrained weights.
    pub checkpoint: Option<PathBuf>,
    /// Whether that was found in `--save`, and so has to be this run's own.
    is_found: bool,
    /// Whether `--save` holds a finished run, which only another finished one may replace.
    replaces: bool,
}

impl Start {
    pub fn of(args: &Args) -> Self {
        let given = Self { checkpoint: args.resume.clone(), is_found: false, replaces: false };
        match args.save.as_ref().filter(|folder| folder.join("checkpoint.json").exists()) {
            // A command that a scheduler repeats has nothing to resume the first time.
            None if resumes_in_place(args) && args.save_every.is_some() => Self { checkpoint: None, ..given },
            None => given,
            Some(_) if resumes_in_place(args) => given,
            Some(folder) if args.save_every.is_some() || folder.join(UNFINISHED).exists() => {
                Self { checkpoint: Some(folder.clone()), is_found: true, ..given }
            }
            Some(_) => Self { replaces: true, ..given },
        }
    }

    /// The names of the checkpoint's variables.
    pub fn variables(&self) -> Result<Option<Vec<String>>> {
        self.checkpoint.as_ref().map(|folder| Ok(Load::new().read(folder)?.unmatched.unexpected)).transpose()
    }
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
    folder: Option<&'a Path>,
    world: &'a World,
    recipe: Recipe,
    /// Whether a signal makes the run save. Otherwise it kills it.
    listens: bool,
    underway: Option<Saving>,
}

impl<'a> Saver<'a> {
    /// Fails if the checkpoint that was found is another run's. `text` is a hash of the text.
    pub fn new(args: &'a Args, start: &Start, text: &str, world: &'a World) -> Result<Self> {
        let folder = args.save.as_deref();
        let recipe = folder.map(|_| recipe(args, text, world)).transpose()?.unwrap_or_default();
        let saver = Self { folder, world, recipe, listens: folder.is_some() && !start.replaces, underway: None };
        // Signals are caught from the first question on.
        saver.should_stop()?;
        let tell = |message: String| (world.rank() == 0).then(|| eprintln!("{message}"));
        if let Some(folder) = folder.filter(|_| start.is_found) {
            let (loaded, name) = (Load::new().read(folder)?, folder.display());
            let remedy = "give it to --resume to carry on from it, or --save elsewhere";
            let stored = loaded.value::<Recipe>(RECIPE)?;
            let stored = stored.with_context(|| format!("{name} holds a checkpoint of unknown flags; {remedy}"))?;
            if let Some((flag, _)) = saver.recipe.iter().find(|(flag, hash)| stored.get(*flag) != Some(hash)) {
                bail!("{name} holds a run with another {flag}; {remedy}");
            }
            tell(format!("carrying on from step {} in {name}", loaded.step));
        } else if let Some(name) = folder.filter(|_| start.replaces).map(Path::display) {
            tell(format!(
                "warning: {name} holds a finished run, which stays until this one ends; a signal saves nothing"
            ));
        }
        Ok(saver)
    }

    pub fn should_stop(&self) -> Result<bool> {
        Ok(self.listens && self.world.should_stop()?)
    }

    /// Saves the state before `step`, and returns as soon as that is copied.
    pub fn start(&mut self, vs: &VarStore, optimizer: &AdamW, step: u64) -> Result<()> {
        if let Some((folder, save)) = self.prepare(vs, optimizer, step)? {
            self.underway = Some(save.start(folder)?);
        }
        Ok(())
    }

    /// Saves the state before `step`, and returns when that is on the disk.
    pub fn write(&mut self, vs: &VarStore, optimizer: &AdamW, step: u64) -> Result<()> {
        Ok(self.prepare(vs, optimizer, step)?.map_or(Ok(()), |(folder, save)| save.write(folder))?)
    }

    /// Waits for the save that is under way, and fails if that has.
    pub fn wait(&mut self) -> Result<()> {
        Ok(self.underway.take().map_or(Ok(()), Saving::finish)?)
    }

    /// Says that the command has done everything.
    pub fn mark_finished(&self) -> Result<()> {
        self.with_mark(|path| fs::remove_file(path))
    }

    fn prepare<'b>(
        &mut self,
        vs: &'b VarStore,
        optimizer: &'b AdamW,
        step: u64,
    ) -> Result<Option<(&'a Path, Save<'b>)>> {
        self.wait()?;
        self.with_mark(|path| fs::write(path, ""))?;
        let save = Save::new(step).store("", vs, Some(optimizer)).value(RECIPE, &self.recipe);
        Ok(self.folder.map(|folder| (folder, save)))
    }

    fn with_mark(&self, change: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let Some(path) = self.folder.filter(|_| self.world.rank() == 0).map(|it| it.join(UNFINISHED)) else {
            return Ok(());
        };
        change(&path).with_context(|| format!("cannot write {}", path.display()))
    }
}
