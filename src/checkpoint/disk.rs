//! Small files of JSON, and waiting for the disk.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::At;
use crate::Result;
use crate::files::create_like;

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&fs::read(path).at(path)?).at(path)
}

pub(super) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

/// Returns once the folder's list of files is on the disk.
pub(super) fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|handle| handle.sync_all()).at(folder)
}

/// Returns once the file is on the disk. The file gets the permissions of `old`, which it will replace.
pub(super) fn write_json(path: &Path, old: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value).at(path)?;
    let mut file = create_like(path, old).at(path)?;
    file.write_all(&json).at(path)?;
    file.sync_all().at(path)
}
