//! Reads and writes a run's checkpoints.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tch::Tensor;
use tch::nn::VarStore;
use tch_dtensor::checkpoint::{Load, Save, Saving};
use tch_dtensor::optim::Optimizer;
use tch_dtensor::{Reduce, World};

use super::job::Job;
use super::recipe::{RECIPE, Recipe};
use super::start::{Found, UNFINISHED, has_checkpoint};
use crate::models::pretrained::Pretrained;

/// Rank 0's recipe, since hosts may have the model and the data under different paths.
fn broadcast(recipe: &Recipe, world: &World) -> Result<Recipe> {
    let mesh = world.mesh(&[("all", world.size())])?;
    let mut bytes = Vec::new();
    if world.rank() == 0 {
        ciborium::into_writer(recipe, &mut bytes)?;
    }
    let length = Tensor::from(bytes.len() as i64).f_to_device(world.device())?;
    mesh.all_reduce(&length, "all", Reduce::Sum)?;
    bytes.resize(i64::try_from(length)? as usize, 0);
    let bytes = Tensor::f_from_slice(&bytes)?.f_to_device(world.device())?;
    mesh.all_reduce(&bytes, "all", Reduce::Sum)?;
    Ok(ciborium::from_reader(&Vec::<u8>::try_from(bytes)?[..])?)
}

fn claim(folder: &Path) -> Result<File> {
    let path = folder.join(UNFINISHED);
    let mark = File::options().append(true).create(true).open(&path);
    let mark = mark.with_context(|| format!("cannot write {}", path.display()))?;
    let is_taken = matches!(mark.try_lock(), Err(TryLockError::WouldBlock)) || has_checkpoint(folder);
    ensure!(!is_taken, "another run is saving into {}; --save elsewhere", folder.display());
    Ok(mark)
}

/// Returns the checkpoint's step. It refuses a checkpoint of a larger model, of which a save would keep only a part.
pub fn resume(
    folder: &Path,
    pretrained: &Pretrained,
    vs: &mut VarStore,
    optimizer: Option<&mut dyn Optimizer>,
) -> Result<u64> {
    // The cast shortens the trait object's lifetime to that of the other borrows.
    let optimizer = optimizer.map(|optimizer| optimizer as &mut dyn Optimizer);
    let loaded = Load::new().store("", vs, optimizer).only(|name| pretrained.trains(name)).read(folder)?;
    match loaded.unmatched.unexpected.first() {
        Some(name) => bail!("{} holds {name:?}, which this model lacks; give the same --model", folder.display()),
        None => Ok(loaded.step),
    }
}

/// Writes a run's checkpoints, one at a time. Without `--save` it does nothing.
pub struct Saver<'a> {
    folder: Option<&'a Path>,
    pretrained: &'a Pretrained,
    world: &'a World,
    recipe: Recipe,
    /// Rank 0's lock on a folder that was empty, so that runs which start together do not share it.
    _claim: Option<File>,
    underway: Option<Saving>,
}

impl<'a> Saver<'a> {
    pub fn new(job: &'a Job, world: &'a World) -> Result<Self> {
        let Job { args, pretrained, start, .. } = job;
        let folder = args.save.as_deref();
        let recipe = if folder.is_some() { broadcast(&start.recipe, world)? } else { start.recipe.clone() };
        let first_ranks_folder = folder.filter(|_| world.rank() == 0);
        let _claim = match first_ranks_folder {
            Some(folder) if start.saved == Found::Nothing => Some(claim(folder)?),
            _ => None,
        };
        let saver = Self { folder, pretrained, world, recipe, _claim, underway: None };
        // The first call of `should_stop` installs the signal handlers.
        saver.should_stop()?;
        match (first_ranks_folder.map(Path::display), start.saved, &start.checkpoint) {
            (Some(name), Found::OwnRun, Some(run)) => eprintln!("carrying on from step {} in {name}", run.step),
            (Some(name), Found::OtherRun, _) => eprintln!("the first save will replace the run in {name}"),
            _ => {}
        }
        Ok(saver)
    }

    /// Without a folder to save into, a signal kills the run.
    pub fn should_stop(&self) -> Result<bool> {
        Ok(self.folder.is_some() && self.world.should_stop()?)
    }

    /// Saves the state before `step`, and returns as soon as that is copied.
    pub fn start(&mut self, vs: &VarStore, optimizer: &dyn Optimizer, step: u64) -> Result<()> {
        if let Some((folder, save)) = self.prepare(vs, optimizer, step)? {
            self.underway = Some(save.start(folder)?);
        }
        Ok(())
    }

    /// Saves the state before `step`, and returns when that is on the disk.
    pub fn write(&mut self, vs: &VarStore, optimizer: &dyn Optimizer, step: u64) -> Result<()> {
        if let Some((folder, save)) = self.prepare(vs, optimizer, step)? {
            save.write(folder)?;
        }
        Ok(())
    }

    /// Waits for the save that is under way, and returns its error if it has failed.
    pub fn wait(&mut self) -> Result<()> {
        if let Some(saving) = self.underway.take() {
            saving.finish()?;
        }
        Ok(())
    }

    /// Removes the [`UNFINISHED`] marker, once the command has done everything.
    pub fn mark_finished(&self) -> Result<()> {
        self.with_mark(|path| fs::remove_file(path))
    }

    fn prepare<'b>(
        &mut self,
        vs: &'b VarStore,
        optimizer: &'b dyn Optimizer,
        step: u64,
    ) -> Result<Option<(&'a Path, Save<'b>)>>
    where
        'a: 'b,
    {
        self.wait()?;
        self.with_mark(|path| fs::write(path, ""))?;
        let pretrained = self.pretrained;
        let save = Save::new(step).store("", vs, Some(optimizer)).only(|name| pretrained.trains(name));
        let save = save.value(RECIPE, &self.recipe);
        Ok(self.folder.map(|folder| (folder, save)))
    }

    fn with_mark(&self, change: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
        let Some(path) = self.folder.filter(|_| self.world.rank() == 0).map(|it| it.join(UNFINISHED)) else {
            return Ok(());
        };
        change(&path).with_context(|| format!("cannot write {}", path.display()))
    }
}
