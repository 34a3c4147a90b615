//! Variables that are made, tied, aliased or assigned in unusual ways.

mod copying;

use tch::nn::{self, Module, OptimizerConfig, VarStore};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, Mesh, Plan, checkpoint, simulate, variables};

use crate::support::{R, assert_fails, assert_same, flat, on_mesh, place, tensor, values};

fn store() -> VarStore {
    VarStore::new(Device::Cpu)
}

fn sgd(vs: &VarStore) -> nn::Optimizer {
    nn::Sgd::default().build(vs, 1.0).unwrap()
}

fn adamw(vs: &VarStore) -> AdamW {
    AdamW::new(vs, nn::AdamW { wd: 0.0, ..Default::default() }, 1.0).unwrap()
}

fn plans() -> [Plan; 4] {
    let on = || Plan::new("a");
    [on(), on().place("*", S(0)), on().place("*", S(1)), on().fully_shard("*")]
}

/// Runs `f` on one device, where its second argument does nothing, and with each plan as that argument.
fn like_one_device(
    plans: impl IntoIterator<Item = Plan>,
    f: impl Fn(&mut VarStore, &dyn Fn(&mut VarStore)) -> Tensor + Sync,
) {
    let expected = f(&mut store(), &|_| {}).detach();
    let expected = (flat(&expected), expected.size());
    for (index, plan) in plans.into_iter().enumerate() {
        on_mesh(&[2], |mesh| {
            let ours = f(&mut store(), &|vs| plan.apply(vs, mesh).unwrap()).to_kind(Kind::Double);
            assert_same(&ours, &tensor(&expected.0, &expected.1), &format!("plan {index}"));
        });
    }
}

#[test]
fn a_variable_made_from_a_dtensor_trains_as_on_one_device() {
    type Make = fn(&nn::Path, &Tensor) -> Tensor;
    let makers: [Make; 3] = [
        |root, base| root.add("extra", base.zeros_like(), true),
        |root, base| root.add("extra", base - base, true),
        |root, base| root.var_copy("extra", &base.zeros_like()),
    ];
    on_mesh(&[2, 2], |mesh| {
        for (make, ours) in makers.into_iter().flat_map(|make| [(make, true), (make, false)]) {
            let (vs, base) = (store(), place(&values(&[4], 1).to_kind(Kind::Float), mesh, &[R, S(0)]));
            let extra = make(&vs.root(), &base);
            let batch = mesh.shard_batch(&Tensor::from_slice(&[1f32, 1., -1., -1.]), "a").unwrap();
            let loss = (&extra * batch).sum(None);
            if ours {
                adamw(&vs).backward_step(&loss).unwrap()
            } else {
                sgd(&vs).backward_step(&loss)
            }
            assert_same(&extra, &Tensor::from_slice(&[-1f32, -1., 1., 1.]), "the variable");
        }
    });
}

#[test]
fn an_alias_from_before_the_plan_follows_a_replicated_variable() {
    type Alias = fn(&Tensor) -> Tensor;
    for alias in [Tensor::tr, Tensor::shallow_clone, |w: &Tensor| w.view([4]).view([2, 2])] as [Alias; 3] {
        like_one_device([Plan::new("a")], |vs, apply| {
            let head = alias(&vs.root().add("w", tensor(&[1., 2., 3., 4.], &[2, 2]), true));
            apply(vs);
            let loss = || Tensor::ones([2, 2], tch::kind::DOUBLE_CPU).mm(&head).sum(None);
            sgd(vs).backward_step(&loss());
            assert_eq!(flat(&loss()), [4.0]);
            loss()
        });
    }
}

#[test]
fn an_alias_from_before_the_plan_names_a_sharded_variable_once_it_is_stale() {
    on_mesh(&[2], |mesh| {
        let mut vs = store();
        let mut w = vs.root().add("w", tensor(&[1., 2., 3., 4.], &[2, 2]), true);
        let aliases = tch::no_grad(|| [w.tr(), w.detach(), w.get(1)]);
        Plan::new("a").place("w", S(0)).apply(&mut vs, mesh).unwrap();
        assert_eq!(flat(&aliases[0]), [1., 3., 2., 4.]);
        tch::no_grad(|| w -= 1);
        aliases.iter().for_each(|alias| assert_fails(alias.f_sum(None), &["\"w\"", "after Plan::apply"]));
    });
}

