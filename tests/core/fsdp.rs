//! Fully sharded variables move a layer at a time, however the model reads them.

use tch::nn::{self, OptimizerConfig, RNN};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{AllGather, ReduceScatter};
use tch_dtensor::{DTensor, Mesh, Plan, Setup, Trace, Workload, autocast, keep_gathered, trace, variables};

use crate::support::{assert_fails, assert_same, on_mesh, values};

const LAYERS: usize = 3;
/// A weight is large enough for its gathered views to be evicted.
const WIDTH: i64 = 128;

/// How a layer applies its weight to rows.
type Usage = fn(&Tensor, &Tensor) -> Tensor;

const USAGES: [(&str, Usage); 9] = [
    ("linear", |x, w| x.linear(w, None::<Tensor>)),
    ("a copy of a transpose", |x, w| x.mm(&w.tr().contiguous())),
    ("a multiple", |x, w| x.mm(&(w * 0.5))),
    ("twice", |x, w| x.mm(w).mm(&w.tr())),
    ("chunks", |x, w| Tensor::cat(&Vec::from_iter(w.chunk(4, 0).iter().map(|it| x.mm(&it.tr()))), 1)),
    ("rows", |x, w| (0..8).fold(x.mm(w), |y, row| y + x * w.get(row))),
    ("an index", |x, w| x.mm(&w.view([1, WIDTH, WIDTH]).get(0))),
    ("flipped", |x, w| x.mm(&w.flip(0))),
    ("a multiple of a slice", |x, w| x.narrow(1, 0, WIDTH).mm(&(Tensor::cat(&[w, w], 0).narrow(0, 3, WIDTH) * 0.5))),
];

struct Model {
    vs: nn::VarStore,
    layers: Vec<[Tensor; 3]>,
}

impl Model {
    fn new(kind: Kind) -> Self {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layer = |index: usize| {
            let path = vs.root() / "layers" / index;
            let var = |name, shape: &[i64]| path.var_copy(name, &(values(shape, (index + shape.len()) as u64) / 8));
            [var("scale", &[WIDTH]), var("weight", &[WIDTH, WIDTH]), var("bias", &[WIDTH])]
        };
        let layers = (0..LAYERS).map(layer).collect();
        vs.set_kind(kind);
        Self { vs, layers }
    }

    fn sharded(kind: Kind, mesh: &Mesh) -> Self {
        let mut model = Self::new(kind);
        if mesh.size("b").is_ok() {
            Plan::new("b").place("*.weight", tch_dtensor::Placement::Shard(1)).apply(&mut model.vs, mesh).unwrap();
        }
        Plan::new("a").fully_shard("*").apply(&mut model.vs, mesh).unwrap();
        model
    }

    fn loss(&self, x: &Tensor, usage: Usage) -> Tensor {
        let layer = |x: Tensor, [scale, weight, bias]: &[Tensor; 3]| (usage(&(x * scale), weight) + bias).tanh();
        self.layers.iter().fold(x.shallow_clone(), layer).square().mean(None)
    }
}

fn input(kind: Kind) -> Tensor {
    values(&[7, WIDTH], 9).to_kind(kind)
}

fn assert_gradients(ours: &nn::VarStore, plain: &nn::VarStore, what: &str) {
    for ((name, ours), (_, plain)) in variables(ours).iter().zip(variables(plain)) {
        assert_same(&ours.grad(), &plain.grad(), &format!("{what}: the gradient of {name}"));
    }
}

fn bytes(record: &Trace, kind: tch_dtensor::CollectiveKind) -> usize {
    record.collectives().iter().filter(|it| it.kind == kind).map(|it| it.bytes).sum()
}

#[test]
fn a_layer_takes_three_collectives_and_trains_as_on_one_device() {
    for sizes in [&[2][..], &[3], &[2, 2]] {
        on_mesh(sizes, |mesh| {
            for (name, usage) in USAGES {
                let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
                let mut optimizers = [&ours, &plain].map(|it| nn::Sgd::default().build(&it.vs, 0.5).unwrap());
                let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
                for step in 0..3 {
                    let (loss, record) = trace(|| {
                        let loss = ours.loss(&x, usage);
                        optimizers[0].backward_step(&loss);
                        loss
                    });
                    let expected = plain.loss(&input(Kind::Double), usage);
                    optimizers[1].backward_step(&expected);
                    assert_same(&loss, &expected, name);
                    assert_gradients(&ours.vs, &plain.vs, name);
                    // The first step shows which layers read a variable again. One more collective is the loss's.
                    let count = record.collectives().len();
                    assert!(step == 0 || sizes.len() > 1 || count <= 3 * LAYERS + 1, "{name} on {sizes:?}:\n{record}");
                }
            }
        });
    }
}

