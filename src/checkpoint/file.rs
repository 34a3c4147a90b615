//! Safetensors files, read by the slice and written as a stream, so that neither needs a second copy of a tensor.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Kind, Tensor};

use super::checksum::{BLOCK, Checksums};
use super::error::{At, problem};
use super::footprint::Run;
use crate::Result;
use crate::files::{LONGEST_SAFETENSORS_HEADER, create_like};
use crate::fingerprint::hash;

/// The most bytes of a tensor that pass through memory at once. A band is a view of at most this size.
const BAND: usize = 1 << 20;

const KINDS: [(Kind, Dtype); 15] = [
    (Kind::Bool, Dtype::BOOL),
    (Kind::Uint8, Dtype::U8),
    (Kind::Int8, Dtype::I8),
    (Kind::Int16, Dtype::I16),
    (Kind::Int, Dtype::I32),
    (Kind::Int64, Dtype::I64),
    (Kind::Float8e5m2, Dtype::F8_E5M2),
    (Kind::Float8e4m3fn, Dtype::F8_E4M3),
    (Kind::Float8e5m2fnuz, Dtype::F8_E5M2FNUZ),
    (Kind::Float8e4m3fnuz, Dtype::F8_E4M3FNUZ),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Float, Dtype::F32),
    (Kind::Double, Dtype::F64),
    (Kind::ComplexFloat, Dtype::C64),
];

/// The header of a file whose length agrees with it.
#[derive(Debug)]
pub(super) struct FileHeader {
    pub path: PathBuf,
    pub tensors: Metadata,
    data_start: u64,
    version: Version,
}

/// A file's date and length, which show whether another file has replaced it.
type Version = (SystemTime, u64);

fn open(path: &Path) -> Result<(File, Version)> {
    let file = File::open(path).at(path)?;
    let metadata = file.metadata().at(path)?;
    Ok((file, (metadata.modified().at(path)?, metadata.len())))
}

impl FileHeader {
    pub fn read(path: &Path) -> Result<Self> {
        let (mut file, version @ (_, length)) = open(path)?;
        let cut_off = |expected| problem(path, format!("is cut off: it has {length} of at least {expected} bytes"));
        if length < 8 {
            return Err(cut_off(8));
        }
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).at(path)?;
        let header_length = u64::from_le_bytes(prefix);
        if header_length > LONGEST_SAFETENSORS_HEADER {
            return Err(problem(path, "is not a safetensors file"));
        }
        let data_start = 8 + header_length;
        if length < data_start {
            return Err(cut_off(data_start));
        }
        let tensors: Metadata = serde_json::from_reader(BufReader::new(file.take(header_length)))
            .map_err(|error| problem(path, format!("has a damaged safetensors header: {error}")))?;
        let expected = data_start.saturating_add(tensors.data_len() as u64);
        match length.checked_sub(expected) {
            Some(0) => Ok(Self { path: path.into(), tensors, data_start, version }),
            Some(extra) => Err(problem(path, format!("has {extra} bytes after its last tensor"))),
            None => Err(cut_off(expected)),
        }
    }

    /// Equal for one file, also on different hosts of a network file system, and different for copies of it.
    pub fn identity(&self) -> Result<u64> {
        let found = self.path.metadata().at(&self.path)?;
        Ok(hash((found.ino(), found.ctime(), found.ctime_nsec(), self.version)))
    }

    /// The bytes from `part / parts` of the tensors' data up to the next part, as a CRC that can be joined to the others.
    pub fn crc_of_part(&self, part: u64, parts: u64) -> Result<(u32, u64)> {
        let length = self.tensors.data_len() as u64;
        let [start, end] =
            [part, part + 1].map(|part| (u128::from(length) * u128::from(part) / u128::from(parts)) as u64);
        let (mut file, mut crc) = (open(&self.path)?.0, crc32fast::Hasher::new());
        file.seek(SeekFrom::Start(self.data_start + start)).at(&self.path)?;
        let mut reader = BufReader::with_capacity(BAND, file.take(end - start));
        while let bytes @ [_, ..] = reader.fill_buf().at(&self.path)? {
            crc.update(bytes);
            let read = bytes.len();
            reader.consume(read);
        }
        Ok((crc.finalize(), end - start))
    }

    pub fn find(&self, name: &str) -> Result<FileTensor> {
        let info = self.tensors.info(name).ok_or_else(|| problem(&self.path, format!("has no tensor {name:?}")))?;
        let Some(&(kind, _)) = KINDS.iter().find(|(_, dtype)| *dtype == info.dtype) else {
            return Err(problem(&self.path, format!("{name:?} has the dtype {}, which tch lacks", info.dtype)));
        };
        let shape = info.shape.iter().map(|&size| size as i64).collect();
        let start = self.data_start + info.data_offsets.0 as u64;
        Ok(FileTensor { path: self.path.clone(), version: self.version, start, kind, dtype: info.dtype, shape })
    }
}

