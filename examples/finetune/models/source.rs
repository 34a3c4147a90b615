//! Where the files of a model or an adapter are: in a folder, or in one commit on the Hugging Face hub.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::hub::Snapshot;
use crate::data::text;

/// How the small file begins that git leaves in place of a large one.
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

pub struct Source {
    pub name: String,
    /// "model" or "adapter", for messages.
    kind: &'static str,
    /// `None` for a folder.
    snapshot: Option<Snapshot>,
}

impl Source {
    /// Opens a folder or a repository that has the file `config`. On the hub, the `revision` is `main` by default.
    pub fn open(kind: &'static str, name: &str, revision: Option<&str>, config: &'static str) -> Result<Self> {
        let unknown = || {
            let at = revision.map_or(String::new(), |revision| format!(" at the revision {revision:?}"));
            format!(
                "unknown {kind} {name:?}: no folder and no readable {kind} on the hub has that name and a {config}{at}"
            )
        };
        let snapshot = if Path::new(name).is_dir() {
            ensure!(revision.is_none(), "--revision is for a {kind} on the hub, but {name} is a folder");
            None
        } else {
            let found = Snapshot::open(name, revision.unwrap_or("main"), config);
            Some(found.with_context(|| cannot_fetch(config, name))?.with_context(unknown)?)
        };
        let source = Self { name: name.into(), kind, snapshot };
        source.find(config)?.with_context(unknown)?;
        Ok(source)
    }

    /// The commit on the hub that all files come from.
    pub fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| snapshot.commit.as_str())
    }

    /// The name that finds the files from any working directory.
    pub fn lasting_name(&self) -> Result<String> {
        match self.snapshot {
            Some(_) => Ok(self.name.clone()),
            None => Ok(std::path::absolute(&self.name)?.to_string_lossy().into_owned()),
        }
    }

    /// Fetches a file, if there is one of this name.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let name = &self.name;
        if let Some(snapshot) = &self.snapshot {
            return snapshot.fetch(file).with_context(|| cannot_fetch(file, name));
        }
        let path = Path::new(name).join(file);
        let mut start = [0; LFS_POINTER.len()];
        if File::open(&path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == LFS_POINTER {
            bail!("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in {name}", path.display());
        }
        Ok(path.exists().then_some(path))
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("the {} {} has no readable {file}", self.kind, self.name))
    }

    /// A file's text, if there is one of this name.
    pub fn read(&self, file: &str) -> Result<Option<String>> {
        self.find(file)?.map(|path| text::read(&path)).transpose()
    }
}

fn cannot_fetch(file: &str, name: &str) -> String {
    format!("cannot fetch {file} of {name} from the Hugging Face hub")
}
