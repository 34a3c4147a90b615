//! Recognises the files that tch writes from Rust, safetensors, npy and npz, and those that it has given up half way.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::tensor::Metadata;

const EXTENSIONS: [&str; 3] = ["safetensors", "npy", "npz"];
const NPY: &[u8] = b"\x93NUMPY\x01\x00";
/// More than any header that tch writes for an array, or that zip writes for an entry.
const LONGEST_HEADER: u64 = 4096;
/// The limit that the safetensors format sets, in bytes.
pub(crate) const LONGEST_SAFETENSORS_HEADER: u64 = 100_000_000;

enum Format {
    Safetensors,
    Npy,
    Npz,
}

/// Whether the path has the extension of one of these formats, or holds such a file under another name.
pub(crate) fn is_tensor_file(path: &Path) -> bool {
    let has_extension = path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known));
    has_extension || path.is_file() && File::open(path).is_ok_and(|file| matches!(format_of(&file), Ok(Some(_))))
}

/// Whether the file is what one of tch's writers leaves when it cannot read or store a tensor.
///
/// The safetensors writer then panics. The other two return an error, after the array's header or within it.
pub(crate) fn is_abandoned(file: &File) -> io::Result<bool> {
    let length = file.metadata()?.len();
    match format_of(file)? {
        Some(Format::Safetensors) if std::thread::panicking() => is_cut_off(file, length),
        Some(Format::Npy) => ends_without_values(file, length),
        Some(Format::Npz) => ends_without_values(file, end_of_entries(file, length)?),
        _ => Ok(false),
    }
}

fn format_of(file: &File) -> io::Result<Option<Format>> {
    let start = read(file, 0, file.metadata()?.len().min(LONGEST_HEADER))?;
    Ok(match start[..] {
        [b'P', b'K', 3, 4, ..] if start.len() >= 30 => {
            let first_name = start.get(30..30 + number(&start[26..28]) as usize);
            first_name.is_some_and(|name| name.ends_with(b".npy")).then_some(Format::Npz)
        }
        _ if start.starts_with(NPY) => Some(Format::Npy),
        // Eight bytes give the header's length, and the header is a JSON object.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Format::Safetensors),
        _ => None,
    })
}

fn is_cut_off(safetensors: &File, length: u64) -> io::Result<bool> {
    let header_length = number(&read(safetensors, 0, 8)?).min(LONGEST_SAFETENSORS_HEADER);
    let header: Metadata = serde_json::from_slice(&read(safetensors, 8, header_length)?)?;
    Ok(length < (8 + header_length).saturating_add(header.data_len() as u64))
}

/// True if the bytes before `end` are the header of a non-empty array, or part of one, with no values after it.
fn ends_without_values(file: &File, end: u64) -> io::Result<bool> {
    let start = end.saturating_sub(LONGEST_HEADER);
    let tail = read(file, start, end - start)?;
    let Some(at) = tail.windows(NPY.len()).rposition(|window| window == NPY) else { return Ok(false) };
    // Two bytes give the length of the header, such as `{'descr': '<f4', 'fortran_order': False, 'shape': (3,0,), }`.
    let Some((header_length, header)) = tail[at + NPY.len()..].split_at_checked(2) else { return Ok(true) };
    let is_empty = String::from_utf8_lossy(header).split(['(', ',', ')']).any(|size| size.trim() == "0");
    Ok(header.len() as u64 == number(header_length) && !is_empty)
}

/// Where a zip archive's directory begins. The last 22 bytes give its size, and in a large archive 76 more lie between.
fn end_of_entries(zip: &File, length: u64) -> io::Result<u64> {
    let last = read(zip, length.saturating_sub(42), 42)?;
    let trailer = if last.starts_with(b"PK\x06\x07") { 22 + 76 } else { 22 };
    Ok(length.saturating_sub(trailer + number(&last[32..36])))
}

fn read(file: &File, start: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

/// Reads a little-endian integer.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
