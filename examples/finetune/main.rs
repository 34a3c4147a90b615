//! Fine-tunes a pretrained GPT-2, Llama or Qwen3 mixture of experts. See docs/finetune.md.

mod gpt2;
mod hub;
mod llama;
mod model;
mod plain;
mod planning;
mod plans;
mod pretrained;
mod report;
mod sharded;
mod text;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use tch::{Device, Kind, Tensor};
use tch_dtensor::{Launcher, autocast};
use tokenizers::Tokenizer;

use pretrained::Pretrained;
use text::Tokens;

/// Fine-tunes a pretrained GPT-2, Llama or Qwen3 mixture of experts, sharded over several processes.
#[derive(Parser)]
#[command(name = "finetune", allow_negative_numbers = true)]
struct Args {
    /// A model on the Hugging Face hub, or a folder with its files
    #[arg(long, value_name = "NAME_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    model: String,
    /// The UTF-8 text to train on [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Processes to start; under torchrun, the job's size counts instead
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    ranks: u16,
    /// The step to stop before
    #[arg(long, value_name = "N", default_value_t = 5)]
    steps: u64,
    /// Windows of text in each step
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(i64).range(1..=1 << 20))]
    batch: i64,
    /// Tokens in each window
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(i64).range(1..))]
    seq: i64,
    /// The learning rate
    #[arg(long, value_name = "X", default_value_t = 1e-4)]
    lr: f64,
    /// Groups of ranks that each take a part of the batch; must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    dp: u16,
    /// Groups of ranks that each take a part of every window; times --dp, it must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    cp: u16,
    /// Pipeline stages, through which the --accumulate micro-batches run; times --dp and --cp, it must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pp: u16,
    /// Give each of the --dp groups its own experts
    #[arg(long)]
    ep: bool,
    /// Shard the parameters and the optimizer's state over the --dp and --cp groups too
    #[arg(long)]
    fsdp: bool,
    /// Drop each block's activations, and compute them again in backward
    #[arg(long)]
    recompute: bool,
    /// Where the tensor-parallel plan comes from
    #[arg(long, value_enum, default_value_t = Planner::Written)]
    plan: Planner,
    /// Print the plans, and the memory and traffic of a step; train nothing, and read only the model's config.json
    #[arg(long, conflicts_with_all = ["plain", "json"])]
    estimate: bool,
    /// With --estimate, recommend a mesh and plans for --ranks that have this much memory each
    #[arg(long, value_name = "GIB", requires = "estimate")]
    #[arg(conflicts_with_all = ["dp", "cp", "pp", "ep", "fsdp", "recompute", "plan", "accumulate"])]
    memory: Option<f64>,
    /// Micro-batches to split each batch into
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(i64).range(1..))]
    accumulate: i64,
    /// Save a checkpoint here after the last step
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Carry on from this checkpoint, on any number of ranks
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
    /// Write the trained model here, as a folder that transformers loads
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    /// Write rank 0's timeline of the last step here, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The dtype of the matrix products; variables, gradients and the loss are f32 in either case
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    precision: Precision,
    /// Where to compute; with cuda, each rank takes a GPU of its own
    #[arg(long, value_enum, default_value_t = Hardware::Cpu)]
    device: Hardware,
    /// With --device cuda, let ranks share GPUs and talk through the host; slow, but one card can try any mesh
    #[arg(long)]
    share_gpu: bool,
    /// Train in one process with tch alone
    #[arg(long, conflicts_with_all = ["ranks", "dp", "cp", "pp", "ep", "fsdp", "recompute", "plan", "trace", "share_gpu"])]
    plain: bool,
    /// Print only a {"step", "loss"} line for each step
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Planner {
    /// The model's family has one in plans.rs
    Written,
    /// It is found by watching a step
    Auto,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Hardware {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

impl Precision {
    /// Runs a forward pass in this precision.
    fn apply<T>(self, forward: impl FnOnce() -> T) -> T {
        match self {
            Self::F32 => forward(),
            Self::Bf16 => autocast(Kind::BFloat16, forward),
        }
    }
}

/// Reads the model's config, and checks that the step which the flags describe suits it.
fn open_model(args: &Args) -> Result<Pretrained> {
    let Args { batch, seq, accumulate, pp, ref model, .. } = *args;
    ensure!(accumulate <= batch, "--accumulate {accumulate} is more than the {batch} windows of --batch");
    let pretrained = Pretrained::open(model)?;
    let (positions, layers) = (pretrained.config.positions(), pretrained.config.layers());
    ensure!(seq <= positions, "--seq {seq} is too long: {model} takes at most {positions} tokens");
    ensure!(i64::from(pp) <= layers + 1, "--pp {pp} is more than the {layers} blocks and the head of {model}");
    ensure!(!args.ep || pretrained.config.has_experts(), "--ep: {model} has no experts");
    Ok(pretrained)
}

/// A run's inputs, fetched and checked.
struct Job {
    args: Args,
    pretrained: Pretrained,
    /// For `--export`, fetched now so that the end of a long run needs no network.
    settings: Option<pretrained::Settings>,
    tokenizer: Tokenizer,
    tokens: Tokens,
}

impl Job {
    fn new(args: Args) -> Result<Self> {
        let Args { steps, batch, seq, lr, .. } = args;
        ensure!(lr.is_finite() && lr >= 0.0, "--lr {lr} is not a finite number of at least 0");
        ensure!(args.device == Hardware::Cpu || tch::Cuda::is_available(), "--device cuda: libtorch finds no GPU");
        ensure!(args.device == Hardware::Cuda || !args.share_gpu, "--share-gpu needs --device cuda");
        let text = text::load(args.text.as_deref())?;

        let mut pretrained = open_model(&args)?;
        let vocabulary = pretrained.config.vocabulary();
        let tokenizer = pretrained.tokenizer()?;
        let needed = [batch as usize, seq as usize].into_iter().try_fold(steps.max(1) as usize, usize::checked_mul);
        let needed =
            needed.and_then(|count| count.checked_add(1)).with_context(|| format!("--steps {steps} is too many"))?;
        let tokens = Tokens::encode(&tokenizer, &text, needed)?;
        let known = tokens.0.iter().all(|&token| token < vocabulary);
        ensure!(known, "the tokenizer of {} gives tokens beyond the model's {vocabulary}", args.model);
        pretrained.follow_stored_head(args.resume.as_deref())?;
        let settings = args.export.as_ref().map(|_| pretrained.settings()).transpose()?;
        // Found out now, this costs no training.
        for folder in args.save.iter().chain(&args.export) {
            let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            probe.with_context(|| format!("cannot write into the folder {}", folder.display()))?;
        }
        // Only rank 0 writes the timeline, and another host need not have its folder.
        if let Some(path) = args.trace.as_ref().filter(|_| std::env::var("RANK").ok().is_none_or(|rank| rank == "0")) {
            let probe = Path::new(".").join(path).with_file_name("").read_dir();
            probe.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Self { args, pretrained, settings, tokenizer, tokens })
    }

    /// A step's inputs and targets on the CPU in `--accumulate` parts, each with its share of the loss.
    fn micro_batches(&self, step: u64) -> impl Iterator<Item = (Tensor, Tensor, f64)> {
        let Args { batch, seq, accumulate, .. } = self.args;
        let split = |tokens: Tensor| tokens.tensor_split(accumulate, 0);
        let [inputs, targets] = self.tokens.batch(step, batch, seq).map(split);
        inputs.into_iter().zip(targets).map(move |(inputs, targets)| {
            let share = inputs.size()[0] as f64 / batch as f64;
            (inputs, targets, share)
        })
    }
}

fn run(args: Args) -> Result<()> {
    let ([ranks, dp, cp, pp], cuda) =
        ([args.ranks, args.dp, args.cp, args.pp].map(usize::from), args.device == Hardware::Cuda);
    let ranks = std::env::var("WORLD_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(ranks);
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
    if *plain {
        let device = if cuda { Device::Cuda(0) } else { Device::Cpu };
        // tch can neither save nor restore its optimizer.
        let needs_checkpoints = save.is_some() || resume.is_some() || export.is_some();
        return if needs_checkpoints { sharded::run(&job, device, None, true) } else { plain::run(&job, device) };
    }
    let launcher = Launcher::new().cuda(cuda);
    let launcher = if job.args.share_gpu { launcher.share_gpu(true) } else { launcher };
    Ok(launcher.launch(ranks, |world| {
        let mesh = world.mesh(&planning::axes(&job.args, world.size()))?;
        sharded::run(&job, mesh.device(), Some(&mesh), world.rank() == 0)
    })?)
}

fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("error,tch_dtensor=warn"));
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
