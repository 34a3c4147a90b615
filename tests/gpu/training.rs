//! Both model families under autocast, and on ranks that are processes.

use anyhow::Result;
use tch::nn::{self, OptimizerConfig, VarStore};
use tch::{Device, Kind, Reduction, Tensor};
use tch_dtensor::optim::AdamW;
use tch_dtensor::{DTensor, LossOptions, Mesh, Plan, World, autocast, linear_cross_entropy, no_gather, variables};

use crate::model::{Config, Model};
use crate::plans;
use crate::support::{GPU, assert_near, on_gpus, on_mesh, values};

pub const FAMILIES: [&str; 2] = [
    r#"{"model_type": "gpt2", "vocab_size": 37, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}"#,
    r#"{"model_type": "llama", "vocab_size": 37, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true}"#,
];
const STEPS: usize = 3;
const RATE: f64 = 1e-3;

fn build(json: &str, device: Device) -> (Config, VarStore, Box<dyn Model>) {
    let (config, vs) = (Config::parse(json).unwrap(), VarStore::new(device));
    let model = config.build(&vs.root());
    for (phase, (_, mut variable)) in variables(&vs).into_iter().enumerate() {
        tch::no_grad(|| variable.copy_(&(values(phase, &variable.size()) * 0.5)));
    }
    (config, vs, model)
}

/// The inputs and the targets, on the CPU.
fn batch() -> [Tensor; 2] {
    let tokens = Tensor::arange(33, (Kind::Int64, Device::Cpu)).square().remainder(37);
    [0, 1].map(|shift| tokens.narrow(0, shift, 32).view([4, 8]))
}

fn plain_losses(json: &str, device: Device, in_f16: bool) -> Tensor {
    let ((_, vs, model), [inputs, targets]) = (build(json, device), batch().map(|it| it.to(device)));
    let mut optimizer = nn::AdamW::default().build(&vs, RATE).unwrap();
    let step = |_| {
        let loss = tch::autocast(in_f16, || {
            let logits = model.logits(&inputs).flatten(0, 1);
            logits.cross_entropy_loss::<Tensor>(&targets.flatten(0, 1), None, Reduction::Mean, -100, 0.0)
        });
        optimizer.backward_step_clip_norm(&loss, 1.0);
        loss
    };
    Tensor::stack(&Vec::from_iter((0..STEPS).map(step)), 0)
}

/// A function that takes a step and returns its loss, still on the GPU. On a mesh with "cp" it shards the sequence and
/// recomputes.
pub fn training(
    json: &str,
    mesh: &Mesh,
    fsdp: bool,
    precision: Kind,
) -> Result<impl FnMut() -> Result<Tensor> + use<>> {
    let (mesh, (config, mut vs, model)) = (mesh.clone(), build(json, mesh.device()));
    plans::tensor_parallel(&config, mesh.size("tp")? as i64).apply(&mut vs, &mesh)?;
    if fsdp {
        tch_dtensor::Plan::new("dp").fully_shard("*").apply(&mut vs, &mesh)?;
    }
    let (axis, dim) = if mesh.size("cp").is_ok() { ("cp", 1) } else { ("dp", 0) };
    if axis == "cp" {
        plans::recomputed(&config).apply(&mut vs, &mesh)?;
    }
    let mut optimizer = AdamW::new(&vs, nn::AdamW::default(), RATE)?;
    Ok(move || {
        let feed = |tokens| mesh.shard(&tokens, axis, dim).unwrap().to_device_(mesh.device(), Kind::Int64, true, false);
        let ([inputs, targets], options) = (batch().map(feed), LossOptions::default());
        let loss = no_gather(|| -> Result<Tensor> {
            let loss = || linear_cross_entropy(&model.hidden(&inputs, None), model.head(), None, &targets, &options);
            let loss = autocast(precision, loss)?;
            Ok(loss.f_backward().map(|()| loss)?)
        })?;
        let _norm = optimizer.clip_and_step(1.0)?;
        optimizer.zero_grad();
        Ok(loss.detach().full_tensor()?)
    })
}

fn losses(json: &str, mesh: &Mesh, fsdp: bool, precision: Kind) -> Result<Tensor> {
    let mut step = training(json, mesh, fsdp, precision)?;
    Ok(Tensor::stack(&(0..STEPS).map(|_| step()).collect::<Result<Vec<_>>>()?, 0))
}

