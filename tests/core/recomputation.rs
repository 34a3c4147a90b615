//! Recomputed regions give the gradients of plain tch, and repeat no collective but the gathers of weights.

use tch::nn::{self, ModuleT, RNN};
use tch::{Device, Kind, Tensor};
use tch_dtensor::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use tch_dtensor::Placement::Shard;
use tch_dtensor::{DTensor, Mesh, Plan, Reduce, autocast, recompute, simulate, trace, variables};

use crate::support::{R, assert_fails, assert_same, on_mesh, place, values};

const LAYERS: usize = 3;
const WIDTH: i64 = 6;

struct Layer {
    scale: Tensor,
    up: nn::Linear,
    down: nn::Linear,
    norm: nn::BatchNorm,
}

impl Layer {
    fn normed(&self, x: &Tensor) -> Tensor {
        x * (x.square().mean_dim(-1, true, None) + 0.5).rsqrt() * &self.scale
    }

    fn mlp(&self, x: &Tensor) -> Tensor {
        self.normed(x).apply(&self.up).tanh().apply(&self.down)
    }
}

type Body = fn(&Layer, &Tensor) -> Tensor;

const RESIDUAL: Body = |layer, x| x + layer.mlp(x);
const BODIES: [(&str, Body); 10] = [
    ("residual", RESIDUAL),
    ("a result that is read twice", |layer, x| {
        let y = layer.mlp(x);
        y.sin() * y.view([-1, WIDTH]).view_as(x)
    }),
    ("batch norm", |layer, x| layer.norm.forward_t(&layer.mlp(x).transpose(1, 2), true).transpose(1, 2).sin()),
    ("in place", |layer, x| x.apply(&layer.up).g_mul_scalar_(0.5).relu_().apply(&layer.down).g_add_(x).tanh_()),
    ("in place through views", |layer, x| {
        let mut y = layer.mlp(x) + 1;
        let before = y.exp();
        let _ = y.narrow(2, 1, 2).g_mul_scalar_(3);
        let _ = y.select(1, 0).zero_();
        y.g_add_scalar_(1).sin() * before
    }),
    ("a constant that is written", |layer, x| {
        let mut constant = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).to_kind(x.kind());
        layer.mlp(&((x * &layer.scale + &constant).sin() + constant.g_mul_scalar_(2)).cos())
    }),
    ("no gradient for a part", |layer, x| layer.mlp(&(x * tch::no_grad(|| x.sin() + 2) * x.detach().cos()))),
    ("several results", |layer, x| {
        let halves = x.apply(&layer.up).chunk(2, -1);
        let (greatest, _) = halves[0].max_dim(-1, true);
        Tensor::cat(&[halves[1].sin(), halves[0].cos() * greatest], -1).apply(&layer.down)
    }),
    ("a mean of everything", |layer, x| (layer.mlp(x) - x.mean(None)).softmax(0, None).sin()),
    ("gathered", |layer, x| layer.mlp(x).full_tensor().unwrap().sin() * x),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum How {
    Not,
    Scope,
    Plan,
    Nested,
    PlanInScope,
}

const HOWS: [How; 4] = [How::Scope, How::Plan, How::Nested, How::PlanInScope];

struct Model {
    vs: nn::VarStore,
    layers: Vec<Layer>,
    how: How,
    mesh: Option<Mesh>,
}

impl Model {
    /// Axis `a` shards the batch, and `b` the features.
    fn new(how: How, mesh: Option<&Mesh>, fully: bool, kind: Kind) -> Self {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let layer = |index: usize| {
            let path = vs.root() / "layers" / index;
            Layer {
                scale: path.ones("scale", &[WIDTH]),
                up: nn::linear(&path / "up", WIDTH, 2 * WIDTH, Default::default()),
                down: nn::linear(&path / "down", 2 * WIDTH, WIDTH, Default::default()),
                norm: nn::batch_norm1d(&path / "norm", WIDTH, Default::default()),
            }
        };
        let layers = (0..LAYERS).map(layer).collect();
        vs.set_kind(kind);
        for (seed, (_, mut variable)) in (0..).zip(variables(&vs)) {
            tch::no_grad(|| variable.copy_(&(values(&variable.size(), seed).abs() - 0.75)));
        }
        if let Some(mesh) = mesh {
            let plan = Plan::new("b").colwise("*.up").rowwise("*.down");
            let plan = if matches!(how, How::Plan | How::PlanInScope) { plan.recompute("layers.*") } else { plan };
            plan.apply(&mut vs, mesh).unwrap();
            if fully {
                Plan::new("a").fully_shard("*.{weight,bias,scale}").apply(&mut vs, mesh).unwrap();
            }
        }
        Self { vs, layers, how, mesh: mesh.cloned() }
    }

