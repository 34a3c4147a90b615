//! Safetensors files of unsharded tensors, as model hubs hold them: reading each rank's slices.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeBounds};
use std::path::{Component, Path, PathBuf};

use tch::nn::VarStore;
use tch::{Device, Tensor};

use super::copies::expect_same_weights;
use super::disk::read_json;
use super::error::problem;
use super::file::{FileHeader, FileTensor};
use super::fill::{Unmatched, expect_shape, overwrite};
use super::footprint::Footprint;
use super::lock::Lock;
use super::ranks::Ranks;
use crate::Result;
use crate::ffi::eagerly;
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
    /// For each tensor, the position of its file in `files`.
    file_of: BTreeMap<String, usize>,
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
            let file_of = header.tensors.offset_keys().into_iter().map(|name| (name, 0)).collect();
            return Ok(Self { given: given.into(), path: path.into(), files: vec![header], file_of });
        }
        let HubIndex { weight_map } = read_json(path)?;
        let names = Vec::from_iter(BTreeSet::from_iter(weight_map.values()));
        let open = |name: &&PathBuf| match name.components().all(|part| matches!(part, Component::Normal(_))) {
            true => FileHeader::read(&path.with_file_name(name)),
            false => Err(problem(path, format!("names the file {name:?}, which is outside its folder"))),
        };
        let files = names.iter().map(open).collect::<Result<_>>()?;
        let file_of =
            weight_map.iter().map(|(tensor, file)| (tensor.clone(), names.partition_point(|name| *name < file)));
        Ok(Self { given: given.into(), path: path.into(), files, file_of: file_of.collect() })
    }

    /// Whether a tensor of this name was stored when the files were opened.
    pub fn contains(&self, name: &str) -> bool {
        self.file_of.contains_key(name)
    }

    /// The shape that the stored tensor of this name had when the files were opened.
    pub fn shape(&self, name: &str) -> Result<Vec<i64>> {
        Ok(self.find(name)?.shape)
    }

    /// Reads some rows of one stored tensor, or all of it with `..`, as a plain CPU tensor of the stored dtype.
    ///
    /// This does not communicate, and holds only those rows and a buffer of 1 MiB. It fails if the tensor's file has been
    /// replaced since [`open`](Self::open), so several reads never mix old and new weights.
    ///
    /// ```
    /// use tch::Tensor;
    /// use tch_dtensor::checkpoint::Weights;
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// let table = Tensor::arange(12, tch::kind::FLOAT_CPU).view([4, 3]);
    /// Tensor::write_safetensors(&[("table", &table)], &path)?;
    ///
    /// let weights = Weights::open(&path)?;
    /// assert_eq!(weights.shape("table")?, [4, 3]);
    /// assert_eq!(weights.read("table", ..)?, table);
    /// assert_eq!(weights.read("table", 1..3)?, table.narrow(0, 1, 2));
    /// # Ok::<(), tch_dtensor::Error>(())
    /// ```
    pub fn read(&self, name: &str, rows: impl RangeBounds<i64>) -> Result<Tensor> {
        let stored = self.find(name)?;
        let mut wanted = Footprint::full(&stored.shape);
        if (rows.start_bound(), rows.end_bound()) != (Bound::Unbounded, Bound::Unbounded) {
            let Some(&count) = stored.shape.first() else {
                return Err(problem(&self.path, format!("{name:?} is a scalar, which has no rows; read it with `..`")));
            };
            let [start, end] = start_and_end(&rows, count);
            if ![0, start, end, count].is_sorted() {
                return Err(problem(&self.path, format!("{name:?} has the rows 0..{count}, not {start}..{end}")));
            }
            wanted.0[0] = vec![[start, end]];
        }
        eagerly(|| {
            let tensor = Tensor::f_empty(wanted.shape(), (stored.kind, Device::Cpu))?;
            read_slice(&stored, &wanted, &tensor)?;
            Ok(tensor)
        })
    }

    fn find(&self, name: &str) -> Result<FileTensor> {
        match self.file_of.get(name) {
            Some(&file) => self.files[file].find(name),
            None => Err(problem(&self.path, format!("has no tensor {name:?}"))),
        }
    }

    /// Fills each variable from the tensor of its name. See [`load_renamed`](Self::load_renamed).
    pub fn load(&self, vs: &mut VarStore) -> Result<()> {
        self.load_renamed(vs, str::to_owned)
    }

    /// Fills each variable from the tensor that `stored_name` gives for its name. Every rank calls this, and reads
    /// only its own slices.
    ///
    /// Variables keep their dtype, device and layout. A variable with several names needs only one of them stored,
    /// and tensors that no variable asks for are ignored. A missing name, a wrong shape, or files that differ between
    /// hosts fail on every rank before any variable changes.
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
            (BTreeSet::from_iter(current.file_of.keys()), Vec::new(), Vec::new());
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
        expect_same_weights(&ranks, &self.path, &current.files)?;
        let read = sources.iter().try_for_each(|(variable, stored)| {
            let held = Footprint::held(&variable.tensor);
            overwrite(variable, |local| stored.read_into(local, &held))
        });
        ranks.agree(&self.path, read)?;
        Ok(Unmatched { missing, unexpected: unasked.into_iter().cloned().collect() })
    }

    /// `names` are those under which the variable may be stored.
    fn locate(&self, variable: &Variable, names: &[String]) -> Result<Stored> {
        let find = |name: &str, shape: &[i64]| {
            let Some(file) = self.file_of.get(name).map(|&file| &self.files[file]) else {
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

impl Stored {
    /// Fills `local` with the elements of the variable that this rank holds.
    fn read_into(&self, local: &Tensor, held: &Footprint) -> Result<()> {
        match self {
            Self::Whole(stored) => read_slice(stored, held, local),
            Self::Rows(rows) => {
                let own_rows = held.0[0].iter().flat_map(|&[start, end]| start..end);
                let within_row = Footprint(held.0[1..].into());
                for (position, row) in (0..).zip(own_rows) {
                    read_slice(&rows[row as usize], &within_row, &local.f_get(position)?)?;
                }
                Ok(())
            }
        }
    }
}

pub(super) fn row_name(stack: &str, row: i64) -> String {
    stack.replacen('*', &row.to_string(), 1)
}

/// The half-open form of a range among `count` rows.
fn start_and_end(rows: &impl RangeBounds<i64>, count: i64) -> [i64; 2] {
    let start = match rows.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match rows.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => count,
    };
    [start, end]
}

/// Fills `local` with the `wanted` elements of the stored tensor.
fn read_slice(stored: &FileTensor, wanted: &Footprint, local: &Tensor) -> Result<()> {
    match Footprint::full(&stored.shape).overlap(wanted) {
        Some(runs) => stored.read_into(local, &runs),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use tch::Kind;

    use super::*;

    fn numbered(shape: &[i64], kind: Kind) -> Tensor {
        Tensor::arange(shape.iter().product::<i64>(), tch::kind::INT64_CPU).reshape(shape).to_kind(kind)
    }

    fn assert_fails<T>(result: Result<T>, expected: &str) {
        let message = result.err().expect("an error").to_string();
        assert!(message.contains(expected), "{message}");
    }

    #[test]
    fn a_read_gives_what_tch_reads() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        let tensors = [
            ("cube", numbered(&[5, 3, 2], Kind::BFloat16)),
            ("several buffers long", numbered(&[700, 1000], Kind::Float)),
            ("vector", numbered(&[7], Kind::Int64)),
            ("no columns", numbered(&[4, 0], Kind::Half)),
            ("no rows", numbered(&[0, 4], Kind::Float)),
            ("scalar", numbered(&[], Kind::Double) + 3),
        ];
        Tensor::write_safetensors(&tensors, &path)?;
        let weights = Weights::open(&folder)?;
        for (name, expected) in Tensor::read_safetensors(&path)? {
            let whole = weights.read(&name, ..)?;
            assert!(whole.kind() == expected.kind() && whole.equal(&expected), "{name}");
            assert_eq!(weights.shape(&name)?, expected.size());
            if let Some(rows @ 4..) = expected.size().first().copied() {
                assert!(weights.read(&name, 1..)?.equal(&expected.narrow(0, 1, rows - 1)), "{name}");
                assert!(weights.read(&name, ..=2)?.equal(&expected.narrow(0, 0, 3)), "{name}");
                assert!(weights.read(&name, 2..2)?.equal(&expected.narrow(0, 2, 0)), "{name}");
                assert!(weights.read(&name, rows..)?.equal(&expected.narrow(0, rows, 0)), "{name}");
            }
        }
        // A read has its values at once, so the file may go.
        let vector = crate::deferred(|| weights.read("vector", ..))?;
        fs::remove_file(&path).unwrap();
        assert!(vector.equal(&tensors[2].1));
        Ok(())
    }

    #[test]
    fn a_read_refuses_what_is_not_stored() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("part.safetensors");
        Tensor::write_safetensors(&[("table", numbered(&[4, 3], Kind::Float)), ("scalar", 1.0.into())], &path)?;
        let files = ["table", "scalar", "listed"].map(|name| (name, "part.safetensors"));
        let index = serde_json::json!({"weight_map": BTreeMap::from(files)});
        fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
        let weights = Weights::open(&folder)?;

        assert_fails(weights.shape("other"), "index.json: has no tensor \"other\"");
        assert_fails(weights.read("other", ..), "index.json: has no tensor \"other\"");
        assert_fails(weights.read("listed", ..), "part.safetensors: has no tensor \"listed\"");
        assert_fails(weights.read("scalar", 0..1), "is a scalar");
        for (start, end) in [(-1, 2), (3, 2), (0, 5), (5, 5), (i64::MIN, i64::MAX)] {
            assert_fails(weights.read("table", start..end), &format!("has the rows 0..4, not {start}..{end}"));
        }
        assert_fails(weights.read("table", ..=i64::MAX), "has the rows 0..4");
        Tensor::write_safetensors(&[("table", numbered(&[4, 3], Kind::Double))], &path)?;
        assert_fails(weights.read("table", ..), "was replaced");
        Ok(())
    }

    #[test]
    fn a_read_holds_only_its_rows() -> Result<()> {
        // A sparse file whose one tensor takes 1 TiB.
        let (rows, bytes) = (1_i64 << 30, 1_u64 << 40);
        let header = format!(r#"{{"huge":{{"dtype":"F32","shape":[{rows},256],"data_offsets":[0,{bytes}]}}}}"#);
        let folder = tempfile::tempdir().unwrap();
        let mut file = File::create_new(folder.path().join(FILE)).unwrap();
        file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
        file.set_len(8 + header.len() as u64 + bytes).unwrap();
        let last = Weights::open(&folder)?.read("huge", rows - 2..)?;
        assert!(last.equal(&Tensor::zeros([2, 256], tch::kind::FLOAT_CPU)));
        Ok(())
    }
}