/// Where a tensor's bytes are.
pub(super) struct FileTensor {
    path: PathBuf,
    version: Version,
    start: u64,
    pub kind: Kind,
    pub dtype: Dtype,
    pub shape: Vec<i64>,
}

impl FileTensor {
    fn open(&self) -> Result<File> {
        let (file, version) = open(&self.path)?;
        if version == self.version {
            Ok(file)
        } else {
            Err(problem(&self.path, "was replaced while it was being loaded"))
        }
    }

    /// Copies the product of each dim's runs into `target`, which may have another dtype and device.
    pub fn read_into(&self, target: &Tensor, runs: &[Vec<Run>]) -> Result<()> {
        // The buffer spares short slices a system call each; long ones bypass it.
        let file = BufReader::with_capacity(1024, self.open()?);
        Reader { stored: self, file, position: 0, bytes: Vec::new() }.read_runs(target, runs, &mut Vec::new())
    }

    /// Whether the blocks from the first element of these runs to the last have the checksums that are `expected`.
    pub fn is_intact(&self, runs: &[Vec<Run>], expected: &[u32]) -> Result<bool> {
        let element = self.kind.elt_size_in_bytes() as u64;
        let byte_at = |index: fn(&[Run]) -> i64| {
            element * runs.iter().zip(&self.shape).fold(0, |flat, (runs, size)| flat * size + index(runs)) as u64
        };
        let first = byte_at(|runs| runs.first().map_or(0, |run| run.source)) / BLOCK;
        let last = byte_at(|runs| runs.last().map_or(0, |run| run.source + run.length - 1)) / BLOCK;
        let end = ((last + 1) * BLOCK).min(element * self.shape.iter().product::<i64>() as u64);
        let (mut file, mut found) = (self.open()?, Checksums::default());
        file.seek(SeekFrom::Start(self.start + first * BLOCK)).at(&self.path)?;
        io::copy(&mut BufReader::with_capacity(1 << 16, file.take(end - first * BLOCK)), &mut found).at(&self.path)?;
        Ok(expected.get(first as usize..=last as usize) == Some(&found.finish()))
    }
}

struct Reader<'a> {
    stored: &'a FileTensor,
    file: BufReader<File>,
    position: i64,
    bytes: Vec<u8>,
}

impl Reader<'_> {
    /// `corner` is where `target` starts in the stored tensor, along the dims whose run is chosen already.
    fn read_runs(&mut self, target: &Tensor, runs: &[Vec<Run>], corner: &mut Vec<i64>) -> Result<()> {
        let dim = corner.len();
        let Some(choices) = runs.get(dim) else {
            return for_each_band(target, corner, &mut |band, corner| {
                let FileTensor { path, start, kind, shape, .. } = self.stored;
                self.bytes.clear();
                self.read_box(*start as i64, shape, corner, &band.size()).at(path)?;
                Ok(band.shallow_clone().f_copy_(&Tensor::f_from_data_size(&self.bytes, &band.size(), *kind)?)?)
            });
        };
        for run in choices {
            corner.push(run.source);
            self.read_runs(&target.f_narrow(dim as i64, run.target, run.length)?, runs, corner)?;
            corner.pop();
        }
        Ok(())
    }

    /// Appends the box of `size` at `corner` of the array of `shape` that begins at byte `start`.
    fn read_box(&mut self, start: i64, shape: &[i64], corner: &[i64], size: &[i64]) -> io::Result<()> {
        let element = self.stored.kind.elt_size_in_bytes() as i64;
        let row = element * shape.iter().skip(1).product::<i64>();
        let start = start + row * corner.first().unwrap_or(&0);
        if shape.get(1..) != size.get(1..) {
            for i in 0..size[0] {
                self.read_box(start + i * row, &shape[1..], &corner[1..], &size[1..])?;
            }
            return Ok(());
        }
        let (filled, length) = (self.bytes.len(), element * size.iter().product::<i64>());
        self.bytes.resize(filled + length as usize, 0);
        self.file.seek_relative(start - self.position)?;
        self.position = start + length;
        self.file.read_exact(&mut self.bytes[filled..])
    }
}