/// Two ranks train both families in each kind of parallelism, and get the CPU's losses.
pub fn two_ranks_train(world: World) -> Result<()> {
    for (axis, ranks, fsdp) in [("dp", 1, false), ("dp", 2, false), ("dp", 2, true), ("cp", 2, false)] {
        let mesh = world.mesh(&[(axis, ranks), ("tp", 2 / ranks)])?;
        for json in FAMILIES {
            let expected = plain_losses(json, Device::Cpu, false);
            assert_near(&losses(json, &mesh, fsdp, Kind::Float)?, &expected, 1e-4, &format!("{json} on {mesh:?}"));
        }
    }
    Ok(())
}

/// Two ranks train a mixture of experts on stages, and with experts of their own, and get the CPU's losses.
pub fn two_ranks_train_experts(world: World) -> Result<()> {
    let json = FAMILIES[1].replace(
        r#""llama""#,
        r#""qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8"#,
    );
    let two = ["model.{embed_tokens,layers.0}", "model.{layers.1,norm}"];
    let interleaved = ["model.{embed_tokens,layers.0}", "model.layers.1", "model.norm"];
    for (pp, globs) in [(2, &two[..]), (2, &interleaved), (1, &["*"])] {
        let mesh = world.mesh(&[("pp", pp), ("dp", 2 / pp)])?;
        let (_, mut vs, model) = build(&json, mesh.device());
        [Plan::new("pp").stages(globs), plans::expert_parallel()]
            .iter()
            .try_for_each(|plan| plan.apply(&mut vs, &mesh))?;
        let (mut optimizer, mut losses) = (AdamW::new(&vs, nn::AdamW::default(), RATE)?, Vec::new());
        let loss = |half: usize| {
            let [inputs, targets] =
                batch().map(|it| mesh.shard_batch(&it.chunk(2, 0)[half], "dp").unwrap().to(mesh.device()));
            linear_cross_entropy(&model.hidden(&inputs, None), model.head(), None, &targets, &LossOptions::default())
                .unwrap()
                / 2
        };
        for _ in 0..STEPS {
            optimizer.zero_grad();
            losses.push(no_gather(|| mesh.pipeline("pp", 2, loss))?.iter().sum::<f64>());
            let _norm = optimizer.clip_and_step(1.0)?;
        }
        assert_near(
            &Tensor::from_slice(&losses),
            &plain_losses(&json, Device::Cpu, false),
            1e-4,
            &format!("on {mesh:?}"),
        );
    }
    Ok(())
}

#[test]
fn under_autocast_both_families_get_the_losses_of_one_gpu_and_gather_nothing() {
    for json in FAMILIES {
        let expected = plain_losses(json, GPU, true);
        for (sizes, fsdp) in [([1, 2], false), ([1, 3], false), ([2, 2], false), ([2, 2], true)] {
            let found = on_mesh(sizes, |mesh| losses(json, mesh, fsdp, Kind::Half));
            assert_near(&found, &expected, 3e-3, &format!("{json} on {sizes:?}"));
        }
    }
}

#[test]
fn processes_that_share_a_gpu_get_the_cpus_losses() {
    on_gpus().share_gpu(true).launch(2, two_ranks_train).unwrap();
}

#[test]
fn more_ranks_than_gpus_are_refused_unless_they_share() {
    let ranks = tch::Cuda::device_count() as usize + 1;
    let error = on_gpus().share_gpu(false).launch(ranks, |world| Ok(world.barrier()?)).unwrap_err().to_string();
    assert!(error.contains("needs its own GPU") && error.contains("TCH_DTENSOR_SHARE_GPU"), "{error}");
    let sums = |world: World| {
        let one = Tensor::ones([1], (Kind::Float, world.device()));
        world.mesh(&[("all", ranks)])?.all_reduce(&one, "all", tch_dtensor::Reduce::Sum)?;
        assert_eq!((one.device().is_cuda(), one.double_value(&[0])), (true, ranks as f64));
        Ok(())
    };
    on_gpus().share_gpu(true).launch(ranks, sums).unwrap();
}
