//! Micro-batches through stages: their numbers, their order, and what they move.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde_json::Value;
use tch::{Device, Kind, Reduction, Tensor, nn};
use tch_dtensor::CollectiveKind::{AllGather, Send};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{
    DTensor, Launcher, Mesh, Placement, Plan, Trace, World, autocast, no_gather, simulate, trace, variables,
};

use crate::pipeline_closures::passes_of;
use crate::support::{assert_fails, assert_same, on_mesh, values};

const VOCABULARY: i64 = 11;
const WIDTH: i64 = 8;
/// The sequences and the tokens of each micro-batch.
const BATCHES: [[i64; 2]; 5] = [[2, 4], [3, 5], [1, 3], [2, 4], [4, 6]];
const THREE: [&str; 3] = ["{embed,layers.0}", "layers.1", "{layers.2,norm}"];
const FOUR: [&str; 4] = ["{embed,layers.0}", "layers.1", "layers.2", "norm"];
const FIVE: [&str; 5] = ["embed", "layers.0", "layers.1", "layers.2", "norm"];
const TWO: [&str; 2] = ["{embed,layers.0}", "{layers.1,layers.2,norm}"];

/// A decoder with a tied head, and a connection from its first layer to its end.
struct Model {
    vs: nn::VarStore,
    embed: nn::Embedding,
    layers: Vec<(nn::LayerNorm, nn::Linear, nn::Linear)>,
    norm: nn::LayerNorm,
    dropout: f64,
    mesh: Option<Mesh>,
}

impl Model {
    fn new(kind: Kind, mesh: Option<&Mesh>, plans: &[Plan]) -> Self {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let norm = |path| nn::layer_norm(path, vec![WIDTH], Default::default());
        let layer = |index| {
            let path = vs.root() / "layers" / index;
            let linear = |name| nn::linear(&path / name, WIDTH, WIDTH, Default::default());
            (norm(&path / "norm"), linear("up"), linear("down"))
        };
        let (layers, norm) = ((0..3).map(layer).collect(), norm(vs.root() / "norm"));
        let embed = nn::embedding(vs.root() / "embed", VOCABULARY, WIDTH, Default::default());
        vs.set_kind(kind);
        for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
            tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed) / 4)));
        }
        plans.iter().for_each(|plan| plan.apply(&mut vs, mesh.unwrap()).unwrap());
        Self { vs, embed, layers, norm, dropout: 0.0, mesh: mesh.cloned() }
    }

    /// Any axes "dp" and "cp" shard the tokens.
    fn loss(&self, index: usize) -> Tensor {
        let [tokens, targets] = [0, 9].map(|seed| {
            let tokens = (values(&BATCHES[index], seed + index as u64) * 8).to_kind(Kind::Int64).remainder(VOCABULARY);
            let shard = |tokens: Tensor, (axis, dim)| {
                self.mesh.as_ref().and_then(|it| it.shard(&tokens, axis, dim).ok()).unwrap_or(tokens)
            };
            [("dp", 0), ("cp", 1)].into_iter().fold(tokens, shard)
        });
        let (mut x, mut skipped) = (tokens.apply(&self.embed), None);
        for (norm, up, down) in &self.layers {
            let heads = x.apply(norm).apply(up).unflatten(-1, [2, -1]).transpose(1, 2);
            let mixed = Tensor::scaled_dot_product_attention::<Tensor>(
                &heads,
                &heads,
                &heads.sin(),
                None,
                0.0,
                true,
                None,
                false,
            );
            x = &x + mixed.transpose(1, 2).flatten(2, -1).apply(down).dropout(self.dropout, true);
            skipped.get_or_insert_with(|| x.tanh());
        }
        let logits = (x.apply(&self.norm) + skipped.unwrap()).matmul(&self.embed.ws.tr());
        logits.flatten(0, 1).cross_entropy_loss::<Tensor>(&targets.flatten(0, 1), None, Reduction::Mean, -100, 0.0)
    }

    fn in_a_loop(&self) -> Vec<f64> {
        let pass = |index| {
            let loss = self.loss(index);
            loss.backward();
            f64::try_from(loss).unwrap()
        };
        (0..BATCHES.len()).map(pass).collect()
    }

    fn in_a_pipeline(&self) -> Vec<f64> {
        self.mesh.as_ref().unwrap().pipeline("pp", BATCHES.len(), |index| self.loss(index)).unwrap()
    }

    /// The losses and the gradients of two steps, and the norms of those.
    fn train(&self, passes: fn(&Self) -> Vec<f64>) -> Vec<Tensor> {
        let (mut optimizer, mut seen) =
            (AdamW::new(&self.vs, nn::AdamW::default().eps(1e-3), 0.05).unwrap(), Vec::new());
        for _ in 0..2 {
            optimizer.zero_grad();
            seen.push(Tensor::from_slice(&passes(self)));
            seen.extend(variables(&self.vs).iter().map(|(_, it)| it.grad().full_tensor().unwrap().copy()));
            seen.push(optimizer.clip_and_step(0.5).unwrap());
        }
        seen
    }
}

