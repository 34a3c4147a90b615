//! Pointwise ops, factories, random fills, products and reductions.

use tch::Kind::{BFloat16, Bool, Double, Float, Int64};
use tch::{Device, Tensor};

use super::{NONE, Sample, drawn, written};

pub(super) fn all() -> Vec<Sample> {
    samples! {
        "5@,4 4" => |a, b| [a + b, b - a, a * b, a / b, a + 3.0, 3.0 - a, a * 0.0, a / 2.0, a * f64::INFINITY];
        "5@,1 1,4 :" => |a, b, c| [a + b, a * c, c - b, a.maximum(b)];
        "5@,4 f32:5@,4 i5:4" => |a, b, c| [a + b, b * c, c / 2.0, c + c];
        "0,4 4" => |a, b| [a + b, a.relu(), a.sum(None), a.sum_dim_intlist(0, false, None), a.tr()];
        "i9:5@,4" => |a| [a * 2, a * 0.5, a / 2, a.neg(), a.divide_scalar_mode(2, "floor"), a.to_kind(Bool)];
        "5@,4 p:4" => |a, b| [a.divide_tensor_mode(b, "trunc"), a.divide_tensor_mode(b, "floor")];
        "5@,4" => |a| [a.to_kind(Float), a.to_kind(Int64), a.copy(), a.contiguous(), a.zero(), a.fill(2.0)];
        "5@,4" => |a| a.to_kind(BFloat16);
        "5@,4 4 :" => |a, b, c| [written(a, |a| a.copy_(b)), written(a, |a| a.fill_tensor_(c))];
        "5@,4" => |a| [a.relu(), a.gelu("none"), a.gelu("tanh"), a.silu(), a.mish(), a.elu(), a.selu(), a.celu()];
        "5@,4" => |a| [a.leaky_relu(), a.softplus(), a.softshrink(), a.hardshrink(), a.hardtanh(), a.relu6()];
        "5@,4" => |a| [a.hardswish(), a.hardsigmoid(), a.log_sigmoid(), a.square(), a.clamp(-1.0, 1.0)];
        "5@,4,2 4" => |a, w| a.prelu(w);
        "n:5@,4 n:4" => |a, b| [a.isfinite(), a.isclose(b, 1e-5, 1e-8, false), a.nan_to_num(0.5, 9.0, -9.0)];
        "c:5@,4 c:4" => |a, b| [a * b.conj(), a.real(), a.conj().imag(), a.abs(), a.conj_physical(), a.sum(None)];
        "c:5@,4" => |a| written(a, Tensor::conj_physical_);
        "5@,4 5@,4" => |a, b| [a.equal(a), a.equal(b), a.equal(&a.narrow(1, 0, 2))].map(Tensor::from);
        "5@,4" => |a| a.equal(&written(a, |a| a.narrow(1, 3, 1).clamp_max_(1.8)));
        "5@,4 5@,4" => |a, b| [a.allclose(a, 0.0, 0.0, false), a.allclose(b, 1e-3, 1e-3, false)].map(Tensor::from);
        "5@,4" => |a| [a.is_same_size(a), a.is_pinned(Device::Cpu), a.is_set_to(&a.tr()), a.is_set_to(a)].map(Tensor::from);
        "5@,4" => |a| [a.sparse_dim(), a.dense_dim()].map(Tensor::from);
        "5,4" => |a| Tensor::from(a.double_value(&[4, 1]));
        "5@,4" => |a| [a.zeros_like(), a.ones_like(), a.full_like(3), a.empty_like().fill_(2)];
        "5@,4" => |a| [&[5, 4][..], &[2, 3], &[4], &[2, 5, 3]].map(|size| a.new_zeros(size, (Float, a.device())));
        "5@,4" => |a| [a.new_ones([5, 4], (Int64, a.device())), a.new_full([5, 4], 2, (Double, a.device()))];
        "5@,4" => |a| a.new_empty([5, 4], (Double, a.device())).fill_(1);
        "5@,4" => |a| a.new_empty_strided([5, 4], [1, 5], (Double, a.device())).fill_(1);
        "2,5@,4" => |a| [a.tril(0), a.triu(1), a.tril(-2)];
        "t:5@,4 t:2" => |a, b| [Tensor::isin(&a.detach(), &b.detach(), false, false), Tensor::isin_tensor_scalar(&a.detach(), 1, false, true)];
        "5@,4 3" => |a, b| a.bucketize(&b.sort(0, false).0, false, true);
        "5@,4 5@,3" => |a, b| a.searchsorted(&b.sort(1, false).0, false, false, "left", NONE);
        "5@,4 3" => |a, b| a.searchsorted(&b.sort(0, false).0, false, false, "left", NONE);

        "5@,6" => |a| drawn([a.dropout(0.4, true), a.rand_like(), a.randn_like(), a.randint_like(9)]);
        "5@,6" => |a| drawn(a.native_dropout(0.4, true));
        "5@,4,3" => |a| drawn([a.feature_dropout(0.4, true), a.alpha_dropout(0.3, true)]);
        "k:5@,6 k:6" => |a, p| drawn([a.bernoulli(), a.bernoulli_p(0.3), a.bernoulli_tensor(p)]);
        "k:5@,6" => |a| drawn([written(a, |a| a.uniform_(-1.0, 3.0)), written(a, |a| a.normal_(1.0, 2.0))]);
        "i9:5@,6" => |a| drawn([written(a, |a| a.random_from_(-3, 50)), written(a, |a| a.random_to_(9))]);
        "k:5@,6" => |a| drawn([written(a, |a| a.exponential_(2.0)), written(a, |a| a.log_normal_(0.0, 0.5))]);

        "5@,4 4,6" => |a, b| a.mm(b);
        "5,4@ 4@,2" => |a, b| a.mm(b);
        "5,1 1,4" => |a, b| a.mm(b);
        "5,0 0,4" => |a, b| a.mm(b);
        "bf16:5,4 bf16:4,3" => |a, b| a.mm(b);
        "5@,2,4 5@,4,3" => |a, b| a.bmm(b);
        "5@,4 4" => |a, v| a.mv(v);
        "5@ 5@" => |a, b| (a.dot(b), a.outer(&b.detach().sum(None).view([1])));
        "c:5@ c:5@" => |a, b| a.vdot(b);
        "3 5@,4 4,3" => |c, a, b| c.addmm(a, b);
        "5,3 5,4@ 4@,3" => |c, a, b| c.addmm(a, b);
        "2,3 5@,2,4 5@,4,3" => |c, a, b| (c.baddbmm(a, b, 0.5, 2.0), c.addbmm(a, b));
        "5@ 5@,4 4" => |c, a, v| c.addmv(a, v);
        "5@,4 5@ 4" => |c, a, b| c.addr(a, b);
        "4@,3,5 2,5 2" => |x, w, b| x.linear(w, Some(b));
        "3,4@,5 2,5 2" => |x, w, b| x.linear(w, Some(b));
        "2,3,4 6@,4 6@" => |x, w, b| x.linear(w, Some(b));
        "5@,2,3,4 4,2" => |a, b| a.matmul(b);
        "5@,1,3,4 2,4,2" => |a, b| a.matmul(b);
        "2,4@,3,2 2,4@,2,3" => |a, b| a.matmul(b);
        "4 5@,4,2 2" => |a, b, c| (a.matmul(b), b.matmul(c));
        "5@,2,4 4,3,2" => |a, b| Tensor::einsum("bsd,dhk->bhsk", &[a, b], None::<i64>);
        "2,4@,3,2 2,4@,5,2" => |q, k| Tensor::einsum("bhqd,bhkd->bhqk", &[q, k], None::<i64>);
        "5@,3,3 5@,3" => |a, b| Tensor::einsum("bii,bj->bj", &[a, b], None::<i64>);
        "5@,2,4 4,2,3" => |a, b| a.tensordot(b, [1, 2], [1, 0]);
        "5@,3 5@,2 4,3,2 4" => |a, b, w, bias| Tensor::bilinear(a, b, w, Some(bias));
        "5@,3 5@,3" => |a, b| a.linalg_cross(b, 1);

        "5,2,4" => |a| [a.sum(None), a.sum_dim_intlist(0, false, None), a.sum_dim_intlist(&[0, -1][..], true, None)];
        "5,4" => |a| [a.sum(Float), a.detach().sum_dim_intlist(1, false, Int64), a.mean(Float)];
        "b:5@,4 i9:5@,4" => |a, b| [a.sum(None), b.sum_dim_intlist(0, false, None), b.prod(None), b.cumsum(0, Int64)];
        "5@,2,4" => |a| [a.mean(None), a.mean_dim(0, false, None), a.mean_dim(&[1, 2][..], true, None)];
        "1,4 :" => |a, b| [a.mean_dim(0, false, None), b.sum(None), b.mean_dim(0, true, None), b.cumsum(0, Double)];
        "bf16:5@,4" => |a| [a.mean_dim(0, false, None), a.sum(None), a.softmax(0, None), a.var(true), a.norm()];
        "n:5@,4" => |a| [a.nansum(0, false, None), a.nanmean(0, true, None), a.count_nonzero(0), a.count_nonzero(None)];
        "t:5@,2,4" => |a| [a.amax(0, false), a.amin(&[0, 2][..], true), a.max(), a.min()];
        "n:5@,4" => |a| ([a.amax(0, false), a.amin(1, false), a.max()], a.aminmax(0, true));
        "i9:5@,4" => |a| (a.aminmax(None, false), a.amax(0, false));
        "b:5@,2 t:5@,2" => |a, b| [a.any(), a.all(), a.any_dim(0, true), b.all_dim(1, false), b.any_dims(0, false)];
        "b:5@,2" => |a| [a.all_dims(&[] as &[i64], false), a.internal_is_all_true(), a.internal_is_any_true()];
        "5,4" => |a| [a.prod(None), a.prod_dim_int(0, true, None), a.prod_dim_int(1, false, None)];
        "5@,2,4" => |a| [a.logsumexp(0, false), a.logsumexp([1, 2], true)];
        "n:5@,4" => |a| [a.logsumexp(0, false), a.softmax(0, None), a.log_softmax(0, None), a.norm_scalaropt_dim(2, 0, true)];
        "5@,4" => |a| [0.0, 1.0, 2.0, 3.0, -1.0, f64::INFINITY, -f64::INFINITY].map(|p| a.norm_scalaropt_dim(p, 0, false));
        "5@,4 c:5@,4" => |a, c| [a.norm(), c.norm(), a.linalg_norm(2, 0, true, None), a.frobenius_norm([0, 1], false)];
        "5@,4 5@,4" => |a, b| [a.dist(b), Tensor::cosine_similarity(a, b, 0, 1e-8), Tensor::pairwise_distance(a, b, 2.0, 1e-6, false)];
        "5@,2,4" => |a| [a.var(true), a.std(false), a.var_correction(0, 2, true), a.std_dim(&[0, 2][..], true, false)];
        "5@,4" => |a| (a.var_mean_correction(0, 0, false), a.std_mean_correction(1, 1, true));
        "c:5@,4" => |a| a.var_mean_correction(0, 1, false);
        "t:5@,4" => |a| (a.max_dim(0, false), a.min_dim(1, true));
        "n:5@,2,3" => |a| ([a.argmax(None, false), a.argmin(0, true), a.argmax(None, true)], a.max_dim(0, true));
        "5@,2,4" => |a| [a.softmax(0, None), a.log_softmax(0, None), a.softmax(-1, None), a.internal_safe_softmax(0, None)];
        "5@,6" => |a| [a.cumsum(0, None), a.cumsum(1, None)];
        "k:5@,4" => |a| [a.histc(5), op!("histc", a, 3, 0.2, 0.6).remove(0)];
        "5@,4" => |a| ([a.cumprod(1, None), a.logcumsumexp(1), a.glu(1)], (a.cummax(1), a.cummin(1)));
        "5@,4" => |a| ((a.kthvalue(2, 1, false), a.mode(1, true)), (a.median_dim(1, false), a.nanmedian_dim(1, true)));
        "5@,4" => |a| ((a.sort(1, true), a.argsort(1, false)), a.topk(2, 1, true, true));
        "t:5@,4" => |a| a.sort_stable(true, 1, false);
        "n:2,3,11 b:5" => |a, b| (a.to_kind(Float).sort_stable(true, -1, true), (a.sort(2, false), b.sort(0, true)));
        "3,7" => |a| a.sort(1, true);
        "k:3,7@ k:7@" => |a, b| drawn([a.multinomial(1, false), a.multinomial(3, false), a.multinomial(9, true), b.multinomial(2, true)]);
        "k:2,7 k:2,3" => |a, b| [b.searchsorted(&a.sort(1, false).0, false, true, "right", NONE), b.searchsorted(&a.get(0).sort(0, false).0, true, false, "left", NONE)];
        "3,14@" => |a| (a.topk(3, 1, true, true), a.topk(2, -1, false, true));
        "4,2" => |a| ((a.topk(4, 0, true, true), a.topk(1, 0, true, true)), (a.topk(0, 0, true, true), a.sort(0, false)));
        "n:12,2 u99:12" => |a, b| (a.topk(5, 0, true, true).0, b.topk(2, 0, false, true));
        "5@,4 5@,1" => |v, g| Tensor::internal_weight_norm(v, g, 0);
    }
}
