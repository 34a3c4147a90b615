//! Found plans beside written ones.

mod choosing;
mod estimates;
mod shapes;

use std::cell::OnceCell;

use anyhow::Result;
use tch::nn::{self, ModuleT, RNN, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, Mesh, Placement, Plan, Setup, Workload, deferred, simulate, trace, variables};

use self::shapes::Loss;
use crate::common::{assert_close, config_json, device, fill};
use crate::model::Config;
use crate::plans;

type Model<'a> = &'a (dyn Fn(&nn::Path) -> Loss + Sync);

const BATCH: [i64; 2] = [12, 8];

fn floats() -> (Kind, Device) {
    (Kind::Float, device())
}

fn tokens() -> Tensor {
    Tensor::arange(BATCH[0] * BATCH[1], (Kind::Int64, device())).square().remainder(37).view(BATCH)
}

fn cross_entropy(logits: Tensor, targets: &Tensor) -> Tensor {
    logits.flatten(0, -2).cross_entropy_loss::<Tensor>(&targets.flatten(0, -1), None, Reduction::Mean, -100, 0.0)
}

fn family(config: &Config) -> impl Fn(&nn::Path) -> Loss + Sync {
    move |root| {
        let model = config.build(root);
        Box::new(move |batch| cross_entropy(model.logits(&batch[0]), &batch[0]))
    }
}

pub fn stages(config: &Config, count: usize) -> Plan {
    Workload::new(&[(&BATCH, Kind::Int64)], family(config)).stages("pp", count).unwrap()
}

/// Four blocks whose variables are numbered through. Each has 6, 3 and 3 heads in one projection, and a fused gate.
fn nameless(root: &nn::Path) -> Loss {
    let shapes = [[37, 24]].into_iter().chain([[48, 24], [24, 24], [100, 24], [24, 50]].repeat(4));
    let all =
        Vec::from_iter(shapes.enumerate().map(|(index, shape)| (root / "w" / index).randn("x", &shape, 0.0, 0.1)));
    Box::new(move |batch| {
        let norm = |x: &Tensor| x.layer_norm::<Tensor>([24], None, None, 1e-5, false);
        let block = |x: Tensor, weights: &[Tensor]| {
            let parts = norm(&x).matmul(&weights[0].tr()).split_with_sizes([24, 12, 12], -1);
            let [q, k, v] = [0, 1, 2].map(|index| parts[index].unflatten(-1, [-1, 4]).transpose(1, 2));
            let mixed = Tensor::scaled_dot_product_attention::<Tensor>(&q, &k, &v, None, 0.0, true, None, true);
            let x = x + mixed.transpose(1, 2).flatten(2, 3).matmul(&weights[1].tr());
            let halves = norm(&x).matmul(&weights[2].tr()).chunk(2, -1);
            x + (halves[0].silu() * &halves[1]).matmul(&weights[3].tr())
        };
        let x = all[1..].chunks(4).fold(Tensor::embedding(&all[0], &batch[0], -1, false, false), block);
        cross_entropy(norm(&x).matmul(&all[0].tr()), &batch[0])
    })
}

fn written_for_nameless() -> Plan {
    let all = |first: usize| format!("w.{{{},{},{},{}}}.x", first, first + 4, first + 8, first + 12);
    let [rows, columns] = [0, 1].map(Placement::Shard);
    let plan = Plan::new("tp")
        .place("w.0.x", rows)
        .place(&all(1), rows)
        .fused_heads(&[6, 3, 3])
        .place(&all(2), columns)
        .heads(3);
    plan.place(&all(3), rows).fused(2).place(&all(4), columns)
}

fn filled(model: Model, device: Device) -> (VarStore, Loss) {
    let vs = VarStore::new(device);
    let loss = model(&vs.root());
    fill(&vs);
    (vs, loss)
}

fn held(tensors: impl IntoIterator<Item = Tensor>) -> usize {
    tensors.into_iter().map(|it| 4 * it.to_local().unwrap().numel()).sum()
}

/// The plan as text, and the bytes that this rank holds and moves in a step whose loss must be plain tch's.
fn outcome(mesh: &Mesh, model: Model, batch: &[Tensor], written: Option<&Plan>) -> Result<(String, [usize; 2])> {
    let (mut vs, loss) = filled(model, device());
    let plan = written.cloned().map_or_else(|| Plan::auto("tp", &vs, mesh, || loss(batch)), Ok)?;
    plan.apply(&mut vs, mesh)?;
    let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 0.01)?;
    let (ours, record) = trace(|| {
        let loss = loss(batch);
        optimizer.backward_step(&loss).map(|()| loss)
    });
    assert_close(&[f64::try_from(ours?)?], &[f64::try_from(filled(model, device()).1(batch))?]);
    let moved = record.collectives().iter().map(|it| it.bytes).sum();
    Ok((plan.to_string(), [held(variables(&vs).into_iter().map(|(_, it)| it)), moved]))
}

