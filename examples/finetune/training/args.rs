//! The command's flags.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use tch::Kind;
use tch::nn::VarStore;
use tch_dtensor::autocast;
use tch_dtensor::optim::Optimizer;

use super::dpo::BETA;
use super::optimizer::{Method, WEIGHT_DECAY};
use super::schedule::{self, Decay};
use crate::data::rows::TooLong;
use crate::generation::request::GenerationArgs;
use crate::models::lora::LoraArgs;

/// The default `--seq` for rows. It is only a limit, since a sequence is padded only to about the longest beside it.
const SEQ_OF_ROWS: i64 = 1024;

/// Fine-tunes a pretrained GPT-2, Llama, Mistral or Qwen, sharded over several processes.
#[derive(Parser)]
#[command(name = "finetune", allow_negative_numbers = true)]
pub struct Args {
    /// A model on the Hugging Face hub, or a folder with its files
    #[arg(long, value_name = "NAME_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    pub model: String,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "NAME_OR_HASH")]
    pub revision: Option<String>,
    /// Chats, preferences or other rows to train on: JSON Lines files, JSON arrays, or folders of them
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "text")]
    pub data: Vec<PathBuf>,
    /// What becomes of a row with more than --seq tokens
    #[arg(long, value_enum, default_value_t = TooLong::Error)]
    pub too_long: TooLong,
    /// Passes over --data; with --steps too, the run stops at whichever comes first [default: 1, unless --steps is given]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000))]
    pub epochs: Option<u64>,
    /// Decides the order of the rows, any new weights, and the tokens that are drawn
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// One UTF-8 text to train on, in place of --data [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    pub text: Option<PathBuf>,
    /// Processes to start; under torchrun, srun or mpirun, the job's size counts instead
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    pub ranks: u16,
    /// The step to stop before [default: 5, or the end of --epochs]
    #[arg(long, value_name = "N", default_value_t = 5, hide_default_value = true)]
    pub steps: u64,
    /// Sequences in each step: windows of the text, or rows packed together
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(i64).range(1..=1 << 20))]
    pub batch: i64,
    /// Tokens in each sequence [default: 64, or for rows 1024 if the model takes as many]
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(i64).range(1..))]
    #[arg(hide_default_value = true)]
    pub seq: i64,
    /// The learning rate
    #[arg(long, value_name = "X", default_value_t = 1e-4)]
    pub lr: f64,
    /// Steps during which the learning rate rises from 0 to --lr
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: u64,
    /// How the learning rate then falls, to 0 at --steps
    #[arg(long, value_enum, default_value_t = Decay::None)]
    pub decay: Decay,
    /// How the gradients update the weights
    #[arg(long, value_enum, default_value_t = Method::Adamw)]
    pub optimizer: Method,
    /// The weight decay of all that is trained
    #[arg(long, value_name = "X", default_value_t = WEIGHT_DECAY)]
    pub weight_decay: f64,
    /// For rows with `chosen` and `rejected`: the greater it is, the closer DPO keeps to the model that the run began with
    #[arg(long, value_name = "X", default_value_t = BETA)]
    pub beta: f64,
    /// Rows as for --data, or one text, whose loss is measured after the last step, and not trained on
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub held_out: Vec<PathBuf>,
    /// Measure that loss after every N steps too
    #[arg(long, value_name = "N", requires = "held_out", value_parser = value_parser!(u64).range(1..))]
    pub held_out_every: Option<u64>,
    /// Groups of ranks that each take a part of the batch; must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub dp: u16,
    /// Groups of ranks that each take a part of every sequence; times --dp, it must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub cp: u16,
    /// Pipeline stages, through which the --accumulate micro-batches run; times --dp and --cp, it must divide --ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub pp: u16,
    /// Stages on each rank of --pp, whose passes are interleaved
    #[arg(long, value_name = "N", default_value_t = 1, requires = "pp", value_parser = value_parser!(u16).range(1..))]
    pub interleave: u16,
    /// Give each of the --dp groups its own experts
    #[arg(long)]
    pub ep: bool,
    /// Shard the parameters and the optimizer's state over the --dp and --cp groups too
    #[arg(long)]
    pub fsdp: bool,
    /// Drop each block's activations, and compute them again in backward
    #[arg(long)]
    pub recompute: bool,
    /// Keep the optimizer's state in the host's memory and update there, which spares a GPU's memory
    #[arg(long, conflicts_with = "plain")]
    pub offload: bool,
    /// Where the mesh and the plans come from
    #[arg(long, value_enum, default_value_t = Planner::Written)]
    pub plan: Planner,
    /// Print the plans, and the memory, traffic and time of a step; train nothing, and read only the model's config.json and the first row of --data
    #[arg(long, conflicts_with_all = ["plain", "json"])]
    pub estimate: bool,
    /// Plan as --plan auto does, for ranks whose tensors may take this much memory each [default: four fifths of what a rank has]
    #[arg(long, value_name = "GIB", conflicts_with = "plain")]
    pub memory: Option<f64>,
    /// Micro-batches to split each batch into
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(i64).range(1..))]
    pub accumulate: i64,
    /// Save a checkpoint here after the last step, or on SIGTERM or Ctrl-C; the same command then carries on
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Also save after every N steps, in the background; the same command carries on after a kill
    #[arg(long, value_name = "N", requires = "save", value_parser = value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// Carry on from this checkpoint, on any number of ranks; its model, data, sizes and rates are the defaults
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,
    /// Write the trained model here, as a folder that transformers loads; or under LoRA the adapters, which PEFT loads
    #[arg(long, value_name = "DIR")]
    pub export: Option<PathBuf>,
    /// The dtype of the exported weights
    #[arg(long, value_enum, default_value_t = Precision::F32, requires = "export")]
    pub export_dtype: Precision,
    /// Split the exported weights into files of at most this size
    #[arg(long, value_name = "BYTES", default_value_t = 5_000_000_000, requires = "export")]
    pub export_file_size: u64,
    /// Let --save, --export, --metrics and --trace replace another run, a model, or files that this run did not write
    #[arg(long)]
    pub overwrite: bool,
    /// Write each step's loss, rate, gradient norm and speed here, as JSON Lines
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
    /// Write rank 0's timeline of the last step here, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// The dtype of the matrix products, and of what --lora freezes; trained variables, gradients and the loss are f32 in either case
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    pub precision: Precision,
    /// Where to compute; with cuda, each rank takes a GPU of its own
    #[arg(long, value_enum, default_value_t = Hardware::Cpu)]
    pub device: Hardware,
    /// With --device cuda, let ranks share GPUs and talk through the host; slow, but one card can try any mesh
    #[arg(long)]
    pub share_gpu: bool,
    /// Train in one process with tch alone
    #[arg(long, conflicts_with_all = ["ranks", "dp", "cp", "pp", "ep", "fsdp", "recompute", "plan", "trace", "share_gpu"])]
    pub plain: bool,
    /// Print only a {"step", "loss"} line for each step, a {"step", "held_out_loss"} line for each such loss, and a last {"completion"} line for --prompt
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub lora: LoraArgs,
    #[command(flatten)]
    pub generation: GenerationArgs,
    /// Whether a checkpoint has given its values to the flags that the command line lacks.
    #[arg(skip)]
    pub is_completed: bool,
    #[arg(skip)]
    matches: ArgMatches,
}