#[test]
fn tied_variables_stay_tied_or_are_refused() {
    like_one_device(plans(), |vs, apply| {
        let first = vs.root().add("first", values(&[4, 2], 1), true);
        let second = vs.root().add("second", first.detach(), true);
        apply(vs);
        sgd(vs).backward_step(&(&first * &second).sum(None));
        first + second * 10
    });
    on_mesh(&[2], |mesh| {
        let mut vs = store();
        let first = vs.root().add("first", values(&[4, 2], 1), true);
        drop(vs.root().add("second", first.detach().tr(), true));
        assert_fails(Plan::new("a").place("first", S(0)).apply(&mut vs, mesh), &["\"first\"", "\"second\"", "share"]);
        assert!(first.placements().is_none());
    });
}

#[test]
fn assignments_to_a_placed_variable_hold() {
    type Assign = fn(&mut VarStore, &Tensor);
    fn w(vs: &VarStore) -> Tensor {
        variables(vs).remove(0).1
    }
    let assignments: [Assign; 5] = [
        |vs, new| w(vs).copy_(new),
        |vs, new| w(vs).data().copy_(new),
        |vs, new| w(vs).get(3).copy_(&new.get(0)),
        |vs, _| {
            vs.float();
            vs.double();
        },
        |vs, new| {
            let other = store();
            drop(other.root().add("w", new.copy(), true));
            vs.copy(&other).unwrap();
        },
    ];
    for assign in assignments {
        like_one_device(plans(), |vs, apply| {
            let w = vs.root().add("w", values(&[4, 2], 1), true);
            apply(vs);
            tch::no_grad(|| assign(vs, &values(&[4, 2], 2)));
            sgd(vs).backward_step(&w.square().sum(None));
            w
        });
    }
}

#[test]
fn complex_gradients_have_their_norm_and_take_a_step() {
    for plan in [Plan::new("a"), Plan::new("a").place("w", S(0))] {
        on_mesh(&[2], |mesh| {
            let (mut vs, pairs) = (store(), tensor(&[3., 4., 0., 12.], &[2, 2]));
            let w = vs.root().add("w", pairs.zeros_like().view_as_complex(), true);
            plan.apply(&mut vs, mesh).unwrap();
            let norm = adamw(&vs).backward_step_clip_norm(&(w.view_as_real() * &pairs).sum(None), 1.0).unwrap();
            assert!((norm - 13.0).abs() < 1e-9, "{norm}");
            let plain = store();
            let reals = plain.root().add("w", pairs.zeros_like(), true);
            let mut theirs = nn::AdamW { wd: 0.0, ..Default::default() }.build(&plain, 1.0).unwrap();
            theirs.backward_step_clip_norm(&(&reals * &pairs).sum(None), 1.0);
            assert_same(&w.view_as_real(), &reals, "the variable");
        });
    }
}

#[test]
fn sparse_gradients_train_under_every_plan() {
    like_one_device(plans(), |vs, apply| {
        let config = nn::EmbeddingConfig { sparse: true, ws_init: nn::Init::Const(0.0), ..Default::default() };
        let embedding = nn::embedding(vs.root(), 4, 1, config);
        apply(vs);
        sgd(vs).backward_step(&embedding.forward(&Tensor::from_slice(&[0i64, 3, 3, 1])).sum(None));
        assert_eq!(flat(&embedding.ws), [-1., -1., 0., -2.]);
        embedding.ws
    });
}

#[test]
fn a_plan_and_distribute_keep_strides() {
    like_one_device(plans(), |vs, apply| {
        let w = vs.root().add("w", values(&[4, 2], 1).tr(), true);
        apply(vs);
        adamw(vs).backward_step(&(w.tr().view([-1]) * values(&[8], 2)).sum(None)).unwrap();
        w.tr().view([-1])
    });
    on_mesh(&[2], |mesh| {
        let full = values(&[2, 3, 4], 1).permute([2, 0, 1]);
        for placement in [R, S(0), S(2)] {
            let ours = full.distribute(mesh, &[placement]).unwrap();
            assert_eq!(ours.stride(), full.stride());
            assert_same(&ours.permute([1, 2, 0]).view([-1]), &values(&[24], 1), "the view");
        }
    });
}

