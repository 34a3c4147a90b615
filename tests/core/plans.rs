//! Plans, deferred construction, and what tch does to a sharded `VarStore`.

use std::collections::BTreeMap;

use tch::nn::{self, Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::Placement::{Blocks, Shard as S};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{
    CollectiveKind, DTensor, LossOptions, Plan, checkpoint, deferred, linear_cross_entropy, simulate, trace,
};

use crate::support::{P, R, assert_fails, assert_same, flat, on_mesh, place, values};

fn model() -> (VarStore, impl Module) {
    let vs = VarStore::new(Device::Cpu);
    let up = nn::linear(vs.root() / "block" / "up", 4, 18, Default::default());
    let down = nn::linear(vs.root() / "block" / "down", 18, 4, Default::default());
    (vs, nn::seq().add(up).add_fn(Tensor::relu).add(down))
}

fn plan() -> Plan {
    Plan::new("a").colwise("*.up").rowwise("*.down")
}

fn sorted(vs: &VarStore) -> BTreeMap<String, Tensor> {
    vs.variables().into_iter().collect()
}

fn input() -> Tensor {
    values(&[4, 4], 1).to_kind(Kind::Float)
}

#[test]
fn plans_compose_in_either_order_and_keep_rank_zeros_values() {
    on_mesh(&[2, 2], |mesh| {
        let plans = [
            Plan::new("a").colwise("block.up").heads(3).fused(3).rowwise("block.down").heads(3),
            Plan::new("b").fully_shard("*"),
        ];
        for order in [[0, 1], [1, 0]] {
            let (mut vs, _) = model();
            let expected: Vec<_> =
                sorted(&vs).values().map(|it| place(it, mesh, &[R, R]).full_tensor().unwrap()).collect();
            order.iter().for_each(|&index| plans[index].apply(&mut vs, mesh).unwrap());
            let (fused, heads) = (Blocks { dim: 0, outer: 3, extent: 3 }, Blocks { dim: 1, outer: 1, extent: 3 });
            let placements: Vec<_> = sorted(&vs).values().map(|it| it.placements().unwrap()).collect();
            assert_eq!(placements, [[R, S(0)], [heads, S(0)], [fused, S(0)], [fused, S(1)]]);
            sorted(&vs).iter().zip(expected).for_each(|((name, ours), expected)| assert_same(ours, &expected, name));
        }
    });
}

#[test]
fn a_mistaken_plan_is_named_and_changes_nothing() {
    on_mesh(&[2], |mesh| {
        let (mut vs, _) = model();
        for (plan, parts) in [
            (plan().colwise("*.gate"), &["\"*.gate\" matches no layer", "block.down.bias"][..]),
            (plan().colwise("block.up.weight"), &["matches no layer"]),
            (plan().place("[", R), &["glob"]),
            (plan().heads(4), &["block.down.weight", "18", "no multiple of 1 x 4"]),
            (Plan::new("a").heads(2), &["must follow an entry"]),
            (plan().place("*.up.weight", S(1)), &["block.up.weight", "Shard(0)", "Shard(1)"]),
            (plan().place("*.down.bias", S(1)), &["block.down.bias", "out of range"]),
            (plan().place("*.down.bias", P), &["cannot be Partial"]),
            (Plan::new("tp"), &["\"tp\""]),
        ] {
            assert_fails(plan.apply(&mut vs, mesh), parts);
            assert!(vs.variables().values().all(|it| it.placements().is_none()));
        }
    });
}

#[test]
fn a_plan_prints_each_layout_and_the_bytes_per_rank() {
    on_mesh(&[4], |mesh| {
        let expected = "variable           layout        bytes per rank\n\
                        block.down.bias    f32[4]                    16\n\
                        block.down.weight  f32[4, 18@a]        48 to 80\n\
                        block.up.bias      f32[18@a]           12 to 20\n\
                        block.up.weight    f32[18@a, 4]        48 to 80\n\
                        total                                124 to 196\n";
        assert_eq!(plan().describe(&model().0, mesh).unwrap(), expected);
    });
}

#[test]
fn ranks_that_gather_different_variables_are_told_so() {
    let gathers: [fn(&Tensor) -> anyhow::Result<()>; 3] = [
        |variable| Ok(variable.full_tensor().map(drop)?),
        |variable| Ok(Tensor::zeros([4, 4], tch::kind::FLOAT_CPU).f_copy_(&variable.detach())?),
        |variable| Ok(variable.f_flip(0).map(drop)?),
    ];
    let cases = [(false, false), (false, true), (true, false), (true, true)];
    for (gather, (defer, cast)) in gathers.into_iter().flat_map(|gather| cases.map(|case| (gather, case))) {
        let result = simulate(2, |world| {
            let mut vs = VarStore::new(Device::Cpu);
            let build = || ["first", "second"].map(|name| vs.root().ones(name, &[4, 4]));
            let variables = if defer { deferred(build) } else { build() };
            Plan::new("a").place("*", S(0)).apply(&mut vs, &world.mesh(&[("a", 2)])?)?;
            if cast {
                vs.half();
                vs.set_kind(Kind::Double);
            }
            gather(&variables[world.rank()])
        });
        assert_fails(result, &["for variable \"first\"", "for variable \"second\""]);
    }
}

#[test]
fn tch_loads_copies_casts_and_freezes_sharded_variables_without_communicating() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    model().0.save(&path).unwrap();
    on_mesh(&[2], |mesh| {
        let [(mut plain, expected), (mut vs, ours), (mut other, _)] = [model(), model(), model()];
        plain.load(&path).unwrap();
        [&mut vs, &mut other].into_iter().for_each(|vs| plan().apply(vs, mesh).unwrap());
        let ((), record) = trace(|| {
            other.half();
            other.load(&path).unwrap();
            vs.copy(&plain).unwrap();
            vs.set_kind(Kind::Double);
            vs.set_device(Device::Cpu);
            vs.copy(&other).unwrap();
            vs.float();
            vs.freeze();
        });
        assert!(record.collectives().is_empty(), "{record}");
        assert!(!ours.forward(&input()).requires_grad());
        vs.unfreeze();
        [&ours, &expected].iter().for_each(|model| model.forward(&input()).square().sum(None).backward());
        for ((name, ours), expected) in sorted(&vs).iter().zip(sorted(&plain).values()) {
            assert_same(&ours.grad(), &expected.grad(), name);
            assert_eq!(ours.grad().placements(), ours.placements(), "{name}");
        }
        assert_fails(vs.save_to_stream(Vec::new()), &["full_tensor()"]);
    });
}

