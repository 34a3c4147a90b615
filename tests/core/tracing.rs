//! Planning traces a step, and the program then trains as if it had not.

use std::cell::OnceCell;
use std::sync::OnceLock;

use tch::kind::FLOAT_CPU;
use tch::{CModule, Device, Kind, Tensor, nn};
use tch_dtensor::{DTensor, Placement, Plan, Setup, Workload, deferred, recompute, variables};

use crate::support::{assert_fails, assert_same, on_mesh, values};

fn floats(shape: &[i64], seed: u64) -> Tensor {
    values(shape, seed).to_kind(Kind::Float)
}

fn store() -> (nn::VarStore, [Tensor; 3]) {
    let vs = nn::VarStore::new(Device::Cpu);
    let weights = [0, 1, 2].map(|index| vs.root().var_copy(&format!("w{index}"), &(floats(&[20, 20], index) / 4)));
    (vs, weights)
}

#[test]
fn a_torchscript_module_still_trains() {
    let body = |all: &[Tensor]| {
        let layer = |x: &Tensor, weight: &Tensor| x.linear(weight, None::<Tensor>).relu();
        (0..4).fold(all[0].shallow_clone(), |x, _| layer(&layer(&x, &all[1]), &all[2]) + x)
    };
    on_mesh(&[1], |mesh| {
        let examples = [0, 1, 2].map(|seed| floats(&[20, 20], seed));
        let module = CModule::create_by_tracing("Body", "forward", &examples, &mut |all| vec![body(all)]).unwrap();
        let loss = |[first, second, head]: &[Tensor; 3], body: &dyn Fn(&[Tensor]) -> Tensor| {
            body(&[&examples[0], first, second].map(Tensor::shallow_clone)).mm(head).mean(None)
        };
        let scripted = |all: &[Tensor]| module.forward_ts(all).unwrap();
        let ((mut vs, ours), (_, plain)) = (store(), store());
        Plan::auto("a", &vs, mesh, || loss(&ours, &scripted)).unwrap().apply(&mut vs, mesh).unwrap();
        for _ in 0..3 {
            loss(&ours, &scripted).backward();
            loss(&plain, &body).backward();
        }
        for (ours, plain) in ours.iter().zip(&plain) {
            assert!(ours.grad().defined());
            assert_same(&ours.grad(), &plain.grad(), "a gradient");
        }
    });
}

#[test]
fn a_number_that_the_step_reads_and_keeps_is_one_devices() {
    let readers: [fn(&Tensor) -> f64; 5] = [
        |it| it.std(true).double_value(&[]),
        |it| f64::try_from(it.abs().max()).unwrap(),
        |it| it.double_value(&[1, 2]),
        |it| f64::from(u8::from(it.equal(&it.zeros_like()))) + 1.0,
        |it| f64::from(u8::from(it.requires_grad())),
    ];
    on_mesh(&[2], |mesh| {
        for (read, shards) in readers.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let step = |weights: &[Tensor; 3], x: &Tensor, scales: &[OnceCell<f64>; 2]| {
                let hidden = x.mm(&weights[0]).relu_();
                let hidden = (&hidden * *scales[0].get_or_init(|| read(&hidden))).mm(&weights[1]);
                (&hidden * *scales[1].get_or_init(|| read(&hidden))).sin().mean(None)
            };
            let ((mut vs, ours), x, scales) = (store(), floats(&[4, 20], 5), Default::default());
            let batch = if shards { mesh.shard_batch(&x, "a").unwrap() } else { x.copy() };
            Plan::auto("a", &vs, mesh, || step(&ours, &batch, &scales)).unwrap().apply(&mut vs, mesh).unwrap();
            assert_same(&step(&ours, &batch, &scales), &step(&store().1, &x, &Default::default()), "the loss");
        }
    });
}

#[test]
fn a_number_follows_the_writes_of_the_step_and_the_variables_do_not() {
    let step = |weight: &Tensor, total: &OnceCell<f64>| {
        let mut factor = floats(&[20], 3);
        let _ = weight.data().g_mul_scalar_(2);
        let early = weight * &factor;
        let loss = (early + weight * factor.g_add_scalar_(1)).sum(None);
        total.get_or_init(|| loss.double_value(&[]));
        loss
    };
    on_mesh(&[2], |mesh| {
        let ((vs, weights), [ours, expected]) = (store(), Default::default());
        let _ = Plan::auto("a", &vs, mesh, || step(&weights[0], &ours)).unwrap();
        let _ = step(&store().1[0], &expected);
        assert_eq!(ours, expected);
        assert_eq!(variables(&vs), variables(&store().0));
    });
}

