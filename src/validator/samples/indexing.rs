//! Ops that take indices or masks.

use tch::{IndexOp, Tensor};

use super::{Sample, written};

pub(super) fn all() -> Vec<Sample> {
    samples! {
        "7@,4 i7:5,2" => |w, i| [-1, 2].map(|padding| Tensor::embedding(w, i, padding, false, false));
        "4,6 i4:5@,2" => |w, i| Tensor::embedding(w, i, 1, false, false);
        "4,6@ i4:" => |w, i| Tensor::embedding(w, i, -1, false, false);
        "7,4 i7:5,2" => |w, i| Tensor::embedding(w, i, 3, true, false);
        "5@,4,2 i4:6" => |a, i| a.index_select(1, i);
        "5@,4 i5:6 i5:" => |a, i, j| [a.index_select(0, i), a.index_select(0, j)];
        "5@,4 i4:5@,3" => |a, i| [a.gather(1, i, false), a.take_along_dim(i, 1)];
        "5,6@ i6:5,1" => |a, i| a.gather(-1, i, false);
        "5,4 i5:6,2" => |a, i| a.gather(0, i, false);
        "5@,4 u4:5@,2 5@,2" => |a, i, s| [a.scatter(1, i, s), a.scatter_value(1, i, 3.0), a.scatter_add(1, i, s)];
        "2,7 u7:2,7 2,7" => |a, i, s| [a.scatter(1, i, s), a.scatter_value(-1, i, 3.0)];
        "k:2,7 i7:2,7 k:2,7" => |a, i, s| a.internal_scatter_reduce(1, i, s, "mean", false);
        "5,6@ i6:5,3 5,3" => |a, i, s| a.scatter_add(1, i, s);
        "k:5,4 i5:3,2 k:4,3" => |a, i, s| [a.scatter_add(0, i, s), a.scatter_reduce(0, i, s, "multiply")];
        "5@,4 i4:5@,3 5@,3" => |a, i, s| ["sum", "mean", "amax", "prod"].map(|how| a.internal_scatter_reduce(1, i, s, how, false));
        "i6:5@,2" => |i| [i.one_hot(6), i.one_hot(-1)];
        "5@,4,2 i4:3 5@,3,2" => |a, i, s| [a.index_add(1, i, s), a.index_reduce(1, i, s, "mean", false)];
        "5@,4 u5:3 3,4" => |a, i, s| [a.index_add(0, i, s), a.index_copy(0, i, s), a.index_reduce(0, i, s, "amax", true)];
        "5@,4 u5:2 k:" => |a, i, v| [a.index_fill(0, &(i - 5), 2.0), a.index_fill_int_tensor(0, i, v)];
        "5@,4,3 i4:2,3" => |a, i| [a.index(&[None, Some(i)]), a.internal_unsafe_index(&[None, Some(&(i - 4))])];
        "5,4@,3 i5:6 i3:2,1" => |a, i, j| a.index(&[Some(i), None, Some(j)]);
        "5@,4,3 i4:6 i3:6" => |a, i, j| a.index(&[None, Some(i), Some(j)]);
        "5,6@ i5:4 i6:4" => |a, i, j| a.index(&[Some(i), Some(&(j - 6))]);
        "5@,6 i5:5 i6:5" => |a, i, j| a.index(&[Some(i), Some(j)]);
        "5,4 i5:6@" => |a, i| a.index(&[Some(i)]);
        "5@,4,3 i4:2" => |a, i| a.i((.., i, 1..));
        "5@,4 u4:3 5@,3" => |a, i, v| [false, true].map(|add| a.index_put(&[None, Some(i)], v, add));
        "5@,4 u5:3 i4:3 3" => |a, i, j, v| [false, true].map(|add| a.index_put(&[Some(i), Some(j)], v, add));
        "5@,4,3 u5:2,1 u3:3 2,3,4" => |a, i, j, v| written(a, |a| a.index_put_(&[Some(i), None, Some(j)], v, false));
        "5,4@,3 i4: 3" => |a, i, v| [false, true].map(|add| a.index_put(&[None, Some(i)], v, add));
        "5@ i5: k: k:1" => |a, i, s, t| [a.index_copy(0, i, s), a.index_add(0, i, t), a.index_fill(0, i, 2.0)];
        "5,4 i5:6 4" => |a, i, v| written(a, |a| a.index_put_(&[Some(i)], v, true));
        "k:5,4 i5:6 k:" => |a, i, v| a.internal_unsafe_index_put(&[Some(i)], v, true);
        "5@,4 b:5@,4 b:4 :" => |a, m, n, v| [a.index_put(&[Some(m)], v, false), a.index_put(&[None, Some(n)], v, false)];
        "5@,4 b:4 :" => |a, m, v| [a.masked_fill(m, -1.0), a.masked_fill_tensor(m, v), a.where_scalarother(m, 0.0)];
        "5@,4 b:5@,4 b:5" => |a, m, n| [a.masked_select(m), a.index(&[Some(m)]), a.index(&[Some(n)]), m.nonzero()];
        "5@,4 b:4" => |a, m| a.index(&[None, Some(m)]);
        "5@,4 b:5@,4 20" => |a, m, s| a.masked_scatter(m, s);
        "5@,4 u20:3,2 6" => |a, i, s| [a.take(i), a.put(i, s, true)];
        "5@,4 b:5@ 4" => |a, m, v| written(a, |a| a.internal_index_put_impl_(&[Some(m)], v, false, false));
        "5@,4 u5:3 4" => |a, i, v| written(a, |a| a.internal_index_put_impl_(&[Some(i)], v, false, false));
    }
}
