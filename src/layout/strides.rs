//! The order of a tensor's dims in memory.

use super::dims::Dims;

/// The dims from the slowest to the fastest. A dim of size 0 or 1, or of stride 0, has no place in memory order
/// and stays where it is.
pub(crate) fn order(shape: &[i64], strides: &[i64]) -> Dims {
    let has_order = |&dim: &usize| shape[dim] > 1 && strides[dim] != 0;
    let mut sorted: Vec<usize> = (0..shape.len()).filter(has_order).collect();
    sorted.sort_by_key(|&dim| std::cmp::Reverse(strides[dim]));
    let mut sorted = sorted.into_iter();
    (0..shape.len()).map(|dim| if has_order(&dim) { sorted.next().unwrap_or(dim) } else { dim } as i64).collect()
}

/// The strides that pack `shape` without gaps in this order.
pub(crate) fn dense(shape: &[i64], order: &[i64]) -> Dims {
    let (mut strides, mut step) = (Dims::from_elem(0, shape.len()), 1);
    for &dim in order.iter().rev() {
        strides[dim as usize] = step;
        step *= shape[dim as usize].max(1);
    }
    strides
}

pub(crate) fn contiguous(shape: &[i64]) -> Dims {
    dense(shape, &(0..shape.len() as i64).collect::<Dims>())
}

/// Whether two sets of strides address the elements of `shape` alike.
pub(crate) fn equivalent(shape: &[i64], a: &[i64], b: &[i64]) -> bool {
    shape.iter().zip(a.iter().zip(b)).all(|(&size, (a, b))| size == 1 || a == b) || shape.contains(&0)
}

/// The number of elements in memory from the tensor's first to its last, gaps included.
pub(crate) fn span(shape: &[i64], strides: &[i64]) -> i64 {
    if shape.contains(&0) {
        0
    } else {
        1 + shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<i64>()
    }
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[i64]) -> Dims {
    let mut inverse = Dims::from_elem(0, order.len());
    for (position, &dim) in order.iter().enumerate() {
        inverse[dim as usize] = position as i64;
    }
    inverse
}