#[track_caller]
fn assert_all_same(ours: &[Tensor], expected: &[Tensor], what: &str) {
    assert_eq!(ours.len(), expected.len());
    ours.iter()
        .zip(expected)
        .enumerate()
        .for_each(|(index, (a, b))| assert_same(a, b, &format!("{what}, tensor {index}")));
}

fn on_axes<T: std::marker::Send>(axes: &[(&str, usize)], f: impl Fn(&Mesh) -> T + Sync) -> Vec<T> {
    let rank = |world: World| {
        world.manual_seed(4);
        Ok(f(&world.mesh(axes)?))
    };
    simulate(axes.iter().map(|it| it.1).product(), rank).unwrap_or_else(|error| panic!("on {axes:?}: {error}"))
}

fn never(_: usize) -> Tensor {
    unreachable!()
}

fn staged(globs: &[&str]) -> Plan {
    Plan::new("pp").stages(globs)
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn stages_get_one_devices_losses_and_gradients_beside_every_other_plan() {
    let tensor_parallel = || Plan::new("tp").vocab("embed").colwise("*.up").heads(2).rowwise("*.down").heads(2);
    let (fully, recomputed) = (|| Plan::new("dp").fully_shard("*"), || staged(&TWO).recompute("layers.*"));
    type Axes = &'static [(&'static str, usize)];
    let cases: [(Axes, Vec<Plan>); 14] = [
        (&[("pp", 1)], vec![staged(&FOUR)]),
        (&[("pp", 2)], vec![staged(&FIVE)]),
        (&[("pp", 3)], vec![staged(&FIVE).recompute("layers.*")]),
        (&[("pp", 2), ("dp", 2), ("tp", 2)], vec![staged(&FOUR), tensor_parallel(), fully()]),
        (&[("pp", 1)], vec![staged(&["*"])]),
        (&[("pp", 3)], vec![staged(&THREE)]),
        (&[("pp", 3)], vec![staged(&TWO)]),
        // Every stage holds the tied table.
        (&[("pp", 3)], vec![staged(&["layers.0", "layers.1", "layers.2"])]),
        (&[("pp", 2), ("tp", 2)], vec![tensor_parallel(), staged(&TWO)]),
        (&[("dp", 2), ("pp", 2)], vec![staged(&TWO)]),
        (&[("pp", 2), ("dp", 2)], vec![staged(&TWO), fully()]),
        (&[("pp", 2), ("cp", 2)], vec![recomputed()]),
        (&[("pp", 2), ("cp", 3)], vec![staged(&TWO)]),
        (&[("pp", 2), ("dp", 2), ("tp", 2)], vec![recomputed(), tensor_parallel(), fully()]),
    ];
    for (axes, plans) in cases {
        on_axes(axes, |mesh| {
            let expected = Model::new(Kind::Double, None, &[]).train(Model::in_a_loop);
            for passes in [Model::in_a_pipeline, Model::in_a_loop] {
                assert_all_same(
                    &Model::new(Kind::Double, Some(mesh), &plans).train(passes),
                    &expected,
                    &format!("{plans:?}"),
                );
            }
        });
    }
}