type Visit<'a> = dyn FnMut(&Tensor, &[i64]) -> Result<()> + 'a;

/// Visits small views of `tensor` in row-major order, each with its offset from `corner`.
fn for_each_band(tensor: &Tensor, corner: &[i64], visit: &mut Visit) -> Result<()> {
    let size = tensor.size();
    let large = tensor.numel() * tensor.f_kind()?.elt_size_in_bytes() > BAND;
    let Some(dim) = size.iter().position(|&size| large && size > 1) else { return visit(tensor, corner) };
    let half = size[dim] / 2;
    for_each_band(&tensor.f_narrow(dim as i64, 0, half)?, corner, visit)?;
    let mut corner = corner.to_vec();
    corner[dim] += half;
    for_each_band(&tensor.f_narrow(dim as i64, half, size[dim] - half)?, &corner, visit)
}

/// What a file's header says of a tensor.
pub(super) struct Form {
    pub name: String,
    pub kind: Kind,
    pub shape: Vec<i64>,
}

impl Form {
    pub fn of(name: &str, tensor: &Tensor) -> Result<Self> {
        Ok(Self { name: name.into(), kind: tensor.f_kind()?, shape: tensor.size() })
    }

    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<i64>() as u64 * self.kind.elt_size_in_bytes() as u64
    }

    /// The order of a file's tensors: widest dtype first, which keeps each one aligned.
    pub fn place_in_file(&self) -> impl Ord + use<> {
        (Reverse(self.kind.elt_size_in_bytes()), self.name.clone())
    }

    pub fn dtype(&self, path: &Path) -> Result<Dtype> {
        let Self { name, kind, .. } = self;
        let found = KINDS.iter().find(|(known, _)| known == kind).map(|&(_, dtype)| dtype);
        found.ok_or_else(|| problem(path, format!("{name:?} has the dtype {kind:?}, which safetensors lacks")))
    }
}

pub(super) struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Writer {
    /// Writes the header. The tensors' values must follow in this order. The file gets the permissions of `old`.
    pub fn create<'a>(path: &Path, old: &Path, forms: impl IntoIterator<Item = &'a Form>) -> Result<Self> {
        let (mut entries, mut end) = (Vec::new(), 0);
        for form in forms {
            let data_offsets = (end, end + form.bytes() as usize);
            end = data_offsets.1;
            let shape = form.shape.iter().map(|&size| size as usize).collect();
            entries.push((form.name.clone(), TensorInfo { dtype: form.dtype(path)?, shape, data_offsets }));
        }
        // transformers refuses a file that names no framework.
        let notes = HashMap::from([("format".into(), "pt".into())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(notes), entries).at(path)?).at(path)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = BufWriter::new(create_like(path, old).at(path)?);
        file.write_all(&(header.len() as u64).to_le_bytes()).and_then(|()| file.write_all(&header)).at(path)?;
        Ok(Self { path: path.into(), file })
    }

    /// Returns the checksums of the tensor's blocks.
    pub fn append(&mut self, tensor: &Tensor) -> Result<Vec<u32>> {
        let (element, mut bytes, mut checksums) =
            (tensor.f_kind()?.elt_size_in_bytes(), Vec::new(), Checksums::default());
        for_each_band(tensor, &vec![0; tensor.dim()], &mut |band, _| {
            bytes.resize(band.numel() * element, 0);
            band.f_copy_data_u8(&mut bytes, band.numel())?;
            checksums.write_all(&bytes).and_then(|()| self.file.write_all(&bytes)).at(&self.path)
        })?;
        Ok(checksums.finish())
    }

    /// Returns once the file is on the disk.
    pub fn finish(mut self) -> Result<()> {
        self.file.flush().and_then(|()| self.file.get_ref().sync_all()).at(&self.path)
    }
}
