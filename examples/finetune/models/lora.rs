//! LoRA: the pretrained model is frozen, and some of its linear layers get adapters, which are all that is trained.

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor, nn};
use tch_dtensor::{DTensor, deferred, variables};

use super::linear::Linear;
use super::model::{Config, Model};

pub const MOST_RANK: i64 = 1 << 16;

#[derive(clap::Args)]
#[command(next_help_heading = "LoRA")]
pub struct LoraArgs {
    /// Freeze the model, and train adapters of this rank; with --precision bf16, the frozen matrices are held in bf16
    #[arg(long = "lora", value_name = "RANK", value_parser = value_parser!(i64).range(1..=MOST_RANK))]
    pub rank: Option<i64>,
    /// An adapter's product is scaled by this over the rank [default: twice the rank]
    #[arg(long = "lora-alpha", value_name = "X")]
    pub alpha: Option<f64>,
    /// The ends of the names of the layers to adapt, such as q_proj,v_proj [default: the blocks' linear layers]
    #[arg(long = "lora-layers", value_name = "NAME,..", value_delimiter = ',')]
    pub layers: Vec<String>,
    /// Train on this adapter of PEFT's, which sets the rank, the alpha and the layers
    #[arg(long, value_name = "NAME_OR_FOLDER", conflicts_with_all = ["alpha", "layers"])]
    pub adapter: Option<String>,
    /// Export the model with the adapters merged into it, in place of the adapters
    #[arg(long, requires = "export")]
    pub merge: bool,
}

impl LoraArgs {
    /// Gives the flags that a command leaves out the values of the run that it resumes.
    pub fn default_to(&mut self, stored: &Lora) {
        if self.adapter.is_some() {
            return;
        }
        self.rank.get_or_insert(stored.rank);
        self.alpha.get_or_insert(stored.alpha);
        if self.layers.is_empty() {
            self.layers.clone_from(&stored.layers);
        }
    }

    /// The adapters that the flags other than `--adapter` ask for.
    pub fn lora(&self, config: &Config) -> Result<Option<Lora>> {
        let Some(rank) = self.rank else {
            for (flag, is_given) in [
                ("--lora-alpha", self.alpha.is_some()),
                ("--lora-layers", !self.layers.is_empty()),
                ("--merge", self.merge),
            ] {
                ensure!(!is_given, "{flag} needs --lora");
            }
            return Ok(None);
        };
        let alpha = self.alpha.unwrap_or(2.0 * rank as f64);
        ensure!(alpha.is_finite() && alpha > 0.0, "--lora-alpha {alpha} is not a finite positive number");
        let mut layers = Vec::from_iter(skeleton(config).linears().iter().map(|layer| layer.name.clone()));
        let ends = Vec::from_iter(self.layers.iter().map(|end| end.trim()));
        if let Some(end) = ends.iter().find(|end| !layers.iter().any(|name| ends_in(name, end))) {
            bail!(
                "--lora-layers: no linear layer of the blocks is named {end:?}; they have {}",
                kinds(&layers).join(", ")
            );
        }
        if !ends.is_empty() {
            layers.retain(|name| ends.iter().any(|end| ends_in(name, end)));
        }
        Ok(Some(Lora { rank, alpha, layers }))
    }
}

/// A model's adapters, apart from their values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    pub rank: i64,
    pub alpha: f64,
    /// The adapted layers' full names, in the model's order.
    pub layers: Vec<String>,
}

impl Lora {
    /// The frozen model with adapters of zeros. Its matrices are held as `kind`; norms, biases and adapters stay f32.
    pub fn build(&self, config: &Config, root: &nn::Path, kind: Kind) -> Box<dyn Model> {
        let mut model = frozen(config, root, kind);
        for layer in model.linears().into_iter().filter(|layer| self.layers.contains(&layer.name)) {
            layer.add_adapter(&path_of(root, &layer.name), self.rank, self.alpha / self.rank as f64);
        }
        model
    }
}

/// A model that is not trained. Its matrices are held as `kind`, and its norms and biases as f32.
pub fn frozen(config: &Config, root: &nn::Path, kind: Kind) -> Box<dyn Model> {
    let base = nn::VarStore::new(root.device());
    let model = config.build(&base.root());
    freeze(&base, kind);
    for (name, variable) in variables(&base) {
        let (module, name) = name.rsplit_once('.').expect("every variable is in a module");
        // The store lists the variable for plans and for loading, but not for optimizers.
        let _ = path_of(root, module).add(name, variable, false);
    }
    model
}

/// Ends the training of all variables. The matrices become `kind`, which spares each forward pass their casts.
pub fn freeze(vs: &nn::VarStore, kind: Kind) {
    for (_, variable) in variables(vs) {
        let mut frozen = variable.set_requires_grad(false);
        if frozen.dim() > 1 && frozen.kind() != kind {
            frozen.set_data(&frozen.to_kind(kind));
        }
    }
}

/// Draws each A as PEFT does. B stays zero, so that training begins with the pretrained model.
///
/// Each rank draws all values on the CPU and keeps its part, so they depend on neither the mesh nor the device.
pub fn initialize(model: &mut dyn Model, seed: u64) -> Result<()> {
    let mut generator = fastrand::Rng::with_seed(seed);
    for Linear { adapter, inputs, .. } in model.linears() {
        let Some(adapter) = adapter else { continue };
        let bound = (*inputs as f32).sqrt().recip();
        let values = Vec::from_iter((0..adapter.a.numel()).map(|_| bound * (2.0 * generator.f32() - 1.0)));
        let values = Tensor::from_slice(&values).view(&adapter.a.size()[..]).f_to_device(adapter.a.device())?;
        tch::no_grad(|| adapter.a.f_copy_(&values))?;
    }
    Ok(())
}

/// Adds the adapters of a `tuned` model to the weights of a `base`, which may be on another mesh and in another dtype.
pub fn merge(tuned: &mut dyn Model, base: &mut dyn Model) -> Result<()> {
    let _guard = tch::no_grad_guard();
    for (tuned, base) in tuned.linears().into_iter().zip(base.linears()) {
        let Some(adapter) = &tuned.adapter else { continue };
        let (a, b) = (tuned.order.turn(&adapter.a.full_tensor()?), tuned.order.turn(&adapter.b.full_tensor()?));
        let _ = base.weight.f_add_(&base.order.turn(&(b * adapter.scale).f_mm(&a)?))?;
    }
    Ok(())
}

/// True for the variables of adapters.
pub fn is_adapter(variable: &str) -> bool {
    variable.ends_with(".lora_A.weight") || variable.ends_with(".lora_B.weight")
}

/// The model without any memory, for the names and the sizes of its layers.
pub fn skeleton(config: &Config) -> Box<dyn Model> {
    deferred(|| config.build(&nn::VarStore::new(Device::Cpu).root()))
}

/// Whether `end` is the last components of `name`, which is how PEFT matches a list of `target_modules`.
pub fn ends_in(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// The last components of these layers' names, each once.
pub fn kinds(layers: &[String]) -> Vec<&str> {
    let mut kinds = Vec::from_iter(layers.iter().filter_map(|name| name.rsplit('.').next()));
    kinds.sort_unstable();
    kinds.dedup();
    kinds
}

fn path_of<'a>(root: &nn::Path<'a>, module: &str) -> nn::Path<'a> {
    module.split('.').fold(root.clone(), |path, component| path / component)
}
