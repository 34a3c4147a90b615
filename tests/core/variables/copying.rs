//! `copy_variables` between stores with any plans and meshes.

use tch::nn::VarStore;
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::AllToAll;
use tch_dtensor::Placement::{At, Blocks, Shard};
use tch_dtensor::{
    DTensor, Mesh, Plan, World, autocast, copy_variables, deferred, keep_gathered, simulate, trace, variables,
};

use crate::support::{assert_fails, assert_same, on_mesh, values};

const SHAPES: [(&str, &[i64]); 8] = [
    ("embed.weight", &[11, 12]),
    ("experts", &[3, 4, 6]),
    ("h.0.out.weight", &[12, 12]),
    ("h.0.qkv.bias", &[24]),
    ("h.0.qkv.weight", &[24, 12]),
    ("h.1.empty", &[0, 3]),
    ("h.1.norm", &[12]),
    ("h.1.scale", &[]),
];

/// Has a head that is tied to the embedding, and a matrix that is stored by columns. Its values are zeros without a seed.
fn store(kind: Kind, seed: Option<u64>) -> VarStore {
    let vs = VarStore::new(Device::Cpu);
    let mut named = vs.variables_.lock().unwrap();
    for (index, (name, shape)) in (0..).zip(SHAPES) {
        let tensor = match seed {
            Some(seed) if name == "h.0.out.weight" => values(shape, seed + index).to_kind(kind).tr(),
            Some(seed) => values(shape, seed + index).to_kind(kind),
            None => Tensor::zeros(shape, (kind, Device::Cpu)),
        };
        named.named_variables.insert(name.into(), tensor);
    }
    let tied = named.named_variables["embed.weight"].shallow_clone();
    named.named_variables.insert("head.weight".into(), tied);
    drop(named);
    vs
}

type Setup = (&'static [(&'static str, usize)], Vec<Plan>);

fn setups() -> [Setup; 8] {
    let tp = || Plan::new("tp").vocab("embed").rowwise("*.out").heads(3);
    let (fsdp, strided) = (|| Plan::new("dp").fully_shard("*"), |dim, outer| Blocks { dim, outer, extent: 2 });
    [
        (&[("dp", 4)], vec![]),
        (&[("dp", 4)], vec![Plan::new("dp")]),
        (&[("dp", 4)], vec![fsdp()]),
        (&[("tp", 4)], vec![tp().colwise("*.qkv").fused(3).heads(4).place("experts", Shard(0))]),
        (&[("dp", 2), ("tp", 2)], vec![tp().colwise("*.qkv").fused_heads(&[4, 2, 2]), fsdp()]),
        (&[("pp", 2), ("dp", 2)], vec![Plan::new("pp").stages(&["{embed,head,h.0}", "h.1"])]),
        (&[("tp", 2), ("pp", 2)], vec![tp(), Plan::new("pp").place("{h.0.*,h.1.scale}", At(1))]),
        (
            &[("a", 2), ("b", 2)],
            vec![Plan::new("a").place("h.*.weight", strided(0, 3)), Plan::new("b").place("h.*.weight", strided(1, 2))],
        ),
    ]
}

fn planned(mut vs: VarStore, world: &World, (axes, plans): &Setup) -> VarStore {
    for plan in plans {
        plan.apply(&mut vs, &world.mesh(axes).unwrap()).unwrap();
    }
    vs
}

fn layouts(vs: &VarStore) -> Vec<String> {
    variables(vs).iter().map(|(_, it)| it.describe()).collect()
}

#[test]
fn variables_are_copied_between_any_two_plans_and_keep_their_layouts_and_dtypes() {
    simulate(4, |world| {
        let (setups, kinds) = (setups(), [Kind::Float, Kind::Double, Kind::BFloat16]);
        for (i, from) in setups.iter().enumerate() {
            let source = planned(store(Kind::Float, Some(i as u64)), &world, from);
            for (j, to) in setups.iter().enumerate() {
                let kind = kinds[(i + j) % 3];
                let target = if (i + j) % 2 == 0 { deferred(|| store(kind, None)) } else { store(kind, Some(99)) };
                let mut target = planned(target, &world, to);
                let before = layouts(&target);
                let (copied, record) = trace(|| copy_variables(&source, &mut target));
                copied?;
                let is_local = i < 2 || i == j;
                assert!(record.collectives().len() <= usize::from(!is_local), "from {i} to {j}: {record}");
                assert_eq!(layouts(&target), before);
                for ((name, ours), (_, expected)) in
                    variables(&target).iter().zip(variables(&store(kind, Some(i as u64))))
                {
                    assert_same(ours, &expected, &format!("{name} from {i} to {j}"));
                }
            }
        }
        Ok(())
    })
    .unwrap();
}

fn matrix(mesh: &Mesh, plan: Option<Plan>, values: &Tensor) -> (VarStore, Tensor) {
    let mut vs = VarStore::new(Device::Cpu);
    let weight = vs.root().var_copy("w", values);
    vs.set_kind(values.kind());
    plan.inspect(|plan| plan.apply(&mut vs, mesh).unwrap());
    (vs, weight)
}