/// The losses, and each variable with its gradient, after four micro-batches that are sharded along dim 1.
fn outcome<F: Fn(&Tensor) -> Tensor>(mesh: Option<&Mesh>, plan: &Plan, model: fn(&nn::Path) -> F) -> Vec<Tensor> {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let loss = model(&vs.root());
    vs.double();
    for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
        tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed) / 4)));
    }
    let batch = |index: usize| values(&[2, 5, WIDTH], index as u64);
    let losses = match mesh {
        None => {
            Vec::from_iter((0..4).map(|it| loss(&batch(it))).inspect(Tensor::backward).map(|it| it.double_value(&[])))
        }
        Some(mesh) => {
            plan.apply(&mut vs, mesh).unwrap();
            mesh.pipeline("pp", 4, |index| loss(&mesh.shard(&batch(index), "cp", 1).unwrap())).unwrap()
        }
    };
    let state = variables(&vs).into_iter().flat_map(|(_, it)| [it.grad(), it]).filter(Tensor::defined);
    state.map(|it| it.full_tensor().unwrap()).chain([Tensor::from_slice(&losses)]).collect()
}

fn assert_staged_like_plain<F: Fn(&Tensor) -> Tensor>(model: fn(&nn::Path) -> F) {
    for plan in [staged(&["first", "second"]), staged(&["first", "second"]).recompute("{first,second}")] {
        for ranks in [1, 2] {
            on_axes(&[("pp", 2), ("cp", ranks)], |mesh| {
                assert_all_same(&outcome(Some(mesh), &plan, model), &outcome(None, &plan, model), &format!("{plan:?}"));
            });
        }
    }
}

#[test]
fn running_statistics_may_be_ahead_of_a_stages_backward() {
    assert_staged_like_plain(|root| {
        let norms = ["first", "second"].map(|name| nn::batch_norm1d(root / name, 5, Default::default()));
        move |x| norms.iter().fold(x.shallow_clone(), |x, norm| x.apply_t(norm, true).sin()).square().mean(None)
    });
}

#[test]
fn a_stage_keeps_what_its_ranks_gathered_and_the_other_stages_know_it() {
    assert_staged_like_plain(|root| {
        let layers = ["first", "second"].map(|name| nn::linear(root / name, WIDTH, 3 * WIDTH, Default::default()));
        let attend = |x: Tensor, layer: &nn::Linear| {
            let parts = x.apply(layer).split(WIDTH, -1);
            let [q, k, v] = [0, 1, 2].map(|index| parts[index].view([2, 5, 2, -1]).transpose(1, 2));
            x + q.matmul(&k.transpose(2, 3)).softmax(-1, None).matmul(&v).transpose(1, 2).flatten(2, 3)
        };
        move |x| layers.iter().fold(x.shallow_clone(), attend).square().mean(None)
    });
}

#[test]
fn stages_out_of_order_and_check_mode_take_turns_and_get_the_same_numbers() {
    let backwards = ["{layers.2,norm}", "{embed,layers.1}", "layers.0"];
    let reads_each_loss = |model: &Model| {
        let loss = |index| Some(model.loss(index)).filter(|it| it.double_value(&[]) > 0.0).unwrap();
        model.mesh.as_ref().unwrap().pipeline("pp", BATCHES.len(), loss).unwrap()
    };
    type Passes = fn(&Model) -> Vec<f64>;
    let cases: [(_, _, Passes); 3] = [
        (backwards, false, Model::in_a_pipeline),
        (THREE, true, Model::in_a_pipeline),
        (THREE, false, reads_each_loss),
    ];
    for (globs, checks, passes) in cases {
        let rank = |world: World| {
            let ours = Model::new(Kind::Double, Some(&world.mesh(&[("pp", 3)])?), &[staged(&globs)]).train(passes);
            assert_all_same(&ours, &Model::new(Kind::Double, None, &[]).train(Model::in_a_loop), &format!("{globs:?}"));
            Ok(())
        };
        Launcher::new().check(checks).simulate(3, rank).unwrap();
    }
}