    fn input(&self, seed: u64) -> Tensor {
        let x = values(&[5, 4, WIDTH], seed).to_kind(self.layers[0].scale.kind());
        self.mesh.as_ref().map_or(x.shallow_clone(), |mesh| mesh.shard_batch(&x, "a").unwrap())
    }

    fn loss(&self, x: &Tensor, body: Body) -> Tensor {
        let one = |x: Tensor, layer| match self.how {
            How::Scope | How::Nested => recompute(|| body(layer, &x)),
            _ => body(layer, &x),
        };
        let all = || self.layers.iter().fold(x.shallow_clone(), one);
        if matches!(self.how, How::Nested | How::PlanInScope) { recompute(all) } else { all() }.square().mean(None)
    }

    /// Two micro-batches that are both under way before either's backward.
    fn train(self, body: Body) -> Self {
        [1, 2].map(|seed| self.loss(&self.input(seed), body)).iter().for_each(Tensor::backward);
        self
    }

    /// The variables, with their running statistics, and the gradients.
    fn state(&self) -> Vec<(String, Tensor)> {
        let both = |(name, it): (String, Tensor)| [(format!("the gradient of {name}"), it.grad()), (name, it)];
        variables(&self.vs).into_iter().flat_map(both).filter(|(_, it)| it.defined()).collect()
    }

    #[track_caller]
    fn assert_like(&self, expected: &Self, what: &str) {
        let (ours, expected) = (self.state(), expected.state());
        assert_eq!(ours.len(), expected.len(), "{what}");
        for ((name, ours), (_, expected)) in ours.iter().zip(expected) {
            assert_same(ours, &expected.full_tensor().unwrap(), &format!("{what}, {:?}: {name}", self.how));
        }
    }
}