#[test]
fn a_rank_receives_only_what_it_lacks_in_the_narrower_dtype_and_a_bucket_at_a_time() {
    let place = |placement| Some(Plan::new("a").place("w", placement));
    on_mesh(&[4], |mesh| {
        let (rows, _) = matrix(mesh, place(Shard(0)), &values(&[8, 16], 0));
        let (mut columns, _) = matrix(mesh, place(Shard(1)), &values(&[8, 16], 1).to_kind(Kind::BFloat16));
        let record = trace(|| copy_variables(&rows, &mut columns).unwrap()).1;
        // Of its 8 x 4 elements, a rank has two rows already.
        let sent = Vec::from_iter(record.collectives().iter().map(|it| (it.kind, it.bytes)));
        assert_eq!(sent, [(AllToAll, 6 * 4 * 2)]);
    });
    on_mesh(&[2], |mesh| {
        let whole = Tensor::arange(7 << 20, tch::kind::FLOAT_CPU).view([7, -1]);
        let (first, _) = matrix(mesh, place(At(0)), &whole);
        let (mut last, weight) = matrix(mesh, place(At(1)), &whole.zeros_like());
        let record = trace(|| copy_variables(&first, &mut last).unwrap()).1;
        assert_eq!(Vec::from_iter(record.collectives().iter().map(|it| it.bytes)), [14 << 20; 2]);
        assert!(weight.full_tensor().unwrap().equal(&whole));
    });
}

#[test]
fn stores_that_do_not_match_are_an_error_on_every_rank_and_stay_as_they_were() {
    simulate(2, |world| {
        let setup: Setup = (&[("dp", 2)], vec![Plan::new("dp").fully_shard("*")]);
        let fails = |change: &dyn Fn(&VarStore, &VarStore), parts: &[&str]| {
            let [from, mut to] = [0, 1].map(|seed| planned(store(Kind::Float, Some(seed)), &world, &setup));
            change(&from, &to);
            assert_fails(copy_variables(&from, &mut to), parts);
            assert_same(&to.variables()["embed.weight"], &values(&[11, 12], 1).to_kind(Kind::Float), "the target");
        };
        let add = |vs: &VarStore, size| drop(vs.root().zeros("z", &[size]));
        fails(&|from, _| add(from, 1), &["the target lacks", "\"z\""]);
        fails(&|_, to| add(to, 1), &["the source lacks", "\"z\""]);
        let both = |from: &VarStore, to: &VarStore, sizes: [i64; 2]| {
            add(from, sizes[0]);
            add(to, sizes[1]);
        };
        let rank = world.rank() as i64;
        fails(&|from, to| both(from, to, [2, 2 + rank]), &["\"z\" has the shape [2] in the source, but [3]"]);
        fails(&|from, to| both(from, to, [2 + rank; 2]), &["differ on ranks 0 and 1"]);
        let untie = |from: &VarStore, _: &VarStore| {
            from.variables_.lock().unwrap().named_variables.insert("head.weight".into(), values(&[11, 12], 0));
        };
        fails(&untie, &["\"embed.weight\" and \"head.weight\" are one variable in the target"]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn whatever_was_made_of_the_old_values_follows_a_copy() {
    let [old, new, x] = [0, 1, 2].map(|seed| move || values(&[4, 4], seed).to_kind(Kind::Float));
    let plans = [Plan::new("a").fully_shard("*"), Plan::new("a").place("w", Shard(1)), Plan::new("a").stages(&["w"])];
    for plan in plans {
        on_mesh(&[2], |mesh| {
            let (source, _) = matrix(mesh, Some(Plan::new("a").place("w", Shard(0))), &new());
            let (mut target, weight) = matrix(mesh, Some(plan.clone()), &old());
            let batch = mesh.shard_batch(&x(), "a").unwrap();
            let stale = weight.square().sum(None);
            let flat = weight.detach().view([-1]).narrow(0, 3, 7);
            let mut products = Vec::new();
            let scope = || {
                products.push((batch.mm(&weight), x().mm(&old())));
                copy_variables(&source, &mut target).unwrap();
                products.push((batch.mm(&weight), x().mm(&new())));
            };
            keep_gathered(|| autocast(Kind::BFloat16, scope));
            for (ours, expected) in &products {
                assert_same(ours, expected, &format!("{plan}"));
            }
            assert_same(&flat, &new().view([-1]).narrow(0, 3, 7), "a view");
            assert_fails(stale.f_backward(), &["modified by an inplace operation"]);
        });
    }
}

#[test]
fn a_copy_in_a_pipeline_comes_after_the_earlier_backward_passes() {
    let run = |mesh: Option<&Mesh>| {
        let [source, mut target] = [0, 2].map(|seed| {
            let mut vs = VarStore::new(Device::Cpu);
            for (index, name) in (seed..).zip(["first", "last"]) {
                let _ = vs.root().var_copy(name, &values(&[2, 2], index));
            }
            mesh.inspect(|mesh| Plan::new("a").stages(&["first", "last"]).apply(&mut vs, mesh).unwrap());
            vs
        });
        let [(_, first), (_, last)] = variables(&target).try_into().unwrap();
        let mut loss = |index: usize| {
            if index == 1 {
                copy_variables(&source, &mut target).unwrap();
            }
            first.square().mm(&last).sum(None)
        };
        match mesh {
            Some(mesh) => drop(mesh.pipeline("a", 3, loss).unwrap()),
            None => (0..3).for_each(|index| loss(index).backward()),
        }
        first.grad()
    };
    on_mesh(&[2], |mesh| assert_same(&run(Some(mesh)), &run(None), "the gradient"));
}

#[test]
fn plain_sources_that_differ_by_rank_end_the_job() {
    let outcome = simulate(2, |world| {
        let mesh = world.mesh(&[("a", 2)])?;
        let (source, _) = matrix(&mesh, None, &values(&[4, 4], world.rank() as u64));
        let (mut target, weight) = matrix(&mesh, Some(Plan::new("a").place("w", Shard(0))), &values(&[4, 4], 5));
        copy_variables(&source, &mut target)?;
        Ok(f64::try_from(weight.f_sum(None)?)?)
    });
    assert_fails(outcome, &["copy_variables"]);
}
