//! Norms, attention, convolution, pooling, recurrent layers and losses.

use tch::Reduction::{self, Mean, Sum};
use tch::Tensor;

use super::{NONE, Sample, drawn};

const REDUCTIONS: [Reduction; 3] = [Reduction::None, Mean, Sum];

fn attention(q: &Tensor, k: &Tensor, v: &Tensor, mask: Option<&Tensor>, dropout: f64, causal: bool) -> Tensor {
    Tensor::scaled_dot_product_attention(q, k, v, mask, dropout, causal, None, q.size()[1] != k.size()[1])
}

/// The result, and the running statistics afterwards.
fn batch_norm(x: &Tensor, w: &Tensor, b: &Tensor, statistics: [&Tensor; 2], train: bool) -> [Tensor; 3] {
    let [mean, variance] = statistics.map(Tensor::copy);
    [x.batch_norm(Some(w), Some(b), Some(&mean), Some(&variance), train, 0.1, 1e-5, true), mean, variance]
}

pub(super) fn all() -> Vec<Sample> {
    samples! {
        "5@,2,4 4 4" => |x, w, b| x.layer_norm([4], Some(w), Some(b), 1e-5, true);
        "5@,2,4" => |x| x.layer_norm([2, 4], NONE, NONE, 1e-5, true);
        "bf16:2,5@,4 bf16:4 bf16:4" => |x, w, b| x.layer_norm([4], Some(w), Some(b), 1e-5, true);
        "2,5@,4 4" => |x, w| [x.rms_norm([4], Some(w), 1e-5), x.rms_norm([4], NONE, None)];
        "f32:2,5@,4 f32:4" => |x, w| tch::no_grad(|| [x.rms_norm([4], Some(w), 1e-5), x.rms_norm([4], NONE, None)]);
        "2@,3,4 3,4" => |x, w| tch::no_grad(|| x.rms_norm([3, 4], Some(w), 1e-5));
        "5@,4,3 4 4" => |x, w, b| [x.group_norm(2, Some(w), Some(b), 1e-5, true), x.group_norm(4, NONE, NONE, 1e-5, true)];
        "4@,2,2,3 2 2" => |x, w, b| x.group_norm(1, Some(w), Some(b), 1e-5, true);
        "4@,3,5 3 3" => |x, w, b| x.instance_norm(Some(w), Some(b), NONE, NONE, true, 0.1, 1e-5, true);
        "5@,4,2,3 4 4 k:4 k:4" => |x, w, b, m, v| batch_norm(x, w, b, [m, v], true);
        "4,5@ 5@ 5@ k:5@ k:5@" => |x, w, b, m, v| batch_norm(x, w, b, [m, v], true);
        "5@,4,2 4 4 k:4 k:4" => |x, w, b, m, v| batch_norm(x, w, b, [m, v], false);
        "bf16:5@,4,2 f32:4 f32:4" => |x, w, b| x.batch_norm(Some(w), Some(b), NONE, NONE, true, 0.1, 1e-5, true);
        "4@,1,3" => |x| x.batch_norm(NONE, NONE, NONE, NONE, true, 0.1, 1e-5, true);
        "5@,4 k:4 k:4" => |x, m, v| op!("_native_batch_norm_legit", x, NONE, NONE, m.copy(), v.copy(), true, 0.1, 1e-5).remove(0);

        "5@,2,3,4 5@,2,3,4 5@,2,3,4" => |q, k, v| attention(q, k, v, None, 0.0, true);
        "2,6@,3,2 2,2@,4,2 2,2@,4,2" => |q, k, v| attention(q, k, v, None, 0.0, false);
        "1,6,3,2 1,3,3,2 1,3,3,2" => |q, k, v| attention(q, k, v, None, 0.0, true);
        "2,4@,3,2 2,1,3,2 2,1,3,2" => |q, k, v| attention(q, k, v, None, 0.0, true);
        "2,4@,3,2 2,4@,5,2 2,4@,5,2 b:3,5" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
        "2,4@,3,2 2,2@,5,2 2,2@,5,2 k:2,4@,3,5" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
        "4@,2,3,2 4@,2,5,2 4@,2,5,2 4@,1,1,5" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
        "2,4@,3,2 2,2@,3,2 2,2@,3,2" => |q, k, v| drawn(attention(q, k, v, None, 0.3, true));
        "2,4@,3,2 2,4@,5,2 2,4@,5,2 b:3,5" => |q, k, v, m| drawn(attention(q, k, v, Some(m), 0.3, false));
        "5@,3,2 5@,3,2 5@,3,4" => |q, k, v| attention(q, k, v, None, 0.0, true);

        "5@,2,6 4,2,3 4" => |x, w, b| x.conv1d(w, Some(b), 2, 1, 1, 1);
        "2,3,4,4 5@,3,3,3 5@" => |x, w, b| x.conv2d(w, Some(b), 1, 1, 1, 1);
        "f32:5@,4,4,3 f32:6,2,2,2" => |x, w| x.conv2d(w, NONE, 1, 0, 1, 2);
        "4@,2,3,3 2,3,2,2 3" => |x, w, b| x.conv_transpose2d(w, Some(b), 2, 0, 1, 1, 1);
        "4@,1,3,3,3 2,1,2,2,2 2" => |x, w, b| x.conv3d(w, Some(b), 1, 0, 1, 1);
        "5@,2,6" => |x| [x.max_pool1d(2, 2, 0, 1, false), x.avg_pool1d(3, 1, 1, false, true), x.adaptive_avg_pool1d(4)];
        "5@,2,4,3" => |x| [x.max_pool2d(2, 1, 1, 1, true), x.avg_pool2d(2, 1, 0, false, true, None)];
        "5@,2,4,3" => |x| ([x.adaptive_avg_pool2d([3, 2]), x.adaptive_avg_pool2d([1, 1])], x.adaptive_max_pool2d([2, 2]));
        "4@,4,3" => |x| [x.max_pool2d(2, 1, 0, 1, false), x.adaptive_avg_pool2d([3, 2])];
        "4@,2,3,2,3" => |x| [x.max_pool3d(2, 1, 0, 1, false), x.avg_pool3d(2, 1, 0, false, true, None)];
        "4@,2,3,2,3" => |x| (x.adaptive_avg_pool3d([2, 1, 2]), x.adaptive_max_pool3d([2, 1, 2]));
        "5@,2,3,3 p:5@,2,3,2" => |x, grid| x.grid_sampler(grid, 0, 0, false);
        "5@,2,3" => |x| [x.upsample_nearest1d(5, None), x.upsample_linear1d(5, false, None)];
        "5@,2,2,3" => |x| [x.upsample_nearest2d([4, 4], None, None), x.upsample_bilinear2d([3, 4], true, None, None)];
        "5@,2,2,3" => |x| x.upsample_bicubic2d([3, 4], false, None, None);
        "4@,2,2,2,2" => |x| x.upsample_nearest3d([3, 2, 3], None, None, None);
        "4@,2,2,2,2" => |x| x.upsample_trilinear3d([3, 2, 3], false, None, None, None);
        "5@,4,2,2" => |x| [x.pixel_shuffle(2), x.pixel_unshuffle(2), x.im2col([2, 1], [1, 1], [0, 1], [1, 1])];
        "5@,4,4" => |x| x.col2im([3, 3], [2, 2], [1, 1], [0, 0], [1, 1]);

        "2,5@,3 1,5@,2 8,3 8,2" => |x, h, u, w| x.lstm(&[h, h], &[u, w], false, 1, 0.0, true, false, false);
        "4@,2,3 1,4@,2 6,3 6,2 6" => |x, h, u, w, b| x.gru(h, &[u, w, b, b], true, 1, 0.0, true, false, true);
        "4@,2,2 2,4@,2 6,2" => |x, h, w| drawn(x.gru(h, &[w, w, w, w], false, 2, 0.4, true, false, true));
        "5@,3 5@,2 8,3 8,2" => |x, h, u, w| x.lstm_cell(&[h, h], u, w, None, None);
        "5@,3 5@,2 6,3 6,2" => |x, h, u, w| x.gru_cell(h, u, w, NONE, NONE);

        "5@,4 5@,4" => |x, y| REDUCTIONS.map(|how| x.mse_loss(y, how));
        "5@,4 4" => |x, y| [x.mse_loss(y, Mean), x.l1_loss(y, Mean)];
        "5@,4 5@,4" => |x, y| (REDUCTIONS.map(|how| x.smooth_l1_loss(y, how, 0.7)), x.huber_loss(y, Mean, 0.7));
        "5@,4 k:5@,4" => |x, y| (REDUCTIONS.map(|how| x.soft_margin_loss(y, how)), x.kl_div(y, Mean, false));
        "p:5@,4 p:5@,4 k:4" => |x, y, w| REDUCTIONS.map(|how| x.binary_cross_entropy(y, Some(w), how));
        "p:5@,1,4 p:5@,4 k:4" => |x, y, w| REDUCTIONS.map(|how| x.binary_cross_entropy(&y.detach(), Some(w), how));
        "5@,4 p:5@,4 k:4 k:4" => |x, y, w, p| REDUCTIONS.map(|how| x.binary_cross_entropy_with_logits(y, Some(w), Some(p), how));
        "5@,4 i4:5@ k:4" => |x, y, w| REDUCTIONS.map(|how| x.g_nll_loss(y, Some(w), how, 1));
        "4 i4:" => |x, y| REDUCTIONS.map(|how| x.g_nll_loss(y, NONE, how, -100));
        "4@,3,2,5 i3:4@,2,5 k:3" => |x, y, w| REDUCTIONS.map(|how| x.nll_loss_nd(y, Some(w), how, 1));
        "5@,4 i4:5@" => |x, y| [x.cross_entropy_for_logits(y), x.cross_entropy_loss(y, NONE, Mean, -100, 0.1)];
        "5@,4 5@,4 b:5@" => |a, b, y| Tensor::cosine_embedding_loss(a, b, &(y * 2 - 1), 0.1, Mean);
        "5@ 5@ b:5@" => |a, b, y| [Tensor::margin_ranking_loss(a, b, &(y * 2 - 1), 0.1, Mean), a.hinge_embedding_loss(&(y * 2 - 1), 1.0, Mean)];
        "5@,4 5@,4 5@,4" => |a, b, c| Tensor::triplet_margin_loss(a, b, c, 1.0, 2.0, 1e-6, true, Mean);
        "5@,4 k:5@,4" => |x, y| x.poisson_nll_loss(y, true, true, 1e-8, Mean);
    }
}

