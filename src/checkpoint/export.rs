//! Writing variables unsharded, in the files that transformers reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use tch::nn::VarStore;
use tch::{Kind, Tensor};

use super::disk::{sync, write_json};
use super::error::{At, problem};
use super::file::{Form, Writer};
use super::lock::Lock;
use super::ranks::Ranks;
use super::stores::{Subset, repeated};
use super::weights::{FILE, INDEX, row_name};
use crate::tensor::convert::full_tensor;
use crate::variable::{Variable, variables};
use crate::{Error, Result};

/// Writes the variables unsharded into `folder/model.safetensors`, where transformers looks for them.
///
/// Every rank calls this. One variable at a time is gathered, and rank 0 writes it. The file appears complete or not
/// at all. A variable with several names is written under each. [`Export`] has the options.
pub fn export(folder: impl AsRef<Path>, vs: &VarStore) -> Result<()> {
    Export { max_file_size: u64::MAX, removes_others: false, ..Export::new(vs) }.write(folder)
}

/// [`export`] in another dtype, under other names or in several files.
///
/// ```
/// use tch::{Device, Kind, nn};
/// use tch_dtensor::checkpoint::Export;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let vs = nn::VarStore::new(Device::Cpu);
/// nn::linear(vs.root() / "up", 4, 4, Default::default());
/// Export::new(&vs).kind(Kind::BFloat16).max_file_size(32).write(&folder)?;
/// assert!(folder.path().join("model-00002-of-00002.safetensors").exists());
/// # Ok::<(), tch_dtensor::Error>(())
/// ```
#[must_use]
pub struct Export<'a> {
    vs: &'a VarStore,
    subset: Subset<'a>,
    stored_name: Box<dyn Fn(&str) -> String + 'a>,
    kind: Option<Kind>,
    max_file_size: u64,
    /// True if older weights under other file names are removed. [`export`] touches only its one file.
    removes_others: bool,
}

/// A variable under one of its names.
struct Item {
    tensor: Tensor,
    /// The stored name, dtype and shape of the whole variable.
    form: Form,
    by_rows: bool,
}

impl Item {
    /// The variable's entries in the file's header: one in all, or one per row.
    fn entries(&self) -> Vec<Form> {
        let Form { name, kind, shape } = &self.form;
        let form = |name: String, shape: &[i64]| Form { name, kind: *kind, shape: shape.into() };
        match shape.split_first().filter(|_| self.by_rows) {
            Some((&rows, of_row)) => (0..rows).map(|row| form(row_name(name, row), of_row)).collect(),
            None => vec![form(name.clone(), shape)],
        }
    }
}

impl<'a> Export<'a> {
    /// An export of all variables under their own names and dtypes, in files of at most 5 GB.
    pub fn new(vs: &'a VarStore) -> Self {
        Self {
            vs,
            subset: Subset::default(),
            stored_name: Box::new(str::to_owned),
            kind: None,
            max_file_size: 5_000_000_000,
            removes_others: true,
        }
    }

    /// Leaves out the names that are not chosen.
    pub fn only(self, is_chosen: impl Fn(&str) -> bool + 'a) -> Self {
        Self { subset: Subset(Some(Box::new(is_chosen))), ..self }
    }

    /// Stores each variable under the name that this gives. As for [`Weights::load_renamed`](super::Weights::load_renamed),
    /// a `*` that it adds stands for the number of each row.
    pub fn rename(self, stored_name: impl Fn(&str) -> String + 'a) -> Self {
        Self { stored_name: Box::new(stored_name), ..self }
    }

