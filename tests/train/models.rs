//! The example's models and plans: their losses, and what they communicate.

use anyhow::Result;
use serde_json::{Value, json};
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Kind, Reduction, Tensor};
use tch_dtensor::CollectiveKind::{self, AllGather, AllReduce, ReduceScatter};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{Collective, LossOptions, Trace, linear_cross_entropy, no_gather, simulate, trace, variables};

use crate::common::{assert_close, config_json, device, fill, fixture, mesh, whole};
use crate::model::{Config, Model};
use crate::plans;

const MODELS: [&str; 7] = ["gpt2", "gpt2-untied", "llama", "llama3", "mistral", "qwen2", "qwen3"];
const BLOCKS: usize = 2;
const TOKENS: usize = 32;

/// What `scripts/reference-losses` recorded of transformers.
pub fn transformers() -> Value {
    serde_json::from_slice(&std::fs::read(fixture("transformers.json")).unwrap()).unwrap()
}

/// A tiny model's `config.json` with these keys set.
pub fn edited(name: &str, changes: &Value) -> String {
    let mut config: Value = serde_json::from_str(&config_json(name)).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config.to_string()
}

fn build(name: &str) -> (Config, VarStore, Box<dyn Model>) {
    build_from(&config_json(name))
}

fn build_from(json: &str) -> (Config, VarStore, Box<dyn Model>) {
    let (config, vs) = (Config::parse(json).unwrap(), VarStore::new(device()));
    let model = config.build(&vs.root());
    fill(&vs);
    (config, vs, model)
}

fn batch() -> [Tensor; 2] {
    let tokens = Tensor::arange(TOKENS as i64 + 1, (Kind::Int64, device())).square().remainder(37);
    [0, 1].map(|shift| tokens.narrow(0, shift, TOKENS as i64).view([4, 8]))
}

fn loss(model: &dyn Model, [inputs, targets]: &[Tensor; 2]) -> Tensor {
    let logits = model.logits(inputs).flatten(0, 1);
    logits.cross_entropy_loss::<Tensor>(&targets.flatten(0, 1), None, Reduction::Mean, -100, 0.0)
}

fn flat(tensor: &Tensor) -> Vec<f64> {
    Vec::try_from(whole(tensor).flatten(0, -1)).unwrap()
}

fn plain_losses(json: &str) -> Result<Vec<f64>> {
    let (_, vs, model) = build_from(json);
    let mut optimizer = nn::AdamW::default().build(&vs, 1e-2)?;
    let step = |_| {
        let loss = loss(&*model, &batch());
        optimizer.backward_step_clip_norm(&loss, 1.0);
        Ok(f64::try_from(loss)?)
    };
    (0..3).map(step).collect()
}

/// Checks three steps against plain tch, and returns rank 0's traces of the last one's passes and of its update.
fn train(name: &str, sizes: [usize; 2], fsdp: bool, micro_batches: i64) -> Result<(Trace, Trace)> {
    let expected = plain_losses(&config_json(name))?;
    let mut traces = simulate(sizes[0] * sizes[1], |world| {
        let (mesh, (config, mut vs, model)) = (mesh(&world, sizes)?, build(name));
        plans::tensor_parallel(&config, mesh.size("tp")? as i64).apply(&mut vs, &mesh)?;
        if fsdp {
            tch_dtensor::Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
        }
        let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), 1e-2)?;
        let (mut losses, mut traces) = (Vec::new(), None);
        let pass = |part: i64| {
            let share =
                |tokens: Tensor| mesh.shard_batch(&tokens.chunk(micro_batches, 0)[part as usize], "dp").unwrap();
            let [inputs, targets] = batch().map(share);
            let loss = linear_cross_entropy(
                &model.hidden(&inputs, None),
                model.head(),
                None,
                &targets,
                &LossOptions::default(),
            );
            let loss = loss.unwrap() / micro_batches;
            loss.backward();
            f64::try_from(loss).unwrap()
        };
        for _ in 0..3 {
            optimizer.zero_grad();
            let (loss, passes) = trace(|| (0..micro_batches).map(pass).sum());
            let (stepped, update) = trace(|| optimizer.clip_grad_norm(1.0).and_then(|_| optimizer.step()));
            stepped?;
            assert!(passes.fallbacks().is_empty() && update.fallbacks().is_empty(), "{name}:\n{passes}\n{update}");
            losses.push(loss);
            traces = Some((passes, update));
        }
        assert_close(&losses, &expected);
        Ok(traces.unwrap())
    })?;
    Ok(traces.swap_remove(0))
}