#[test]
fn micro_batches_add_up_and_frozen_variables_are_left_out() {
    on_mesh(&[3], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        for (model, x) in [(&ours, &x), (&plain, &input(Kind::Double))] {
            model.loss(x, USAGES[0].1).backward();
            let _ = model.layers[1][1].set_requires_grad(false);
            model.loss(&(x * 2), USAGES[4].1).backward();
        }
        assert_gradients(&ours.vs, &plain.vs, "two passes");
    });
}

#[test]
fn kept_units_move_once_however_many_micro_batches() {
    for sizes in [&[2][..], &[3], &[2, 2]] {
        on_mesh(sizes, |mesh| {
            for (name, usage) in USAGES {
                let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
                let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
                let passes = |model: &Model, x: &Tensor| (1..4).for_each(|it| model.loss(&(x * it), usage).backward());
                // The second scope adds to gradients that are sharded.
                for _ in 0..2 {
                    let ((), record) = trace(|| keep_gathered(|| passes(&ours, &x)));
                    passes(&plain, &input(Kind::Double));
                    let once: usize = variables(&plain.vs).iter().map(|(_, it)| 8 * it.numel()).sum();
                    let moved = [AllGather, ReduceScatter].map(|kind| bytes(&record, kind));
                    let only_losses = record.collectives().len() == LAYERS + 1 + 3;
                    assert!(sizes.len() > 1 || moved == [once; 2] && only_losses, "{name} on {sizes:?}:\n{record}");
                    assert_gradients(&ours.vs, &plain.vs, name);
                    assert!(variables(&ours.vs).iter().all(|(_, it)| it.grad().placements() == it.placements()));
                }
            }
        });
    }
}

#[test]
fn a_scope_that_keeps_units_may_read_gradients_and_take_steps() {
    on_mesh(&[2], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let config = nn::Sgd { momentum: 0.5, ..Default::default() };
        let train = |model: &Model, x: &Tensor, step: &mut dyn FnMut()| {
            let pass = || model.loss(x, USAGES[4].1).backward();
            let mut norms = Vec::new();
            for _ in 0..2 {
                pass();
                norms.push(model.layers[1][1].grad().norm());
                keep_gathered(pass);
                step();
                config.build(&model.vs, 0.1).unwrap().step();
                pass();
            }
            Tensor::stack(&norms, 0)
        };
        let mut sgd = tch_dtensor::optim::Sgd::new(&ours.vs, config, 0.1).unwrap();
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let norms = keep_gathered(|| train(&ours, &x, &mut || sgd.step().unwrap()));
        let mut sgd = config.build(&plain.vs, 0.1).unwrap();
        assert_same(&norms, &train(&plain, &input(Kind::Double), &mut || sgd.step()), "the norms");
        assert_gradients(&ours.vs, &plain.vs, "after the scope");
    });
}

#[test]
fn a_pipeline_and_generation_gather_kept_units_once() {
    on_mesh(&[2, 2], |mesh| {
        let (mut ours, plain) = (Model::new(Kind::Double), Model::new(Kind::Double));
        Plan::new("a").fully_shard("*").apply(&mut ours.vs, mesh).unwrap();
        Plan::new("b").stages(&["layers.0", "layers.{1,2}"]).apply(&mut ours.vs, mesh).unwrap();
        let (x, usage) = (mesh.shard_batch(&input(Kind::Double), "a").unwrap(), USAGES[0].1);
        let own: usize = variables(&ours.vs).iter().map(|(_, it)| 2 * 8 * it.to_local().unwrap().numel()).sum();
        let along_a = |record: &Trace, kind| -> usize {
            record.collectives().iter().filter(|it| it.kind == kind && it.axis == "a").map(|it| it.bytes).sum()
        };
        let loss = |index: usize| ours.loss(&(&x * index as i64), usage);
        let (_, record) = trace(|| keep_gathered(|| mesh.pipeline("b", 4, loss).unwrap()));
        assert_eq!([AllGather, ReduceScatter].map(|kind| along_a(&record, kind)), [own; 2], "{record}");
        (0..4).for_each(|index| plain.loss(&(input(Kind::Double) * index), usage).backward());
        assert_gradients(&ours.vs, &plain.vs, "a pipeline");
        let (losses, record) = trace(|| tch::no_grad(|| keep_gathered(|| [1, 2, 3].map(loss))));
        assert_eq!(along_a(&record, AllGather), own, "{record}");
        assert_same(&losses[2], &plain.loss(&(input(Kind::Double) * 3), usage), "without gradients");
    });
}

