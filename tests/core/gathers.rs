//! Gathers that nothing asked for, what a trace says of a move, and rows that ranks bring themselves.

use parking_lot::Mutex;
use tch::nn::{self, Module};
use tch::{Device, Kind, Tensor};
use tch_dtensor::Placement::Shard as S;
use tch_dtensor::{DTensor, Mesh, Plan, Rule, no_gather, register_rule, simulate, trace};

use crate::support::{P, R, arange, assert_fails, assert_same, flat, on_mesh, place, values};

fn rank(mesh: &Mesh) -> usize {
    mesh.coordinate("a").unwrap()
}

#[test]
fn a_gather_is_logged_once_and_no_gather_refuses_it() {
    struct Lines(Mutex<Vec<String>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            self.0.lock().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static LOG: Lines = Lines(Mutex::new(Vec::new()));
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    on_mesh(&[2], |mesh| {
        // No other test has 14 rows.
        let labels = Tensor::arange(14, tch::kind::INT64_CPU).remainder(3);
        let sharded = mesh.shard_batch(&labels, "a").unwrap();
        (0..3).for_each(|_| assert_same(&sharded.onehot(3), &labels.onehot(3), "onehot"));
        let scatter = || {
            Tensor::zeros([14, 3], tch::kind::FLOAT_CPU).f_scatter_(
                1,
                &sharded.unsqueeze(1),
                &Tensor::ones([14, 1], tch::kind::FLOAT_CPU),
            )
        };
        assert_fails(no_gather(scatter), &["scatter_", "14@a", "no_gather forbids"]);
    });
    let lines: Vec<String> = LOG.0.lock().iter().filter(|line| line.contains("[14@a")).cloned().collect();
    assert!(lines.len() == 1 && lines[0].starts_with("scatter_") && lines[0].contains("zeros_like"), "{lines:?}");
}

#[test]
fn no_gather_allows_what_a_plan_or_the_program_asks_for() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layer = nn::linear(vs.root(), 4, 4, Default::default());
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        let full = values(&[4, 4], 1).to_kind(Kind::Float);
        let [rows, columns, partial] = [S(0), S(1), P].map(|it| place(&full, mesh, &[it]));
        no_gather(|| {
            layer.forward(&rows).square().mean(None).backward();
            assert_same(&partial.relu(), &full.relu(), "a reduction");
            assert_same(&(&rows + &columns), &(&full * 2), "a cut that moves");
            assert_same(&rows.redistribute(&[R]).unwrap().inverse(), &full.inverse(), "a gather that was asked for");
            assert_fails(rows.f_inverse(), &["no_gather"]);
            assert_fails(rows.f_narrow(0, 1, 2), &["slice", "dim 0", "no_gather"]);
        });
    });
}

#[test]
fn a_trace_names_the_variable_and_both_layouts() {
    on_mesh(&[2], |mesh| {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layer = nn::linear(vs.root() / "up", 6, 4, nn::LinearConfig { bias: false, ..Default::default() });
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        let x = mesh.shard_batch(&values(&[2, 6], 1).to_kind(Kind::Float), "a").unwrap();
        let ((), log) = trace(|| layer.forward(&x).sum(None).backward());
        let moves: Vec<_> = log.collectives().iter().map(|it| (it.variable.as_deref(), it.layouts.clone())).collect();
        let layouts = |before: &str, after: &str| Some((before.to_owned(), after.to_owned()));
        assert_eq!(moves[0], (Some("up.weight"), layouts("f32[4@a, 6]", "f32[4, 6]")), "{log}");
        let gradient = (Some("up.weight.grad"), layouts("f32[4, 6] Partial(Sum)@a", "f32[4@a, 6]"));
        assert_eq!(moves.last(), Some(&gradient), "{log}");
        assert!(log.to_string().contains("up.weight: f32[4@a, 6] -> f32[4, 6]"), "{log}");
    });
}