/// The bytes of each collective of one kind along one axis, forward and backward.
fn sizes(trace: &Trace, kind: CollectiveKind, axis: &str) -> [Vec<usize>; 2] {
    let along = || trace.collectives().iter().filter(|call| call.kind == kind && call.axis == axis);
    [false, true].map(|backward| along().filter(|call| call.backward == backward).map(|call| call.bytes).collect())
}

fn axes(trace: &Trace) -> Vec<(CollectiveKind, &str)> {
    trace.collectives().iter().map(|call| (call.kind, call.axis.as_str())).collect()
}

/// The bytes of a block's keys for this many tokens, if the plan replicates them on `tp` ranks.
fn replicated_keys(name: &str, tp: usize, tokens: usize) -> Option<usize> {
    // Only the query heads are split where that is more even: 6 in 3 groups on two ranks, 6 in 2 on three or five, and 4 in
    // 2 on five.
    match (name, tp) {
        ("llama" | "qwen2", 2) => Some(tokens * 12 * 4),
        ("mistral", 3 | 5) => Some(tokens * 8 * 4),
        ("llama3" | "qwen3", 5) => Some(tokens * 16 * 4),
        _ => None,
    }
}

/// Asserts Megatron's budget along "tp", where the hidden states have this many bytes. Replicated keys and values add the sums of
/// their gradients.
fn assert_tensor_parallel(passes: &Trace, hidden: usize, keys: Option<usize>) {
    // The embedding adds one forward, and the head one backward.
    let of_block = [vec![hidden], keys.map_or(vec![], |keys| vec![keys; 2]), vec![hidden]].concat();
    let expected = [vec![hidden; 2 * BLOCKS + 1], [vec![hidden], of_block.repeat(BLOCKS)].concat()];
    assert_eq!(sizes(passes, AllReduce, "tp"), expected, "\n{passes}");
    let others = passes.collectives().iter().filter(|call| call.axis == "tp" && call.kind != AllReduce);
    let others: Vec<_> = others.collect();
    assert!(matches!(others[..], [loss] if !loss.backward && loss.op.contains("cross_entropy")), "\n{passes}");
}

#[test]
fn the_models_give_the_losses_of_transformers() -> Result<()> {
    let (models, reference): (Value, _) =
        (serde_json::from_slice(&std::fs::read(fixture("models.json"))?)?, transformers());
    for (name, config) in models.as_object().unwrap() {
        println!("{name}");
        let expected: Vec<f64> = serde_json::from_value(reference["losses"][name].clone())?;
        assert_close(&plain_losses(&config.to_string())?, &expected);
    }
    Ok(())
}

#[test]
fn each_option_shows_in_the_losses_of_transformers() -> Result<()> {
    let reference = transformers();
    for (name, changes) in [
        ("gpt2-aliases", json!({"num_attention_heads": 2})),
        ("llama-padded", json!({"pad_token_id": null})),
        ("llama-padded", json!({"original_max_position_embeddings": 8})),
        ("mistral", json!({"pad_token_id": null})),
        ("mistral", json!({"sliding_window": 6})),
        ("mistral-alternating", json!({"layer_types": null})),
        ("qwen2", json!({"max_window_layers": 0})),
        ("qwen2", json!({"max_window_layers": 2})),
        ("qwen2", json!({"pad_token_id": null})),
        ("qwen2-full", json!({"use_sliding_window": true})),
        // Without the biases.
        ("qwen2-full", json!({"model_type": "llama", "sliding_window": null, "max_window_layers": null})),
        // Without the norms of the heads.
        ("qwen3", json!({"model_type": "qwen2"})),
        ("qwen3", json!({"attention_bias": false})),
        ("qwen3", json!({"layer_types": null})),
        ("qwen3", json!({"pad_token_id": null})),
        ("qwen3", json!({"rope_parameters": null})),
        ("qwen3_moe-sliding", json!({"pad_token_id": null})),
        ("qwen3_moe-sliding", json!({"use_sliding_window": false})),
    ] {
        let expected: Vec<f64> = serde_json::from_value(reference["losses"][name].clone())?;
        let found = plain_losses(&edited(name, &changes))?;
        let differs = found.iter().zip(&expected).any(|(found, expected)| (found / expected - 1.0).abs() > 2e-4);
        assert!(differs, "{name} with {changes}: {found:?} beside {expected:?}");
    }
    Ok(())
}