#[test]
fn run_backward_returns_gradients_and_keeps_none() {
    on_mesh(&[2], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let second = |model: &Model, x: &Tensor| {
            let first = Tensor::run_backward(&[model.loss(x, USAGES[4].1)], &[&model.layers[0][1]], true, true);
            assert!(!model.layers[0][1].grad().defined());
            first[0].square().sum(None).backward();
            first
        };
        assert_same(&second(&ours, &x)[0], &second(&plain, &input(Kind::Double))[0], "the first derivative");
        assert_gradients(&ours.vs, &plain.vs, "a second derivative");
    });
}

#[test]
fn under_autocast_weights_travel_narrow_in_as_many_collectives() {
    on_mesh(&[2], |mesh| {
        let x = mesh.shard_batch(&input(Kind::Float), "a").unwrap();
        for (name, usage) in [USAGES[0], USAGES[3], USAGES[4]] {
            let (ours, plain) = (Model::sharded(Kind::Float, mesh), Model::new(Kind::Float));
            let step = |kind| trace(|| autocast(kind, || ours.loss(&x, usage)).backward()).1;
            let [_, wide, _, narrow] = [Kind::Float, Kind::Float, Kind::BFloat16, Kind::BFloat16].map(step);
            assert!(narrow.collectives().len() <= wide.collectives().len(), "{name}:\n{narrow}\n{wide}");
            assert_eq!(bytes(&narrow, ReduceScatter), bytes(&wide, ReduceScatter), "gradients are summed in f32");
            // A view that gathers may be read as it is, so it needs the variable's own values.
            let most = if name == "chunks" { 100 } else { 52 };
            assert!(100 * bytes(&narrow, AllGather) <= most * bytes(&wide, AllGather), "{name}:\n{narrow}\n{wide}");
            let [ours, expected] = [(&ours, &x), (&plain, &input(Kind::Float))]
                .map(|(model, x)| f64::try_from(autocast(Kind::BFloat16, || model.loss(x, usage))).unwrap());
            assert!((ours - expected).abs() < 1e-3 * expected, "{name}: {ours} for {expected}");
        }
    });
}

#[test]
fn a_variable_that_is_read_narrow_and_then_wide_keeps_its_digits() {
    on_mesh(&[2], |mesh| {
        let mut model = Model::new(Kind::Float);
        let _ = tch::no_grad(|| model.layers[0][1].g_add_scalar_(1e-4));
        let expected = model.layers[0][1].detach().copy();
        Plan::new("a").fully_shard("*").apply(&mut model.vs, mesh).unwrap();
        let (weight, zeros) = (&model.layers[0][1], mesh.shard_batch(&input(Kind::Float).zeros_like(), "a").unwrap());
        for _ in 0..2 {
            let sum = autocast(Kind::BFloat16, || zeros.mm(weight).to_kind(Kind::Float).unsqueeze(1) + weight);
            assert!(sum.full_tensor().unwrap().get(0).equal(&expected));
        }
    });
}