/// Samples that need a GPU, each group with the ops that only it reaches.
pub(in crate::validator) fn on_gpu() -> Vec<(&'static str, Vec<Sample>)> {
    vec![
        (
            "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward",
            samples! {
                "bf16:2,4@,8,16 bf16:2,2@,8,16 bf16:2,2@,8,16" => |q, k, v|
                    op!("_scaled_dot_product_flash_attention", q, k, v, 0.0, true, false).remove(0);
                "bf16:4@,2,5,8 bf16:4@,2,5,8 bf16:4@,2,5,8" => |q, k, v| attention(q, k, v, None, 0.0, true);
                "bf16:1,6,5,8 bf16:1,3,5,8 bf16:1,3,5,8" => |q, k, v| attention(q, k, v, None, 0.0, false);
            },
        ),
        (
            "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward",
            samples! {
                "f32:2,4@,8,16 f32:2,4@,8,16 f32:2,4@,8,16 f32:2,4@,8,8" => |q, k, v, bias|
                    op!("_scaled_dot_product_efficient_attention", q, k, v, bias, true, 0.0, false).remove(0);
                "f32:2,4@,15,8 f32:2,4@,15,8 f32:2,4@,15,8 b:15,15" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
                "f32:4@,2,3,8 f32:4@,2,15,8 f32:4@,2,15,8 f32:4@,1,3,15" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
            },
        ),
        (
            "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward",
            samples! {
                "bf16:2,4@,64,64 bf16:2,4@,64,64 bf16:2,4@,64,64" => |q, k, v|
                    op!("_scaled_dot_product_cudnn_attention", q, k, v, NONE, true, 0.0, true, false).remove(0);
                "bf16:2,4@,5,64 bf16:2,2@,15,64 bf16:2,2@,15,64 b:5,15" => |q, k, v, m| attention(q, k, v, Some(m), 0.0, false);
            },
        ),
        (
            "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell _thnn_fused_gru_cell_backward",
            samples! {
                "5@,3 5@,2 8,3 8,2 8" => |x, h, u, w, b| x.lstm_cell(&[h, h], u, w, Some(b), Some(b));
                "5@,3 5@,2 6,3 6,2 6" => |x, h, u, w, b| x.gru_cell(h, u, w, Some(b), Some(b));
            },
        ),
        (
            "_fused_rms_norm _fused_rms_norm_backward",
            samples! {
                "bf16:5@,2,4 bf16:2,4" => |x, w| x.rms_norm([2, 4], Some(w), 1e-5);
                "5,4@ 4" => |x, w| x.rms_norm([4], Some(w), 1e-5);
            },
        ),
        (
            "_masked_scale",
            samples! {
                "k:5@,4 b:5@,4" => |x, mask| x.internal_masked_scale(&mask.to_kind(tch::Kind::Uint8), 2.0);
            },
        ),
    ]
}
