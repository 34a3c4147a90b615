//! Whether a model's files hold a head of its own. As in transformers, a stored head overrides `tie_word_embeddings`.

use std::path::Path;

use anyhow::{Result, ensure};
use tch::Kind;
use tch_dtensor::checkpoint::Weights;

use super::pretrained::stored_name;

pub const HEAD: &str = "lm_head.weight";
/// The token embedding's variable in GPT-2, and in the other families.
pub const EMBEDDINGS: [&str; 2] = ["transformer.wte.weight", "model.embed_tokens.weight"];
/// Roughly how many values of each matrix are in memory during the comparison.
const VALUES_AT_ONCE: i64 = 1 << 15;

/// Whether the head is to be loaded beside the embedding. `path` is the one file of weights, or the index of several.
pub fn is_separate(path: &Path, is_tied: bool) -> Result<bool> {
    let weights = Weights::open(path)?;
    if !weights.contains(HEAD) {
        return Ok(false);
    }
    let names = EMBEDDINGS.map(|variable| stored_name(variable, |name| weights.contains(name)));
    let Some(embedding) = names.iter().find(|name| *name != HEAD) else {
        ensure!(is_tied, "{}: has {HEAD} but no embedding, and tie_word_embeddings is false", path.display());
        return Ok(false);
    };
    Ok(!is_tied || !are_equal(&weights, embedding, HEAD)?)
}

/// True if two stored matrices would give equal f32 variables.
fn are_equal(weights: &Weights, first: &str, second: &str) -> Result<bool> {
    let shape = weights.shape(first)?;
    // Loading the model reports a wrong shape, and names the variable.
    let [rows, width] = shape[..] else { return Ok(false) };
    if weights.shape(second)? != shape {
        return Ok(false);
    }
    let rows_at_once = (VALUES_AT_ONCE / width.max(1)).max(1);
    for start in (0..rows).step_by(rows_at_once as usize) {
        let read = |name| {
            let values = weights.read(name, start..rows.min(start + rows_at_once))?;
            let kind = values.f_kind()?;
            let is_float = matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double);
            ensure!(is_float, "{name} has the dtype {kind:?}; use the model's floating-point original");
            Ok(values.f_to_kind(Kind::Float)?)
        };
        if !read(first)?.f_equal(&read(second)?)? {
            return Ok(false);
        }
    }
    Ok(true)
}