    /// Converts the variables of f16, bf16, f32 and f64 to this one of those. A value beyond its range is an error.
    pub fn kind(self, kind: Kind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// The most bytes of tensors in one file. A larger variable gets a file to itself.
    pub fn max_file_size(self, bytes: u64) -> Self {
        Self { max_file_size: bytes, ..self }
    }

    /// Writes `model.safetensors`, or several files and `model.safetensors.index.json`. Once all are complete, they
    /// replace the weights that the folder held in either form.
    pub fn write(self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let variables = Variable::all(&self.vs.variables_);
        let ranks = Ranks::of(&variables);
        ranks.compare(&variables, 0, folder, ("export", None))?;
        // The export has rank 0's replicas, so they need not be equal.
        ranks.replicas_are_equal(&variables, folder)?;
        let files = self.split(ranks.agree(folder, self.items(folder))?);
        let lock = Lock::to_write(&ranks, folder)?;
        let old = ranks.on_rank_0(folder, || most_private_weights(folder))?.unwrap_or_default();
        let partials = Vec::from_iter(files.keys().map(String::as_str).chain([INDEX]).map(|it| partial(folder, it)));
        if lock.is_some() {
            // A killed export may have left partial files, with other permissions.
            for path in partials.iter().filter(|path| path.is_file()) {
                let _ = fs::remove_file(path);
            }
        }
        let written =
            files.iter().try_for_each(|(name, items)| write_file(&ranks, &partial(folder, name), &old, items));
        let written = written.and_then(|()| ranks.on_rank_0(folder, || write_index(folder, &old, &files)));
        if written.is_err() && lock.is_some() {
            for path in &partials {
                let _ = fs::remove_file(path);
            }
        }
        written?;
        ranks.on_rank_0(folder, || publish(folder, &files, self.removes_others)).map(drop)
    }

    /// True if [`write`](Self::write) takes a file of this name for older weights, which it replaces or removes.
    ///
    /// ```
    /// use tch_dtensor::checkpoint::Export;
    ///
    /// assert!(Export::replaces("model.safetensors") && Export::replaces("model-00001-of-00002.safetensors"));
    /// assert!(!Export::replaces("adapter_model.safetensors") && !Export::replaces("config.json"));
    /// ```
    pub fn replaces(file_name: &str) -> bool {
        let numbers =
            file_name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
        let is_part = numbers.is_some_and(|(part, count)| part.parse::<u32>().is_ok() && count.parse::<u32>().is_ok());
        is_part || file_name == FILE || file_name == INDEX
    }

    fn items(&self, folder: &Path) -> Result<Vec<Item>> {
        let is_float = |kind| matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double);
        if let Some(kind) = self.kind.filter(|&kind| !is_float(kind)) {
            return Err(Error::invalid(
                "export",
                format!("the kind must be Half, BFloat16, Float or Double, not {kind:?}"),
            ));
        }
        let item = |(name, tensor): (String, Tensor)| {
            let stored = (self.stored_name)(&name);
            let by_rows = stored.contains('*') && !name.contains('*');
            let mut form = Form::of(&stored, &tensor)?;
            form.kind = self.kind.filter(|_| is_float(form.kind)).unwrap_or(form.kind);
            Ok(Item { tensor, form, by_rows })
        };
        let chosen = variables(self.vs).into_iter().filter(|(name, _)| self.subset.contains(name));
        let items = chosen.map(item).collect::<Result<Vec<_>>>()?;
        self.subset.expect_some(items.len(), "", folder)?;
        let entries = Vec::from_iter(items.iter().flat_map(Item::entries));
        match repeated(entries.iter().map(|form| form.name.as_str())) {
            Some(name) => Err(problem(folder, format!("two variables would be stored as {name:?}"))),
            None => Ok(items),
        }
    }

    /// Divides the items among files of at most `max_file_size`, in order.
    fn split(&self, items: Vec<Item>) -> Files {
        let (mut files, mut filled) = (vec![Vec::new()], 0);
        for item in items {
            if filled > 0 && filled + item.form.bytes() > self.max_file_size {
                files.push(Vec::new());
                filled = 0;
            }
            filled += item.form.bytes();
            files.last_mut().expect("there is one from the start").push(item);
        }
        for items in &mut files {
            items.sort_by_cached_key(|item| item.form.place_in_file());
        }
        let count = files.len();
        let name =
            |number| if count == 1 { FILE.into() } else { format!("model-{number:05}-of-{count:05}.safetensors") };
        (1..).map(name).zip(files).collect()
    }
}