#[test]
fn dropout_and_autocast_do_not_depend_on_the_stages() {
    let run = |stages: usize, plan: Plan, passes: fn(&Model) -> Vec<f64>| {
        let train = |mesh: &Mesh| {
            Model { dropout: 0.4, ..Model::new(Kind::Double, Some(mesh), std::slice::from_ref(&plan)) }.train(passes)
        };
        on_axes(&[("pp", stages)], train).remove(0)
    };
    assert_all_same(
        &run(3, staged(&THREE), Model::in_a_pipeline),
        &run(1, Plan::new("pp"), Model::in_a_loop),
        "dropout",
    );
    assert_all_same(
        &run(2, staged(&FOUR), Model::in_a_pipeline),
        &run(1, Plan::new("pp"), Model::in_a_loop),
        "dropout",
    );
    on_axes(&[("pp", 3)], |mesh| {
        let [ours, unstaged] =
            [staged(&THREE), Plan::new("pp")].map(|plan| Model::new(Kind::Float, Some(mesh), &[plan]));
        let plain = Model::new(Kind::Float, None, &[]);
        let narrow = |model: &Model, index| autocast(Kind::BFloat16, || model.loss(index));
        let losses = mesh.pipeline("pp", 2, |index| narrow(&ours, index)).unwrap();
        for (index, loss) in losses.into_iter().enumerate() {
            let [expected, wide] = [narrow(&plain, index), plain.loss(index)].map(|it| it.double_value(&[]));
            // On some CPUs, attention on DTensors takes another kernel than on plain tensors, which rounds elsewhere.
            assert!((loss / expected - 1.0).abs() < 2f64.powi(-9) && loss != wide, "{loss} for {expected}");
            let on_one_stage = narrow(&unstaged, index).double_value(&[]);
            assert!((loss - on_one_stage).abs() < 1e-5, "{loss} for {on_one_stage}");
            [&plain, &unstaged].map(|model| narrow(model, index)).iter().for_each(Tensor::backward);
        }
        for (reference, tolerance) in [(&unstaged, 0.01), (&plain, 0.03)] {
            for ((name, ours), (_, expected)) in variables(&ours.vs).into_iter().zip(variables(&reference.vs)) {
                let [ours, expected] = [ours, expected].map(|it| it.grad().full_tensor().unwrap());
                let error = (ours - &expected).norm() / expected.norm();
                assert!(error.double_value(&[]) < tolerance, "the gradient of {name} is off by {error}");
            }
        }
    });
}

#[test]
fn only_boundaries_move_for_each_micro_batch_and_a_tied_table_once_each_way() {
    let records = on_axes(&[("pp", 3)], |mesh| {
        let model = Model::new(Kind::Double, Some(mesh), &[staged(&THREE)]);
        trace(|| no_gather(|| model.in_a_pipeline())).1
    });
    let sent = |record: &Trace, backward| {
        Vec::from_iter(
            record.collectives().iter().filter(|it| it.kind == Send && it.backward == backward).map(|it| it.bytes),
        )
    };
    let hidden = |times: usize| {
        Vec::from_iter(BATCHES.iter().flat_map(|[rows, tokens]| vec![(rows * tokens * WIDTH * 8) as usize; times]))
    };
    let table = (VOCABULARY * WIDTH * 8) as usize;
    assert_eq!(
        [sent(&records[0], false), sent(&records[0], true)],
        [[&hidden(2)[..2], &[table], &hidden(2)[2..]].concat(), vec![]]
    );
    assert_eq!([sent(&records[1], false), sent(&records[1], true)], [hidden(1), hidden(1)]);
    assert_eq!([sent(&records[2], false), sent(&records[2], true)], [vec![], [hidden(2), vec![table]].concat()]);
    for record in records {
        let others = record.collectives().iter().filter(|it| it.layouts.is_none());
        assert_eq!(Vec::from_iter(others.map(|it| (it.kind, &*it.op))), [(AllGather, "pipeline")], "{record}");
    }
}

