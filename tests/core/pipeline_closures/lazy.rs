//! With interleaved stages, a closure cannot tell that its calls on the later chunks run after it has returned.

use tch::{CModule, Device, Kind, Reduction, Tensor, nn, no_grad};
use tch_dtensor::{
    DTensor, LossOptions, Placement, Plan, deferred, linear_cross_entropy, mixture_of_experts, recompute, trace,
};

use super::program::{Body, Program, Setup, assert_like_a_loop, on_setup, passes_of, stages};
use crate::support::{assert_fails, values};

/// A result of the second chunk.
fn third(it: &Program, index: usize) -> Tensor {
    it.front(index).mm(&it.layers[2]).mm(&it.layers[3]).tanh()
}

pub const RECORDED: &[(&str, Body)] = &[
    ("writes through views", |it, index| {
        let mut hidden = third(it, index) * 2;
        let _ = (hidden.get(1).neg_(), hidden.narrow(1, 2, 2).g_mul_scalar_(3));
        hidden += 1;
        hidden.square().mean(None)
    }),
    ("writes through views, from earlier stages", |it, index| {
        let (early, hidden) = (it.front(index), third(it, index) * 1);
        hidden.get(0).copy_(&early.get(1));
        hidden.get(2).copy_(&it.free.get(0));
        hidden.sin().sum(None)
    }),
    ("casts and views that follow another tensor", |it, index| {
        let (early, hidden) = (it.front(index), third(it, index));
        let mask = Tensor::from_slice(&[1f32, 0.0, 2.0, 1.0]).type_as(&hidden);
        assert_eq!(Vec::<f64>::try_from(&mask).unwrap(), [1.0, 0.0, 2.0, 1.0]);
        (hidden.flatten(0, 1).view_as(&early).type_as(&mask) * mask.expand_as(&hidden)).sin().sum(None)
    }),
    ("lists and several results", |it, index| {
        let (halves, (largest, at)) = (third(it, index).chunk(2, 1), third(it, index).max_dim(1, true));
        (Tensor::cat(&[&halves[1], &halves[0]], 1) * largest * at).mean(None)
    }),
    ("aliases in no graph, and factories", |it, index| {
        let hidden = third(it, index);
        let constant =
            hidden.data() + hidden.detach() + hidden.full_like(2) + hidden.randint_like(1) + no_grad(|| hidden.sin());
        it.seen.extend([hidden.data(), hidden.ones_like()]);
        (hidden * constant).mean(None)
    }),
    ("results that outlive the closure", |it, index| {
        let hidden = third(it, index);
        assert!(hidden.requires_grad() && !hidden.is_leaf() && !hidden.detach().requires_grad());
        it.seen.extend([hidden.tr(), hidden.contiguous().to_kind(Kind::Double)]);
        hidden.sum(None)
    }),
    ("a running total that later micro-batches read", |it, index| {
        let loss = third(it, index).square().mean(None);
        it.kept = if index == 0 { loss.detach() } else { &it.kept + loss.detach() };
        loss * &it.kept
    }),
    ("an early stage's work after a late one's", |it, index| {
        let (hidden, weight) = (it.front(index), it.layers[3].sin());
        let late = hidden.mm(&it.layers[2]).mm(&weight);
        (late + hidden.cos().mm(&it.layers[2]) + hidden.mm(&it.layers[1]).linear::<Tensor>(&weight, None)).mean(None)
    }),
    ("an earlier stage's variable", |it, index| it.back(&it.front(index).mm(&it.layers[2]).mm(&it.layers[1]))),
    ("recomputed scopes", |it, index| {
        let hidden = recompute(|| it.front(index).mm(&it.layers[2]).tanh());
        recompute(|| recompute(|| hidden.sin()).mm(&it.layers[3]).sigmoid()).mean(None)
    }),
    ("a fused loss", |it, index| {
        let targets = (Tensor::arange(4, (Kind::Int64, Device::Cpu)) + index as i64).remainder(4);
        linear_cross_entropy(&third(it, index), &it.layers[3], None, &targets, &LossOptions::default()).unwrap()
    }),
    ("memory that is gone after the closure", |it, index| {
        let mut offsets = vec![index as f64; 4];
        #[expect(unsafe_code)]
        // SAFETY: a plain loop has read the offsets before they change, and autograd does not save them.
        let borrowed = unsafe { Tensor::from_blob(offsets.as_ptr().cast(), &[4], &[1], Kind::Double, Device::Cpu) };
        let loss = (third(it, index) + borrowed).square().mean(None);
        offsets.fill(f64::NAN);
        std::hint::black_box(offsets);
        loss
    }),
    ("a description on one rank", |it, index| {
        let hidden = third(it, index);
        if it.mesh.as_ref().is_some_and(|mesh| mesh.coordinate("pp").unwrap() == 0) {
            assert!(hidden.describe().starts_with("f64[4") && hidden.mesh() == it.mesh);
        }
        hidden.sum(None)
    }),
];

