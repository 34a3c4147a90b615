//! A pipeline's closure does what it would as the body of a plain loop.

mod lazy;
mod program;

use tch::nn::ModuleT;
use tch::{Kind, Tensor, no_grad};
use tch_dtensor::{DTensor, Placement, Plan, Reduce, autocast, no_gather, recompute, trace};

pub use self::program::passes_of;
use self::program::{Body, MICRO_BATCHES, Program, Setup, assert_like_a_loop, both_schedules, on_setup, stages};
use crate::support::{assert_fails, values};

const WAITS: &[(&str, Body)] = &[
    ("a write from a later stage", |it, index| {
        let mut hidden = it.batch(index).mm(&it.free).mm(&it.layers[0]);
        if index == 1 {
            hidden += it.layers[3].get(0);
        }
        it.back(&hidden)
    }),
    ("a value that is read in some micro-batches", |it, index| {
        let loss = it.loss(index);
        if index % 3 == 2 { &loss / no_gather(|| loss.double_value(&[])) } else { loss }
    }),
    ("a collective in other modes", |it, index| {
        let hidden = it.front(index);
        if let Some(mesh) = it.mesh.as_ref().filter(|_| index == 3) {
            no_grad(|| {
                autocast(Kind::BFloat16, || recompute(|| mesh.all_reduce(&Tensor::from(1), "pp", Reduce::Max).unwrap()))
            });
        }
        it.back(&hidden)
    }),
];

const WRITES: &[(&str, Body)] = &[
    ("clamp_", |it, index| {
        let _ = no_grad(|| it.free.clamp_(-0.9 + 0.1 * index as f64, 5.0));
        it.loss(index)
    }),
    ("writes through data()", |it, index| {
        let _ = it.layers[index % 4].data().get(1).fill_(0.125 * index as f64);
        it.loss(index)
    }),
    ("a write to a local shard", |it, index| {
        let mut local = it.layers[1].to_local().unwrap_or_else(|_| it.layers[1].shallow_clone());
        no_grad(|| local *= 0.75);
        it.loss(index)
    }),
    ("set_data", |it, index| {
        let halved = no_grad(|| &it.layers[1] * 0.5);
        it.layers[1].set_data(&halved);
        it.loss(index)
    }),
    ("a plain buffer that is filled again", |it, index| {
        it.plain_buffer.data().copy_(&values(&[4], index as u64));
        it.back(&(it.front(index) * &it.plain_buffer))
    }),
    ("a plain buffer that is reduced", |it, index| {
        if let Some(mesh) = &it.mesh {
            let (axis, ranks) = ["dp", "tp", "pp"].iter().find_map(|&it| Some((it, mesh.size(it).ok()?))).unwrap();
            mesh.all_reduce(&it.plain_buffer, axis, Reduce::Sum).unwrap();
            let _ = it.plain_buffer.data().g_div_scalar_(ranks as f64);
        }
        it.back(&(it.front(index) * &it.plain_buffer))
    }),
    ("an activation that is kept", |it, index| {
        if index > 0 {
            let _ = it.kept.detach().zero_();
        }
        it.kept = it.front(index);
        it.back(&it.kept)
    }),
    ("batch norm in turns of train and eval", |it, index| {
        it.back(&it.norm.forward_t(&it.front(index), index % 2 == 0))
    }),
];

const GRADIENTS: &[(&str, Body)] = &[
    ("a critic's step", |it, index| {
        let hidden = it.front(index);
        it.critic.2.backward_step(&(hidden.detach() * &it.critic.1).sum(None));
        it.back(&hidden)
    }),
    ("a step of tch's optimizer", |it, index| {
        if index % 2 == 0 {
            it.sgd.step();
            it.sgd.zero_grad();
        }
        it.loss(index)
    }),
    ("a step of AdamW", |it, index| {
        if index == 3 {
            it.seen.push(it.adamw.clip_and_step(0.5).unwrap());
        }
        it.loss(index)
    }),
    ("zero_grad", |it, index| {
        let loss = it.loss(index);
        if index == 2 {
            it.adamw.zero_grad();
        }
        loss
    }),
    ("gradients that are read", |it, index| {
        let gradients = [&it.layers[0], &it.free].map(Tensor::grad);
        it.seen.extend(gradients.iter().filter(|it| it.defined()).map(Tensor::copy));
        it.loss(index)
    }),
    ("a gradient that is kept", |it, index| {
        match index {
            1 if !it.kept.defined() => it.kept = it.layers[1].grad(),
            3 => it.seen.push(&it.kept * 2),
            _ => {}
        }
        it.loss(index)
    }),
    ("a plain leaf's step", |it, index| {
        if index == 3 {
            let step = it.plain_leaf.grad().full_tensor().unwrap() * 0.5;
            no_grad(|| it.plain_leaf -= step);
        }
        it.back(&(it.front(index) * &it.plain_leaf).sin())
    }),
    ("requires_grad", |it, index| {
        let _ = it.layers[0].set_requires_grad(index % 3 == 0);
        it.loss(index)
    }),
    ("a frozen store", |it, index| {
        if index + 1 == MICRO_BATCHES {
            it.critic.0.freeze()
        } else {
            it.critic.0.unfreeze()
        }
        it.back(&(it.front(index) * &it.critic.1))
    }),
];