fn assert_as_good(model: Model, batch: fn() -> Vec<Tensor>, written: &Plan, ranks: usize) {
    let all = simulate(ranks, |world| {
        let mesh = world.mesh(&[("tp", ranks)])?;
        Ok([outcome(&mesh, model, &batch(), None)?, outcome(&mesh, model, &batch(), Some(written))?])
    });
    let all = all.unwrap();
    let [(found, costs), (_, limits)] = &all[0];
    assert!(all.iter().all(|it| it[0].0 == *found));
    assert!(
        costs.iter().zip(limits).all(|(cost, limit)| 10 * cost <= 11 * limit),
        "on {ranks}, {costs:?} for {limits:?}:\n{found}"
    );
}

#[test]
#[ignore = "slow tier: scripts/test --all"]
fn a_found_plan_holds_and_moves_no_more_than_the_written_one() {
    for name in ["gpt2", "gpt2-untied", "llama", "llama3"] {
        let config = Config::parse(&config_json(name)).unwrap();
        for ranks in [2, 3] {
            assert_as_good(&family(&config), || vec![tokens()], &plans::tensor_parallel(&config, ranks as i64), ranks);
        }
    }
}

#[test]
fn names_do_not_matter() {
    [2, 3].into_iter().for_each(|ranks| assert_as_good(&nameless, || vec![tokens()], &written_for_nameless(), ranks));
}

#[test]
fn a_resnet_and_an_lstm_are_no_worse_than_replicated() {
    let resnet = |root: &nn::Path| -> Loss {
        let model = tch::vision::resnet::resnet18(root, 10);
        Box::new(move |batch| model.forward_t(&batch[0], true).cross_entropy_for_logits(&batch[1]))
    };
    let lstm = |root: &nn::Path| -> Loss {
        let (lstm, head) =
            (nn::lstm(root / "lstm", 8, 32, Default::default()), nn::linear(root / "head", 32, 10, Default::default()));
        Box::new(move |batch| {
            lstm.seq(&batch[0].select(1, 0).narrow(2, 0, 8))
                .0
                .select(1, -1)
                .apply(&head)
                .cross_entropy_for_logits(&batch[1])
        })
    };
    let batch = || {
        vec![
            Tensor::arange(4 * 3 * 32 * 32, floats()).sin().view([4, 3, 32, 32]),
            Tensor::arange(4, (Kind::Int64, device())),
        ]
    };
    assert_as_good(&resnet, batch, &Plan::new("tp"), 2);
    assert_as_good(&lstm, batch, &Plan::new("tp"), 2);
}