#[test]
fn each_stage_runs_ahead_by_the_number_of_later_ones_and_the_timeline_shows_all() {
    let finished: [AtomicUsize; 3] = Default::default();
    on_axes(&[("pp", 3)], |mesh| {
        let (model, stage) = (Model::new(Kind::Double, Some(mesh), &[staged(&THREE)]), mesh.coordinate("pp").unwrap());
        let loss = |index| {
            // The last stage begins only when the others can do no more without it.
            let began = Instant::now();
            while stage == 2 && (finished[0].load(SeqCst) < 3 || finished[1].load(SeqCst) < 2) {
                assert!(began.elapsed() < Duration::from_secs(120), "the earlier stages wait for the last");
                std::thread::sleep(Duration::from_millis(1));
            }
            let loss = model.loss(index).to_kind(Kind::Float) * 2;
            finished[stage].fetch_add(1, SeqCst);
            loss
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        trace(|| mesh.pipeline("pp", 5, loss).unwrap()).1.save_timeline(&file).unwrap();
        let timeline: Value = serde_json::from_reader(file).unwrap();
        let order = |stage: usize| {
            let passes = timeline["traceEvents"].as_array().unwrap().iter().filter(|it| it["args"]["stage"] == stage);
            Vec::from_iter(
                passes.map(|it| format!("{}{}", &it["cat"].as_str().unwrap()[..1], it["args"]["micro_batch"])),
            )
            .join(" ")
        };
        let expected =
            ["f0 f1 f2 b0 f3 b1 f4 b2 b3 b4", "f0 f1 b0 f2 b1 f3 b2 f4 b3 b4", "f0 b0 f1 b1 f2 b2 f3 b3 f4 b4"];
        assert_eq!([0, 1, 2].map(order), expected);
    });
}

#[test]
fn ranks_take_further_stages_in_turn_and_interleave_their_passes() {
    let records = on_axes(&[("pp", 2), ("dp", 1)], |mesh| {
        let model = Model::new(Kind::Double, Some(mesh), &[staged(&FOUR), Plan::new("dp").fully_shard("*")]);
        let owners =
            [&model.layers[0].1.ws, &model.layers[1].1.ws, &model.layers[2].1.ws, model.norm.ws.as_ref().unwrap()];
        assert_eq!(owners.map(|it| it.placements().unwrap()[0]), [0, 1, 0, 1].map(Placement::At));
        let record = trace(|| no_gather(|| mesh.pipeline("pp", 4, |index| model.loss(index)).unwrap())).1;
        let evaluation = trace(|| tch::no_grad(|| model.loss(0))).1;
        let sent = evaluation.collectives().iter().filter(|it| it.kind == Send).count();
        // The first layer's result goes to stages 1 and 3, and the last stage's to the tied table.
        assert_eq!(sent, [3, 2][mesh.coordinate("pp").unwrap()], "{evaluation}");
        record
    });
    let expected = [
        "f0.0 f1.0 f0.2 f1.2 f2.0 b0.2 f3.0 b1.2 f2.2 b0.0 f3.2 b1.0 b2.2 b3.2 b2.0 b3.0",
        "f0.1 f1.1 f0.3 b0.3 f1.3 b1.3 f2.1 b0.1 f3.1 b1.1 f2.3 b2.3 f3.3 b3.3 b2.1 b3.1",
    ];
    assert_eq!([0, 1].map(|rank| passes_of(&records[0], rank, 2)), expected);
}

#[test]
fn interleaved_stages_keep_megatrons_order_beside_every_other_plan() {
    let tensor_parallel = Plan::new("tp").vocab("embed").colwise("*.up").heads(2).rowwise("*.down").heads(2);
    let recomputed = || staged(&FIVE).recompute("layers.*");
    type Axes = &'static [(&'static str, usize)];
    let cases: [(Axes, Vec<Plan>, &str); 3] = [
        (
            &[("pp", 2), ("tp", 2)],
            vec![recomputed(), tensor_parallel],
            "f0.0 f1.0 f0.2 f1.2 f0.4 f1.4 f2.0 b0.4 f3.0 b1.4",
        ),
        (
            &[("pp", 2), ("cp", 2)],
            vec![staged(&FOUR), Plan::new("cp").fully_shard("*")],
            "f0.0 f1.0 f0.2 f1.2 f2.0 b0.2",
        ),
        (&[("pp", 3)], vec![recomputed()], "f0.0 f1.0 f2.0 f0.3 f1.3 f2.3 f3.0 f4.0 b0.3 b1.3 f3.3 b2.3 f4.3"),
    ];
    for (axes, plans, start) in cases {
        let step = |mesh: &Mesh| {
            let model = Model { dropout: 0.25, ..Model::new(Kind::Float, Some(mesh), &plans) };
            trace(|| autocast(Kind::BFloat16, || model.in_a_pipeline())).1
        };
        let order = passes_of(&on_axes(axes, step)[0], 0, axes[0].1 as u64);
        assert!(order.starts_with(start), "{order} on {axes:?}");
    }
}