#[test]
fn a_tensor_parallel_step_takes_two_all_reduces_per_block_each_way_and_gathers_nothing() -> Result<()> {
    for (name, width) in MODELS.into_iter().zip([12, 12, 24, 12, 24, 24, 12]) {
        // With 3 heads or groups, 2 ranks get uneven shards and 5 leave some empty.
        for ranks in [2, 3, 5] {
            let (passes, update) = train(name, [1, ranks], false, 1)?;
            let keys = replicated_keys(name, ranks, TOKENS);
            assert_tensor_parallel(&passes, TOKENS * width * 4, keys);
            let of_keys = keys.map_or(0, |_| 2 * BLOCKS);
            assert_eq!(passes.collectives().len(), 2 * (2 * BLOCKS + 1) + 1 + of_keys, "{name}:\n{passes}");
            // All heads share a norm, so each rank has a part of its gradient.
            let of_norms = (name == "qwen3").then_some((AllReduce, "tp"));
            assert_eq!(axes(&update), [of_norms.as_slice(), &[(AllReduce, "world")]].concat(), "{name} on {ranks}");
        }
    }
    Ok(())
}

#[test]
fn a_sharded_sequence_is_gathered_only_as_keys_and_values_and_recomputing_moves_nothing_more() -> Result<()> {
    for name in MODELS {
        let (_, plain, model) = build(name);
        // Seven tokens divide among neither two ranks nor three.
        let tokens = || batch().map(|it| it.narrow(1, 0, 7).contiguous());
        loss(&*model, &tokens()).backward();
        let expected = Vec::from_iter(variables(&plain).iter().map(|(_, it)| flat(&it.grad())));
        for [dp, cp, tp] in [[1, 3, 1], [2, 2, 1], [1, 2, 2]] {
            simulate(dp * cp * tp, |world| {
                let mesh = world.mesh(&[("dp", dp), ("cp", cp), ("tp", tp)])?;
                let pass = |recomputes: bool| -> Result<usize> {
                    let (config, mut vs, model) = build(name);
                    plans::tensor_parallel(&config, mesh.size("tp")? as i64).apply(&mut vs, &mesh)?;
                    if recomputes {
                        plans::recomputed(&config).apply(&mut vs, &mesh)?;
                    }
                    let tokens = tokens().map(|it| mesh.shard(&mesh.shard_batch(&it, "dp").unwrap(), "cp", 1).unwrap());
                    let ((), record) = trace(|| no_gather(|| loss(&*model, &tokens).backward()));
                    variables(&vs)
                        .iter()
                        .zip(&expected)
                        .for_each(|((_, it), expected)| assert_close(&flat(&it.grad()), expected));
                    let gathers = sizes(&record, AllGather, "cp").map(|calls| calls.len());
                    // A block with a sliding window gathers them even where the others trade the sequence for heads.
                    let sliding = match name {
                        "mistral" => BLOCKS,
                        "qwen2" | "qwen3" => 1,
                        _ => 0,
                    };
                    assert!(gathers == [2 * sliding; 2] || gathers == [2 * BLOCKS; 2], "{name}:\n{record}");
                    Ok(record.collectives().len())
                };
                assert_eq!(pass(true)?, pass(false)?, "{name}");
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn one_rank_communicates_nothing() -> Result<()> {
    let (passes, update) = train("gpt2", [1, 1], true, 1)?;
    assert_eq!((axes(&passes), axes(&update)), (vec![], vec![]));
    Ok(())
}

#[test]
fn replicated_gradients_are_reduced_in_one_bucket_however_many_micro_batches() -> Result<()> {
    for (name, width) in [("gpt2", 12), ("llama", 24)] {
        for micro_batches in [1, 2, 4] {
            let (passes, update) = train(name, [2, 2], false, micro_batches)?;
            if micro_batches == 1 {
                assert_tensor_parallel(&passes, TOKENS / 2 * width * 4, replicated_keys(name, 2, TOKENS / 2));
            }
            let along_dp: Vec<_> = passes.collectives().iter().filter(|call| call.axis != "tp").collect();
            let only_the_loss = along_dp.iter().all(|call| !call.backward && call.bytes <= 64);
            assert!(only_the_loss && along_dp.len() == micro_batches as usize, "{name}:\n{passes}");
            assert_eq!(axes(&update), [(ReduceScatter, "dp"), (AllReduce, "world"), (AllGather, "dp")], "{name}");
        }
    }
    Ok(())
}

#[test]
fn fully_sharded_parameters_are_all_gathered_and_their_gradients_reduce_scattered() -> Result<()> {
    for (name, width) in [("gpt2", 12), ("llama", 24)] {
        let (passes, update) = train(name, [2, 2], true, 1)?;
        assert_tensor_parallel(&passes, TOKENS / 2 * width * 4, replicated_keys(name, 2, TOKENS / 2));
        // Besides the blocks: the embedding, the last norm, and GPT-2's positions.
        let units = BLOCKS + 2 + usize::from(name == "gpt2");
        let ([gathered, regathered], scattered) =
            (sizes(&passes, AllGather, "dp"), sizes(&passes, ReduceScatter, "dp"));
        // The tied embedding is used twice.
        assert!(gathered.len() == units + 1 && regathered.len() <= units, "{name}:\n{passes}");
        assert_eq!(scattered.map(|calls| calls.len()), [0, units], "{name}:\n{passes}");
        assert_eq!(axes(&update), [(AllReduce, "world")], "{name}");
    }
    Ok(())
}

#[test]
fn the_loss_and_optimizer_of_tch_train_the_sharded_gpt2_within_the_same_budget() -> Result<()> {
    let expected = plain_losses(&config_json("gpt2"))?;
    simulate(2, |world| {
        let (mesh, (config, mut vs, model)) = (mesh(&world, [1, 2])?, build("gpt2"));
        plans::tensor_parallel(&config, mesh.size("tp")? as i64).apply(&mut vs, &mesh)?;
        let mut optimizer = nn::AdamW::default().build(&vs, 1e-2)?;
        let step = |_| {
            let loss = loss(&*model, &batch());
            optimizer.backward_step_clip_norm(&loss, 1.0);
            f64::try_from(loss).unwrap()
        };
        let (losses, trace) = trace(|| (0..3).map(step).collect::<Vec<_>>());
        assert_close(&losses, &expected);
        assert!(trace.fallbacks().is_empty(), "\n{trace}");
        let gathers_little = |call: &Collective| {
            // Besides norms, only the loss's statistics, which are smaller than the logits.
            call.kind == AllReduce || call.bytes < if call.op.contains("cross_entropy") { TOKENS * 37 * 4 } else { 16 }
        };
        assert!(trace.collectives().iter().all(gathers_little), "\n{trace}");
        assert_tensor_parallel(&tch_dtensor::trace(|| loss(&*model, &batch()).backward()).1, TOKENS * 12 * 4, None);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn rope_scaling_is_read_under_its_older_key_too() {
    let logits = |scaling: &str| {
        let (json, vs) = (config_json("llama"), VarStore::new(device()));
        let json = json.replace(r#""rope_scaling":null"#, &format!(r#""rope_scaling":{scaling}"#));
        let model = Config::parse(&json).unwrap().build(&vs.root());
        fill(&vs);
        model.logits(&batch()[0])
    };
    let current = logits(r#"{"rope_type": "linear", "factor": 4.0}"#);
    assert_ne!(current, logits("null"));
    assert_eq!(current, logits(r#"{"type": "linear", "factor": 4.0}"#));
    assert_eq!(current, logits(r#"{"type": "linear", "rope_type": "linear", "factor": 4.0}"#));
}
