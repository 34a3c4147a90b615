//! Reads the elements of a plain tensor straight from memory, with no op.

use std::borrow::Cow;

use tch::Tensor;

use super::info::Info;
use super::sys;
use crate::layout::Dims;

/// The bytes of a tensor's elements in the order of its memory, with those of a broadcast dim once. They are a copy only if the
/// tensor has gaps. `None` if the host cannot read the memory.
pub(crate) fn host_bytes(tensor: &Tensor) -> Option<Cow<'_, [u8]>> {
    let info = Info::of(tensor)?;
    let (shape, strides) = (info.shape(), info.strides());
    if shape.contains(&0) {
        return Some(Cow::default());
    }
    // SAFETY: a live tensor.
    let start = unsafe { sys::dt_host_memory(tensor.as_ptr()) }.cast::<u8>();
    if start.is_null() {
        return None;
    }
    // The innermost dims make one run of bytes, and `outer` are the others.
    let (mut outer, mut run): (Dims, i64) = (info.geometry().order(), 1);
    outer.retain(|dim| shape[*dim as usize] > 1 && strides[*dim as usize] != 0);
    while let Some(&dim) = outer.last().filter(|&&dim| strides[dim as usize] == run) {
        run *= shape[dim as usize];
        outer.pop();
    }
    // SAFETY: `offset` is that of a run, all of whose elements belong to the tensor, which is borrowed.
    let run_at = |offset: i64| unsafe {
        std::slice::from_raw_parts(start.add(offset as usize * info.itemsize()), run as usize * info.itemsize())
    };
    if outer.is_empty() {
        return Some(run_at(0).into());
    }
    let runs: i64 = outer.iter().map(|&dim| shape[dim as usize]).product();
    let mut bytes = Vec::with_capacity(runs as usize * run_at(0).len());
    for index in 0..runs {
        let (mut rest, mut offset) = (index, 0);
        for &dim in outer.iter().rev() {
            offset += rest % shape[dim as usize] * strides[dim as usize];
            rest /= shape[dim as usize];
        }
        bytes.extend_from_slice(run_at(offset));
    }
    Some(bytes.into())
}

/// The least and the greatest element of a tensor of integers, if the host can read it. Without elements they are the wrong way
/// round.
pub(crate) fn integer_range(tensor: &Tensor) -> Option<[i64; 2]> {
    fn range<const N: usize>(tensor: &Tensor, read: impl Fn([u8; N]) -> i64) -> Option<[i64; 2]> {
        let widen = |[least, greatest]: [i64; 2], &element| [least.min(read(element)), greatest.max(read(element))];
        Some(host_bytes(tensor)?.as_chunks().0.iter().fold([i64::MAX, i64::MIN], widen))
    }
    match tensor.f_kind().ok()? {
        tch::Kind::Int64 => range(tensor, i64::from_ne_bytes),
        tch::Kind::Int => range(tensor, |it| i32::from_ne_bytes(it).into()),
        tch::Kind::Int16 => range(tensor, |it| i16::from_ne_bytes(it).into()),
        tch::Kind::Int8 => range(tensor, |it| i8::from_ne_bytes(it).into()),
        tch::Kind::Uint8 | tch::Kind::Bool => range(tensor, |[it]| it.into()),
        _ => None,
    }
}