const BACKWARD_PASSES: &[(&str, Body)] = &[
    ("a penalty", |it, index| {
        let hidden = it.front(index);
        let loss = it.back(&hidden);
        if index != 1 {
            return loss;
        }
        let slopes = Tensor::run_backward(&[&loss], &[&it.layers[0], &hidden], true, true);
        loss + slopes[0].square().sum(None) + slopes[1].square().sum(None)
    }),
    ("a second loss", |it, index| {
        if index == 2 {
            it.loss(7).backward();
        }
        it.loss(index)
    }),
];

/// Each makes a micro-batch's graph something else than a chain through all stages.
const GRAPHS: &[(&str, Body)] = &[
    ("stages that come and go", |it, index| {
        let hidden = it.front(index);
        if index % 3 == 0 { hidden.square().mean(None) } else { it.back(&hidden) }
    }),
    ("connections between all stages", |it, index| {
        let mut all = vec![it.batch(index)];
        for layer in &it.layers {
            all.push(all.iter().map(|earlier| earlier.mm(layer).tanh()).sum());
        }
        all[4].mean(None) + all[1].square().mean(None)
    }),
    ("two passes through the model", |it, index| (it.loss(index) - it.loss(index + 1)).sigmoid()),
    ("a replicated value that two stages read", |it, index| {
        let gain = it.free.sin();
        let hidden = it.front(index).mm(&it.layers[2]).mm(&gain);
        hidden.mm(&it.layers[3]).mm(&gain).square().mean(None)
    }),
    ("graphs from an earlier micro-batch", |it, index| {
        if index == 0 {
            it.seen.extend((0..MICRO_BATCHES).map(|index| it.front(index).mm(&it.layers[2])).collect::<Vec<_>>());
        }
        it.seen.pop().unwrap().mm(&it.layers[3]).square().mean(None)
    }),
    ("a copy that all micro-batches share", |it, index| {
        if index == 0 {
            it.kept = &it.layers[1] + 1;
        }
        it.back(&(it.front(index).mm(&it.layers[2]) + &it.kept))
    }),
    ("a local value that a stage reads", |it, index| {
        let score = it.critic.1.full_tensor().unwrap().sin();
        it.back(&(it.front(index).mm(&it.layers[2]) * score))
    }),
    ("local values that live across stages", |it, index| {
        let other = it.mesh.as_ref().and_then(|mesh| Some((mesh, mesh.size("dp").ok()?)));
        let Some((mesh, ranks)) = other else { return it.loss(index) + it.critic.1.square().sum(None) };
        let axis = it.batch(0).placements().unwrap().iter().position(|it| *it == Placement::Shard(0)).unwrap();
        // Each rank has a share of one term, and so of its gradient.
        let share = it.critic.1.to_local().unwrap().square().sum(None) / ranks as f64;
        let loss = it.loss(index);
        let mut placements = it.critic.1.placements().unwrap();
        placements[axis] = Placement::Partial(Reduce::Sum);
        loss + Tensor::from_local(&share, mesh, &placements).unwrap()
    }),
];

#[test]
fn a_micro_batch_may_take_any_way_through_the_stages() {
    assert_like_a_loop(&both_schedules(), GRAPHS);
    assert_like_a_loop(&[(&[("pp", 2), ("dp", 2)], vec![stages(4)])], &GRAPHS[GRAPHS.len() - 1..]);
}

#[test]
fn a_closure_may_wait_for_a_later_stage_in_any_micro_batch() {
    assert_like_a_loop(&both_schedules(), WAITS);
}

#[test]
fn a_closure_may_write_what_earlier_micro_batches_have_read() {
    assert_like_a_loop(&both_schedules(), WRITES);
}

