//! Attention stays split by batch and by head, in whichever kernel libtorch picks.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::Shard;
use tch_dtensor::{DTensor, Mesh, no_gather, trace};

use crate::support::{GPU, assert_near, exact, on_gpus, on_mesh, values};

/// Five ranks leave some with no head at all.
const MESHES: [[usize; 2]; 4] = [[1, 2], [2, 1], [2, 2], [1, 5]];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub batch: i64,
    pub heads: i64,
    pub groups: i64,
    pub length: i64,
    pub width: i64,
    pub masked: bool,
    pub dropout: f64,
}

pub const FLASH: Case =
    Case { kind: Kind::BFloat16, batch: 3, heads: 4, groups: 4, length: 15, width: 16, masked: false, dropout: 0.0 };
pub const EFFICIENT: Case = Case { kind: Kind::Float, masked: true, ..FLASH };
pub const CUDNN: Case = Case { width: 64, masked: true, ..FLASH };
/// The shortest sequence whose dropout is left to the fused kernels.
pub const LONG: Case = Case { batch: 2, heads: 2, groups: 1, length: 1024, width: 8, dropout: 0.25, ..FLASH };

impl Case {
    /// The query, the key and the value, each `[batch, heads, length, width]`.
    fn operands(self) -> [Tensor; 3] {
        let operand = |(phase, heads)| values(phase, &[self.batch, self.length, heads, self.width]).transpose(1, 2);
        [(0, self.heads), (1, self.groups), (2, self.groups)].map(|it| operand(it).to_kind(self.kind))
    }

    fn sharded_operands(self, mesh: &Mesh) -> [Tensor; 3] {
        let groups = tch_dtensor::Placement::Blocks { dim: 1, outer: 1, extent: self.groups };
        let of = |tensor: Tensor| {
            let heads = match tensor.size()[1] {
                1 => tch_dtensor::Placement::Replicate,
                _ if self.groups == 1 => Shard(1),
                _ => groups,
            };
            tensor.distribute(mesh, &[Shard(0), heads]).unwrap()
        };
        self.operands().map(of)
    }

    /// The result, and the gradients of the three operands. Without a mask it is causal.
    fn attend(self, operands: [Tensor; 3]) -> [Tensor; 4] {
        let [q, k, v] = operands.map(|it| it.set_requires_grad(true));
        let positions = Tensor::arange(self.length, (Kind::Int64, q.device()));
        // Each sequence has a length of its own.
        let lengths = self.length - Tensor::arange(self.batch, (Kind::Int64, q.device())).view([-1, 1, 1, 1]);
        let mask = self.masked.then(|| positions.view([1, 1, -1, 1]).ge(0).logical_and(&positions.lt_tensor(&lengths)));
        let grouped = self.groups != self.heads;
        let out = Tensor::scaled_dot_product_attention(&q, &k, &v, mask, self.dropout, !self.masked, None, grouped);
        (&out * values(3, &out.size()).to(q.device()).to_kind(q.kind())).sum(None).backward();
        [out, q.grad(), k.grad(), v.grad()]
    }

    /// [`attend`](Self::attend) on a mesh, which must gather nothing.
    pub fn attend_on(self, mesh: &Mesh) -> Result<[Tensor; 4]> {
        let operands = self.sharded_operands(mesh);
        let expected = operands[0].placements();
        let (results, trace) = trace(|| self.attend(operands));
        // With one key for all heads, its gradient is a sum over the ranks.
        let reduces = |call: &tch_dtensor::Collective| call.kind == tch_dtensor::CollectiveKind::AllReduce;
        let allowed = |call| reduces(call) && (call.bytes <= 8 || self.groups == 1);
        ensure!(trace.fallbacks().is_empty() && trace.collectives().iter().all(allowed), "{self:?}:\n{trace}");
        ensure!(results[0].placements() == expected, "{self:?} gave {}", results[0].describe());
        Ok(results)
    }

    fn tolerance(self) -> f64 {
        if self.kind == Kind::Float { 1e-4 } else { 3e-2 }
    }