#[test]
fn without_gradients_a_pipeline_only_gives_the_losses() {
    on_axes(&[("pp", 2)], |mesh| {
        let model = Model::new(Kind::Double, Some(mesh), &[staged(&TWO)]);
        let (ours, record) = trace(|| tch::no_grad(|| model.in_a_pipeline()));
        let expected = Model::new(Kind::Double, None, &[]).in_a_loop();
        let tables = record.collectives().iter().filter(|it| it.bytes == (VOCABULARY * WIDTH * 8) as usize);
        assert_eq!(tables.count(), 1, "{record}");
        assert_same(&Tensor::from_slice(&ours), &Tensor::from_slice(&expected), "the losses");
        assert!(variables(&model.vs).iter().all(|(_, it)| !it.grad().defined()));
        assert_eq!(mesh.pipeline("pp", 0, never).unwrap(), [0.0; 0]);
    });
}

#[test]
fn a_stage_that_gets_no_gradients_runs_no_further_ahead() {
    let begun = AtomicUsize::new(0);
    on_axes(&[("pp", 2)], |mesh| {
        let (model, is_last) =
            (Model::new(Kind::Double, Some(mesh), &[staged(&TWO)]), mesh.coordinate("pp").unwrap() == 1);
        let loss = |index: usize| {
            if is_last {
                std::thread::sleep(Duration::from_millis(20));
                begun.fetch_add(1, SeqCst);
            }
            assert!(index <= begun.load(SeqCst) + 1, "micro-batch {index} began early");
            model.loss(0)
        };
        tch::no_grad(|| mesh.pipeline("pp", 8, loss)).unwrap()
    });
}

#[test]
fn a_fault_on_one_stage_ends_the_job_with_its_cause() {
    let fails = |parts: &[&str], loss: fn(&Model, usize, usize) -> Tensor| {
        let rank = |world: World| {
            let mesh = world.mesh(&[("pp", 2)])?;
            let model = Model::new(Kind::Double, Some(&mesh), &[staged(&TWO)]);
            Ok(mesh.pipeline("pp", 4, |index| loss(&model, index, world.rank()))?)
        };
        assert_fails(simulate(2, rank), parts);
    };
    fails(
        &["rank 1", "no data"],
        |model, index, rank| if (index, rank) == (2, 1) { panic!("no data") } else { model.loss(index) },
    );
    fails(&["micro-batch 0", "one number", "[2]"], |model, index, _| model.loss(index).expand([2], false));
    fails(&["rank 1", "rank 0 sent another tensor"], |model, index, rank| model.loss(index + rank));
    fails(&["send", "the numbers"], |model, index, rank| model.loss(index) * (1.5 + rank as f64));
    on_mesh(&[1], |mesh| {
        assert_fails(mesh.pipeline("pp", 1, never), &["no axis \"pp\""]);
        let inner = |_| {
            assert_fails(mesh.pipeline("a", 1, never), &["inside another pipeline"]);
            Tensor::from(1.0).set_requires_grad(true)
        };
        assert_eq!(mesh.pipeline("a", 1, inner).unwrap(), [1.0]);
    });
}

