//! The folder of an exported model or adapter: whether it may be written, and all that goes into it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tch::nn::VarStore;
use tch::{Kind, Tensor};
use tch_dtensor::checkpoint::Export;
use tch_dtensor::{Placement, Plan, World, deferred};

use super::model::Model;
use super::pretrained::{Pretrained, SETTINGS, by_expert, file_hash};
use super::{lora, peft};
use crate::training::args::{Args, Precision};
use crate::training::start::Start;

const MANIFEST: &str = "finetune_export.json";
/// An exported model has none of these, but transformers would read those of another model as a part of it.
const STALE: [&str; 7] = [
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "additional_chat_templates",
    peft::CONFIG,
];

/// Tells a run's own export from any other folder.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    /// As in the run's recipe.
    run: String,
    step: u64,
    /// The hash of each file, as of the last export that was completed.
    files: BTreeMap<String, String>,
    /// Whether a later export has begun to replace the weights.
    is_pending: bool,
}

pub struct Exporter {
    folder: PathBuf,
    /// All but the weights, by name. They are fetched first, so that the end of a long run needs no network.
    settings: BTreeMap<&'static str, String>,
    kind: Kind,
    file_size: u64,
    run: String,
    step: u64,
    overwrites: bool,
    is_own_model: bool,
    /// Whether only the adapters are exported.
    is_adapter: bool,
}

impl Exporter {
    /// `None` without `--export`. Fails if the export would replace what is not this run's.
    pub fn new(args: &Args, pretrained: &Pretrained, start: &Start) -> Result<Option<Self>> {
        let Some(folder) = args.export.clone() else { return Ok(None) };
        let dtype = match args.export_dtype {
            Precision::F32 => "float32",
            Precision::Bf16 => "bfloat16",
        };
        let is_own_model = Path::new(&args.model).canonicalize().ok() == Some(folder.canonicalize()?);
        let (mut settings, lora) = (pretrained.settings(dtype)?, pretrained.lora.as_ref().filter(|_| !args.lora.merge));
        if let Some(lora) = lora {
            ensure!(!is_own_model, "{} is the --model, which the adapter needs; --export elsewhere", folder.display());
            // With a config.json, transformers would take the folder for a whole model.
            settings.retain(|file, _| !["config.json", "generation_config.json"].contains(file));
            settings.insert(peft::CONFIG, peft::config_text(lora, &pretrained.config, &pretrained.source)?);
        }
        let exporter = Self {
            is_own_model,
            is_adapter: lora.is_some(),
            folder,
            settings,
            kind: args.export_dtype.kind(),
            file_size: args.export_file_size,
            run: start.recipe.run.clone(),
            step: start.checkpoint.as_ref().map_or(0, |run| run.step).max(args.steps),
            overwrites: args.overwrite,
        };
        exporter.check_folder()?;
        Ok(Some(exporter))
    }