/// What each file holds, by its name.
type Files = BTreeMap<String, Vec<Item>>;

fn partial(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.partial"))
}

/// The file whose permissions the new weights get: of those that the folder holds, the one that the fewest can read.
fn most_private_weights(folder: &Path) -> Result<PathBuf> {
    let readers = |path: &PathBuf| fs::metadata(path).map_or(u32::MAX, |it| (it.mode() & 0o044).count_ones());
    let weights = files_named(folder, Export::replaces)?.into_iter().min_by_key(readers);
    Ok(weights.unwrap_or_else(|| folder.join(FILE)))
}

fn write_file(ranks: &Ranks, path: &Path, old: &Path, items: &[Item]) -> Result<()> {
    let _guard = tch::no_grad_guard();
    let mut writer =
        ranks.on_rank_0(path, || Writer::create(path, old, &Vec::from_iter(items.iter().flat_map(Item::entries))))?;
    for Item { tensor, form, .. } in items {
        let whole = full_tensor(tensor)?;
        let appended = match &mut writer {
            Some(writer) => converted(&whole, form).and_then(|values| writer.append(&values)).map(drop),
            None => Ok(()),
        };
        ranks.agree(path, appended)?;
    }
    let finished = match writer {
        Some(writer) => writer.finish(),
        None => Ok(()),
    };
    ranks.agree(path, finished)
}

fn converted(whole: &Tensor, Form { name, kind, .. }: &Form) -> Result<Tensor> {
    let result = whole.f_to_kind(*kind)?;
    if whole.f_kind()? != *kind && !result.f_isinf()?.f_equal(&whole.f_isinf()?)? {
        return Err(Error::invalid("export", format!("{name:?} has a value beyond the range of {kind:?}")));
    }
    Ok(result)
}

/// Writes the index of several files. A single file needs no index.
fn write_index(folder: &Path, old: &Path, files: &Files) -> Result<()> {
    if files.len() == 1 {
        return Ok(());
    }
    let weight_map =
        files.iter().flat_map(|(file, items)| items.iter().flat_map(Item::entries).map(move |it| (it.name, file)));
    let total: u64 = files.values().flatten().map(|item| item.form.bytes()).sum();
    let index = json!({"metadata": {"total_size": total}, "weight_map": BTreeMap::from_iter(weight_map)});
    write_json(&partial(folder, INDEX), old, &index)
}

/// Renames the partial files into place. A reader never finds a mix of old and new weights: it prefers the single file, and
/// an index appears only after all that it names. If this is cut short, the files that are still partial are complete.
fn publish(folder: &Path, files: &Files, removes_others: bool) -> Result<()> {
    let mut names = Vec::from_iter(files.keys().map(String::as_str));
    if files.len() > 1 {
        // The old index may name files that are about to be replaced.
        if names.iter().any(|name| folder.join(name).exists()) && folder.join(INDEX).exists() {
            fs::remove_file(folder.join(INDEX)).at(&folder.join(INDEX))?;
            sync(folder)?;
        }
        names.push(INDEX);
    }
    for name in &names {
        let path = folder.join(name);
        fs::rename(partial(folder, name), &path).at(&path)?;
    }
    sync(folder)?;
    if removes_others {
        remove_weights_except(folder, &BTreeSet::from_iter(names))?;
    }
    sync(folder)
}

/// Removes older weights, and what an interrupted export has left.
fn remove_weights_except(folder: &Path, kept: &BTreeSet<&str>) -> Result<()> {
    let is_stale = |name: &str| Export::replaces(name.trim_end_matches(".partial")) && !kept.contains(name);
    for path in files_named(folder, is_stale)? {
        fs::remove_file(&path).at(&path)?;
    }
    Ok(())
}

fn files_named(folder: &Path, is_chosen: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).at(folder)? {
        let entry = entry.at(folder)?;
        if entry.file_name().to_str().is_some_and(&is_chosen) {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}