#[test]
fn packed_weights_move_packed() {
    on_mesh(&[2], |mesh| {
        let bits = (values(&[WIDTH, WIDTH / 2], 1) * 60i64 + 128i64).to_kind(Kind::Uint8);
        let mut vs = nn::VarStore::new(Device::Cpu);
        let packed = vs.root().add("0", bits.copy(), false);
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        let layer = |x: &Tensor, packed: &Tensor| {
            let halves = Tensor::stack(&[packed.bitwise_and(15), packed.bitwise_right_shift_tensor_scalar(4)], -1);
            let (x, weight) =
                (x.detach().set_requires_grad(true), (halves.flatten(1, 2).to_kind(Kind::Double) - 8) / 64);
            x.linear(&weight, None::<Tensor>).square().sum(None).backward();
            x.grad()
        };
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let (grad, record) = trace(|| layer(&x, &packed));
        assert_same(&grad, &layer(&input(Kind::Double), &bits), "the input's gradient");
        assert_eq!(bytes(&record, AllGather), 2 * bits.numel(), "{record}");
    });
}

#[test]
fn what_was_computed_from_a_variable_keeps_its_values_when_either_changes() {
    on_mesh(&[3], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let program = |model: &Model, x: &Tensor| {
            let (weight, other) = (model.layers[0][1].shallow_clone(), &model.layers[1][1]);
            // Sharded and gathered, each as new memory and as a view.
            let made = || [&weight * 2, weight.tr(), weight.flip(0), weight.view([1, WIDTH, WIDTH]).get(0)];
            let (old, written) = (made(), [&weight * 3, weight.flip(0)]);
            let mut results = Vec::new();
            let mut read = |all: &[Tensor]| results.extend(all.iter().chain([other]).map(|it| x.mm(it)));
            read(&old);
            read(&written);
            written.iter().for_each(|it| drop(tch::no_grad(|| it.data().neg_())));
            read(&written);
            let _ = tch::no_grad(|| weight.shallow_clone().g_add_scalar_(1));
            read(&old);
            read(&written);
            read(&made());
            results
        };
        for (index, (ours, expected)) in
            program(&ours, &x).iter().zip(program(&plain, &input(Kind::Double))).enumerate()
        {
            assert_same(ours, &expected, &format!("product {index}"));
        }
    });
}

#[test]
fn writes_to_local_shards_are_seen() {
    on_mesh(&[2], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let (x, _guard) = (mesh.shard_batch(&input(Kind::Double), "a").unwrap(), tch::no_grad_guard());
        let (weight, expected) = (&ours.layers[0][1], &plain.layers[0][1]);
        // While the unit is held.
        let (mut local, double) = (weight.data().to_local().unwrap(), weight * 2);
        assert_same(&x.mm(weight), &input(Kind::Double).mm(expected), "before");
        let _ = local.neg_();
        assert_same(&x.mm(weight), &-input(Kind::Double).mm(expected), "after");
        assert_same(&x.mm(&double), &input(Kind::Double).mm(&(expected * 2)), "an earlier multiple");
        // Between two passes, one rank may write alone.
        let _ = ours.loss(&x, USAGES[0].1);
        if mesh.coordinate("a").unwrap() == 1 {
            let _ = local.neg_();
        }
        let _ = expected.narrow(0, 0, WIDTH / 2).neg_();
        assert_same(&ours.loss(&x, USAGES[0].1), &plain.loss(&input(Kind::Double), USAGES[0].1), "one rank's write");
    });
}

#[test]
fn variables_stay_in_their_units_when_their_dtype_changes() {
    on_mesh(&[2], |mesh| {
        let (mut ours, plain) = (Model::sharded(Kind::Float, mesh), Model::new(Kind::Double));
        ours.vs.double();
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let ((), record) = trace(|| ours.loss(&x, USAGES[0].1).backward());
        plain.loss(&input(Kind::Double), USAGES[0].1).backward();
        assert_gradients(&ours.vs, &plain.vs, "in f64");
        assert_eq!(record.collectives().len(), 3 * LAYERS + 1, "{record}");
    });
}

#[test]
fn a_view_that_only_is_looked_at_stays_readable_and_an_evicted_one_says_how_to_read_it() {
    on_mesh(&[2], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let [shown, used] = [0, 1].map(|layer| ours.layers[layer][1].get(5));
        let _ = (&x * &used).mm(&ours.layers[2][1]);
        assert_eq!(Vec::<f64>::try_from(&shown).unwrap(), Vec::<f64>::try_from(plain.layers[0][1].get(5)).unwrap());
        assert_fails(Vec::<f64>::try_from(&used), &["dropped after its layer", "full_tensor()"]);
        assert_same(&used, &plain.layers[1][1].get(5), "the evicted row");
    });
}