#[test]
fn views_that_are_kept_stop_gathering() {
    on_mesh(&[2], |mesh| {
        let full = values(&[100, 4], 1);
        let x = place(&full, mesh, &[S(0)]);
        let (mut rows, log) = trace(|| (0..100).map(|row| x.get(row)).collect::<Vec<_>>());
        let bytes: usize = log.collectives().iter().map(|it| it.bytes).sum();
        assert!(bytes < 10 * 8 * full.numel(), "{log}");
        assert_same(&Tensor::stack(&rows, 0), &full, "the rows");
        // One rank lets go of its copy, and the other writes unseen.
        if rank(mesh) == 0 {
            rows.clear()
        } else {
            drop(x.to_local().unwrap().neg_())
        }
        assert_same(&x.get(99), &-full.get(99), "a later row");
    });
}

#[test]
fn a_gathered_view_never_shows_what_a_local_write_replaced() {
    for writers in [0..2, 1..2] {
        on_mesh(&[2], |mesh| {
            let x = place(&arange(&[4]), mesh, &[S(0)]);
            let view = x.narrow(0, 1, 2);
            let mut local = x.to_local().unwrap();
            if writers.contains(&rank(mesh)) {
                drop(local.neg_());
                assert_fails(Vec::<f64>::try_from(&view), &["has changed", "full_tensor()"]);
            }
            if writers.len() == 2 {
                assert_eq!(flat(&view), [-1., -2.]);
            }
            assert_eq!(flat(&x.narrow(0, 1, 2)), [if writers.len() == 2 { -1. } else { 1. }, -2.]);
        });
    }
}

#[test]
fn a_gathered_view_that_one_rank_would_refresh_alone_fails_the_job() {
    let job = simulate(2, |world| {
        let x = place(&arange(&[4]), &world.mesh(&[("a", 2)])?, &[S(0)]);
        let (view, mut local) = (x.narrow(0, 1, 2), x.to_local()?);
        drop((world.rank() == 1).then(|| local.neg_()));
        Ok(view.full_tensor().map(drop)?)
    });
    assert_fails(job, &["rank 1", "all_gather"]);
}

#[test]
fn two_threads_that_read_one_partial_reduce_it_once() {
    on_mesh(&[2], |mesh| {
        for seed in 0..50 {
            let full = values(&[64, 64], seed);
            let partial = place(&full, mesh, &[P]);
            let read = |it: Tensor| std::thread::spawn(move || it.relu());
            for reader in [read(partial.shallow_clone()), read(partial.shallow_clone())].map(|it| it.join().unwrap()) {
                assert_same(&reader, &full.relu(), "a reader's result");
            }
        }
    });
}

#[test]
fn a_rule_that_gives_shards_of_the_wrong_shape_is_named() {
    // No other test calls this op, and a rule holds for the whole process.
    register_rule("special_airy_ai", Rule::new("a b -> _ _").unwrap()).unwrap();
    on_mesh(&[2], |mesh| {
        let x = place(&values(&[64, 8], 1), mesh, &[S(0)]);
        assert_fails(Tensor::f_special_airy_ai(&x), &["special_airy_ai", "rule", "[32, 8]"]);
    });
}

#[test]
fn ranks_may_bring_any_number_of_rows() {
    for counts in [[3, 3, 2, 2], [0, 9, 0, 1], [1, 2, 3, 4]] {
        on_mesh(&[4], |mesh| {
            let (rank, full) = (rank(mesh), arange(&[10]));
            let (start, weights) = (counts[..rank].iter().sum(), values(&[10], 1));
            let own = full.narrow(0, start, counts[rank]).copy().set_requires_grad(true);
            let joined = Tensor::from_local(&own, mesh, &[S(0)]).unwrap();
            assert_same(&joined, &full, "the rows");
            assert_eq!(flat(&joined.mean(None)), [4.5]);
            (joined * &weights).sum(None).backward();
            assert_same(&own.grad(), &weights.narrow(0, start, counts[rank]), "the gradient");
        });
    }
}