#[test]
fn a_checkpoint_refuses_another_stores_optimizer() {
    let folder = tempfile::tempdir().unwrap();
    on_mesh(&[2], |mesh: &Mesh| {
        let [mut vs, other] = [store(), store()].map(|mut vs| {
            drop(vs.root().ones("w", &[4]));
            Plan::new("a").apply(&mut vs, mesh).unwrap();
            vs
        });
        assert_fails(checkpoint::save(folder.path(), &vs, Some(&adamw(&other)), 1), &["another", "VarStore"]);
        checkpoint::save(folder.path(), &vs, Some(&adamw(&vs)), 1).unwrap();
        assert_fails(checkpoint::load(folder.path(), &mut vs, Some(&mut adamw(&other))), &["another", "VarStore"]);
    });
}

#[test]
fn a_write_through_an_alias_from_before_the_plan_is_an_error() {
    type Alias = fn(&Tensor) -> Tensor;
    let aliases: [Alias; 3] = [|w| w.detach().get(0), Tensor::data, |w| w.data().tr()];
    let [replicated, sharded, _, fully] = plans();
    let later = Plan::new("b").place("w", S(1));
    // The alias is taken after the plans of the first list.
    let orders: [[&[&Plan]; 2]; 5] = [
        [&[], &[&sharded]],
        [&[], &[&fully]],
        [&[], &[&replicated, &later]],
        [&[], &[&sharded, &later]],
        [&[&sharded], &[&later]],
    ];
    for (alias, [before, after]) in aliases.into_iter().flat_map(|alias| orders.map(|order| (alias, order))) {
        let job = simulate(4, |world| {
            let (mesh, mut vs) = (world.mesh(&[("a", 2), ("b", 2)])?, store());
            let w = vs.root().add("w", values(&[4, 2], 1), true);
            before.iter().try_for_each(|plan| plan.apply(&mut vs, &mesh))?;
            let mut alias = alias(&w);
            after.iter().try_for_each(|plan| plan.apply(&mut vs, &mesh))?;
            for _ in 0..2 {
                assert_eq!(flat(&alias), flat(&(&alias * 1)));
                assert_same(&(&w * 2), &(values(&[4, 2], 1) * 2), "reading the alias changes nothing");
            }
            drop(alias.f_zero_()?);
            drop(alias);
            Ok(w.f_mul_scalar(2).map(drop)?)
        });
        assert_fails(job, &["\"w\"", "was written", "after Plan::apply"]);
    }
}

#[test]
fn a_plan_may_come_at_any_point_of_a_step() {
    for point in 0..5 {
        like_one_device(plans(), |vs, apply| {
            let w = vs.root().add("w", values(&[4, 2], 1), true);
            let mut optimizer = nn::Adam::default().build(vs, 0.5).unwrap();
            let mut reach = |here| (here == point).then(|| apply(vs));
            let loss = || (&w * &w * values(&[4, 2], 2)).sum(None);
            for first in [0, 3] {
                let pending = loss();
                reach(first);
                pending.backward();
                reach(first + 1);
                (&w * values(&[4, 2], 3)).sum(None).backward();
                optimizer.step();
                reach(first + 2);
                optimizer.zero_grad();
            }
            w
        });
    }
}

#[test]
fn a_plan_keeps_a_gradient_that_is_partial_or_sharded() {
    let loss = |w: &Tensor, batch: &Tensor| batch.mm(w).square().sum(None);
    on_mesh(&[2, 2], |mesh| {
        let mut expected = values(&[4, 2], 1).set_requires_grad(true);
        loss(&expected, &values(&[6, 4], 2)).backward();
        expected = &expected - expected.grad();
        for first in [None, Some(Plan::new("a")), Some(Plan::new("a").fully_shard("*"))] {
            let mut vs = store();
            let w = vs.root().add("w", values(&[4, 2], 1), true);
            first.iter().for_each(|plan| plan.apply(&mut vs, mesh).unwrap());
            loss(&w, &mesh.shard_batch(&values(&[6, 4], 2), "a").unwrap()).backward();
            Plan::new("b").place("w", S(1)).apply(&mut vs, mesh).unwrap();
            sgd(&vs).step();
            assert_same(&w, &expected, "the variable");
        }
    });
}
