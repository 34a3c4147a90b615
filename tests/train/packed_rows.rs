//! Rows that share a sequence give what they give alone, in every family and on every mesh.

use anyhow::Result;
use tch::nn::VarStore;
use tch::{Kind, Tensor};
use tch_dtensor::CollectiveKind::AllGather;
use tch_dtensor::{DTensor, LossOptions, Plan, linear_cross_entropy, packed_attention, simulate, trace, variables};

use crate::common::{assert_close, assert_names, config_json, device, fill, values, whole};
use crate::example_models::packing::Packing;
use crate::model::{Config, Model};
use crate::plans;

/// More than the models' 16 positions, which bound only a row.
const SEQ: i64 = 19;
/// Rows that are longer than the sliding windows, rows of one token, and a sequence that is mostly padding.
const ROWS: [&[i64]; 3] = [&[3, 9, 1, 6], &[14, 2], &[2]];
const IGNORED: i64 = -100;

fn build(name: &str) -> (Config, VarStore, Box<dyn Model>) {
    let (config, vs) = (Config::parse(&config_json(name)).unwrap(), VarStore::new(device()));
    let model = config.build(&vs.root());
    fill(&vs);
    (config, vs, model)
}

/// The inputs and the targets, which ignore the padding.
fn batch() -> [Tensor; 2] {
    let count = ROWS.len() as i64 * SEQ;
    let tokens = Tensor::arange(count + 1, (Kind::Int64, device())).square().remainder(37);
    let [inputs, targets] = [0, 1].map(|shift| tokens.narrow(0, shift, count).view([-1, SEQ]).copy());
    for (sequence, rows) in (0..).zip(ROWS) {
        let _ = targets.get(sequence).slice(0, rows.iter().sum::<i64>(), None, 1).fill_(IGNORED);
    }
    [inputs, targets]
}

fn flat(tensor: &Tensor) -> Vec<f64> {
    Vec::try_from(whole(tensor).flatten(0, -1)).unwrap()
}

/// The mean loss and then all gradients.
fn outcome(loss: f64, vs: &VarStore) -> Vec<f64> {
    [loss].into_iter().chain(variables(vs).iter().flat_map(|(_, variable)| flat(&variable.grad()))).collect()
}

fn one_row_at_a_time(name: &str) -> Vec<f64> {
    let ((_, vs, model), [inputs, targets]) = (build(name), batch());
    let (tokens, mut total) = (ROWS.concat().iter().sum::<i64>(), 0.0);
    for (sequence, rows) in (0..).zip(ROWS) {
        let mut start = 0;
        for &length in rows {
            let [inputs, targets] = [&inputs, &targets].map(|it| it.get(sequence).narrow(0, start, length));
            let logits = model.logits(&inputs.unsqueeze(0)).squeeze_dim(0);
            let loss = logits.cross_entropy_for_logits(&targets) * length / tokens;
            loss.backward();
            total += f64::try_from(loss).unwrap();
            start += length;
        }
    }
    outcome(total, &vs)
}

fn packed_loss(model: &dyn Model, [inputs, targets]: &[Tensor; 2]) -> Tensor {
    let hidden = model.hidden(inputs, Some(&Packing::new(&ROWS.map(<[i64]>::to_vec), SEQ)));
    linear_cross_entropy(&hidden, model.head(), None, targets, &LossOptions::default()).unwrap()
}

#[test]
fn packing_changes_no_loss_and_no_gradient() {
    for name in ["gpt2", "gpt2-untied", "llama", "llama3", "mistral", "qwen2", "qwen3", "qwen3_moe-sliding"] {
        println!("{name}");
        let (_, vs, model) = build(name);
        let loss = packed_loss(&*model, &batch());
        loss.backward();
        assert_close(&outcome(loss.double_value(&[]), &vs), &one_row_at_a_time(name));
    }
}