#[test]
fn join_batch_pads_each_ranks_rows_to_the_longest() {
    on_mesh(&[2, 2], |mesh| {
        let batches = [values(&[2, 20], 1), values(&[3, 27], 2)].map(|it| (it * 8).to_kind(Kind::Int64));
        let joined = mesh.join_batch(&batches[mesh.coordinate("a").unwrap()], "a", -100.0).unwrap();
        assert_eq!(joined.placements().unwrap(), [S(0), R]);
        assert_same(&joined, &Tensor::cat(&[&batches[0].pad([0, 7], "constant", -100.0), &batches[1]], 0), "the batch");
        let flat = batches[0]
            .view(if rank(mesh) + mesh.coordinate("b").unwrap() == 2 { vec![40] } else { vec![2, 20] }.as_slice());
        assert_fails(mesh.join_batch(&flat, "a", 0.0), &["join_batch", "3"]);
    });
}

#[test]
fn a_data_parallel_backward_through_an_index_does_not_communicate() {
    type Read = fn(&Tensor, &Tensor) -> Tensor;
    let reads: [(&str, Read); 4] = [
        ("index", |w, rows| w.index(&[Some(rows)])),
        ("index of columns", |w, rows| w.index(&[None, Some(rows)]).tr()),
        ("index_select", |w, rows| w.index_select(0, rows)),
        ("gather", |w, rows| w.gather(0, &rows.view([4, 1]).expand([4, 5], false), false)),
    ];
    on_mesh(&[3], |mesh| {
        let (rows, batch) = (Tensor::from_slice(&[1i64, 3, 3, 0]), values(&[6, 1, 1], 1));
        let [own_rows, own_batch] = [&rows, &batch].map(|it| mesh.shard_batch(it, "a").unwrap());
        for (name, read) in reads {
            let (mut vs, plain) = (nn::VarStore::new(Device::Cpu), values(&[5, 5], 2).set_requires_grad(true));
            let ours = vs.root().add("w", plain.detach().copy(), true);
            Plan::new("a").apply(&mut vs, mesh).unwrap();
            // As for tokens, whose indices are the batch, and as for positions, which all of the batch shares.
            let losses = |w: &Tensor, own_rows: &Tensor, batch: &Tensor| {
                [read(w, own_rows), read(w, &rows) * batch, read(w, own_rows) * 2].map(|it| it.sin().sum(None))
            };
            let our_losses = losses(&ours, &own_rows, &own_batch);
            let ((), record) = trace(|| our_losses.iter().for_each(Tensor::backward));
            assert!(record.collectives().is_empty(), "{name}:\n{record}");
            losses(&plain, &rows, &batch).iter().for_each(Tensor::backward);
            assert_same(&ours.grad(), &plain.grad(), name);
        }
    });
}

#[test]
fn a_plan_for_one_key_head_gathers_nothing() {
    let model = || {
        let vs = nn::VarStore::new(Device::Cpu);
        let shapes = [("q", [16, 16]), ("k", [4, 16]), ("v", [4, 16]), ("o", [16, 16])];
        (shapes.map(|(name, shape)| (vs.root() / name).add("weight", values(&shape, 3) / 4, true)), vs)
    };
    let loss = |[q, k, v, o]: &[Tensor; 4], is_fused: bool| {
        let [q, k, v] = [q, k, v].map(|it| values(&[2, 5, 16], 1).matmul(&it.tr()).view([2, 5, -1, 4]).transpose(1, 2));
        let mixed = match is_fused {
            true => Tensor::scaled_dot_product_attention(&q, &k, &v, None::<Tensor>, 0.0, true, None, true),
            false => q.matmul(&k.transpose(2, 3)).softmax(-1, None).matmul(&v),
        };
        mixed.transpose(1, 2).reshape([2, 5, -1]).matmul(&o.tr()).sin().sum(None)
    };
    on_mesh(&[2], |mesh| {
        for (query_heads, is_fused) in [(1, true), (1, false), (4, true)] {
            let ((ours, mut vs), (plain, _)) = (model(), model());
            let plan = Plan::new("a").colwise("q").heads(query_heads).rowwise("o").heads(query_heads);
            plan.colwise("{k,v}").heads(1).apply(&mut vs, mesh).unwrap();
            no_gather(|| loss(&ours, is_fused).backward());
            loss(&plain, is_fused).backward();
            ours.iter().zip(&plain).for_each(|(ours, plain)| assert_same(&ours.grad(), &plain.grad(), "a gradient"));
        }
    });
}