#[test]
fn watching_leaves_no_trace_in_the_model() -> Result<()> {
    simulate(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        let outcome = |watches: bool| -> Result<Vec<Vec<f64>>> {
            let mut vs = VarStore::new(device());
            let (layer, norm) = (
                nn::linear(vs.root() / "layer", 8, 8, Default::default()),
                nn::batch_norm1d(vs.root(), 8, Default::default()),
            );
            fill(&vs);
            Plan::new("tp").apply(&mut vs, &mesh)?;
            world.manual_seed(3);
            let table = OnceCell::new();
            let loss = || {
                [layer.ws.data(), layer.ws.grad()].into_iter().filter(Tensor::defined).for_each(|mut it| it *= 0.5);
                let x = mesh.shard_batch(&tokens().to_kind(Kind::Float), "tp").unwrap();
                let (count, table) = (x.gt(3).sum(None), table.get_or_init(|| Tensor::ones(BATCH, floats()).tril_(0)));
                (x * table).dropout(0.5, true).apply(&layer).apply_t(&norm, true).dropout(0.5, true).sin().sum(None)
                    / count
            };
            for _ in 0..2 {
                if watches {
                    let (plan, record) = trace(|| Plan::auto("tp", &vs, &mesh, loss));
                    assert!(plan.is_ok() && record.collectives().is_empty(), "{plan:?}\n{record}");
                }
                loss().backward();
            }
            let state = variables(&vs).into_iter().flat_map(|(_, it)| [it.grad(), it]).filter(Tensor::defined);
            state.map(|it| Ok(it.full_tensor()?.flatten(0, -1).try_into()?)).collect()
        };
        assert_eq!(outcome(true)?, outcome(false)?);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_tensor_that_a_traced_model_keeps_cannot_be_used() -> Result<()> {
    simulate(2, |world| {
        let (mesh, vs, cache) = (world.mesh(&[("tp", 2)])?, VarStore::new(device()), OnceCell::new());
        let noise = OnceCell::new();
        let (weight, angles) = (vs.root().ones("w", &[4, 4]), vs.root().ones_no_train("angles", &[4]));
        let fill = || _ = noise.get_or_init(|| Tensor::zeros([4], floats())).shallow_clone().normal_(0.0, 1.0);
        let _ = Plan::auto("tp", &vs, &mesh, || (fill(), &weight * cache.get_or_init(|| angles.cos())).1.sum(None))?;
        let replace = || weight.shallow_clone().set_data(&(&weight * 2).detach());
        let _ = Plan::auto("tp", &vs, &mesh, || (replace(), weight.sum(None)).1)?;
        assert_eq!(weight, Tensor::ones([4, 4], floats()));
        for kept in [cache, noise] {
            let error = kept.get().unwrap().f_sum(None).unwrap_err().to_string();
            assert!(error.contains("has no values"), "{error}");
        }
        Ok(())
    })?;
    Ok(())
}

/// `finish` makes the loss of the logits of an MLP whose first matrix is frozen.
fn mlp(finish: fn(&Tensor, &Tensor) -> Tensor) -> impl Fn(&nn::Path) -> Loss + Sync {
    move |root| {
        let (up, down, head) =
            (root.ones_no_train("up", &[8, 64]), root.ones("down", &[64, 8]), root.ones("head", &[8, 37]));
        Box::new(move |batch| {
            let x = batch[0].one_hot(37).narrow(2, 0, 8).flatten(0, 1).to_kind(Kind::Float);
            finish(&x.mm(&up).relu().mm(&down).tanh().mm(&head), &batch[0].flatten(0, 1))
        })
    }
}

#[test]
fn a_found_plan_suits_the_scopes_and_the_habits_of_its_step() -> Result<()> {
    let finishes: [fn(&Tensor, &Tensor) -> Tensor; 4] = [
        |logits, targets| tch_dtensor::loss_parallel(|| logits.cross_entropy_for_logits(targets)),
        |logits, _| tch_dtensor::strict(|| logits.softmax(1, None)).square().sum(None),
        |logits, targets| {
            (logits.ones_like() + logits * logits.argmax(1, true).remainder_tensor(&(targets + 1).unsqueeze(1)))
                .mean(None)
        },
        |logits, _| logits.square().mean(None),
    ];
    simulate(2, |world| {
        let mesh = world.mesh(&[("tp", 2)])?;
        for finish in finishes {
            let (plan, _) = outcome(&mesh, &mlp(finish), &[tokens()], None)?;
            assert!(
                plan.contains(r#""up", Placement::Shard(1)"#) && plan.contains(r#""down", Placement::Shard(0)"#),
                "{plan}"
            );
            let (vs, loss) = filled(&mlp(finish), device());
            assert_eq!(tch::no_grad(|| Plan::auto("tp", &vs, &mesh, || loss(&[tokens()])))?.to_string(), plan);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_model_of_eight_terabytes_gets_a_plan() -> Result<()> {
    let plans = simulate(2, |world| {
        let (mesh, vs) = (world.mesh(&[("tp", 2)])?, VarStore::new(device()));
        let layer = |name, from, to| nn::linear(vs.root() / name, from, to, Default::default());
        let (up, down) = deferred(|| (layer("up", 1 << 18, 1 << 22), layer("down", 1 << 22, 1 << 18)));
        let x = Tensor::ones([2, 1 << 18], floats());
        Ok(Plan::auto("tp", &vs, &mesh, || (&x + x.apply(&up).gelu("none").apply(&down)).softmax(1, None).max())?
            .to_string())
    })?;
    let expected = r#"Plan::new("tp")
    .place("down.weight", Placement::Shard(1))
    .place("up.bias", Placement::Shard(0))
    .place("up.weight", Placement::Shard(0))"#;
    assert_eq!(plans, [expected; 2]);
    Ok(())
}

#[test]
fn a_plan_prints_as_the_code_that_made_it() {
    macro_rules! assert_prints {
        ($plan:expr) => {
            let [printed, code] =
                [&$plan.to_string(), stringify!($plan)].map(|it| String::from_iter(it.split_whitespace()));
            assert_eq!(printed, code);
        };
    }
    assert_prints!(Plan::new("tp").vocab("e\"\\").colwise("a").heads(4).fused(3).rowwise("b").fused_heads(&[4, 2, 2]));
    assert_prints!(Plan::new("pp").stages(&["a", "{b,c}"]).stages(&["d"]).fully_shard("*").recompute("h.*"));
    assert_prints!(
        Plan::new("a").place("w", Placement::Blocks { dim: 0, outer: 2, extent: 3 }).place("v", Placement::At(1))
    );
}

#[test]
fn shapes_that_depend_on_values_are_an_error_that_names_the_op() -> Result<()> {
    type Body = fn(&Tensor) -> Tensor;
    let cases: [(Body, &str); 4] = [
        (|w| w.gt(0).nonzero().get(0).sum(None) * w.sum(None), "nonzero"),
        (|w| w.masked_select(&w.gt(0)).sum(None), "masked_select"),
        (|w| w * 2, "one number"),
        (|_| Tensor::from(1.0), "does not follow from the variables"),
    ];
    simulate(2, |world| {
        let (mesh, vs) = (world.mesh(&[("tp", 2)])?, VarStore::new(device()));
        let weight = vs.root().ones("w", &[4, 4]);
        for (body, cause) in cases {
            let error = Plan::auto("tp", &vs, &mesh, || body(&weight)).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        Ok(())
    })?;
    for (body, cause) in &cases[..2] {
        let workload = Workload::new(&[(&[2], Kind::Float)], |root| {
            let weight = root.ones("w", &[4, 4]);
            move |_: &[Tensor]| body(&weight)
        });
        let error = workload.estimate(&Setup::new(&[("dp", 2)], [])).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