#[test]
fn packing_composes_with_every_kind_of_parallelism() -> Result<()> {
    for (name, [pp, dp, cp, tp], flags) in [
        ("gpt2", [1, 2, 1, 2], "auto"),
        ("gpt2", [2, 1, 2, 1], "recompute"),
        // One rank has no sequence.
        ("llama", [1, 4, 1, 1], "fsdp recompute"),
        // The ranks split the query heads of a group.
        ("llama", [2, 1, 1, 2], ""),
        // The ranks trade the sequence for heads.
        ("mistral", [1, 1, 3, 1], "recompute"),
        // The heads do not divide among the ranks, which gather the keys.
        ("qwen3", [1, 1, 3, 1], "recompute"),
        ("qwen2", [1, 2, 2, 2], "fsdp"),
        ("qwen3_moe-sliding", [1, 2, 2, 1], "ep"),
    ] {
        println!("{name} on {:?} with {flags}", [pp, dp, cp, tp]);
        let expected = one_row_at_a_time(name);
        simulate(pp * dp * cp * tp, |world| {
            let mesh = world.mesh(&[("pp", pp), ("dp", dp), ("cp", cp), ("tp", tp)])?;
            let (config, mut vs, model) = build(name);
            let tensor_parallel = match flags {
                "auto" => Plan::auto("tp", &vs, &mesh, || packed_loss(&*model, &batch()))?,
                _ => plans::tensor_parallel(&config, tp as i64),
            };
            let others = [
                flags.contains("fsdp").then(|| Plan::new("dp").fully_shard("*")),
                flags.contains("ep").then(plans::expert_parallel),
                (pp > 1).then(|| crate::planning::stages(&config, pp)),
                flags.contains("recompute").then(|| plans::recomputed(&config)),
            ];
            for plan in [tensor_parallel].into_iter().chain(others.into_iter().flatten()) {
                plan.apply(&mut vs, &mesh)?;
            }
            let batch = batch().map(|it| mesh.shard(&mesh.shard_batch(&it, "dp").unwrap(), "cp", 1).unwrap());
            let (halves, record) = trace(|| mesh.pipeline("pp", 2, |_| packed_loss(&*model, &batch) / 2));
            assert_close(&outcome(halves?.iter().sum(), &vs), &expected);
            let gathers = record.collectives().iter().filter(|call| call.kind == AllGather);
            let along_sequence = gathers.filter(|call| call.axis == "cp" && !call.op.contains("experts")).count();
            assert!(record.fallbacks().is_empty() && (along_sequence == 0 || name != "mistral"), "\n{record}");
            Ok(())
        })?;
    }
    Ok(())
}

/// Under a mask, the products with the other rows would be computed, and a NaN would spread.
#[test]
fn no_score_between_two_rows_is_computed() -> Result<()> {
    let [query, key, value] = ["query", "key", "value"].map(|name| values(name, &[1, 2, 12, 4]));
    let _ = [&key, &value].map(|it| it.narrow(2, 0, 5).fill_(f64::NAN));
    let second = [&query, &key, &value].map(|it| it.narrow(2, 5, 7));
    let expected = Tensor::scaled_dot_product_attention(
        &second[0],
        &second[1],
        &second[2],
        None::<Tensor>,
        0.0,
        true,
        None,
        false,
    );
    let found = packed_attention(&query, &key, &value, &[vec![5, 7]], None, None)?;
    assert_close(&flat(&found.narrow(2, 5, 7)), &flat(&expected));
    Ok(())
}

#[test]
fn lengths_that_do_not_fit_are_refused_on_every_rank() -> Result<()> {
    simulate(2, |world| {
        let x = world.mesh(&[("dp", 2)])?.shard_batch(&values("x", &[2, 3, 4, 2]), "dp")?;
        let attend = |key: &Tensor, lengths: &[Vec<i64>], window| packed_attention(&x, key, key, lengths, window, None);
        let fitting = [vec![4], vec![1, 3]];
        assert_names(attend(&x, &[vec![4]], None), &["2 sequences", "lengths for 1"]);
        assert_names(attend(&x, &[vec![4], vec![1, 2]], None), &["[1, 2]", "sequence 1"]);
        assert_names(attend(&x, &[vec![5, -1], vec![4]], None), &["[5, -1]"]);
        assert_names(attend(&x, &fitting, Some(0)), &["window"]);
        assert_names(attend(&x.narrow(1, 0, 2), &fitting, None), &["G divides H"]);
        assert_names(attend(&x.to_kind(Kind::Double), &fitting, None), &["one dtype"]);
        assert_eq!(attend(&x, &fitting, None)?.placements(), x.placements());
        Ok(())
    })?;
    Ok(())
}

#[test]
fn ranks_that_pack_their_rows_differently_get_an_error() {
    let result = simulate(2, |world| {
        let x = world.mesh(&[("tp", 2)])?.shard(&values("x", &[1, 2, 4, 2]), "tp", 1)?;
        let first = 1 + world.rank() as i64;
        Ok(packed_attention(&x, &x, &x, &[vec![first, 4 - first]], None, None)?.full_tensor().map(drop)?)
    });
    assert_names(result, &["rank"]);
}
