//! Safetensors files of unsharded tensors, as model hubs hold them: reading each rank's slices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use tch::Tensor;
use tch::nn::VarStore;

use super::disk::read_json;
use super::error::problem;
use super::file::{FileHeader, FileTensor};
use super::fill::{Unmatched, expect_shape, overwrite};
use super::footprint::Footprint;
use super::lock::Lock;
use super::ranks::Ranks;
use crate::Result;
use crate::variable::Variable;

pub(super) const FILE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Pretrained weights in safetensors files, of which only the headers have been read.
#[derive(Debug)]
pub struct Weights {
    /// What `open` was given. A folder may hold its weights in other files by the time that they are loaded.
    given: PathBuf,
    /// The one file, or the index.
    path: PathBuf,
    files: Vec<FileHeader>,
    /// Each tensor's place in `files`.
    homes: BTreeMap<String, usize>,
}

impl Weights {
    /// Opens a safetensors file, a `.json` index of several, or a folder with `model.safetensors` or
    /// `model.safetensors.index.json`. This does not communicate. Like a load, it waits for an export into that folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let _lock = Lock::to_read(&Ranks(None), folder_of(path.as_ref()))?;
        Self::read_headers(path.as_ref())
    }

    fn read_headers(given: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct HubIndex {
            weight_map: BTreeMap<String, PathBuf>,
        }
        let path = &if given.is_dir() {
            let found = [FILE, INDEX].into_iter().map(|name| given.join(name)).find(|path| path.is_file());
            found.ok_or_else(|| problem(given, format!("has neither {FILE} nor {INDEX}")))?
        } else {
            given.to_owned()
        };
        if path.extension().is_none_or(|extension| extension != "json") {
            let header = FileHeader::read(path)?;
            let homes = header.tensors.offset_keys().into_iter().map(|name| (name, 0)).collect();
            return Ok(Self { given: given.into(), path: path.into(), files: vec![header], homes });
        }
        let HubIndex { weight_map } = read_json(path)?;
        let names = Vec::from_iter(BTreeSet::from_iter(weight_map.values()));
        let open = |name: &&PathBuf| match name.components().all(|part| matches!(part, Component::Normal(_))) {
            true => FileHeader::read(&path.with_file_name(name)),
            false => Err(problem(path, format!("names the file {name:?}, which is outside its folder"))),
        };
        let files = names.iter().map(open).collect::<Result<_>>()?;
        let homes =
            weight_map.iter().map(|(tensor, file)| (tensor.clone(), names.partition_point(|name| *name < file)));
        Ok(Self { given: given.into(), path: path.into(), files, homes: homes.collect() })
    }

    /// Whether a tensor of this name was stored when the files were opened.
    pub fn contains(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    /// Fills each variable from the tensor of its name. See [`load_renamed`](Self::load_renamed).
    pub fn load(&self, vs: &mut VarStore) -> Result<()> {
        self.load_renamed(vs, str::to_owned)
    }

    /// Fills each variable from the tensor that `stored_name` gives for its name. Every rank calls this, and reads
    /// only its own slices.
    ///
    /// Variables keep their dtype, device and layout. A variable with several names needs only one of them stored,
    /// and tensors that no variable asks for are ignored. A missing name or a wrong shape fails on every rank before
    /// any variable changes.
    ///
    /// A name with a `*` that no tensor has stands for a stack that is stored row by row: `experts.*.weight` reads
    /// `experts.0.weight`, `experts.1.weight` and so on.
    pub fn load_renamed(&self, vs: &mut VarStore, stored_name: impl Fn(&str) -> String) -> Result<()> {
        self.fill(vs, &stored_name, false).map(drop)
    }

    /// As [`load_renamed`](Self::load_renamed), but a variable that is not stored keeps its values, as an adapter or a
    /// new head should. Returns those variables, and the stored tensors that none asked for.
    pub fn load_matching(&self, vs: &mut VarStore, stored_name: impl Fn(&str) -> String) -> Result<Unmatched> {
        self.fill(vs, &stored_name, true)
    }

    fn fill(&self, vs: &VarStore, stored_name: &dyn Fn(&str) -> String, allow_missing: bool) -> Result<Unmatched> {
        let variables = Variable::all(&vs.variables_);
        let ranks = Ranks::of(&variables);
        let _lock = Lock::to_read(&ranks, folder_of(&self.given))?;
        // The files may have been written again since they were opened.
        let current = ranks.agree(&self.path, Self::read_headers(&self.given))?;
        let (mut unasked, mut missing, mut sources) =
            (BTreeSet::from_iter(current.homes.keys()), Vec::new(), Vec::new());
        let located = variables.iter().try_for_each(|variable| {
            let names = Vec::from_iter(variable.names.iter().map(|name| stored_name(name)));
            let rows = variable.tensor.size().first().copied().unwrap_or(0);
            let of_rows = names
                .iter()
                .filter(|name| name.contains('*'))
                .flat_map(|name| (0..rows).map(|row| row_name(name, row)));
            let stored = Vec::from_iter(names.iter().cloned().chain(of_rows).filter(|name| current.contains(name)));
            for name in &stored {
                unasked.remove(name);
            }
            match allow_missing && stored.is_empty() {
                true => missing.push(variable.name().to_owned()),
                false => sources.push((variable, current.locate(variable, &names)?)),
            }
            Ok(())
        });
        ranks.agree(&self.path, located)?;
        let read = sources.iter().try_for_each(|(variable, stored)| {
            let held = Footprint::held(&variable.tensor);
            overwrite(variable, |local| match stored {
                Stored::Whole(stored) => read(stored, &held, local),
                Stored::Rows(rows) => {
                    let (own, of_row) =
                        (held.0[0].iter().flat_map(|&[start, end]| start..end), Footprint(held.0[1..].into()));
                    (0..)
                        .zip(own)
                        .try_for_each(|(position, row)| read(&rows[row as usize], &of_row, &local.f_get(position)?))
                }
            })
        });
        ranks.agree(&self.path, read)?;
        Ok(Unmatched { missing, unexpected: unasked.into_iter().cloned().collect() })
    }

    /// `names` are those under which the variable may be stored.
    fn locate(&self, variable: &Variable, names: &[String]) -> Result<Stored> {
        let find = |name: &str, shape: &[i64]| {
            let Some(file) = self.homes.get(name).map(|&home| &self.files[home]) else {
                let reader = if variable.name() == name {
                    String::new()
                } else {
                    format!(" for the variable {:?}", variable.name())
                };
                return Err(problem(&self.path, format!("has no tensor {name:?}{reader}")));
            };
            let stored = file.find(name)?;
            expect_shape(variable, shape, &file.path, name, &stored.shape).map(|()| stored)
        };
        let shape = variable.tensor.size();
        let by_rows =
            names.iter().find(|name| name.contains('*') && !shape.is_empty() && self.contains(&row_name(name, 0)));
        match (names.iter().find(|name| self.contains(name)), by_rows) {
            (None, Some(name)) if self.contains(&row_name(name, shape[0])) => {
                let (extra, own) = (row_name(name, shape[0]), variable.name());
                Err(problem(
                    &self.path,
                    format!("has the tensor {extra:?}, but the variable {own:?} has only {} rows", shape[0]),
                ))
            }
            (None, Some(name)) => (0..shape[0])
                .map(|row| find(&row_name(name, row), &shape[1..]))
                .collect::<Result<_>>()
                .map(Stored::Rows),
            (whole, _) => find(whole.unwrap_or(&names[0]), &shape).map(Stored::Whole),
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent.as_os_str().is_empty() && !path.is_dir() => Path::new("."),
        Some(parent) if !path.is_dir() => parent,
        _ => path,
    }
}

/// Where a variable's values are.
enum Stored {
    Whole(FileTensor),
    Rows(Vec<FileTensor>),
}

pub(super) fn row_name(stack: &str, row: i64) -> String {
    stack.replacen('*', &row.to_string(), 1)
}

/// Fills `local`, which has this part of the stored tensor.
fn read(stored: &FileTensor, held: &Footprint, local: &Tensor) -> Result<()> {
    Footprint::full(&stored.shape).overlap(held).map_or(Ok(()), |runs| stored.read_into(local, &runs))
}
