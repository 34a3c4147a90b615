//! Calls that one device refuses, and that could pass on each rank's shard.

use tch::{Kind, Reduction, Tensor};

use super::{NONE, Sample, written};

pub(in crate::validator) fn refused() -> Vec<Sample> {
    samples! {
        "4,3 3,3" => |a, b| a + b;
        "2,4 3,2" => |a, b| a.mm(b);
        "4,2 f32:2,4" => |a, b| a.mm(b);
        "4,3 3,3" => |a, b| Tensor::cat(&[a, b], 1);
        "4,3" => |a| a.reshape([5, 2]);
        "4,3" => |a| a.narrow(0, 2, 3);
        "4,3" => |a| a.select(0, 4);
        "4,3" => |a| a.topk(5, 0, true, true);
        "k:4,3" => |a| a.multinomial(4, false);
        "k:4,3" => |a| (a - 0.2).multinomial(2, true);
        "k:4,3" => |a| a.zeros_like().multinomial(1, false);
        "n:4,3" => |a| a.abs().multinomial(1, true);
        "4,3" => |a| a.sum_dim_intlist(&[0, 0][..], false, None);
        "0,3" => |a| a.amax(0, false);
        "i9:4,3" => |a| a.mean(None);
        "i9:4,3" => |a| a.softmax(0, None);
        "i9:4,3" => |a| a.var(true);
        "b:4,3" => |a| a.argmax(0, false);
        "b:8,3" => |a| a.topk(1, 0, true, true);
        "c:4,3" => |a| a.max_dim(0, false);
        "k:4,3" => |a| written(a, |a| a.uniform_(2.0, 1.0));
        "i9:4,3" => |a| written(a, |a| a.g_mul_scalar_(0.5));
        "4,3 u4:4" => |w, i| Tensor::embedding(w, &(i + 1), -1, false, false);
        "4,3 u4:4" => |w, i| Tensor::embedding(w, &i.to_kind(Kind::Float), -1, false, false);
        "4,3 u4:4" => |a, i| a.index_select(0, &(i - 1));
        "4,3 u4:4" => |a, i| a.index_select(0, &i.to_kind(Kind::Float));
        "4,3 u4:4" => |a, i| a.index(&[Some(i - 5)]);
        "4,3 u4:4" => |a, i| a.index(&[Some(i.to_kind(Kind::Float))]);
        "4,3 u4:4 3" => |a, i, v| a.index_put(&[Some(i + 1)], v, false);
        "4,3 u4:4 4,3" => |a, i, s| a.index_add(0, &(i + 1), s);
        "4,3 u4:4,1" => |a, i| a.gather(0, &(i + 1), false);
        "4,3 b:3" => |a, m| a.index(&[Some(m)]);
        "4,3 b:4,3 2" => |a, m, s| a.masked_scatter(m, s);
        "4,3 3" => |x, w| x.batch_norm(Some(w.narrow(0, 0, 2)), None, None, None, true, 0.1, 1e-5, true);
        "4,3 u4:4" => |x, y| x.g_nll_loss(y, NONE, Reduction::Mean, -100);
    }
}
