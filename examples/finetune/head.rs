//! Whether a model's files hold a head of its own. As in transformers, that counts for more than `tie_word_embeddings`.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch_dtensor::checkpoint::Weights;

use super::stored_name;

pub const HEAD: &str = "lm_head.weight";
/// The token embedding's variable in GPT-2, and in the other families.
pub const EMBEDDINGS: [&str; 2] = ["transformer.wte.weight", "model.embed_tokens.weight"];
/// So many values of each matrix are in memory at once.
const BAND: usize = 1 << 16;

/// Whether the head is to be loaded beside the embedding. `path` is the one file of weights, or the index of `files`.
pub fn is_separate(path: &Path, files: &[PathBuf], is_tied: bool) -> Result<bool> {
    let weights = Weights::open(path)?;
    if !weights.contains(HEAD) {
        return Ok(false);
    }
    let names = EMBEDDINGS.map(|variable| stored_name(variable, |name| weights.contains(name)));
    let Some(embedding) = names.iter().find(|name| *name != HEAD) else {
        ensure!(is_tied, "{}: has {HEAD} but no embedding, and tie_word_embeddings is false", path.display());
        return Ok(false);
    };
    Ok(!is_tied || !Stored::find(files, embedding)?.equals(Stored::find(files, HEAD)?)?)
}

/// A tensor in a safetensors file, which is open at its next value.
struct Stored {
    name: String,
    info: TensorInfo,
    file: File,
}

impl Stored {
    /// `Weights::open` has checked the files' headers and lengths.
    fn find(files: &[PathBuf], name: &str) -> Result<Self> {
        for path in files {
            let (mut file, mut length) = (File::open(path)?, [0; 8]);
            file.read_exact(&mut length)?;
            let length = u64::from_le_bytes(length);
            let header: Metadata = serde_json::from_reader(BufReader::new((&file).take(length)))?;
            if let Some(info) = header.info(name) {
                file.seek(SeekFrom::Start(8 + length + info.data_offsets.0 as u64))?;
                return Ok(Self { name: name.into(), info: info.clone(), file });
            }
        }
        bail!("the index of the weights lists {name}, which none of its files has")
    }

    /// Compares the values as the f32 variables would hold them.
    fn equals(mut self, mut other: Self) -> Result<bool> {
        if self.info.shape != other.info.shape {
            return Ok(false);
        }
        let count: usize = self.info.shape.iter().product();
        for start in (0..count).step_by(BAND) {
            let band = BAND.min(count - start);
            if self.next_values(band)? != other.next_values(band)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn next_values(&mut self, count: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; count * self.info.dtype.bitsize() / 8];
        self.file.read_exact(&mut bytes).with_context(|| format!("cannot read {}", self.name))?;
        Ok(match self.info.dtype {
            Dtype::F16 => decode(&bytes, |it| f16::from_le_bytes(it).to_f32()),
            Dtype::BF16 => decode(&bytes, |it| bf16::from_le_bytes(it).to_f32()),
            Dtype::F32 => decode(&bytes, f32::from_le_bytes),
            Dtype::F64 => decode(&bytes, |it| f64::from_le_bytes(it) as f32),
            other => bail!("{} has the dtype {other}; use the model's floating-point original", self.name),
        })
    }
}

fn decode<const SIZE: usize>(bytes: &[u8], value: impl Fn([u8; SIZE]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(value).collect()
}