    fn assert_gives(self, expected: &[Tensor; 4], meshes: &[[usize; 2]]) {
        for &sizes in meshes {
            let found = on_mesh(sizes, |mesh| Ok(self.attend_on(mesh)?.map(|it| exact(&it))));
            for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
                assert_near(found, expected, self.tolerance(), &format!("result {index} of {self:?} on {sizes:?}"));
            }
        }
    }
}

#[test]
fn masks_and_grouped_queries_give_the_cpus_values_and_gradients() {
    for base in [FLASH, Case { kind: Kind::Half, ..FLASH }, EFFICIENT, CUDNN] {
        for (groups, masked) in [(4, false), (4, true), (2, false), (2, true), (1, false)] {
            let case = Case { groups, masked, ..base };
            case.assert_gives(&case.attend(case.operands().map(|it| it.to_kind(Kind::Double))), &MESHES);
        }
    }
}

#[test]
fn dropout_does_not_depend_on_the_mesh() {
    let short = [FLASH, EFFICIENT, Case { groups: 2, ..CUDNN }].map(|case| Case { dropout: 0.25, ..case });
    // No other test may seed or draw from the GPU's generator meanwhile, so the scripts run these one at a time.
    for case in short.into_iter().chain([LONG, Case { kind: Kind::Float, groups: 2, masked: true, ..LONG }]) {
        let alone = on_mesh([1, 1], |mesh| Ok(case.attend_on(mesh)?.map(|it| exact(&it))));
        case.assert_gives(&alone, &[[2, 2], [1, 3]]);
    }
}

#[test]
fn dropout_drops_its_share_of_each_head_differently() {
    for length in [64, LONG.length] {
        let kept = on_mesh([2, 2], |mesh| {
            // With equal scores and all values 1, a result is the share of its row that was kept, over 1 - 0.25.
            let ones = Tensor::ones([2, 2, length, 8], (Kind::Float, GPU)).distribute(mesh, &[Shard(0), Shard(1)])?;
            let out =
                Tensor::scaled_dot_product_attention::<Tensor>(&ones, &ones, &ones, None, 0.25, false, None, false);
            Ok(exact(&out).select(3, 0).flatten(0, 1) * 0.75)
        });
        let deviation = (0.25 * 0.75 / length as f64).sqrt();
        assert_near(&kept.mean(None), &Tensor::from(0.75), 0.02, "the share kept");
        assert_near(&kept.std(true), &Tensor::from(deviation), 0.2, "its deviation");
        let correlations = kept.corrcoef() - Tensor::eye(4, (Kind::Double, Device::Cpu));
        assert!(correlations.abs().max().double_value(&[]) < 0.5, "two heads share a mask: {correlations}");
    }
}

#[test]
fn check_mode_ignores_the_random_state_that_a_kernel_leaves_unset() {
    for case in [FLASH, EFFICIENT, CUDNN] {
        let attend = |mesh: &Mesh| Ok(exact(&case.attend(case.sharded_operands(mesh))[1]));
        let found = on_gpus().check(true).simulate(2, |world| attend(&world.mesh(&[("dp", 1), ("tp", 2)])?)).unwrap();
        let expected = case.attend(case.operands().map(|it| it.to_kind(Kind::Double)));
        assert_near(&found[0], &expected[1], case.tolerance(), &format!("{case:?}"));
    }
}

#[test]
fn a_sharded_sequence_and_split_groups_give_the_cpus_values_and_gradients() {
    let grouped = Case { heads: 3, groups: 1, ..FLASH };
    let tiled = Case { batch: 1, length: 1100, ..grouped };
    let cases = [
        FLASH,
        EFFICIENT,
        grouped,
        Case { kind: Kind::Float, ..grouped },
        tiled,
        Case { heads: 6, groups: 3, ..FLASH },
    ];
    for (case, dim) in cases.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let expected = case.attend(case.operands().map(|it| exact(&it)));
        let found = on_mesh([1, 2], |mesh| {
            let operands = case.operands().map(|it| it.distribute(mesh, &[Shard(0), Shard(dim)]).unwrap());
            Ok(no_gather(|| case.attend(operands)).map(|it| exact(&it)))
        });
        for (found, expected) in found.iter().zip(&expected) {
            assert_near(found, expected, case.tolerance(), &format!("{case:?} along dim {dim}"));
        }
    }
}