impl Args {
    pub fn of_this_process() -> Self {
        let matches = Self::command().get_matches();
        let args = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        Self { matches, ..args }
    }

    /// Whether the command line has the flag of this field.
    pub fn is_given(&self, field: &str) -> bool {
        self.matches.value_source(field) == Some(ValueSource::CommandLine)
    }

    /// Whether the command line or a checkpoint has chosen this field.
    pub fn is_set(&self, field: &str) -> bool {
        self.is_completed || self.is_given(field)
    }

    /// Whether the planner chooses what the flags leave open.
    pub fn is_planned(&self) -> bool {
        self.plan == Planner::Auto || self.memory.is_some()
    }

    /// Whether the run does nothing but answer `--prompt`. It then reads no data, and has no optimizer.
    pub fn only_generates(&self) -> bool {
        let writes = [&self.save, &self.export, &self.metrics, &self.trace].iter().any(|path| path.is_some());
        self.generation.prompt.is_some()
            && self.is_given("steps")
            && self.steps == 0
            && self.held_out.is_empty()
            && !writes
    }

    /// The most tokens in a sequence of rows, for a model that takes so many `positions`.
    pub fn seq_of_rows(&self, positions: i64) -> i64 {
        if self.is_set("seq") { self.seq } else { SEQ_OF_ROWS.min(positions) }
    }

    /// Whether `--resume` and `--save` name one folder, which need not exist yet.
    pub fn resumes_in_place(&self) -> bool {
        let resolved = |folder: &PathBuf| folder.canonicalize().or_else(|_| std::path::absolute(folder)).ok();
        self.resume.as_ref().zip(self.save.as_ref()).is_some_and(|(resume, save)| resolved(resume) == resolved(save))
    }

    pub fn build_optimizer(&self, vs: &VarStore) -> tch_dtensor::Result<Box<dyn Optimizer>> {
        let mut optimizer = self.optimizer.build(vs, self.lr, self.weight_decay)?;
        if self.offload {
            optimizer.offload();
        }
        Ok(optimizer)
    }

    pub fn lr_at(&self, step: u64) -> f64 {
        self.lr * schedule::share(step, self.warmup, self.decay, self.steps)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Planner {
    /// The flags give the mesh, and plans.rs has each family's plan
    Written,
    /// The planner chooses all that the flags leave open
    Auto,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Hardware {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Serialize, Deserialize, ValueEnum)]
pub enum Precision {
    F32,
    Bf16,
}

impl Precision {
    pub fn kind(self) -> Kind {
        match self {
            Self::F32 => Kind::Float,
            Self::Bf16 => Kind::BFloat16,
        }
    }

    /// Runs a forward pass in this precision.
    pub fn apply<T>(self, forward: impl FnOnce() -> T) -> T {
        match self {
            Self::F32 => forward(),
            Self::Bf16 => autocast(Kind::BFloat16, forward),
        }
    }
}