#[test]
fn an_error_that_the_closure_returns_reaches_every_rank_with_its_causes() {
    for failing in [0, 1] {
        let errors = Mutex::new(Vec::new());
        let outcome = simulate(2, |world| {
            let (mesh, mut vs) = (world.mesh(&[("pp", 2)])?, nn::VarStore::new(Device::Cpu));
            let [first, last] = ["first", "last"].map(|name| vs.root().ones(name, &[2, 2]));
            staged(&["first", "last"]).apply(&mut vs, &mesh)?;
            let loss = |index: usize| first.f_mul_scalar(index as i64)?.f_mm(&last)?.f_sum(None);
            assert_eq!(mesh.pipeline("pp", 2, loss)?, [0.0, 8.0]);
            let result = mesh.pipeline("pp", 4, |index| {
                if (index, world.rank()) == (2, failing) {
                    return Err(anyhow::anyhow!("no such file").context("reading a batch"));
                }
                Ok(loss(index)?)
            });
            errors.lock().unwrap().push(result.unwrap_err());
            Ok(())
        });
        let cause = [&*format!("rank {failing} failed in a pipeline"), "reading a batch: no such file"];
        assert_fails(outcome, &cause);
        let errors: [_; 2] = errors.into_inner().unwrap().try_into().unwrap();
        for error in errors {
            assert_fails(Err::<(), _>(error), &cause);
        }
    }
}

#[test]
fn the_divergence_check_changes_no_value_and_no_collective() {
    let collectives = |compare: bool| {
        let rank = |world: World| {
            let plans = [Plan::new("dp").fully_shard("*"), staged(&TWO).recompute("layers.*")];
            let model = Model::new(Kind::Double, Some(&world.mesh(&[("pp", 2), ("dp", 2)])?), &plans);
            let (seen, record) = trace(|| model.train(Model::in_a_pipeline));
            assert_all_same(&seen, &Model::new(Kind::Double, None, &[]).train(Model::in_a_loop), "the run");
            Ok(Vec::from_iter(record.collectives().iter().map(|it| (it.kind, it.op.clone(), it.bytes))))
        };
        Launcher::new().compare(compare).simulate(4, rank).unwrap()
    };
    assert_eq!(collectives(false), collectives(true));
}

#[test]
fn a_store_can_be_cast_after_its_stages_are_placed() {
    on_axes(&[("pp", 2)], |mesh| {
        let cast = |mut model: Model| {
            model.vs.double();
            model
        };
        // The second stage reads the embedding too, which the first plan gives it no copy of and the second replicates.
        for stages in [TWO, ["layers.0", "{layers.1,layers.2,norm}"]] {
            let ours = cast(Model::new(Kind::Float, Some(mesh), &[staged(&stages)])).train(Model::in_a_pipeline);
            assert_all_same(&ours, &cast(Model::new(Kind::Float, None, &[])).train(Model::in_a_loop), stages[0]);
        }
    });
}

#[test]
fn balanced_stages_place_whole_layers_and_refuse_what_cannot_be_balanced() {
    on_axes(&[("pp", 2)], |mesh| {
        let layers = |cost: f64| [("{embed,layers.0}", cost), ("layers.1", 1.0), ("{layers.2,norm}", 1.0)];
        let stages_of = |cost: f64| {
            let model = Model::new(Kind::Double, Some(mesh), &[Plan::new("pp").balanced_stages(&layers(cost), 2)]);
            Vec::from_iter(model.layers.iter().map(|(_, up, _)| up.ws.placements().unwrap()[0]))
        };
        assert_eq!(stages_of(0.5), [0, 0, 1].map(Placement::At));
        assert_eq!(stages_of(3.0), [0, 1, 1].map(Placement::At));

        let mut vs = Model::new(Kind::Double, None, &[]).vs;
        let mut apply = |cost, count| Plan::new("pp").balanced_stages(&layers(cost), count).apply(&mut vs, mesh);
        for cost in [-1.0, f64::NAN, f64::INFINITY] {
            assert_fails(apply(cost, 2), &["finite costs", &cost.to_string()]);
        }
        for count in [0, 4, usize::MAX] {
            assert_fails(apply(1.0, count), &[&format!("cannot make {count} stages of 3 layers")]);
        }
    });
}