#[test]
fn micro_batches_share_one_reduction_of_a_replicated_gradient() {
    on_mesh(&[2], |mesh| {
        let (mut vs, model) = model();
        Plan::new("a").apply(&mut vs, mesh).unwrap();
        let mut optimizer = nn::Sgd::default().build(&vs, 0.1).unwrap();
        for _ in 0..2 {
            let ((), record) = trace(|| {
                optimizer.zero_grad();
                (0..3).for_each(|_| {
                    model.forward(&mesh.shard_batch(&input(), "a").unwrap()).square().sum(None).backward()
                });
                optimizer.step();
            });
            // One for each micro-batch's loss, and one for each variable.
            assert_eq!(record.collectives().len(), 3 + 4, "{record}");
        }
    });
}

#[test]
fn fully_sharded_weights_are_all_gathered_and_their_gradients_reduce_scattered() {
    on_mesh(&[2], |mesh| {
        let (mut vs, model) = model();
        Plan::new("a").fully_shard("*.weight").apply(&mut vs, mesh).unwrap();
        let x = mesh.shard_batch(&input(), "a").unwrap();
        let (y, record) = trace(|| {
            let y = model.forward(&x);
            y.square().sum(None).backward();
            y
        });
        let count = |kind, backward| {
            record.collectives().iter().filter(|it| (it.kind, it.backward) == (kind, backward)).count()
        };
        use CollectiveKind::*;
        assert_eq!(
            [count(AllGather, false), count(AllGather, true), count(ReduceScatter, true), count(AllToAll, false)],
            [2, 1, 2, 0],
            "{record}"
        );
        assert_eq!(
            (y.placements().unwrap(), sorted(&vs)["block.up.weight"].grad().placements().unwrap()),
            (vec![S(0)], vec![S(0)])
        );
    });
}

#[test]
fn sequence_parallelism_scatters_and_gathers_in_place_of_an_all_reduce() {
    on_mesh(&[2], |mesh| {
        let (mut vs, model) = model();
        plan().apply(&mut vs, mesh).unwrap();
        let x = place(&input(), mesh, &[S(0)]).set_requires_grad(true);
        let weights = place(&input(), mesh, &[S(0)]);
        let (y, record) = trace(|| {
            let y = model.forward(&x.redistribute(&[R]).unwrap()).redistribute(&[S(0)]).unwrap();
            (&y * &weights).sum(None).backward();
            y
        });
        use CollectiveKind::*;
        let kinds: Vec<_> = record.collectives().iter().map(|it| it.kind).collect();
        assert_eq!(kinds, [AllGather, ReduceScatter, AllReduce, AllGather, ReduceScatter], "{record}");
        assert_same(&y, &model.forward(&input()).full_tensor().unwrap(), "the output");
    });
}