#[test]
fn a_recurrent_layer_takes_three_collectives() {
    on_mesh(&[2], |mesh| {
        let build = || {
            let vs = nn::VarStore::new(Device::Cpu);
            let lstm = nn::lstm(vs.root() / "lstm", 4, 6, nn::RNNConfig { num_layers: 2, ..Default::default() });
            for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
                tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed) / 4)));
            }
            (vs, lstm)
        };
        let ((mut vs, ours), (plain_vs, plain), x) = (build(), build(), values(&[3, 5, 4], 1).to_kind(Kind::Float));
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        let loss = |lstm: &nn::LSTM, x: &Tensor| {
            let (output, state) = lstm.seq(x);
            Tensor::cat(&[output.flatten(1, 2), state.c().get(0)], 1).square().sum(None)
        };
        let rows = mesh.shard_batch(&x, "a").unwrap();
        let ((), record) = trace(|| loss(&ours, &rows).backward());
        loss(&plain, &x).backward();
        assert_gradients(&vs, &plain_vs, "an LSTM");
        assert_eq!(record.collectives().len(), 3 + 1, "{record}");

        let stale = loss(&ours, &rows);
        let _ = tch::no_grad(|| variables(&vs)[0].1.shallow_clone().neg_());
        assert_fails(stale.f_backward(), &["modified by an inplace operation"]);
    });
}

#[test]
fn an_lstm_keeps_nothing_as_large_as_a_weight() {
    for (has_biases, kind) in [(true, Kind::Float), (false, Kind::Float), (true, Kind::BFloat16)] {
        let config = nn::RNNConfig { has_biases, ..Default::default() };
        let workload = Workload::new(&[(&[2, 1, WIDTH], Kind::Float)], |root| {
            let layers = Vec::from_iter((0..LAYERS).map(|index| nn::lstm(root / index, WIDTH, WIDTH, config)));
            let layer = move |x: Tensor, lstm: &nn::LSTM| autocast(kind, || lstm.seq(&x).0).to_kind(Kind::Float);
            move |batch: &[Tensor]| layers.iter().fold(batch[0].shallow_clone(), layer).sum(None)
        });
        let estimate = workload.estimate(&Setup::new(&[("dp", 2)], [Plan::new("dp").fully_shard("*")])).unwrap();
        // As for any layer, a rank may keep its own shards of the weights' casts.
        let casts = if kind == Kind::Float { 0 } else { estimate.weights / 2 };
        assert!(estimate.activations < casts + (4 * WIDTH * WIDTH) as usize * size_of::<f32>(), "{estimate}");
    }
    on_mesh(&[2], |mesh| {
        let config = nn::RNNConfig { has_biases: false, num_layers: 2, bidirectional: true, ..Default::default() };
        let [mut vs, plain_vs] = [(); 2].map(|()| nn::VarStore::new(Device::Cpu));
        let [ours, plain] = [&vs, &plain_vs].map(|vs| nn::lstm(vs.root(), 4, 6, config));
        Plan::new("a").fully_shard("*").apply(&mut vs, mesh).unwrap();
        for ((_, ours), (_, mut plain)) in variables(&vs).into_iter().zip(variables(&plain_vs)) {
            tch::no_grad(|| plain.copy_(&ours.full_tensor().unwrap()));
        }
        let x = values(&[3, 5, 4], 1).to_kind(Kind::Float);
        ours.seq(&mesh.shard_batch(&x, "a").unwrap()).0.square().sum(None).backward();
        plain.seq(&x).0.square().sum(None).backward();
        assert_gradients(&vs, &plain_vs, "an LSTM without biases");
    });
}