#[test]
fn no_update_is_left_half_done() {
    on_mesh(&[2], |mesh| {
        let ((mut vs, weights), average) = (store(), floats(&[20], 4));
        Plan::new("a").place("w0", Placement::Shard(0)).apply(&mut vs, mesh).unwrap();
        let step = || {
            let hidden = recompute(|| weights[0].mm(&weights[1]).tanh().mm(&weights[2]));
            let _ = average.data().g_mul_scalar_(0.5).g_add_(&hidden.detach().get(0));
            let _ = weights[0].data().to_local().unwrap().g_mul_scalar_(0.5);
            hidden.sum(None)
        };
        let _ = Plan::auto("a", &vs, mesh, step).unwrap();
        assert_same(&average, &floats(&[20], 4), "a running average");
        assert_same(&weights[0], &store().1[0], "a variable whose shards decay");
    });
}

#[test]
fn values_that_cannot_be_computed_cannot_be_read() {
    on_mesh(&[2], |mesh| {
        let vs = nn::VarStore::new(Device::Cpu);
        let (real, lazy) = (vs.root().ones("real", &[4]), deferred(|| vs.root().ones("lazy", &[4])));
        let plan = |read: &dyn Fn()| Plan::auto("a", &vs, mesh, || (read(), (&real * &lazy).sum(None)).1).map(drop);
        assert_fails(plan(&|| _ = lazy.exp().f_double_value(&[0])), &["reads a number", "deferred", "Workload"]);
        plan(&|| assert_fails(f64::try_from(lazy.sum(None)), &["traced", "has no values"])).unwrap();
        plan(&|| assert_fails(Vec::<f32>::try_from(real.exp()), &["traced", "has no values"])).unwrap();
        let overwritten = || {
            let mut sum = real.exp();
            let first = sum.get(0);
            let _ = (sum.g_add_(&lazy), first.f_double_value(&[]));
        };
        assert_fails(plan(&overwritten), &["reads a number", "deferred"]);
        // Neither of these depends on what a deferred variable will hold.
        plan(&|| assert_eq!((lazy.exp(), real.sum(None).double_value(&[])).1, 4.0)).unwrap();
        plan(&|| assert!(!bool::try_from(lazy.exp().isinf().any()).unwrap())).unwrap();
    });
}

#[test]
fn a_workload_leaves_the_programs_tensors_alone_and_its_own_cannot_be_used() {
    let (table, count) = (OnceLock::new(), std::sync::Mutex::new(Tensor::zeros([1], FLOAT_CPU)));
    let workload = Workload::new(&[(&[2, 512], Kind::Float)], |root| {
        let weight = root.ones("w", &[512]);
        let positions = table.get_or_init(|| std::sync::Mutex::new(Tensor::arange(512, FLOAT_CPU).cos()));
        let count = &count;
        move |batch: &[Tensor]| {
            *count.lock().unwrap() += 1;
            (&batch[0] * &weight + &*positions.lock().unwrap()).sum(None)
        }
    });
    for _ in 0..2 {
        workload.estimate(&Setup::new(&[("dp", 2)], [])).unwrap();
    }
    assert_fails(table.get().unwrap().lock().unwrap().f_sum(None), &["Workload", "has no values"]);
    assert_eq!(*count.lock().unwrap(), Tensor::zeros([1], FLOAT_CPU));
}

#[test]
fn a_step_that_initialises_a_variable_is_refused_and_one_that_updates_it_is_not() {
    on_mesh(&[2], |mesh| {
        let vs = nn::VarStore::new(Device::Cpu);
        let [w, shift] =
            [("w", &[4, 4][..]), ("shift", &[4])].map(|(name, shape)| vs.root().add(name, values(shape, 1), true));
        let plan = |write: &dyn Fn(&Tensor)| {
            Plan::auto("a", &vs, mesh, || {
                let hidden = values(&[3, 4], 2).mm(&w);
                tch::no_grad(|| write(&hidden));
                (hidden + &shift).sum(None)
            })
        };
        assert_fails(plan(&|hidden| shift.shallow_clone().copy_(&hidden.get(0))), &["initialises", "copy_"]);
        assert_fails(plan(&|_| drop(shift.data().zero_())), &["initialises", "zero_"]);
        drop(plan(&|_| shift.shallow_clone().copy_(&shift.clamp(-1, 1))).unwrap());
        drop(plan(&|_| drop(shift.get(0).zero_())).unwrap());
        assert_same(&shift, &values(&[4], 1), "the variable");
    });
}
