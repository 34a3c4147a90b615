//! Reads elements of a plain tensor straight from memory, with no op and no copy.

use std::ops::Range;

use half::{bf16, f16};
use tch::{Kind, Tensor};

use super::info::Info;
use super::sys;

/// Takes elements in turn. A complex element comes as two reals.
pub(crate) trait ElementSink {
    fn real(&mut self, value: f64);
    /// Also for bools, and for the bits of floats of one byte.
    fn integer(&mut self, value: i64);
}

/// Gives `sink` the elements at these row-major positions. False if the host cannot read the tensor's memory.
pub(crate) fn read_elements(
    tensor: &Tensor,
    runs: impl Iterator<Item = Range<i64>>,
    sink: &mut impl ElementSink,
) -> bool {
    let (Some(info), Ok(kind)) = (Info::of(tensor), tensor.f_kind()) else { return false };
    // SAFETY: a live tensor.
    let start = unsafe { sys::dt_host_memory(tensor.as_ptr()) };
    if start.is_null() {
        return false;
    }
    macro_rules! each {
        ($element:ty, |$value:ident| $body:expr) => {
            for_each_offset(&info, runs, |offset| {
                // SAFETY: the offset is that of an element, the type is the tensor's, and any bits are a value of it.
                let $value = unsafe { start.cast::<$element>().offset(offset).read_unaligned() };
                $body
            })
        };
    }
    match kind {
        Kind::Float => each!(f32, |value| sink.real(value.into())),
        Kind::Double => each!(f64, |value| sink.real(value)),
        Kind::Half => each!(f16, |value| sink.real(value.into())),
        Kind::BFloat16 => each!(bf16, |value| sink.real(value.into())),
        Kind::ComplexFloat => each!([f32; 2], |parts| for part in parts {
            sink.real(part.into());
        }),
        Kind::ComplexDouble => each!([f64; 2], |parts| for part in parts {
            sink.real(part);
        }),
        Kind::Int8 => each!(i8, |value| sink.integer(value.into())),
        _ => match info.itemsize() {
            1 => each!(u8, |value| sink.integer(value.into())),
            2 => each!(i16, |value| sink.integer(value.into())),
            4 => each!(i32, |value| sink.integer(value.into())),
            _ => each!(i64, |value| sink.integer(value)),
        },
    }
    true
}

#[inline]
fn for_each_offset(info: &Info, runs: impl Iterator<Item = Range<i64>>, mut visit: impl FnMut(isize)) {
    let (shape, strides) = (info.shape(), info.strides());
    let (count, (row, step)) = (shape.iter().product(), shape.last().zip(strides.last()).unzip());
    let (row, step) = (row.copied().unwrap_or(1), step.copied().unwrap_or(0));
    for run in runs {
        assert!(0 <= run.start && run.end <= count, "{run:?} of {shape:?}");
        let mut position = run.start;
        while position < run.end {
            let unravel = |(rest, offset), (size, stride): (&i64, &i64)| (rest / size, offset + rest % size * stride);
            let (offset, length) =
                (shape.iter().zip(strides).rev().fold((position, 0), unravel).1, row - position % row);
            let length = length.min(run.end - position);
            for index in 0..length {
                visit((offset + index * step) as isize);
            }
            position += length;
        }
    }
}