/// The all-gathers in forward and in backward of six blocks with two matrices each, after these plans.
fn all_gathers_of_gpt2(mesh: &Mesh, plans: &[Plan]) -> [usize; 2] {
    let model = || {
        let vs = nn::VarStore::new(Device::Cpu);
        let matrix = |index: u64| {
            let module = vs.root() / "gpt2" / "h" / (index / 2) / ["attn", "mlp"][index as usize % 2];
            module.var_copy("weight", &(values(&[4, 4], index) / 2))
        };
        (Vec::from_iter((0..12).map(matrix)), vs)
    };
    let forward = |x: Tensor, matrices: &[Tensor]| matrices.iter().fold(x, |x, matrix| x.mm(matrix).tanh());
    let ((ours, mut vs), (plain, plain_vs), x) = (model(), model(), values(&[6, 4], 20).to_kind(Kind::Float));
    for plan in plans {
        plan.apply(&mut vs, mesh).unwrap();
    }
    let (y, record) = trace(|| forward(mesh.shard_batch(&x, "a").unwrap(), &ours));
    let ((), of_backward) = trace(|| y.sum(None).backward());
    forward(x, &plain).sum(None).backward();
    assert_gradients(&vs, &plain_vs, "six blocks");
    [record, of_backward].map(|record| record.collectives().iter().filter(|it| it.kind == AllGather).count())
}

#[test]
fn a_unit_is_a_numbered_layer_unless_a_plan_says_otherwise() {
    on_mesh(&[2], |mesh| {
        let fsdp = || Plan::new("a").fully_shard("*");
        assert_eq!(all_gathers_of_gpt2(mesh, &[fsdp()])[0], 6);
        assert_eq!(all_gathers_of_gpt2(mesh, &[fsdp().layers("gpt2")])[0], 1);
        assert_eq!(all_gathers_of_gpt2(mesh, &[fsdp().layers("gpt2.h.0.*")])[0], 7);
        let halves = || Plan::new("a").layers("gpt2.h.*.{attn,mlp}");
        assert_eq!(all_gathers_of_gpt2(mesh, &[halves(), fsdp()])[0], 12);
        assert_eq!(all_gathers_of_gpt2(mesh, &[fsdp(), halves(), Plan::new("a")])[0], 12);
        assert_eq!(all_gathers_of_gpt2(mesh, &[fsdp().recompute("gpt2")])[0], 6);

        // A region of two units gathers both for its replay, and the first again for backward.
        let by_halves = all_gathers_of_gpt2(mesh, &[halves(), fsdp().recompute("gpt2.h.*.*")]);
        assert_eq!(all_gathers_of_gpt2(mesh, &[halves(), fsdp().recompute("gpt2.h.*")]), by_halves);

        let mut model = Model::new(Kind::Float);
        assert_fails(fsdp().layers("blocks.*").apply(&mut model.vs, mesh), &["layers(\"blocks.*\") matches no layer"]);
        assert!(model.layers[0][0].placements().is_none());
    });
}

#[test]
fn ranks_may_drop_a_store_at_different_times() {
    on_mesh(&[2], |mesh| {
        let first = Model::sharded(Kind::Double, mesh);
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        let gathered = first.layers[0][1].chunk(4, 0)[0].detach();
        let _ = x.mm(&gathered.tr());
        let kept = Some(first).filter(|_| mesh.coordinate("a").unwrap() == 1);
        let second = Model::sharded(Kind::Double, mesh);
        drop(kept);
        let _ = second.loss(&x, USAGES[0].1);
        let expected = Model::new(Kind::Double).layers[0][1].chunk(4, 0)[0].sum(None);
        assert_same(&gathered.sum(None), &expected, "a view of the dropped variable");
    });
}

#[test]
fn a_variable_that_is_frozen_before_backward_gets_no_gradient() {
    on_mesh(&[2], |mesh| {
        let (ours, plain) = (Model::sharded(Kind::Double, mesh), Model::new(Kind::Double));
        let x = mesh.shard_batch(&input(Kind::Double), "a").unwrap();
        for (model, x) in [(&ours, &x), (&plain, &input(Kind::Double))] {
            let loss = model.loss(x, USAGES[0].1);
            for variable in model.layers[0].iter().chain([&model.layers[1][1]]) {
                let _ = variable.set_requires_grad(false);
            }
            nn::Sgd::default().build(&model.vs, 1.0).unwrap().backward_step(&loss);
        }
        for ((name, ours), (_, plain)) in variables(&ours.vs).iter().zip(variables(&plain.vs)) {
            assert_eq!(ours.grad().defined(), plain.grad().defined(), "{name}");
            assert_same(ours, &plain, name);
        }
    });
}