/// Each needs a later chunk's values at once, or changes what a recorded call reads.
pub const UNRECORDED: &[(&str, Body)] = &[
    ("a write to an operand after the call", |it, index| {
        let loss = (third(it, index) + &it.plain_buffer).square().mean(None);
        it.plain_buffer += 0.25;
        loss
    }),
    ("a write to an operand in the next micro-batch", |it, index| {
        it.plain_buffer.copy_(&values(&[4], index as u64));
        (third(it, index) + &it.plain_buffer).square().mean(None)
    }),
    ("a write to an earlier micro-batch's result", |it, index| {
        let hidden = third(it, index);
        if index == 0 {
            it.kept = hidden.detach() * 1;
        }
        it.kept *= 0.5;
        (hidden + &it.kept).square().mean(None)
    }),
    ("a write to a variable's view", |it, index| {
        let loss = it.loss(index) * 1;
        let _ = it.layers[3].data().tr().get(0).g_add_scalar_(0.0);
        loss
    }),
    ("a shape that changes in place", |it, index| {
        (third(it, index) * 2).unsqueeze_(0).sum_dim_intlist(2, false, None).sin().sum(None)
    }),
    ("a gradient that comes by a write", |it, index| {
        let hidden = third(it, index);
        let total = hidden.zeros_like();
        total.get(0).copy_(&hidden.get(1));
        assert!(total.requires_grad());
        total.square().sum(None)
    }),
    ("a write inside a recomputed scope", |it, index| {
        let hidden = third(it, index);
        recompute(|| {
            let shifted = (&hidden + &it.plain_buffer).sin().sin();
            it.plain_buffer += 0.5;
            shifted.sin().sum(None)
        })
    }),
    ("a turn in a recomputed scope that follows other calls", |it, index| {
        let hidden = (third(it, index) + &it.plain_buffer).sin().sin();
        let result = recompute(|| Some(hidden.sin()).inspect(|it| drop(it.placements())).unwrap().sin());
        it.plain_buffer += 1;
        result.sum(None)
    }),
    ("a conjugate view", |it, index| {
        let conjugate = third(it, index).view([4, 2, 2]).view_as_complex().conj();
        let mut resolved = conjugate.resolve_conj();
        resolved *= 2;
        (resolved + conjugate).view_as_real().sin().sum(None)
    }),
    ("a write through an alias of an earlier result", |it, index| {
        let hidden = third(it, index);
        if index == 0 {
            it.kept = hidden.detach() * 1;
            it.plain_buffer = it.kept.data();
        }
        let sum = hidden + &it.kept;
        if index == 2 {
            it.plain_buffer *= 2;
        }
        sum.square().mean(None)
    }),
    ("an op without a rule that indexes by its operand", |it, index| {
        let (scores, targets) = (third(it, index).view([4, 1, 4]).log_softmax(2, None), [[1i64, 2]]);
        Tensor::ctc_loss(&scores, &Tensor::from_slice2(&targets), [4], [2], 0, Reduction::Mean, false)
    }),
    ("TorchScript without parameters", |it, index| {
        thread_local!(static SCRIPT: CModule = {
            let mut f = |x: &[Tensor]| vec![(x[0].sin() * 2 + &x[0]).tanh()];
            CModule::create_by_tracing("Activation", "forward", &[values(&[4, 4], 0)], &mut f).unwrap()
        });
        let scripted = |x: &Tensor| SCRIPT.with(|it| it.forward_ts(&[x]).unwrap());
        let weight = if index % 2 == 0 { scripted(&it.layers[3]) } else { it.layers[3].cos() };
        scripted(&third(it, index)).mm(&weight).sum(None)
    }),
    ("a new leaf", |it, index| {
        let hidden = third(it, index);
        let leaf = hidden.detach().set_requires_grad(true);
        let slope = Tensor::run_backward(&[leaf.sin().sum(None)], &[&leaf], false, false);
        (hidden * &slope[0]).sum(None)
    }),
    ("a backward pass from and to its results", |it, index| {
        let hidden = third(it, index);
        let loss = hidden.sin().sum(None);
        if index == 3 { Tensor::run_backward(&[&loss], &[&hidden], true, true)[0].square().sum(None) } else { loss }
    }),
    ("a shape that depends on values", |it, index| {
        let hidden = third(it, index);
        if index == 1 { hidden.masked_select(&hidden.gt(0)).sum(None) } else { hidden.sum(None) }
    }),
    ("placements", |it, index| {
        let hidden = third(it, index);
        assert!(it.mesh.is_none() || hidden.placements().unwrap().iter().any(|it| matches!(it, Placement::At(_))));
        hidden.sum(None)
    }),
    ("experts", |it, index| {
        let (chosen, hidden) = (Tensor::from_slice2(&[[0i64], [3], [3], [1]]), third(it, index));
        let scale = |rows: &Tensor, weights: &[Tensor]| rows * &weights[0];
        mixture_of_experts(&hidden, &chosen, &hidden.narrow(1, 0, 1), &[&it.layers[3]], scale).unwrap().sum(None)
    }),
];