fn plain(how: How) -> Model {
    Model::new(how, None, false, Kind::Double)
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn gradients_and_running_statistics_are_those_of_plain_tch() {
    for (name, body) in BODIES {
        for how in [How::Scope, How::Nested] {
            plain(how).train(body).assert_like(&plain(How::Not).train(body), name);
        }
        on_mesh(&[2, 2], |mesh| {
            let expected = plain(How::Not).train(body);
            for (how, fully) in HOWS.into_iter().flat_map(|how| [(how, false), (how, true)]) {
                Model::new(how, Some(mesh), fully, Kind::Double).train(body).assert_like(&expected, name);
            }
        });
    }
}

#[test]
fn a_residual_stream_may_be_written_in_place() {
    let added: Body = |layer, x| x.shallow_clone().g_add_(&(x + 1).apply(&layer.up).tanh().apply(&layer.down));
    on_mesh(&[2, 2], |mesh| {
        for how in HOWS {
            let ours = Model::new(how, Some(mesh), false, Kind::Double);
            ours.train(added).assert_like(&plain(How::Not).train(added), "x += f(x)");
        }
    });
}

#[test]
fn a_replay_repeats_the_draws_and_the_casts_of_forward() {
    let dropped: Body = |layer, x| layer.mlp(&x.dropout(0.5, true)).dropout(0.25, true).sin() * x.rand_like();
    let narrow: Body = |layer, x| x + autocast(Kind::BFloat16, || layer.mlp(x));
    for (name, body) in [("dropout", dropped), ("autocast", narrow)] {
        let run = |world: tch_dtensor::World| {
            let mesh = world.mesh(&[("a", 2), ("b", 2)])?;
            let train = |how| {
                world.manual_seed(3);
                let model = Model::new(how, Some(&mesh), true, Kind::Float).train(body);
                // The stream stands where forward left it.
                let next = model.input(0).rand_like();
                (model, next.full_tensor().unwrap())
            };
            let (expected, next) = train(How::Not);
            for (model, ours) in HOWS.map(train) {
                model.assert_like(&expected, name);
                assert_eq!(ours, next);
            }
            Ok(())
        };
        simulate(4, run).unwrap();
    }
}

#[test]
fn a_plain_dropout_keeps_its_mask() {
    let x = (values(&[400], 1).abs() + 1).set_requires_grad(true);
    let y = recompute(|| (&x * 1).dropout(0.5, true).square());
    y.sum(None).backward();
    assert_same(&x.grad(), &(y.ne(0) * &x * 8), "the gradient of (2 x mask)^2");
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_replay_communicates_only_to_gather_weights() {
    on_mesh(&[2, 2], |mesh| {
        let counts = |how, body| {
            let model = Model::new(how, Some(mesh), true, Kind::Double).train(body).train(body);
            let record = trace(|| model.loss(&model.input(1), body).backward()).1;
            let count =
                |kind, axis| record.collectives().iter().filter(|it| it.kind == kind && it.axis == axis).count();
            [count(AllReduce, "b"), count(AllReduce, "a"), count(ReduceScatter, "a"), count(AllGather, "a")]
        };
        for (name, body) in BODIES {
            let without = counts(How::Not, body);
            for how in HOWS {
                assert_eq!(counts(how, body)[..3], without[..3], "{name}, {how:?}");
            }
        }
        // The replay of a layer and its backward share one gather.
        for how in [How::Scope, How::Plan] {
            assert_eq!(counts(how, RESIDUAL)[3], counts(How::Not, RESIDUAL)[3], "{how:?}");
        }
    });
}

#[test]
fn backward_can_run_twice_and_be_differentiated() {
    let penalised = |model: Model| {
        let x = model.input(1).detach().set_requires_grad(true);
        let loss = model.loss(&x, RESIDUAL);
        let slope = Tensor::run_backward(&[&loss], &[&x], true, true).remove(0);
        (loss + slope.square().sum(None)).backward();
        model
    };
    on_mesh(&[2, 2], |mesh| {
        for how in HOWS {
            let ours = penalised(Model::new(how, Some(mesh), true, Kind::Double));
            ours.assert_like(&penalised(plain(How::Not)), "a gradient penalty");
        }
    });
}

#[test]
fn a_write_to_an_input_before_backward_is_an_error() {
    // Autograd alone saves neither `x` nor the bias, and would not mind.
    let body: Body = |layer, x| (x + &layer.down.bs.as_ref().unwrap().sin() + &layer.scale).sin();
    let check = |model: &Model| {
        type Target<'a> = &'a dyn Fn(&Tensor) -> Tensor;
        let writes: [(&str, Target); 3] = [
            ("[5, 4, 6]", &|x| x.shallow_clone()),
            ("[5, 4, 6]", &|x| x.data()),
            (if model.mesh.is_some() { "layers.1.scale" } else { "[6]" }, &|_| model.layers[1].scale.detach()),
        ];
        for (named, target) in writes {
            let x = model.input(1);
            let loss = model.loss(&x, body);
            // Any other layer's variable ends a plan's last region.
            drop(tch::no_grad(|| &model.layers[0].scale + 1));
            let _ = target(&x).g_add_scalar_(1);
            assert_fails(loss.f_backward(), &[named, "recomputed region", "in-place"]);
        }
    };
    check(&plain(How::Scope));
    on_mesh(&[2, 1], |mesh| HOWS.iter().for_each(|&how| check(&Model::new(how, Some(mesh), false, Kind::Double))));
}

#[test]
fn a_write_to_one_row_of_an_input_is_an_error_whichever_alias_it_goes_through() {
    type Alias = fn(&Tensor) -> Tensor;
    let check = |book: Tensor, alias: Alias| {
        let x = values(&[8], 1).set_requires_grad(true);
        let loss = recompute(|| (&book + &x).sin().sum(None));
        let _ = alias(&book).get(5).fill_(9);
        assert_fails(loss.f_backward(), &["[512, 8]", "recomputed region", "in-place"]);
    };
    check(values(&[512, 8], 2), Tensor::data);
    on_mesh(&[2], |mesh| {
        let aliases: [Alias; 3] =
            [Tensor::data, |it| it.data().to_local().unwrap(), |it| it.to_local().unwrap().data()];
        for (placement, alias) in [R, Shard(0)].into_iter().flat_map(|it| aliases.map(|alias| (it, alias))) {
            check(place(&values(&[512, 8], 2), mesh, &[placement]), alias);
        }
    });
}

#[test]
fn backward_reads_an_input_that_autograd_saved_as_it_is_by_then() {
    let writes: [fn(&Tensor); 2] =
        [|book| _ = book.data().get(1).fill_(9), |book| book.shallow_clone().set_data(&(book * 3))];
    for write in writes {
        let gradient = |region: fn(&dyn Fn() -> Tensor) -> Tensor| {
            let (x, book) = (values(&[4], 1).set_requires_grad(true), values(&[3, 4], 2).copy());
            region(&|| ((&x * &book).sin().sum(None), write(&book)).0).backward();
            x.grad()
        };
        assert_same(&gradient(|f| recompute(f)), &gradient(|f| f()), "a factor that is written in the region");
    }
}

#[test]
fn a_write_to_a_result_that_backward_needs_is_followed_or_refused() {
    let doubled = |y: Tensor| (y.data().g_mul_scalar_(2), y.sum(None)).1;
    let [ours, expected] = [(); 2].map(|()| values(&[4], 1).set_requires_grad(true));
    doubled(recompute(|| ours.exp())).backward();
    doubled(expected.exp()).backward();
    assert_same(&ours.grad(), &expected.grad(), "a plain result that is written after its region");

    let assert_refused = |loss: Tensor| assert_fails(loss.f_backward(), &["[4]", "recomputed region", "in-place"]);
    assert_refused(recompute(|| doubled(ours.exp())));
    on_mesh(&[2], |mesh| {
        let x = place(&values(&[4], 1), mesh, &[Shard(0)]).set_requires_grad(true);
        assert_refused(recompute(|| doubled(x.exp())));
        assert_refused(doubled(recompute(|| x.exp())));
    });
}

#[test]
fn kernels_that_fill_a_workspace_are_replayed_with_it() {
    let vs = nn::VarStore::new(Device::Cpu);
    let lstm = nn::lstm(vs.root() / "lstm", 4, 6, nn::RNNConfig { num_layers: 2, ..Default::default() });
    let gru = nn::gru(vs.root() / "gru", 4, 6, Default::default());
    let x = values(&[3, 5, 4], 1).to_kind(Kind::Float).set_requires_grad(true);
    let bodies: [(&str, &dyn Fn() -> Tensor); 3] = [
        ("lstm", &|| lstm.seq(&x).0),
        ("gru", &|| gru.seq(&x).0),
        ("rrelu", &|| (&x * 1).rrelu_with_noise(&x.zeros_like(), true).clamp_min(0)),
    ];
    for (name, body) in bodies {
        let gradient = |y: Tensor| Tensor::run_backward(&[y.square().sum(None)], &[&x], false, false).remove(0);
        assert_same(&gradient(recompute(body)), &gradient(body()), name);
    }
}

#[test]
fn a_layer_of_a_plan_may_update_what_it_has_read() {
    let updates: [fn(&Tensor); 3] = [
        |bias| _ = bias.shallow_clone().g_add_scalar_(1),
        |bias| _ = bias.data().g_add_scalar_(1),
        |bias| bias.shallow_clone().copy_(&(bias * 0.5)),
    ];
    // The bias is plain, or a variable of no layer, or of each layer.
    let homes: [fn(&nn::Path, usize) -> Tensor; 3] = [
        |_, _| Tensor::ones([4], tch::kind::FLOAT_CPU),
        |root, layer| root.ones_no_train(&format!("bias_{}", ["a", "b"][layer]), &[4]),
        |root, layer| (root / "layers" / layer).ones_no_train("bias", &[4]),
    ];
    on_mesh(&[2], |mesh| {
        for (home, update) in homes.into_iter().flat_map(|home| updates.map(|it| (home, it))) {
            let gradients = |plan: Option<Plan>| {
                let mut vs = nn::VarStore::new(Device::Cpu);
                let weights = [0, 1].map(|layer| (vs.root() / "layers" / layer).var_copy("w", &values(&[4], layer)));
                let biases = [0, 1].map(|layer| home(&vs.root(), layer));
                plan.iter().for_each(|plan| plan.apply(&mut vs, mesh).unwrap());
                let mut loss = Tensor::from(1f32);
                for (weight, bias) in weights.iter().zip(&biases) {
                    loss = (weight * loss + bias.sin() * (weight + bias)).sin();
                    tch::no_grad(|| update(bias));
                    loss = (weight + bias).cos() * loss;
                }
                loss.sum(None).backward();
                Tensor::stack(&weights.map(|it| it.grad()), 0)
            };
            let plan = Plan::new("a").place("*.w", Shard(0)).recompute("layers.*");
            assert_same(&gradients(Some(plan)), &gradients(None), "a bias that its layer updates");
        }
    });
}

#[test]
fn a_layer_of_a_plan_may_write_to_a_local_shard() {
    let body: Body = |layer, x| {
        let hidden = x * &layer.scale;
        let _ = hidden.data().to_local().unwrap_or_else(|_| hidden.data()).g_mul_scalar_(2);
        hidden.sin()
    };
    on_mesh(&[2, 1], |mesh| {
        let ours = Model::new(How::Plan, Some(mesh), false, Kind::Double);
        ours.train(body).assert_like(&plain(How::Not).train(body), "a doubled shard");
    });
}

#[test]
fn a_glob_that_names_no_layer_is_an_error() {
    on_mesh(&[2], |mesh| {
        let mut model = plain(How::Not);
        for glob in ["blocks.*", "layers.0.scale", "layers.["] {
            assert_fails(Plan::new("a").recompute(glob).apply(&mut model.vs, mesh), &[glob]);
        }
        assert_eq!(model.layers[0].scale.placements(), None);
    });
}

#[test]
fn what_a_collective_writes_is_not_replayed() {
    on_mesh(&[2], |mesh| {
        let x = values(&[4], 1).set_requires_grad(true);
        let y = recompute(|| {
            let (total, own) = (x.detach() * 3, x.detach().copy());
            let before = &own + 1;
            [&total, &own].iter().for_each(|it| mesh.all_reduce(it, "a", Reduce::Sum).unwrap());
            &x * total * before
        });
        y.sum(None).backward();
        assert_same(&x.grad(), &(&x * 6 * (&x + 1)), "a factor that was summed in place");
    });
}

#[test]
fn a_scope_ends_with_a_panic_and_a_long_one_needs_no_deep_stack() {
    let x = values(&[3], 1).set_requires_grad(true);
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| recompute(|| x.sin().view([7]))));
    assert!(failed.is_err());
    // Outside a region, autograd makes this check in its own words.
    let mut y = x.exp();
    let loss = y.sum(None);
    let _ = tch::no_grad(|| y.g_add_scalar_(1));
    assert_fails(loss.f_backward(), &["needed for gradient computation"]);

    recompute(|| (0..50_000).fold(x.detach(), |total, _| total + 1) * &x).sum(None).backward();
    assert_same(&x.grad(), &(&x + 50_000), "a long chain");
}