    /// Every rank calls this, and rank 0 writes the files.
    pub fn write(&self, pretrained: &Pretrained, model: &mut dyn Model, vs: &VarStore, world: &World) -> Result<()> {
        let is_first_rank = world.rank() == 0;
        let failed = || format!("cannot export to {}", self.folder.display());
        if is_first_rank {
            // The folder may have changed during the run, and a run on this host may be checking it too.
            let _turn = File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder));
            self.check_folder()?;
            self.write_manifest(self.manifest().files, true).with_context(failed)?;
        }
        if self.is_adapter {
            let tensors = peft::tensors(model, self.kind)?;
            if is_first_rank {
                Tensor::write_safetensors(&tensors, self.folder.join(peft::WEIGHTS)).with_context(failed)?;
            }
        } else if pretrained.lora.is_some() {
            self.write_model(&self.merged(pretrained, model, world)?)?;
        } else {
            self.write_model(vs)?;
        }
        if is_first_rank {
            self.write_settings().with_context(failed)?;
        }
        Ok(())
    }

    fn write_model(&self, vs: &VarStore) -> Result<()> {
        Ok(Export::new(vs).rename(by_expert).kind(self.kind).max_file_size(self.file_size).write(&self.folder)?)
    }

    /// The pretrained weights plus the adapters' products, sharded over all ranks. The weights are read anew, since the run
    /// may hold them rounded.
    fn merged(&self, pretrained: &Pretrained, tuned: &mut dyn Model, world: &World) -> Result<VarStore> {
        let mut vs = VarStore::new(world.device());
        vs.set_kind(self.kind);
        let mut base = deferred(|| pretrained.config.build(&vs.root()));
        Plan::new("all").place("*", Placement::Shard(0)).apply(&mut vs, &world.mesh(&[("all", world.size())])?)?;
        pretrained.load(&vs)?;
        lora::merge(tuned, &mut *base)?;
        Ok(vs)
    }

    fn check_folder(&self) -> Result<()> {
        if self.overwrites {
            return Ok(());
        }
        let (name, remedy) = (self.folder.display(), "--export elsewhere, or replace it with --overwrite");
        ensure!(!self.is_own_model, "{name} is the --model; {remedy}");
        let manifest = self.manifest();
        ensure!(
            !manifest.is_pending || manifest.run == self.run,
            "another run has begun to export to {name}; {remedy}"
        );
        for file in self.model_files()? {
            let path = self.folder.join(&file);
            let is_ours = manifest.is_pending && holds_weights(&file)
                || manifest.files.get(&file).is_some_and(|hash| file_hash(&path).is_ok_and(|it| it == *hash))
                || self.settings.get(&*file).is_some_and(|ours| fs::read(&path).is_ok_and(|it| it == ours.as_bytes()));
            ensure!(is_ours, "{name} holds a {file} that this run did not write; {remedy}");
            if holds_weights(&file) && (manifest.run != self.run || manifest.step > self.step) {
                bail!("{name} holds the export of another run, or of a later step; {remedy}");
            }
        }
        let is_foreign = manifest.run.is_empty() && self.folder.join(MANIFEST).exists();
        ensure!(!is_foreign, "{name} holds a {MANIFEST} that this run did not write; {remedy}");
        Ok(())
    }

    /// The names of the files in the folder that an export replaces or removes, sorted.
    fn model_files(&self) -> Result<Vec<String>> {
        let (mut names, has_adapter) =
            (Vec::new(), self.is_adapter || self.manifest().files.contains_key(peft::WEIGHTS));
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let is_stale = STALE.contains(&&*name) && !self.is_own_model;
            if Export::replaces(&name) || SETTINGS.contains(&&*name) || is_stale || name == peft::WEIGHTS && has_adapter
            {
                names.push(name);
            }
        }
        names.sort();
        Ok(names)
    }

    fn write_settings(&self) -> Result<()> {
        for (file, content) in &self.settings {
            self.replace(file, content)?;
        }
        let mut files = BTreeMap::new();
        for file in self.model_files()? {
            let path = self.folder.join(&file);
            let is_new_weights = if self.is_adapter { file == peft::WEIGHTS } else { Export::replaces(&file) };
            if is_new_weights || self.settings.contains_key(&*file) {
                files.insert(file, file_hash(&path)?);
            } else if path.is_dir() {
                fs::remove_dir_all(path)?;
            } else {
                fs::remove_file(path)?;
            }
        }
        self.write_manifest(files, false)
    }

    fn manifest(&self) -> Manifest {
        let stored = fs::read(self.folder.join(MANIFEST)).unwrap_or_default();
        serde_json::from_slice(&stored).unwrap_or_default()
    }

    fn write_manifest(&self, files: BTreeMap<String, String>, is_pending: bool) -> Result<()> {
        let manifest = Manifest { run: self.run.clone(), step: self.step, files, is_pending };
        self.replace(MANIFEST, &serde_json::to_string_pretty(&manifest)?)
    }

    /// Replaces a file atomically, and keeps its permissions.
    fn replace(&self, file: &str, content: &str) -> Result<()> {
        let path = self.folder.join(file);
        let usual = fs::Permissions::from_mode(0o666);
        let mut new = tempfile::Builder::new().permissions(usual).tempfile_in(&self.folder)?;
        if let Ok(old) = path.metadata() {
            new.as_file().set_permissions(old.permissions())?;
        }
        new.write_all(content.as_bytes())?;
        new.persist(path)?;
        Ok(())
    }
}

fn holds_weights(file: &str) -> bool {
    Export::replaces(file) || file == peft::WEIGHTS
}