#[test]
fn a_closure_sees_the_gradients_of_all_earlier_micro_batches() {
    assert_like_a_loop(&both_schedules(), GRADIENTS);
}

#[test]
fn a_closure_may_run_backward_passes_of_its_own() {
    assert_like_a_loop(&both_schedules(), BACKWARD_PASSES);
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_closure_is_a_loops_body_beside_every_other_plan() {
    let (fully, recomputed) = (|| Plan::new("dp").fully_shard("*"), |count| stages(count).recompute("{a,b,c,d}"));
    let tensor_parallel = || Plan::new("tp").colwise("{b,d}").rowwise("{a,c}");
    let setups: [Setup; 10] = [
        (&[("pp", 3)], vec![recomputed(4)]),
        (&[("pp", 2), ("dp", 2)], vec![recomputed(4), fully()]),
        (&[("tp", 2), ("pp", 2)], vec![stages(4), tensor_parallel()]),
        (&[("pp", 2)], vec![stages(2)]),
        (&[("dp", 2), ("pp", 2)], vec![stages(2)]),
        (&[("pp", 4)], vec![stages(4)]),
        (&[("pp", 3)], vec![recomputed(3)]),
        (&[("pp", 2), ("tp", 2)], vec![stages(2), tensor_parallel()]),
        (&[("pp", 3), ("dp", 2)], vec![stages(3), fully()]),
        (&[("pp", 2), ("dp", 2), ("tp", 2)], vec![recomputed(2), tensor_parallel(), fully()]),
    ];
    // Each body gets one setup, and all of them with `PROGRAMS` set.
    for (index, body) in [WAITS, WRITES, GRADIENTS, BACKWARD_PASSES, GRAPHS, lazy::RECORDED, lazy::UNRECORDED]
        .concat()
        .into_iter()
        .enumerate()
    {
        let one = std::slice::from_ref(&setups[index % setups.len()]);
        assert_like_a_loop(if std::env::var_os("PROGRAMS").is_some() { &setups } else { one }, &[body]);
    }
}

#[test]
fn a_closure_that_leaves_earlier_micro_batches_alone_takes_no_turns() {
    let body: Body = |it, index| {
        if index == 0 {
            it.sgd.zero_grad();
            let _ = no_grad(|| it.free.clamp_(-0.5, 0.5));
            it.kept = it.layers[3].detach().zeros_like();
        }
        let input = it.plain_buffer.detach().set_requires_grad(true);
        let mut hidden = it.norm.forward_t(&it.front(index), true) + input;
        let loss = it.back(&hidden.relu_());
        let _ = it.kept.get(0).g_add_(&loss.detach());
        loss
    };
    assert_like_a_loop(&both_schedules(), &[("harmless calls", body)]);
    let first_ranks_order = |mut program: Program| passes_of(&trace(|| program.passes(body)).1, 0, 3);
    let expected = "f0.0 f1.0 f2.0 b0.0 f3.0 b1.0 f4.0 b2.0 b3.0 b4.0";
    assert_eq!(on_setup(&both_schedules()[0], first_ranks_order).unwrap()[0], expected);
}

#[test]
fn a_rank_that_takes_a_turn_alone_ends_the_job_with_the_cause() {
    let cases = [(0, 1), (0, MICRO_BATCHES - 1), (1, 0), (2, 2), (2, MICRO_BATCHES - 1)];
    let interleaved = [(0, 2), (1, 1), (1, MICRO_BATCHES - 1)].map(|case| (1, case));
    for (setup, (rank, when)) in cases.map(|case| (0, case)).into_iter().chain(interleaved) {
        let reads_alone = |program: Program| {
            let mesh = program.mesh.as_ref().unwrap();
            let loss = |index| {
                let loss = program.loss(index);
                let _ = (mesh.coordinate("pp").unwrap(), index) == (rank, when) && loss.f_double_value(&[]).is_ok();
                loss
            };
            mesh.pipeline("pp", MICRO_BATCHES, loss).is_ok()
        };
        assert_fails(on_setup(&both_schedules()[setup], reads_alone), &["all ranks or none must read a staged value"]);
    }
}

#[test]
fn an_error_in_a_pipeline_has_no_cpp_frames() {
    let fails = |mut program: Program| program.passes(|it, index| it.loss(index).detach());
    let message = on_setup(&both_schedules()[0], fails).unwrap_err().to_string();
    assert!(message.contains("does not require grad") && !message.contains("frame #"), "{message}");
}