/// Random ops, views and writes on a few registers, in nested regions.
fn random_program(rng: &mut fastrand::Rng, registers: &mut [Tensor; 4], depth: usize, in_regions: bool) {
    for _ in 0..6 {
        let [a, b] = [(); 2].map(|()| registers[rng.usize(..4)].shallow_clone());
        let (target, row) = (rng.usize(..4), rng.i64(0..4));
        registers[target] = match rng.u8(..10) {
            0 => a.tanh() * b,
            1 => a.mm(&b) / 4,
            2 => a.tr(),
            3 => a + b,
            4 => (a * 1).g_add_(&b),
            5 => {
                let (own, read) = (&a + 1, b.sin());
                let (before, mut part) = ((&own + 1).cos(), own.select(row % 2, row));
                let _ = part.g_add_(&read.get(row));
                own.sin() + before
            }
            6 => a.softmax(row % 2, None),
            7 => a - b.mean_dim(row % 2, true, None),
            _ if depth == 0 => a.roll([1], [row % 2]),
            _ => {
                let mut inner = || random_program(rng, registers, depth - 1, in_regions);
                if in_regions {
                    recompute(inner)
                } else {
                    inner()
                }
                continue;
            }
        };
    }
}

#[test]
fn random_programs_in_nested_regions_keep_their_gradients() {
    let gradients = |seed: u64, mesh: Option<&Mesh>, in_regions: bool| {
        let leaf = |index: u64| {
            let whole = values(&[4, 4], seed + index);
            let placed = mesh.map(|mesh| mesh.shard(&whole, "a", index as i64 % 2).unwrap());
            placed.unwrap_or(whole).detach().set_requires_grad(true)
        };
        let (leaves, mut rng) = ([0, 1, 2, 3].map(leaf), fastrand::Rng::with_seed(seed));
        let mut registers = leaves.each_ref().map(Tensor::shallow_clone);
        let mut run = || random_program(&mut rng, &mut registers, 2, in_regions);
        if in_regions {
            recompute(run)
        } else {
            run()
        }
        Tensor::stack(&[&registers[..], &leaves[..]].map(|it| Tensor::stack(it, 0)), 0).sin().sum(None).backward();
        leaves.map(|leaf| leaf.grad())
    };
    on_mesh(&[3], |mesh| {
        for (seed, mesh) in (0..60).flat_map(|seed| [(seed, None), (seed, Some(mesh))]) {
            let all = gradients(seed, mesh, true).into_iter().zip(gradients(seed, None, false));
            all.for_each(|(ours, expected)| assert_same(&ours, &expected, &format!("seed {seed}")));
        }
    });
}
