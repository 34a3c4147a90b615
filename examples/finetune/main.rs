//! Fine-tunes a pretrained GPT-2, Llama, Mistral or Qwen. See docs/finetune.md.
//!
//! | File | Job |
//! |---|---|
//! | `args.rs`, `job.rs`, `schedule.rs` | The flags, and the inputs and learning rates that follow from them. |
//! | `gpt2.rs`, `llama.rs`, `qwen3_moe.rs`, `model.rs` | The models: ordinary tch code, but for one call to `mixture_of_experts`. |
//! | `options.rs`, `llama_config.rs`, `rope.rs` | Reading `config.json`. |
//! | `plans.rs`, `planning.rs` | How each family is sharded; the plans that the flags ask for, and their estimate. |
//! | `sharded.rs`, `plain.rs`, `report.rs` | The training loop with this crate, the loop without it, and the output. |
//! | `recipe.rs`, `start.rs`, `saves.rs`, `export.rs` | What makes two commands one run, where a run begins, its checkpoints and its export. |
//! | `pretrained.rs`, `head.rs`, `hub.rs` | A model's files. |
//! | `text.rs`, `chunks.rs`, `tokens.rs`, `token_cache.rs` | A text and its tokens. |

mod args;
mod chunks;
mod export;
mod gpt2;
mod hub;
mod job;
mod llama;
mod model;
mod plain;
mod planning;
mod plans;
mod pretrained;
mod recipe;
mod report;
mod saves;
mod schedule;
mod sharded;
mod start;
mod text;
mod token_cache;
mod tokens;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use tch::Device;
use tch_dtensor::Launcher;

use args::{Args, Hardware};
use job::{Job, open_model};

fn run(args: Args) -> Result<()> {
    let ([ranks, dp, cp, pp], cuda) =
        ([args.ranks, args.dp, args.cp, args.pp].map(usize::from), args.device == Hardware::Cuda);
    let launcher = Launcher::new().cuda(cuda);
    let launcher = if args.share_gpu { launcher.share_gpu(true) } else { launcher };
    let ranks = if args.plain || args.estimate { ranks } else { launcher.ranks(ranks)? };
    ensure!(ranks.is_multiple_of(dp), "--dp {dp} does not divide the {ranks} ranks");
    ensure!(ranks.is_multiple_of(dp * cp), "--cp {cp} times --dp {dp} does not divide the {ranks} ranks");
    ensure!(
        ranks.is_multiple_of(dp * cp * pp),
        "--pp {pp} times --dp {dp} and --cp {cp} does not divide the {ranks} ranks"
    );
    if args.estimate {
        ensure!(args.memory.is_none_or(|gib| gib > 0.0), "--memory must be a positive number of GiB");
        let pretrained = open_model(&args)?;
        pretrained.warn_of_ignored_keys();
        return planning::estimate(&args, &pretrained.config, ranks);
    }
    // Bad input is refused, and files are downloaded, before the ranks start.
    let job = Job::new(args)?;
    let Args { plain, save, resume, export, .. } = &job.args;
    if !plain {
        return Ok(launcher.launch(ranks, |world| {
            let mesh = world.mesh(&planning::axes(&job.args, world.size()))?;
            sharded::run(&job, &world, Some(&mesh))
        })?);
    }
    // tch can neither save nor restore its optimizer.
    if save.is_some() || resume.is_some() || export.is_some() {
        return Ok(launcher.simulate(1, |world| sharded::run(&job, &world, None)).map(drop)?);
    }
    plain::run(&job, if cuda { Device::Cuda(0) } else { Device::Cpu })
}

fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("error,tch_dtensor=warn"));
    match run(Args::of_this_process()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
