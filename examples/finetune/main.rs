//! Fine-tunes a pretrained GPT-2, Llama, Mistral or Qwen, and generates from it. See docs/finetune.md.
//!
//! | Folder | Job |
//! |---|---|
//! | `models/` | The models as ordinary tch code, their files, and how each is sharded. |
//! | `data/` | What a run trains on, from a file to tokens. |
//! | `generation/` | Text from a prompt, a token at a time. |
//! | `training/` | The flags, the training loop, its checkpoints and its output. |

mod data;
mod generation;
mod models;
mod training;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use tch::Device;
use tch_dtensor::Launcher;

use training::args::{Args, Hardware, Planner};
use training::job::{Job, open_model};
use training::optimizer::Method;
use training::start::Saved;
use training::{plain, planning, sharded};

fn run(mut args: Args) -> Result<()> {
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
    ensure!(args.memory.is_none_or(|gib| gib > 0.0), "--memory must be a positive number of GiB");
    let is_written = args.is_given("plan") && args.plan == Planner::Written;
    ensure!(
        args.memory.is_none() || !is_written,
        "--memory is the limit of --plan auto, and cannot go with --plan written"
    );
    ensure!(args.interleave == 1 || !args.is_planned(), "--interleave cannot go with --plan auto or --memory");
    if args.estimate {
        if args.resume.is_some() {
            Saved::find(&mut args)?;
        }
        let pretrained = open_model(&mut args)?;
        pretrained.warn_of_ignored_keys();
        return planning::estimate(&args, &pretrained, ranks);
    }
    // Bad input is refused, and files are downloaded, before the ranks start.
    let mut job = Job::new(args)?;
    if !job.args.plain {
        return Ok(launcher.launch(ranks, |world| {
            let setup = planning::setup(&mut job, &world)?;
            sharded::run(&job, &world, Some(&setup))
        })?);
    }
    let Args { save, resume, export, optimizer, .. } = &job.args;
    // tch can neither save nor restore its optimizer, and has no Muon.
    if save.is_some() || resume.is_some() || export.is_some() || *optimizer == Method::Muon {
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