fn two_ranks() -> Setup {
    (&[("pp", 2)], vec![stages(4)])
}

fn first_ranks_order(body: Body) -> String {
    let passes = |mut program: Program| passes_of(&trace(|| program.passes(body)).1, 0, 2);
    on_setup(&two_ranks(), passes).unwrap().swap_remove(0)
}

#[test]
fn recorded_calls_give_a_loops_numbers_in_megatrons_order() {
    assert_like_a_loop(&[two_ranks()], RECORDED);
    for &(name, body) in RECORDED {
        let expected =
            "f0.0 f1.0 f0.2 f1.2 f2.0 b0.2 f3.0 b1.2 f2.2 b0.0 f3.2 b1.0 f4.0 b2.2 b3.2 f4.2 b2.0 b3.0 b4.2 b4.0";
        assert_eq!(first_ranks_order(body), expected, "{name}");
    }
}

#[test]
fn a_call_that_cannot_be_recorded_gives_a_loops_numbers_and_may_still_overlap() {
    assert_like_a_loop(&[two_ranks()], UNRECORDED);
    let order = first_ranks_order(UNRECORDED[UNRECORDED.len() - 1].1);
    assert!(order.starts_with("f0.0 f0.2 f1.0 f1.2 b0.2 f2.0 b1.2 f2.2 b0.0"), "{order}");
}

#[test]
fn a_lazy_tensor_says_what_it_is_and_has_no_values_after_a_failure() {
    let seen = std::sync::Mutex::new(Vec::new());
    let fails = |program: Program| {
        let mut kept = Tensor::new();
        let _ = program.mesh.as_ref().unwrap().pipeline("pp", 1, |index| {
            kept = third(&program, index);
            Err::<Tensor, _>(anyhow::anyhow!("no data"))
        });
        if kept.defined() {
            seen.lock().unwrap().push((kept.describe(), kept.f_sum(None).unwrap_err().to_string()));
        }
    };
    assert_fails(on_setup(&two_ranks(), fails), &["no data"]);
    let (description, error) = seen.into_inner().unwrap().swap_remove(0);
    assert_eq!(description, "f64[4, 4] lazy, on stage 3");
    assert!(error.contains("has no values yet"), "{error}");
}

#[test]
fn a_variable_may_still_be_deferred_when_a_recorded_call_reads_it() {
    let losses = on_setup(&two_ranks(), |program| {
        let (mesh, mut vs) = (program.mesh.unwrap(), nn::VarStore::new(Device::Cpu));
        let mut layers = Vec::from_iter((0..4).map(|index| vs.root().ones(&index.to_string(), &[2, 2])));
        layers.push(deferred(|| vs.root().ones("4", &[2, 2])));
        Plan::new("pp").stages(&["0", "1", "2", "3", "4"]).apply(&mut vs, &mesh).unwrap();
        let batch = |index| Tensor::full([1, 2], index as f64, (Kind::Float, Device::Cpu));
        mesh.pipeline("pp", 3, |index| layers.iter().fold(batch(index), |x, it| x.mm(it)).sum(None)).unwrap()
    });
    assert_eq!(losses.unwrap(), [[0.0, 64.0, 128.0]; 2]);
}

#[test]
fn a_buffer_that_another_thread_refills_too_early_is_an_error() {
    let body: Body = |it, index| {
        let (loss, mut buffer) = ((third(it, index) + &it.plain_buffer).sum(None), it.plain_buffer.data());
        std::thread::spawn(move || buffer += 1).join().unwrap();
        loss
    };
    assert_fails(on_setup(&two_ranks(), |mut program| program.passes(body)), &["add", "written by another thread"]);
}