#[test]
fn deferred_variables_take_no_memory_and_initialise_alike_on_any_mesh() {
    let build = |ranks: usize| {
        let built = simulate(ranks, |world| {
            world.manual_seed(3);
            let (mut vs, _model) = deferred(model);
            // A terabyte.
            let huge = deferred(|| vs.root().randn("huge", &[1 << 19, 1 << 19], 0.0, 0.02));
            vs.double();
            plan().place("huge", S(0)).apply(&mut vs, &world.mesh(&[("a", ranks)])?)?;
            assert_eq!(huge.describe(), "f64[524288@a, 524288]");
            Ok(sorted(&vs).values().rev().skip(1).flat_map(flat).collect::<Vec<_>>())
        });
        built.unwrap().pop().unwrap()
    };
    let one = build(1);
    assert!(one.iter().all(|value| value.abs() < 1.3 && *value != 0.0) && one[0] != one[1]);
    assert_eq!(one, build(3));
}

#[test]
fn whatever_a_deferred_tensor_meets_it_has_the_values_of_an_ordinary_one() {
    on_mesh(&[2], |mesh| {
        let mut vs = VarStore::new(Device::Cpu);
        let options = tch::kind::FLOAT_CPU;
        let (mask, sliced, twin) = deferred(|| {
            let _ = vs.root().var("orthogonal", &[4, 4], nn::Init::Orthogonal { gain: 1.0 });
            let _ = vs.root().var("constant", &[4], nn::Init::Const(2.5)).data().g_add_scalar_(1.0);
            let _ = vs.root().var_copy("copied", &input());
            let noise = Tensor::randn([4], options);
            let twin = vs.root().add("twin", &noise * 2, true);
            let _ = vs.root().add("noise", noise, true);
            let sliced = Tensor::zeros([3], options);
            let _ = sliced.narrow(0, 1, 1).fill_(7);
            (Tensor::ones([2, 2], options) * 3, sliced, twin)
        });
        Plan::new("a").place("*", S(0)).apply(&mut vs, mesh).unwrap();
        let variables = sorted(&vs);
        assert_same(&variables["orthogonal"].mm(&variables["orthogonal"].tr()), &Tensor::eye(4, options), "orthogonal");
        assert_same(&variables["copied"], &input(), "copied");
        assert_eq!((flat(&variables["constant"]), flat(&twin)), (vec![3.5; 4], flat(&(&variables["noise"] * 2))));
        assert_eq!(
            (flat(&mask.tril(0)), flat(&sliced), mask.placements()),
            (vec![3.0, 0.0, 3.0, 3.0], vec![0.0, 7.0, 0.0], None)
        );
    });
}

#[test]
fn a_whole_step_works_inside_deferred() {
    let folder = tempfile::tempdir().unwrap();
    let step = |logits: &Tensor, weight: &Tensor| {
        let (target, options) = (Tensor::from_slice(&[1i64, 3, 0, 2]), LossOptions::default());
        let fused = linear_cross_entropy(&logits.index_select(0, &target), weight, None, &target, &options).unwrap();
        let loss = logits.cross_entropy_loss::<Tensor>(&target, None, Reduction::Mean, -100, 0.0) + fused;
        loss.backward();
        [loss, logits.grad(), weight.grad()]
    };
    on_mesh(&[2], |mesh| {
        let [logits, weight] = [1, 2].map(|seed| values(&[4, 4], seed).set_requires_grad(true));
        let ours = deferred(|| {
            let mut vs = VarStore::new(Device::Cpu);
            let variable = vs.root().add("weight", weight.detach().copy(), true);
            Plan::new("a").place("*", S(0)).apply(&mut vs, mesh).unwrap();
            let ours = step(&logits.distribute(mesh, &[S(1)]).unwrap(), &variable).map(|it| it.full_tensor().unwrap());
            let mut optimizer = AdamW::new(&vs, Default::default(), 0.1).unwrap();
            optimizer.step().unwrap();
            checkpoint::save(folder.path(), &vs, Some(&optimizer), 1).unwrap();
            assert_eq!(checkpoint::load(folder.path(), &mut vs, Some(&mut optimizer)).unwrap(), 1);
            ours
        });
        ours.iter().zip(step(&logits, &weight)).for_each(|(ours, expected)| assert_same(ours, &expected, "a result"));
    });
}
